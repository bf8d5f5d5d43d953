"""The plain Python loop, which is what a scan means."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from minigrad import ops
from minigrad.graph import Op, history, serials
from minigrad.modes import mode, switched
from minigrad.tensors import Array, Tensor, Value, as_tensor
from minigrad.tracing.axes import Axes
from minigrad.tracing.graphs import program_of
from minigrad.tracing.program import lazy

FlatStep = Callable[..., Sequence[Value]]  # (*states, *xs) -> (*new states, *ys)


@dataclass
class StepRecord:
    """One step as it ran. The nodes that it made have serials from `since` on."""

    time: int
    since: int
    carried: Sequence[Tensor]  # the same as `state`, but in the rows that have ended
    state: Sequence[Tensor]
    x: Sequence[Tensor]
    new_state: Sequence[Tensor] = ()
    y: Sequence[Tensor] = ()
    named: list[tuple[str, Tensor]] = field(default_factory=list)


# Passes a loop's results through unchanged. Its node tells figures and timelines of the loop.
loop_end = Op("loop", None, lambda *ys, **_: ys, joint=lambda gs, *_, **__: gs, passes_nan=True)


class PlainLoop:
    """`run` takes each step as `leave(step(*enter()))`. The first may have been taken already."""

    def __init__(
        self,
        state: Sequence[Tensor],
        xs: Sequence[Tensor],
        steps: int,
        reverse: bool = False,
        lengths: Value = None,
    ) -> None:
        self.first = self.state = state
        self.xs, self.steps, self.reverse, self._lengths = xs, steps, reverse, lengths
        self.records: list[StepRecord] = []
        self.ys: list[Sequence[Tensor]] = []
        self.since = next(serials)

    @property
    def time(self) -> int:
        done = len(self.ys)
        return self.steps - 1 - done if self.reverse else done

    @lazy
    def lengths(self) -> Array | None:
        return None if self._lengths is None else as_tensor(self._lengths).numpy()

    @lazy
    def slices(self) -> list[tuple[Tensor, ...]]:
        if self.lengths is None:
            return [*map(ops.unstack, self.xs)]
        return [ops.unstack(without_padding(x, self.lengths, self.reverse)) for x in self.xs]

    @lazy
    def rows_are_apart(self) -> bool:
        """Whether the first step kept each row to itself, as far as its nodes show."""
        first = self.records[0]
        given, made = [*first.state, *first.x], [*first.new_state, *first.y]
        nodes = [node for node in history(made, first.since) if node.op.kind is not None]
        step, _ = program_of(nodes, given, made)
        return Axes(step).follow([(slot, 0) for slot in step.inputs[: len(given)]]) is not None

    def enter(self) -> list[Tensor]:
        """The arguments of the next step."""
        x = [sequence[self.time] for sequence in self.slices]
        # Nodes of their own: one tensor may start several states, or pass through a step unchanged.
        state = self.state = [ops.identity(part) for part in self.state]
        if self.lengths is not None and self.records and self.time >= self.lengths.min():
            live = self.time < self.lengths
            state = restarted(live, state, self.first) if self.rows_are_apart else state
        self.record = StepRecord(self.time, next(serials), self.state, state, x)
        mode.named = self.record.named
        mode.probing = mode.grad and self.lengths is not None and not self.records
        return [*state, *x]

    def leave(self, results: Sequence[Tensor]) -> None:
        """Take in what the step returned."""
        count, mode.probing = len(self.state), False
        self.record.new_state, self.record.y = results[:count], results[count:]
        if mode.grad:
            self.records.append(self.record)
        if self.lengths is not None:
            results = only_live(self.time < self.lengths, results, self.state)
        self.state = results[:count]
        self.ys.append(results[count:])

    def run(self, step: FlatStep) -> Sequence[Tensor]:
        """The final states, then the outputs stacked in the order of time."""
        with switched("step", None), switched("named", None), switched("probing", False):
            while len(self.ys) < self.steps:
                mode.step = self.time
                self.leave(step(*self.enter()))
        in_order = self.ys[::-1] if self.reverse else self.ys
        results = [*self.state, *map(ops.stack, zip(*in_order))]
        facts = {"steps": self.steps, "reverse": self.reverse, "lengths": self.lengths}
        marks = {"since": self.since, "given": [*self.first, *self.xs], "records": self.records}
        return loop_end(*results, **facts, **marks) if results else ()


# What `lengths` mean. A finished row's results are dropped, but a NaN among them would still spoil
# the gradients, so the row is shown data on which the step has really run.


def without_padding(xs: Value, lengths: Value, reverse: bool) -> Value:
    """xs with the x that each row starts on in place of its padding, or else the longest row's."""
    if xs.ndim == 1:  # the random counter, which has no rows
        return xs
    first = ops.detach(xs)[(lengths - 1, ops.Each(len(lengths))) if reverse else 0]
    longest = first[ops.argmax(lengths)]
    is_safe = (ops.max(lengths) > 0) & (ops.abs(longest) < np.inf)  # one row's NaN stays its own
    real = _rows_where(lengths > 0, first, ops.where(is_safe, longest, np.zeros((), xs.dtype)))
    return _rows_where(np.arange(len(xs))[:, None] < lengths, xs, real)


def restarted(live: Value, states: Sequence[Value], first: Sequence[Value]) -> list[Value]:
    """The states, with the finished rows as they were at first."""
    return [_rows_where(live, now, ops.detach(then)) for now, then in zip(states, first)]


def only_live(live: Value, results: Sequence[Value], states: Sequence[Value]) -> list[Value]:
    """A step's results, in which a finished row keeps its state and outputs zeros."""
    otherwise = [*states, *(np.zeros((), y.dtype) for y in results[len(states) :])]
    return [_rows_where(live, new, old) for new, old in zip(results, otherwise)]


def _rows_where(live: Value, chosen: Value, otherwise: Value) -> Value:
    return ops.where(live[(..., *[None] * (chosen.ndim - live.ndim))], chosen, otherwise)
