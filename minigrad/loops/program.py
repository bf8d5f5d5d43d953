"""A recorded function: a straight list of ops on numbered slots.

It holds shapes and dtypes but no values, so it is its own cache key. Calling it runs the ops again,
on arrays or on tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from minigrad.graph import Op
from minigrad.tensors import Shape, Tensor, Value


class Spec(NamedTuple):
    """What is known of a slot. The dtype of a Python number is its type."""

    shape: Shape
    dtype: Any

    @property
    def kind(self) -> str:
        """NumPy's letter for the dtype, or "-" for a Python number, which fits any."""
        return getattr(self.dtype, "kind", "-")


class Instruction(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    settings: tuple[tuple[str, Any], ...]

    def run(self, *operands: Value) -> tuple[Value, ...]:
        result = self.op(*operands, **dict(self.settings))
        return result if type(result) is tuple else (result,)


Rewriter = Callable[[Instruction, list[Value]], Value]


@dataclass(frozen=True)
class Program:
    """`specs` has an entry for each slot. `constants` are the slots of what was closed over."""

    specs: tuple[Spec, ...]
    arguments: tuple[int, ...]
    constants: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    names: tuple[tuple[int, str], ...] = ()

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.arguments + self.constants

    def evaluate(
        self, inputs: Sequence[Value], rewriter: Rewriter | None = None
    ) -> dict[int, Value]:
        """The value of every slot, given the arguments and then the constants.

        A `rewriter` sees each instruction first, and may return results to stand in for its own.
        """
        values = dict(zip(self.inputs, inputs, strict=True))
        for instruction in self.instructions:
            operands = [values[slot] for slot in instruction.inputs]
            results = rewriter(instruction, operands) if rewriter else None
            if results is None:
                results = instruction.run(*operands)
            results = results if type(results) is tuple else (results,)
            values.update(zip(instruction.outputs, results))
        for slot, name in self.names:
            if isinstance(values[slot], Tensor):
                values[slot].named(name)
        return values

    def __call__(self, *inputs: Value, rewriter: Rewriter | None = None) -> list[Value]:
        values = self.evaluate(inputs, rewriter)
        return [values[slot] for slot in self.outputs]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.specs, self.instructions, self.outputs))

    def __str__(self) -> str:
        def listed(slots: Sequence[int]) -> str:
            return ", ".join(f"v{slot}" for slot in slots)

        lines = [
            f"{listed(i.outputs)} = {i.op.name}({listed(i.inputs)})" for i in self.instructions
        ]
        return "\n".join([f"given {listed(self.inputs)}", *lines, f"return {listed(self.outputs)}"])
