"""Charts of timelines and of training, one call each.

They are matplotlib figures made without pyplot, so they need no display and join no global list.
"""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from minigrad.loops.timelines import Timeline, norms, timelines
from minigrad.tensors import Array, Tensor
from minigrad.viz.common import visible

Source = Tensor | Timeline | Sequence[Timeline]  # a tensor stands for all the scans behind it

COLOURS = ("#1d4ed8", "#c2410c", "#0f766e", "#7e22ce", "#a16207", "#be185d", "#475569")
_DASHES = ("-", "--", ":", "-.")
_INK, _FAINT = "#334155", "#e2e8f0"
# matplotlib's own font has no Chinese, Japanese or Korean. These are what systems come with.
_MORE_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei"),
    *("PingFang SC", "Hiragino Sans GB", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic"),
)
_LARGEST = 1e200  # beyond this, the margin and ticks of a log axis can overflow
_MOST_TOKENS = 200  # more labels than this could not be read


class Chart(Figure):
    """A matplotlib figure that shows itself in a notebook, and saves as `viz.draw`'s figures do."""

    def save(self, path: Any) -> None:
        self.savefig(path, dpi=200)

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def gradient_flow(models: Source | Mapping[str, Source], name: str | None = None) -> Chart:
    """The size of the total gradient at each step, on a log scale.

    `models` is a loss or a timeline, or several by label. There is a line for each state of each
    scan, or with `name`, for that value alone.

    >>> from minigrad.models import LSTM
    >>> y, _ = LSTM(2, 4)(np.ones((20, 1, 2)))
    >>> [line.get_label() for line in gradient_flow({"LSTM": y[-1].sum()}).axes[0].lines]
    ['LSTM, h', 'LSTM, C']
    """
    curves = []
    for label, source in models.items() if isinstance(models, Mapping) else [("", models)]:
        lines = _timelines(source)
        for number, line in enumerate(lines, 1):
            names = line.states if name is None else [name]
            for each in names:
                scan = f"scan {number}" if len(lines) > 1 else ""
                value = each if len(names) > 1 or label == "" else ""
                words = filter(None, [str(label), scan, value])
                curves.append((", ".join(words), line.norms(each)))
    return line_chart(curves, "step", f"‖∂loss/∂{'state' if name is None else name}‖", log=True)


def bptt_terms(source: Source, weight: Tensor) -> Chart:
    """The size of each step's term of ∂loss/∂weight, as bars, and the size of their sum."""
    terms = [line.terms(weight) for line in _timelines(source)]
    used = {number: each for number, each in enumerate(terms, 1) if each.any()} or {1: terms[0]}
    chart, axes = _blank("step", f"‖term of ∂loss/∂{weight.name or 'W'}‖")
    width = 0.8 / len(used)
    sizes = [np.minimum(norms(each), _LARGEST) for each in used.values()]
    for i, number in enumerate(used):
        # One outline for all the bars: a thousand rectangles would take seconds to draw.
        edges = np.add.outer(np.arange(len(sizes[i])) + 0.6, [i * width, (i + 1) * width]).ravel()
        heights = np.outer(sizes[i], [1, 0]).ravel()[:-1]
        label = f"scan {number}" if len(terms) > 1 else "each step's term"
        axes.stairs(heights, edges, fill=True, color=COLOURS[i % len(COLOURS)], label=label)
    (total,) = norms(np.concatenate(terms).sum(axis=0, keepdims=True))
    label = f"their sum: {total:.3g}"
    axes.axhline(min(total, _LARGEST), color=_INK, linestyle="--", linewidth=1, label=label)
    positive = [size for each in sizes for size in each if size > 0]
    if positive and max(positive) > 100 * min(positive):
        axes.set_yscale("log")
    _legend(axes, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0)
    return chart


def gates(
    source: Source,
    tokens: Iterable[object] | None = None,
    names: str | Sequence[str] | None = None,
    *,
    row: int = 0,
    units: Sequence[int] | Array | None = None,
) -> Chart:
    """A heat map of each named value of one scan: its units up the side, and its steps along.

    `tokens` label the steps of `row`, the sequence of the batch that is shown. `names` and `units`
    choose what to show. A value that stays within 0 and 1, as a gate does, gets that scale.
    """
    line, *others = _timelines(source)
    if others:
        raise ValueError(
            f"gates shows one scan, and there are {1 + len(others)}; "
            "choose one, as in mg.timelines(output)[0]"
        )
    names = [names] if isinstance(names, str) else list(names or line.values)
    if not names:
        raise ValueError("this step has no state and names nothing; use .named(...) inside it")
    maps = [_units_by_step(line, name, row) for name in names]
    steps = maps[0].shape[1]
    labels = None if tokens is None else [_token(str(token)) for token in tokens]
    if labels is not None and len(labels) not in (steps, line.steps):
        raise ValueError(f"expected a token for each of the {steps} steps, got {len(labels)}")

    width = min(max(6.4, 1.6 + 0.15 * steps), 32) if labels else 6.4
    chart = Chart((width, 0.9 + 0.95 * len(names)), layout="constrained")
    panels = chart.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for axes, name, values in zip(panels, names, maps):
        _heat_map(axes, values if units is None else values[list(units)])
        axes.set_ylabel(name, **_as_typed())
    if labels is None:
        axes.set_xlabel("step", **_as_typed())
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    else:
        shown = range(0, steps, math.ceil(steps / _MOST_TOKENS))
        turn = 90 if max(map(len, labels)) > 2 else 0
        ticks = [step + 1 for step in shown]
        axes.set_xticks(ticks, [labels[step] for step in shown], rotation=turn, **_as_typed(9))
    return chart


def training_curves(
    losses: ArrayLike | Mapping[str, ArrayLike], *, log: bool = False, ylabel: str = "loss"
) -> Chart:
    """The loss at each update, for one run or for several by label.

    A run is a list of numbers, or of (update, number) pairs, as for an occasional validation loss.
    A ready model's `history` is such a dict of runs.
    """
    if isinstance(losses, Mapping) and not losses:
        raise ValueError("there are no losses to draw; a model has a history once it has trained")
    runs = losses.items() if isinstance(losses, Mapping) else [("", losses)]
    return line_chart([(str(label), run) for label, run in runs], "update", ylabel, log=log)


def line_chart(
    curves: Iterable[tuple[str, Any]], xlabel: str, ylabel: str, *, log: bool = False
) -> Chart:
    """Labelled curves, each of y values at x = 1, 2, ... or of (x, y) pairs.

    A cross marks where a curve overflows, and on a log scale, a triangle where it falls to 0.
    """
    chart, axes = _blank(xlabel, ylabel)
    for i, (label, curve) in enumerate(curves):
        x, y = _points(curve)
        colour, dashes = COLOURS[i % len(COLOURS)], _DASHES[i // len(COLOURS) % len(_DASHES)]
        finite = np.abs(y) < _LARGEST
        shown = finite & (y > 0) if log else finite
        style = dashes + ("." if shown.sum() < 16 else "")
        axes.plot(x, np.where(shown, y, np.nan), style, color=colour, label=label)
        beside = np.convolve(shown, [1, 1, 1])[1:-1].astype(bool) | ~shown.any()
        _mark(axes, x[beside & ~finite], 1, "x", colour)
        _mark(axes, x[beside & finite & ~shown], 0, "v", colour)
        axes.update_datalim(np.c_[x, x], updatey=False)
    if log and any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set_yscale("log")
    axes.autoscale_view()
    _legend(axes)
    return chart


def _timelines(source: Source) -> Sequence[Timeline]:
    if isinstance(source, Timeline):
        return [source]
    lines = timelines(source) if isinstance(source, Tensor) else source
    if not isinstance(lines, list | tuple) or not all(isinstance(x, Timeline) for x in lines):
        raise TypeError(
            f"expected a loss or a timeline, not {type(source).__name__}; "
            'give several as a dict, such as {"RNN": loss_1, "LSTM": loss_2}'
        )
    if not lines:
        raise ValueError(
            "there is no scan behind this tensor; run a recurrent layer or mg.scan. "
            "For a loop whose steps differ, use viz.draw(loss, gradients=True)"
        )
    return lines


def _points(curve: Any) -> tuple[Array, Array]:
    points = np.array([x.item() if isinstance(x, Tensor) else x for x in curve], float)
    if points.ndim == 1 and points.size:
        return np.arange(1, len(points) + 1), points
    if points.shape[1:] != (2,):
        raise ValueError(f"a curve is some numbers or (x, y) pairs, not of shape {points.shape}")
    return points[:, 0], points[:, 1]


def _units_by_step(line: Timeline, name: str, row: int) -> Array:
    """One row of the batch, without its padding: (units, steps)."""
    values, lengths = line.values[name], line.lengths
    if values.ndim < 3 and lengths is None:
        values = values[:, None]
    if not 0 <= row < values.shape[1]:
        raise ValueError(f"row must be from 0 to {values.shape[1] - 1}, not {row}")
    if lengths is not None and not lengths[row]:
        raise ValueError(f"row {row} has length 0, so there is nothing to show; choose another")
    values = values[: None if lengths is None else lengths[row], row]
    return values.reshape(len(values), -1).T.astype(float)


def _heat_map(axes: Axes, values: Array) -> None:
    finite = values[np.isfinite(values)]
    peak = np.abs(finite).max(initial=1)
    is_gate = peak == 1 and finite.min(initial=0) == 0
    low, colours = (0, "YlOrBr") if is_gate else (-peak, "RdBu_r")
    extent = 0.5, values.shape[1] + 0.5, len(values) - 0.5, -0.5
    image = axes.imshow(
        values, colours, vmin=low, vmax=peak, aspect="auto", interpolation="nearest", extent=extent
    )
    bar = axes.figure.colorbar(
        image, ax=axes, aspect=8, pad=0.015, ticks=[low, peak], format="%.2g"
    )
    axes.set_yticks([])
    for each in (axes, bar.ax):
        each.tick_params(length=0, labelsize=9, colors=_INK)
        each.spines[:].set_color(_FAINT)


def _blank(xlabel: str, ylabel: str) -> tuple[Chart, Axes]:
    chart = Chart((6.4, 3.4), layout="constrained")
    axes = chart.add_subplot(axisbelow=True)
    axes.set_xlabel(xlabel, **_as_typed())
    axes.set_ylabel(ylabel, **_as_typed())
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5], min_n_ticks=1))
    axes.grid(axis="y", color=_FAINT)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(_INK)
    axes.tick_params(which="both", colors=_INK, labelsize=9)
    return chart, axes


def _mark(axes: Axes, x: Array, height: int, marker: str, colour: str) -> None:
    """Markers on the bottom edge of the chart, or at height 1, on the top."""
    if x.size:
        edge = axes.get_xaxis_transform()
        axes.scatter(x, [height] * x.size, c=colour, marker=marker, transform=edge, clip_on=False)


def _legend(axes: Axes, **place: Any) -> None:
    # The labels go in afterwards, because a legend drops any that starts with an underscore.
    drawn = [*axes.patches, *axes.lines]
    if labelled := [x for x in drawn if not str(x.get_label()).startswith("_child")]:  # no label
        legend = axes.legend(labelled, [""] * len(labelled), edgecolor="none", **place)
        for text, artist in zip(legend.get_texts(), labelled):
            text.set(text=artist.get_label(), **_as_typed(9))


def _as_typed(size: int = 10) -> dict[str, Any]:
    """Text properties under which `$x$` is no formula, and 汉字 is no row of boxes."""
    return {"parse_math": False, "usetex": False, "family": _fonts(), "size": size, "color": _INK}


@functools.cache
def _fonts() -> list[str]:
    installed = set(get_font_names())
    return ["DejaVu Sans", *(name for name in _MORE_FONTS if name in installed)]


def _token(text: str) -> str:
    return "␣" * len(text) if not text.strip(" ") else visible(text)
