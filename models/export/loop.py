"""`scan`, as an ONNX Loop around a translated step."""

from __future__ import annotations

from minigrad.models.export.graph import Graph, Wire
from minigrad.models.export.step import Step
from minigrad.models.export.translations import flip, sliced, where


def scan(
    g: Graph, step: Step, start: list[Wire], xs: Wire, reverse: bool, lengths: Wire | None
) -> tuple[list[Wire], list[Wire]]:
    """The final state and the ys, where xs is (steps, batch, ...)."""
    steps, count = g.size(xs, 0), len(start)
    if lengths is not None:
        xs = _without_padding(g, xs, lengths)

    def body(i: Wire, *state: Wire) -> list[Wire]:
        time = g.op("Sub", g.op("Sub", steps, 1), i) if reverse else i
        results = step(*state, g.op("Gather", xs, time).shaped(*xs.shape[1:]))
        if lengths is None:
            return results
        live = g.op("Less", time, lengths, dtype=bool).shaped("batch")
        otherwise: list[Wire | int] = [*state, *[0] * len(results)]
        return [_rows_where(g, live, new, old) for new, old in zip(results, otherwise)]

    results, ys = g.loop(steps, start, body), []
    for y in results[count:]:
        # After no steps, a Loop does not know the batch size of its outputs.
        shape = g.ints(steps, step.batch, *map(int, y.shape[1:]))
        whole = g.op("Reshape", y, shape, allowzero=1)
        whole = flip(g, whole, (0,)) if reverse else whole
        ys.append(whole.shaped("steps", *y.shape))
    return results[:count], ys


def _without_padding(g: Graph, xs: Wire, lengths: Wire) -> Wire:
    """xs, with real data in place of the padding, as `scan` shows it to a step."""
    times = g.op("Unsqueeze", g.op("Range", 0, g.size(xs, 0), 1), [1])
    live = g.op("Less", times, lengths, dtype=bool).shaped("steps", "batch")
    xs = _rows_where(g, live, xs, 0)
    # Slices and the extra 0 keep this working with no steps, or no rows.
    longest = g.op("ArgMax", g.op("Concat", lengths, [0], axis=0), keepdims=0)
    real = sliced(g, sliced(g, xs, 0, 0, 1), 1, longest, g.op("Add", longest, 1))
    return _rows_where(g, live, xs, real)


def _rows_where(g: Graph, live: Wire, chosen: Wire, otherwise: Wire | int) -> Wire:
    new_axes = range(len(live.shape), len(chosen.shape))
    live = g.op("Unsqueeze", live, g.ints(*new_axes)) if new_axes else live
    return where(g, live, chosen, otherwise)
