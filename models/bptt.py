"""Two ways to learn from a sequence that is too long for one backward pass.

Both are generators that run the layer only when asked for the next item, so each run sees the
weights as the last update left them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.loops.nesting import flatten, unflatten
from minigrad.models.module import check_sizes
from minigrad.models.recurrent import Recurrent, is_several
from minigrad.tensors import Value, as_tensor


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
    part, length, _ = _in_time(layer, x)
    for start in range(0, length, window):
        steps = slice(start, start + window)
        y, state = layer(part(steps), state)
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
    part, length, before_time = _in_time(layer, x)
    start = 0
    for t in range(length):
        if t - start == window:  # the oldest step leaves the window, and is folded into the state
            with mg.no_grad():
                _, state = layer(part(slice(start, start + 1)), state)
            start += 1
        y, _ = layer(part(slice(start, t + 1)), state)
        yield t, y[*before_time, -1]


def _in_time(layer: Recurrent, x: Value) -> tuple[Callable[[slice], Value], int, tuple[slice, ...]]:
    """A function that gives some steps of x, how many it has, and the index of the axes before."""
    if layer.bidirectional:
        raise ValueError("a bidirectional layer needs the whole sequence; try checkpoint=True")
    xs, nesting = flatten(x if is_several(x) else as_tensor(x))
    before = (np.s_[:],) if layer.batch_first and xs[0].ndim == 3 else ()

    def part(steps: slice) -> Value:
        return unflatten([each[*before, steps] for each in xs], nesting)

    return part, xs[0].shape[len(before)], before
