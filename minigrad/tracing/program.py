"""A traced function: a straight list of ops on numbered slots.

It holds shapes and dtypes but no values, so it is its own cache key. Calling it runs the ops again,
on arrays, tensors or tracers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from minigrad.graph import Op
from minigrad.tensors import NUMBERS, Shape, Tensor, Value

T = TypeVar("T")


class lazy(Generic[T]):
    """A property that is computed once. Python 3.11's takes a lock, which a fork could lose."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self.compute.__name__] = self.compute(instance)
        return value


class Spec(NamedTuple):
    """What is known of a slot. The dtype of a Python number is its type."""

    shape: Shape
    dtype: Any

    @staticmethod
    def of(x: Value) -> Spec:
        return Spec((), type(x)) if type(x) in NUMBERS else Spec(x.shape, x.dtype)

    @property
    def kind(self) -> str:
        """NumPy's letter for the dtype, or "-" for a Python number, which fits any."""
        return getattr(self.dtype, "kind", "-")

    def zeros(self) -> Value:
        """They take no memory."""
        if self.kind == "-":
            return self.dtype()
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)


class Instruction(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    settings: tuple[tuple[str, Any], ...] = ()

    def get(self, setting: str) -> Any:
        return dict(self.settings).get(setting)

    def run(self, *operands: Value, **changed: Any) -> tuple[Value, ...]:
        result = self.op(*operands, **dict(self.settings, **changed))
        return result if type(result) is tuple else (result,)


Rewriter = Callable[[Instruction, list[Value]], Value]


@dataclass(frozen=True)
class Program:
    """`specs` has an entry for each slot. What a function closed over comes last in `inputs`."""

    specs: tuple[Spec, ...]
    inputs: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    names: tuple[tuple[int, str], ...] = ()

    def evaluate(
        self, inputs: Sequence[Value], rewriter: Rewriter | None = None
    ) -> dict[int, Value]:
        """The value of every slot.

        A `rewriter` sees each instruction first, and may return results to stand in for its own.
        """
        values = dict(zip(self.inputs, inputs, strict=True))
        for instruction in self.instructions:
            operands = [values[slot] for slot in instruction.inputs]
            results = rewriter(instruction, operands) if rewriter else None
            if results is None:
                results = instruction.run(*operands)
            results = results if type(results) in (tuple, list) else (results,)
            values.update(zip(instruction.outputs, results))
        for slot, name in self.names:
            if isinstance(values.get(slot), Tensor):
                values[slot].named(name)
        return values

    def __call__(self, *inputs: Value, rewriter: Rewriter | None = None) -> list[Value]:
        values = self.evaluate(inputs, rewriter)
        return [values[slot] for slot in self.outputs]

    def specs_of(self, slots: Sequence[int]) -> list[Spec]:
        return [self.specs[slot] for slot in slots]

    @lazy
    def makers(self) -> dict[int, Instruction]:
        """For each slot but the inputs, the instruction that computes it."""
        return {slot: each for each in self.instructions for slot in each.outputs}

    @lazy
    def slots_read(self) -> set[int]:
        return set(self.outputs).union(*(each.inputs for each in self.instructions))

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        return hash((self.specs, self.inputs, self.instructions, self.outputs))

    def __str__(self) -> str:
        def listed(slots: Sequence[int]) -> str:
            return ", ".join(f"v{slot}" for slot in slots)

        lines = [f"given {listed(self.inputs)}"]
        for each in self.instructions:
            lines.append(f"{listed(each.outputs)} = {each.op.name}({listed(each.inputs)})")
            if scan := each.get("scan"):
                lines += [f"    {line}" for line in str(scan.step).splitlines()]
        return "\n".join([*lines, f"return {listed(self.outputs)}"])


class ScanSpec(NamedTuple):
    """A loop: the setting `scan` of a scan instruction. Its other settings are sizes.

    The step is (*states, *xs, *constants) -> (*states, *ys, *totals). The instruction takes and
    gives the same, with xs and ys stacked over `steps`, and totals summed over them. If `ragged`,
    it takes the rows' lengths last.

    With the setting `batch`, the step is for a single row. States, xs and ys then have an axis of
    rows, after any of time, and so have the constants and totals that are marked `by_row`.
    """

    step: Program
    states: int
    sequences: int
    totals: int = 0
    reverse: bool = False
    ragged: bool = False
    checkpoint: bool = False
    by_row: tuple[bool, ...] = ()  # for each constant, and then each total
    derivative: bool = False  # of another scan

    @property
    def constants(self) -> int:
        return len(self.step.inputs) - self.states - self.sequences

    def given(self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T], list[T]]:
        """The states, the xs, the constants, and the lengths if there are any."""
        a, b, c = self.states, self.states + self.sequences, len(self.step.inputs)
        return [*inputs[:a]], [*inputs[a:b]], [*inputs[b:c]], [*inputs[c:]]

    def made(self, outputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The states, the ys and the totals."""
        a, b = self.states, len(outputs) - self.totals
        return [*outputs[:a]], [*outputs[a:b]], [*outputs[b:]]
