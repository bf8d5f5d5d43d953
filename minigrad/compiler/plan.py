"""From a recorded step to its kernel: the early passes, and the check that it can be compiled."""

from __future__ import annotations

import functools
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
from minigrad.loops.program import Program, Spec
from minigrad.tensors import Shape

_MOVES = {*VIEWS, ops.joining, ops.stacking, ops.where, ops.identity, ops.detach}
_TESTS = {ops.less, ops.less_equal, ops.equal, ops.not_equal, ops.both, ops.either, ops.invert}
_ON_BOOLEANS = {*_MOVES, *_TESTS, ops.cast, ops.multiply}
_KNOWN = {*_MOVES, *ELEMENTWISE, *FOLDS, *WRITTEN_IN_OPS, ops.matmul, ops.accumulating}

# Code is cached by the one-row step, which is the same for every batch size.
kernel_for = functools.lru_cache(maxsize=128)(Kernel)


class Plan:
    """A kernel computes in one dtype, on dense arrays with an entry for every row. The plan says
    how the scan's inputs become those: `direct`ly, or through an adapter."""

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

        self.inputs = [step.specs[slot] for slot in step.inputs]
        self.outputs = [step.specs[slot] for slot in step.outputs]
        self.wanted = self._follow(wanted)
        vectors = target.Vectors(target.host(), self.dtype)
        self.kernel = kernel_for(row.step, row.roles, self.wanted, vectors)
        self.batch, self.in_time = row.batch or 1, range(states, states + self.sequences)

        self._shapes = [
            spec.shape
            if row.batch is None or role is Role.SHARED
            else (row.batch, *spec.shape[own:])
            for spec, role, own in zip(self.inputs, row.roles, row.batched)
        ]
        self.widened = [i for i, spec in enumerate(self.inputs) if spec.shape != self._shapes[i]]
        self.integers = [i for i, spec in enumerate(self.inputs) if _kind(spec) in "iu"]
        self.direct = (
            step.inputs == program.inputs
            and not (self.widened or self.integers)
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
        return tuple(slot in needs and _kind(spec) == "f" for slot, spec in specs)


def _kind(spec: Spec) -> str:
    """NumPy's letter for the dtype, or "-" for a Python number, which fits any."""
    return getattr(spec.dtype, "kind", "-")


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
    floats = {s.dtype for s in specs if _kind(s) == "f"}
    for dtype in floats - {np.dtype("f4"), np.dtype("f8")}:
        raise NoNativeForm(f"{dtype} has no native form")
    return np.dtype("f4" if floats == {np.dtype("f4")} else "f8")
