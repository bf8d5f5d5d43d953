"""From a recorded step to its kernel: the early passes, and the check that it can be compiled."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.compiler.integers import ARITHMETIC
from minigrad.compiler.kernel import Kernel
from minigrad.compiler.native import target
from minigrad.compiler.passes.expand import WRITTEN_IN_OPS
from minigrad.compiler.passes.hoist import hoist
from minigrad.compiler.passes.lower import FOLDS
from minigrad.compiler.passes.rows import Role, one_row
from minigrad.tensors import Shape
from minigrad.tracing.program import Program
from minigrad.tracing.rewriting import ELEMENTWISE, VIEWS, CannotCompile, slots_read

_MOVES = {*VIEWS, ops.concat_op, ops.stack_op, ops.where, ops.identity, ops.detach}
_TESTS = {
    ops.less,
    ops.less_equal,
    ops.equal,
    ops.not_equal,
    ops.bitwise_and,
    ops.bitwise_or,
    ops.invert,
}
# By NumPy's letter for the result's dtype.
_ALLOWED = {
    "f": {*_MOVES, *ELEMENTWISE, *FOLDS, *WRITTEN_IN_OPS, ops.matmul, ops.cumsum_op},
    "b": {*_MOVES, *_TESTS, ops.astype_op, ops.multiply},
    "i": {*_MOVES, *ARITHMETIC, ops.astype_op},
    "u": _MOVES,
}

# Code is cached by the one-row step, which is the same for every batch size.
kernel_for = functools.lru_cache(maxsize=128)(Kernel)


class Plan:
    """A kernel computes in one dtype, on dense arrays with an entry for every row. The plan says
    how the scan's inputs become those: `direct`ly, or through an adapter."""

    def __init__(
        self, program: Program, states: int, wanted: tuple[bool, ...], ragged: bool
    ) -> None:
        if not target.available():
            raise CannotCompile("llvmlite is not installed")
        self.before, step, self.slots_in_time = hoist(program, states)
        self.step, self.dtype = step, _check(step)
        self.states, self.sequences = states, len(step.arguments) - states
        row = one_row(step, states, ragged, self.dtype)
        if ragged and row.batch is None:
            raise CannotCompile("it mixes rows that have different lengths")

        self.inputs = [step.specs[slot] for slot in step.inputs]
        self.outputs = [step.specs[slot] for slot in step.outputs]
        self.wanted = self._follow(wanted)
        vectors = target.Vectors(target.host(), self.dtype)
        self.kernel = kernel_for(row.step, row.roles, self.wanted, vectors)
        self.batch, self.in_time = row.batch or 1, range(states, states + self.sequences)

        self._shapes = [spec.shape for spec in self.inputs]
        for i, role in enumerate(row.roles):
            if row.batch is not None and role is not Role.SHARED:  # it may have one row, or none
                each_row = self._shapes[i][1:] if row.batched[i] else self._shapes[i]
                self._shapes[i] = (row.batch, *each_row)
        self.widened = [i for i, spec in enumerate(self.inputs) if spec.shape != self._shapes[i]]
        self.has_integers = any(step.specs[slot].kind in "iu" for slot in _slots(step))
        self.direct = (
            step.inputs == program.inputs
            and not (self.widened or self.has_integers)
            and all(spec.dtype == self.dtype for spec in self.outputs)
            and any(self.wanted) == any(wanted)
        )
        self._remembered: tuple[int, tuple[list[Shape], list[Shape]]] = -1, ([], [])

    def shapes(self, steps: int) -> tuple[list[Shape], list[Shape]]:
        """Of the kernel's inputs, and of its outputs."""
        last_steps, shapes = self._remembered
        if steps != last_steps:
            inputs = [(steps, *s) if i in self.in_time else s for i, s in enumerate(self._shapes)]
            outputs = [(steps,) * (i >= self.states) + y.shape for i, y in enumerate(self.outputs)]
            self._remembered = steps, (shapes := (inputs, outputs))
        return shapes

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
        return tuple(slot in needs and spec.kind == "f" for slot, spec in specs)


def _slots(step: Program) -> set[int]:
    return {*slots_read(step), *step.inputs}


def _check(step: Program) -> np.dtype[Any]:
    """The dtype to compute in, if every op has a native form.

    Booleans and integers are held as floats, and integers.py sees to it that this is exact.
    """
    for op, inputs, outputs, _ in step.instructions:
        result = step.specs[outputs[0]]
        if op is ops.index_op and len(inputs) > 1:
            raise CannotCompile(
                "indexing with an array has no native form if it involves the state"
            )
        if op not in _ALLOWED["f"]:
            raise CannotCompile(f"{op.name} has no native form")
        rounds = op is ops.astype_op and result.kind == "i" and step.specs[inputs[0]].kind == "f"
        if rounds or op not in _ALLOWED[result.kind]:
            raise CannotCompile(f"{op.name} has no native form for {result.dtype}")

    specs = [step.specs[slot] for slot in _slots(step)]
    if any(0 in spec.shape for spec in specs):
        raise CannotCompile("it has an empty tensor")
    floats = {s.dtype for s in specs if s.kind == "f"}
    for dtype in floats - {np.dtype("f4"), np.dtype("f8")}:
        raise CannotCompile(f"{dtype} has no native form")
    return np.dtype("f4" if floats == {np.dtype("f4")} else "f8")
