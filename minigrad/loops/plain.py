"""The plain Python loop, which is what `scan` means."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from minigrad import ops
from minigrad.graph import Op, serials
from minigrad.modes import mode, switched
from minigrad.tensors import Array, Tensor, Value

FlatStep = Callable[..., Sequence[Value]]  # (*states, *xs) -> (*new states, *ys)


class Course(NamedTuple):
    """Which steps a scan takes, and in what order."""

    states: int
    sequences: int
    steps: int
    reverse: bool = False
    lengths: Array | None = None


@dataclass
class Moment:
    """One step as it ran. The nodes that it made have serials from `since` on."""

    time: int
    since: int
    state: Sequence[Tensor]
    x: Sequence[Tensor]
    new_state: Sequence[Tensor] = ()
    y: Sequence[Tensor] = ()
    named: list[tuple[str, Tensor]] = field(default_factory=list)


# Passes a loop's results through unchanged. Its node tells figures and timelines of the loop.
looped = Op(
    "scan",
    lambda *results, course, moments: results,
    joint=lambda gs, ys, *results, course, moments: gs,
)


class PlainLoop:
    """`run` takes each step as `leave(step(*enter()))`. The first may have been taken already."""

    def __init__(self, state: Sequence[Tensor], xs: Sequence[Tensor], course: Course) -> None:
        self.state, self.xs, self.course = state, xs, course
        self.moments: list[Moment] = []
        self.ys: list[Sequence[Tensor]] = []

    @property
    def time(self) -> int:
        done = len(self.ys)
        return self.course.steps - 1 - done if self.course.reverse else done

    @cached_property
    def slices(self) -> list[tuple[Tensor, ...]]:
        return [ops.unstack(without_padding(x, self.course.lengths)) for x in self.xs]

    def enter(self) -> list[Tensor]:
        """The arguments of the next step."""
        x = [sequence[self.time] for sequence in self.slices]
        # Nodes of their own: one tensor may start several states, or pass through a step unchanged.
        self.state = [ops.identity(part) for part in self.state]
        self.moment = Moment(self.time, next(serials), self.state, x)
        mode.named = self.moment.named
        return [*self.state, *x]

    def leave(self, results: Sequence[Tensor]) -> None:
        """Take in what the step returned."""
        state, y = results[: self.course.states], results[self.course.states :]
        self.moment.new_state, self.moment.y = state, y
        if mode.grad:
            self.moments.append(self.moment)
        if self.course.lengths is not None:
            live = self.time < self.course.lengths
            state = [_rows_where(live, new, old) for new, old in zip(state, self.state)]
            y = [_rows_where(live, part, np.zeros((), part.dtype)) for part in y]
        self.state = state
        self.ys.append(y)

    def run(self, step: FlatStep) -> Sequence[Tensor]:
        """The final states, then the outputs stacked in the order of time."""
        with switched("step", None), switched("named", None):
            while len(self.ys) < self.course.steps:
                mode.step = self.time
                self.leave(step(*self.enter()))
        in_order = self.ys[::-1] if self.course.reverse else self.ys
        results = [*self.state, *map(ops.stack, zip(*in_order))]
        return looped(*results, course=self.course, moments=self.moments) if results else ()


def without_padding(xs: Value, lengths: Array | None) -> Value:
    """xs, with real data in place of the padding.

    The padding's results are dropped, but a NaN made from it would still spoil the gradients.
    """
    if lengths is None:
        return xs
    live = np.arange(len(xs))[:, None] < lengths
    real = ops.detach(xs)[0, int(lengths.argmax())] if live.any() else np.zeros((), xs.dtype)
    return _rows_where(live, xs, real)


def _rows_where(live: Array, chosen: Value, otherwise: Value) -> Value:
    return ops.where(live.reshape(live.shape + (1,) * (chosen.ndim - live.ndim)), chosen, otherwise)
