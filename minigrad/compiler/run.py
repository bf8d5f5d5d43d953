"""One scan's trip through its kernel, forward and back.

Usually that is one native call each way. A long run is cut into segments, so that Ctrl-C gets its
turn. With `checkpoint` there are about √T of them, which keep only their first states: backward
runs each forward again, as it does when it is called a second time.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from itertools import repeat
from typing import Any, Protocol

import numpy as np

from minigrad.compiler import workspace
from minigrad.compiler.plan import Plan
from minigrad.compiler.schedule import schedule
from minigrad.tensors import Array, Shape, Value
from minigrad.tracing.plain_loop import Course

SEGMENT_WORK = 10**10  # multiply-adds: a tenth of a second, or a few
STEP_OVERHEAD = 10**4  # what a step costs, however little it does

_shape = operator.attrgetter("shape")


class Run(Protocol):
    def forward(self, inputs: Sequence[Value]) -> tuple[Array, ...]:
        """The final states and the ys."""

    def backward(self, gs: Sequence[Array | None]) -> list[Any]:
        """The gradient of each input, or None, from those of the outputs."""


def start(plan: Plan, course: Course, checkpoint: bool) -> Run:
    """A run that takes the inputs of the plan's kernel."""
    size = SEGMENT_WORK // (plan.batch * plan.kernel.cost.work + STEP_OVERHEAD) + 1
    if checkpoint:
        size = min(size, math.isqrt(course.steps) + 1)
    if size < course.steps:
        return Segmented(plan, course, size, checkpoint)
    return Segment(plan, course, keep=not checkpoint)


class Segment:
    """Steps that are one native call. All that it passes on is checked here, or made here."""

    def __init__(self, plan: Plan, course: Course, keep: bool) -> None:
        self.plan, self.keep = plan, keep and any(plan.wanted)
        self.input_shapes, self.output_shapes = plan.shapes(course.steps)
        self.schedule = schedule(course, plan.batch, plan.kernel.cost)
        self.allocate: Any = np.empty if course.lengths is None else np.zeros
        self.saved: list[Array] = []  # popped, so that two threads cannot both hand it back

    def forward(self, inputs: Sequence[Value]) -> tuple[Array, ...]:
        self.inputs = self._checked(inputs, self.input_shapes)
        outputs, saved = self._advance()
        if self.keep:
            self.saved.append(saved)
        else:
            workspace.give_back(saved)
        return outputs

    def backward(self, gs: Sequence[Array | None]) -> list[Any]:
        kernel, dtype, shapes = self.plan.kernel, self.plan.dtype, self.input_shapes
        backward = kernel.backward(tuple(map(operator.is_not, gs, repeat(None))))
        given, given_shapes = [], []
        for i in backward.carried:
            none_yet = i >= kernel.states or gs[i] is None
            given.append(np.zeros(shapes[i], dtype) if none_yet else gs[i])
            given_shapes.append(shapes[i])
        given += map(gs.__getitem__, backward.ys)
        given_shapes += map(self.output_shapes.__getitem__, backward.ys)
        made = [*map(self.allocate, map(shapes.__getitem__, backward.results), repeat(dtype))]

        try:
            saved = self.saved.pop()
        except IndexError:
            _, saved = self._advance()
        arrays = self.inputs + self._checked(given, given_shapes) + made
        kernel.run(backward.loop, self.schedule, saved, arrays)
        workspace.give_back(saved)

        gradients: list[Any] = [None] * len(shapes)
        for i, g in zip(backward.results, made):  # a weight has a result for each of its uses
            gradients[i] = g if gradients[i] is None else gradients[i] + g
        return gradients

    def _advance(self) -> tuple[tuple[Array, ...], Array]:
        kernel, dtype = self.plan.kernel, self.plan.dtype
        outputs = tuple(map(self.allocate, self.output_shapes, repeat(dtype)))
        saved = workspace.take(self.schedule.positions * kernel.saved_frame * dtype.itemsize)
        kernel.run(kernel.forward, self.schedule, saved, [*self.inputs, *outputs])
        return outputs, saved

    def _checked(self, values: Sequence[Value], shapes: list[Shape]) -> list[Array]:
        dense: Any = np.asarray
        arrays = [*map(dense, values, repeat(self.plan.dtype), repeat("C"))]
        if [*map(_shape, arrays)] != shapes:
            raise RuntimeError(f"native code for {shapes} was given {[*map(_shape, arrays)]}")
        return arrays


class Segmented:
    """Segments of `size` steps, one after another."""

    def __init__(self, plan: Plan, course: Course, size: int, checkpoint: bool) -> None:
        self.plan, self.course, self.checkpoint = plan, course, checkpoint
        cuts = [slice(at, min(at + size, course.steps)) for at in range(0, course.steps, size)]
        self.cuts = cuts[::-1] if course.reverse else cuts
        self.segments: list[Segment] = []

    def forward(self, inputs: Sequence[Value]) -> tuple[Array, ...]:
        plan, course, count = self.plan, self.course, self.plan.states
        states, rest = inputs[:count], inputs[count:]
        ys = [np.empty(shape, plan.dtype) for shape in plan.shapes(course.steps)[1][count:]]
        for times in self.cuts:
            steps, lengths = times.stop - times.start, course.lengths
            lengths = None if lengths is None else (lengths - times.start).clip(0, steps)
            stretch = course._replace(steps=steps, lengths=lengths)
            segment = Segment(plan, stretch, keep=not self.checkpoint)
            xs = [x[times] for x in rest[: plan.sequences]]
            outputs = segment.forward([*states, *xs, *rest[plan.sequences :]])
            states = outputs[:count]
            for y, part in zip(ys, outputs[count:]):
                y[times] = part
            if any(plan.wanted):
                self.segments.append(segment)
        return (*states, *ys)

    def backward(self, gs: Sequence[Array | None]) -> list[Any]:
        plan, count = self.plan, self.plan.states
        shapes, _ = plan.shapes(self.course.steps)
        totals: list[Any] = [*gs[:count], *[None] * (len(shapes) - count)]
        for times, segment in zip(self.cuts[::-1], self.segments[::-1]):
            g_ys = [None if g is None else g[times] for g in gs[count:]]
            for i, g in enumerate(segment.backward(totals[:count] + g_ys)):
                if g is not None and i in plan.in_time:
                    if totals[i] is None:
                        totals[i] = np.zeros(shapes[i], plan.dtype)
                    totals[i][times] = g
                elif i < count or totals[i] is None:
                    totals[i] = g
                elif g is not None:
                    totals[i] += g
        return totals
