"""Two ways to learn from a sequence that is too long for one backward pass.

Both are generators that run the layer only when asked for the next item, so each run sees the
weights as the last update left them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.loops.nesting import flatten, unflatten
from minigrad.models.module import check_sizes
from minigrad.models.recurrent import Recurrent
from minigrad.tensors import Tensor, Value, as_tensor


def detach(state: Any) -> Any:
    """A state of any arrangement, cut off from the steps that led to it."""
    parts, nesting = flatten(state)
    return unflatten([part.detach() for part in parts], nesting)


def truncated_bptt(
    layer: Recurrent, x: Value, window: int, state: Any = None
) -> Iterator[tuple[slice, Value]]:
    """Yield each run of `window` steps, as a slice, and the layer's outputs for it.

    The state flows on from one run to the next. Gradients stop between them.

    >>> [(steps.start, y.shape) for steps, y in truncated_bptt(mg.models.GRU(1, 4), [[0]] * 5, 3)]
    [(0, (3, 4)), (3, (2, 4))]
    """
    check_sizes(window=window)
    x, before_time = _with_time_axis(layer, x)
    for start in range(0, x.shape[len(before_time)], window):
        steps = slice(start, start + window)
        y, state = layer(x[*before_time, steps], state)
        state = detach(state)
        yield steps, y


def online_bptt(
    layer: Recurrent, x: Value, window: int | None = None, state: Any = None
) -> Iterator[tuple[int, Value]]:
    """Yield each t and the output at t, for an update from each L_t as it arrives.

    The last `window` steps are run again with the current weights, so that ∂L_t/∂W keeps their
    terms. With no window, all the steps are, which takes time quadratic in the length.

    >>> [(t, y.shape) for t, y in online_bptt(mg.models.RNN(1, 4), [[0]] * 3, window=2)]
    [(0, (4,)), (1, (4,)), (2, (4,))]
    """
    if window is not None:
        check_sizes(window=window)
    x, before_time = _with_time_axis(layer, x)
    start = 0
    for t in range(x.shape[len(before_time)]):
        if t - start == window:  # the oldest step leaves the window, and is folded into the state
            with mg.no_grad():
                _, state = layer(x[*before_time, start : start + 1], state)
            start += 1
        y, _ = layer(x[*before_time, start : t + 1], state)
        yield t, y[*before_time, -1]


def _with_time_axis(layer: Recurrent, x: Value) -> tuple[Tensor, tuple[slice, ...]]:
    """x as a tensor, and the index that skips the axes before its steps."""
    if layer.bidirectional:
        raise ValueError("a bidirectional layer needs the whole sequence; try checkpoint=True")
    x = as_tensor(x)
    return x, (np.s_[:],) if layer.batch_first and x.ndim == 3 else ()
