"""From a recorded step to its kernel: the early passes, and what does not fit the kernel's form.

A kernel computes in one dtype, on dense arrays with an entry for every row. The plan converts the
scan's inputs to that, and the gradients back.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.compiler.kernel import Kernel
from minigrad.compiler.native import target
from minigrad.compiler.passes.expand import WRITTEN_IN_OPS
from minigrad.compiler.passes.hoist import hoist
from minigrad.compiler.passes.lower import FOLDS
from minigrad.compiler.passes.rewriting import ELEMENTWISE, VIEWS, NoNativeForm, slots_read
from minigrad.compiler.passes.rows import Role, one_row
from minigrad.loops.program import Program
from minigrad.tensors import Array, Value

_MOVES = {*VIEWS, ops.joining, ops.stacking, ops.where, ops.identity, ops.detach}
_TESTS = {ops.less, ops.less_equal, ops.equal, ops.not_equal, ops.both, ops.either, ops.invert}
_ON_BOOLEANS = {*_MOVES, *_TESTS, ops.cast, ops.multiply}
_KNOWN = {*_MOVES, *ELEMENTWISE, *FOLDS, *WRITTEN_IN_OPS, ops.matmul, ops.accumulating}

# Code is cached by the one-row step, which is the same for every batch size.
kernel_for = functools.lru_cache(maxsize=128)(Kernel)


class Plan:
    def __init__(
        self, program: Program, states: int, wanted: tuple[bool, ...], ragged: bool
    ) -> None:
        if not target.available():
            raise NoNativeForm("llvmlite is not installed")
        self.before, step, self.sequences = hoist(program, states)
        self.states, self.dtype = states, _check(step)
        row = one_row(step, states, ragged, self.dtype)
        if ragged and row.batch is None:
            raise NoNativeForm("it mixes rows that have different lengths")
        self.batch = row.batch or 1

        self.inputs = [step.specs[slot] for slot in step.inputs]
        self.outputs = [step.specs[slot] for slot in step.outputs]
        self.picks = None
        if not self.before.instructions:
            self.picks = [program.inputs.index(slot) for slot in step.inputs]
        self.wanted = self._follow(wanted)
        self.kernel = kernel_for(
            row.step, row.roles, self.wanted, target.Vectors(target.host(), self.dtype)
        )

        # The shape of each of the kernel's inputs, less the axis of time.
        self.shapes = [spec.shape for spec in self.inputs]
        self.widened = []
        for i, (role, batched) in enumerate(zip(row.roles, row.batched)):
            if row.batch is not None and role is not Role.SHARED:
                self.shapes[i] = (row.batch, *self.shapes[i][batched:])
                if self.shapes[i] != self.inputs[i].shape:
                    self.widened.append(i)
        self.integers = [
            i for i, s in enumerate(self.inputs) if getattr(s.dtype, "kind", "f") in "iu"
        ]
        self.in_time = range(states, states + self.sequences)
        self.mixed = any(spec.dtype != self.dtype for spec in self.outputs)

    def _follow(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        """Which of the step's inputs need gradients, given which of the scan's do."""
        before = self.before
        needs = {slot for slot, want in zip(before.inputs, wanted) if want}
        if needs:  # gradients pass through the states, whether or not the first ones want them
            needs.update(before.arguments[: self.states])
        for instruction in before.instructions:
            if instruction.op.differentiable and not needs.isdisjoint(instruction.inputs):
                needs.update(instruction.outputs)
        specs = zip(before.outputs, self.inputs)
        return tuple(slot in needs and np.dtype(spec.dtype).kind == "f" for slot, spec in specs)

    def arrays(self, values: Sequence[Value], steps: int) -> list[Array]:
        """The step's inputs as native code reads them. Nothing else is ever passed to it."""
        for i in self.integers:
            limit = 2 ** (np.finfo(self.dtype).nmant + 1)
            if not -limit < int(values[i].min()) <= int(values[i].max()) < limit:
                raise NoNativeForm(f"it uses integers too large for {self.dtype}")
        dtype = self.dtype
        arrays = [np.asarray(x, dtype, "C") for x in values]
        shapes = self.shapes.copy()
        for i in self.in_time:
            shapes[i] = (steps, *shapes[i])
        for i in self.widened:
            narrow = arrays[i][:, None] if i in self.in_time else arrays[i]
            arrays[i] = np.broadcast_to(narrow, shapes[i]).copy()
        if [array.shape for array in arrays] != shapes:
            raise RuntimeError(
                f"a step was recorded for shapes {shapes} and given {[a.shape for a in arrays]}"
            )
        return arrays

    def narrowed(self, i: int, gradient: Array) -> Any:
        """The gradient of a widened input."""
        if i in self.in_time:
            return gradient.sum(axis=1)
        return gradient.sum(axis=0, keepdims=True)


def _check(step: Program) -> np.dtype[Any]:
    """The dtype to compute in, if every op has a native form.

    Booleans and integers are held as floats, which is exact while they are only moved and compared.
    """
    for op, inputs, outputs, _ in step.instructions:
        dtype = step.specs[outputs[0]].dtype
        if op is ops.indexing and len(inputs) > 1:
            raise NoNativeForm("indexing with an array has no native form, unless it is table[x]")
        if op not in _KNOWN:
            raise NoNativeForm(f"{op.name} has no native form")
        if dtype.kind != "f" and op not in (_ON_BOOLEANS if dtype.kind == "b" else _MOVES):
            raise NoNativeForm(f"{op.name} has no native form for {dtype}")

    specs = [step.specs[slot] for slot in {*slots_read(step), *step.inputs}]
    if any(0 in spec.shape for spec in specs):
        raise NoNativeForm("it has an empty tensor")
    floats = {s.dtype for s in specs if getattr(s.dtype, "kind", None) == "f"}
    for dtype in floats - {np.dtype("f4"), np.dtype("f8")}:
        raise NoNativeForm(f"{dtype} has no native form")
    return np.dtype("f4" if floats == {np.dtype("f4")} else "f8")
