"""Fits a scan to its kernel, where the kernel cannot take the scan's inputs as they are.

It runs what was hoisted out of the loop, repeats for each row what they all share, and casts the
results. That is done with ordinary ops in a small graph, so the walk brings the gradients back.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.compiler.passes.rewriting import NoNativeForm
from minigrad.compiler.plan import Plan
from minigrad.compiler.run import Run
from minigrad.loops.plain import Course, without_padding
from minigrad.modes import switched
from minigrad.tensors import NUMBERS, Array, Tensor, Value
from minigrad.walk import walk


class Adapted:
    def __init__(self, inner: Run, plan: Plan, course: Course, wanted: Sequence[bool]) -> None:
        self.inner, self.plan, self.course, self.wanted = inner, plan, course, wanted

    def forward(self, inputs: Sequence[Value]) -> tuple[Array, ...]:
        plan = self.plan
        self.leaves = [
            x if type(x) in NUMBERS else Tensor(x, want) for x, want in zip(inputs, self.wanted)
        ]
        with switched("grad", True):
            self.fitted = self._fit(self.leaves.copy())
        values = [x.value if isinstance(x, Tensor) else x for x in self.fitted]
        limit = 2 ** (np.finfo(plan.dtype).nmant + 1)
        for i in plan.integers:
            if not -limit < int(values[i].min()) <= int(values[i].max()) < limit:
                raise NoNativeForm(f"it uses integers too large for {plan.dtype}")
        outputs = zip(self.inner.forward(values), plan.outputs)
        return tuple(y.astype(spec.dtype, copy=False) for y, spec in outputs)

    def backward(self, gs: Sequence[Array | None]) -> list[Any]:
        if not any(self.plan.wanted):
            return [None] * len(self.leaves)
        pairs = zip(self.fitted, self.inner.backward(gs))
        found = walk(
            [(x, g.astype(x.dtype, copy=False)) for x, g in pairs if g is not None and x.tracked]
        )
        return [found.get(x) if want else None for x, want in zip(self.leaves, self.wanted)]

    def _fit(self, inputs: list[Value]) -> list[Value]:
        plan, course = self.plan, self.course
        for i in range(course.states, course.states + course.sequences):
            if inputs[i].dtype.kind != "f":  # padding may not be a valid index
                inputs[i] = without_padding(inputs[i], course.lengths)
        fitted = plan.before(*inputs)
        shapes, _ = plan.shapes(course.steps)
        for i in plan.widened:
            fitted[i] = ops.broadcast_to(
                fitted[i][:, None] if i in plan.in_time else fitted[i], shapes[i]
            )
        return fitted
