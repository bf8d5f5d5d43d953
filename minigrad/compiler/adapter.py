"""Fits a scan to its kernel, where the kernel cannot take the scan's inputs as they are.

It runs what was hoisted out of the loop, repeats for each row what they all share, and casts the
results. That is done with ordinary ops in a small graph, so the walk brings the gradients back.
"""

from collections.abc import Sequence
from typing import Any

from minigrad import ops
from minigrad.backward import walk
from minigrad.compiler.integers import check_exact
from minigrad.compiler.passes.all_steps import on_all_steps
from minigrad.compiler.plan import Plan
from minigrad.compiler.run import Run
from minigrad.modes import switched
from minigrad.tensors import NUMBERS, Array, Tensor, Value
from minigrad.tracing.plain_loop import Course, without_padding


class Adapted:
    def __init__(self, inner: Run, plan: Plan, course: Course, wanted: Sequence[bool]) -> None:
        self.inner, self.plan, self.course, self.wanted = inner, plan, course, wanted

    def forward(self, inputs: Sequence[Value]) -> tuple[Array, ...]:
        plan = self.plan
        self.leaves = [
            x if type(x) in NUMBERS else wrap(x, want) for x, want in zip(inputs, self.wanted)
        ]
        with switched("grad", True):
            self.fitted = self._fit(self.leaves.copy())
        values = [x._value if isinstance(x, Tensor) else x for x in self.fitted]
        if plan.has_integers:
            check_exact(plan.step, values, self.course, plan.dtype)
        outputs = zip(self.inner.forward(values), plan.outputs)
        return tuple(y.astype(spec.dtype, copy=False) for y, spec in outputs)

    def backward(self, gs: Sequence[Array | None]) -> list[Any]:
        if not any(self.plan.wanted):
            return [None] * len(self.leaves)
        pairs = zip(self.fitted, self.inner.backward(gs))
        seeds = [(x, g) for x, g in pairs if g is not None and x.tracked]
        found = walk([(x, g.astype(x.dtype, copy=False)) for x, g in seeds])
        return [found.get(x) if want else None for x, want in zip(self.leaves, self.wanted)]

    def _fit(self, inputs: list[Value]) -> list[Value]:
        plan, course = self.plan, self.course
        read = {slot for each in plan.before.instructions for slot in each.inputs}
        for i in range(course.states, course.states + course.sequences):
            if inputs[i].dtype.kind != "f" or plan.before.inputs[i] in read:
                inputs[i] = without_padding(inputs[i], course.lengths)  # it may be no valid index
        fitted = on_all_steps(plan.before, plan.slots_in_time, inputs)
        shapes, _ = plan.shapes(course.steps)
        for i in plan.widened:
            one_row = fitted[i][:, None] if i in plan.in_time else fitted[i]
            fitted[i] = ops.broadcast_to(one_row, shapes[i])
        return fitted
