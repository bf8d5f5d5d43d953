"""One scan's trip through its kernel, forward and back.

Time is cut into segments, each one native call. Usually there is one. A long run has several, so
that Ctrl-C gets its turn. With `checkpoint` there are about √T, and only their first states are
kept: backward runs each segment forward again, as it does when it is called a second time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigrad.compiler import workspace
from minigrad.compiler.plan import Plan
from minigrad.compiler.schedule import Schedule, schedule
from minigrad.loops.plain import Course, without_padding
from minigrad.modes import switched
from minigrad.tensors import NUMBERS, Array, Tensor, Value
from minigrad.walk import walk

SEGMENT_WORK = 10**10  # multiply-adds: a tenth of a second, or a few
STEP_OVERHEAD = 10**4  # what a step costs, however little it does


class Segment(NamedTuple):
    times: slice
    schedule: Schedule
    inputs: list[Array]


class Run:
    def __init__(
        self, plan: Plan, course: Course, wanted: tuple[bool, ...], checkpoint: bool
    ) -> None:
        self.plan, self.course, self.wanted, self.checkpoint = plan, course, wanted, checkpoint
        self.segments: list[Segment] = []
        self.saved: dict[int, Array] = {}  # by the segment's number

    def forward(self, values: Sequence[Value]) -> tuple[Array, ...]:
        """The final states and the ys."""
        plan, (_, _, steps, reverse, lengths) = self.plan, self.course
        picks = plan.picks
        arrays = plan.arrays(
            self._before(values) if picks is None else [values[i] for i in picks], steps
        )
        states, training = arrays[: plan.states], any(plan.wanted)
        ys = [self._sequence(spec.shape) for spec in plan.outputs[plan.states :]]

        for times in self._cuts():
            own = (
                None
                if lengths is None
                else (lengths - times.start).clip(0, times.stop - times.start)
            )
            if own is not None and not own.any():
                continue
            inputs = states + arrays[plan.states :]
            for i in plan.in_time:
                inputs[i] = inputs[i][times]
            order = schedule(times.stop - times.start, plan.batch, reverse, own, plan.kernel.cost)
            segment = Segment(times, order, inputs)
            states, saved = self._advance(segment, [y[times] for y in ys])
            if training and not self.checkpoint:
                self.saved[len(self.segments)] = saved
            else:
                workspace.give_back(saved)
            if training:
                self.segments.append(segment)

        if plan.mixed:
            return tuple(x.astype(spec.dtype) for x, spec in zip(states + ys, plan.outputs))
        return (*states, *ys)

    def backward(self, values: Sequence[Value], gs: Sequence[Array | None]) -> list[Array | None]:
        """The gradient of each of the scan's inputs, from those of its outputs."""
        plan, kernel, dtype = self.plan, self.plan.kernel, self.plan.dtype
        gradients: list[Array | None] = [None] * len(values)
        if not any(plan.wanted):
            return gradients
        backward = kernel.backward(tuple([i for i, g in enumerate(gs) if g is not None]))
        shapes, steps = plan.shapes, self.course.steps
        carried = [
            np.zeros(shapes[i], dtype)
            if i >= plan.states or gs[i] is None
            else self._dense(gs[i], shapes[i])
            for i in backward.carried
        ]
        g_ys = [self._dense(gs[i], (steps, *plan.outputs[i].shape)) for i in backward.given]
        found = {i: self._sequence(shapes[i]) for i in backward.sequences}

        for number in reversed(range(len(self.segments))):
            times, order, inputs = segment = self.segments[number]
            saved = self.saved.pop(number, None)
            if saved is None:
                count = times.stop - times.start
                ys = [np.empty((count, *y.shape), dtype) for y in plan.outputs[plan.states :]]
                _, saved = self._advance(segment, ys)
            earlier = [np.empty(shapes[i], dtype) for i in backward.carried]
            totals = [np.empty(shapes[i], dtype) for i in backward.totals]
            given = [*inputs, *carried, *[g[times] for g in g_ys]]
            made = [*earlier, *[found[i][times] for i in backward.sequences], *totals]
            kernel.run(backward.loop, order, saved, given + made)
            workspace.give_back(saved)
            carried = earlier
            for i, total in zip(backward.totals, totals):
                found[i] = np.add(found[i], total, out=total) if i in found else total

        if not self.segments:  # every length was 0
            found.update({i: np.zeros(shapes[i], dtype) for i in backward.totals})
        found.update(zip(backward.carried, carried))
        for i in plan.widened:
            if i in found:
                found[i] = plan.narrowed(i, found[i])
        if plan.picks is None:
            return self._back_through_before(found)
        for i, gradient in found.items():
            gradients[plan.picks[i]] = gradient
        return gradients

    def _advance(self, segment: Segment, ys: list[Array]) -> tuple[list[Array], Array]:
        """Run a segment forward into `ys`. Return its last states, and what it saved."""
        plan, kernel = self.plan, self.plan.kernel
        states = [np.empty(shape, plan.dtype) for shape in plan.shapes[: plan.states]]
        saved = workspace.take(
            segment.schedule.positions * kernel.saved_frame * plan.dtype.itemsize
        )
        kernel.run(kernel.forward, segment.schedule, saved, segment.inputs + states + ys)
        return states, saved

    def _cuts(self) -> list[slice]:
        steps = self.course.steps
        size = SEGMENT_WORK // (self.plan.batch * self.plan.kernel.cost.work + STEP_OVERHEAD) + 1
        if self.checkpoint:
            size = min(size, math.isqrt(steps) + 1)
        if size >= steps:
            return [slice(0, steps)]
        cuts = [slice(start, min(start + size, steps)) for start in range(0, steps, size)]
        return cuts[::-1] if self.course.reverse else cuts

    def _sequence(self, shape: tuple[int, ...]) -> Array:
        make = np.empty if self.course.lengths is None else np.zeros
        return make((self.course.steps, *shape), self.plan.dtype)

    def _dense(self, g: Value, shape: tuple[int, ...]) -> Array:
        if g.shape != shape:
            raise RuntimeError(f"an output of shape {shape} was given a gradient of {g.shape}")
        return np.asarray(g, self.plan.dtype, "C")

    def _before(self, values: Sequence[Value]) -> list[Value]:
        """Run what was moved out of the loop, in a small graph of its own."""
        course = self.course
        self.leaves = [
            x if type(x) in NUMBERS else Tensor(x, want) for x, want in zip(values, self.wanted)
        ]
        inputs = self.leaves.copy()
        for i in range(course.states, course.states + course.sequences):
            if inputs[i].dtype.kind != "f":  # padding may not be a valid index
                inputs[i] = without_padding(inputs[i], course.lengths)
        with switched("grad", True):
            self.hoisted = self.plan.before(*inputs)
        return [x.value if isinstance(x, Tensor) else x for x in self.hoisted]

    def _back_through_before(self, found: dict[int, Array]) -> list[Array | None]:
        seeds = [(self.hoisted[i], g) for i, g in found.items() if self.hoisted[i].requires_grad]
        reached = walk([(x, g.astype(x.dtype, copy=False)) for x, g in seeds])
        return [reached.get(x) if want else None for x, want in zip(self.leaves, self.wanted)]
