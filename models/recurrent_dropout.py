"""Recurrent dropout for any cell: the same units of h are hidden at every step.

The method is Gal and Ghahramani's (2016). h is the first part of the state. It is hidden from the
step's matrix products only, because a GRU also carries h on directly, where the mask's 1 / (1 − p)
would compound from step to step.
"""

from typing import Any

from minigrad import ops
from minigrad.loops.body import Step
from minigrad.loops.nesting import flatten, unflatten
from minigrad.loops.program import Instruction, Program, Spec
from minigrad.loops.recording import Recording
from minigrad.tensors import Tensor, Value


def with_mask(step: Step, mask: Tensor) -> Step:
    """If the step has no product with h, or cannot be recorded, it gets the masked h throughout."""

    def masked_step(state: Any, x: Value) -> Any:
        inputs, given = flatten((state, x))
        nestings = []

        def flat_step(*arguments: Tensor) -> list[Tensor]:
            results, nesting = flatten(step(*unflatten(arguments, given)))
            nestings.append(nesting)
            return results

        def masked() -> list[Tensor]:
            return [inputs[0] * mask, *inputs[1:]]

        recording = Recording([Spec(x.shape, x.dtype) for x in inputs], masked)
        results = recording.call(flat_step)
        if results is None:
            results = _run(recording.program(), [*inputs, *recording.constants.values()], mask)
        return unflatten(results, nestings[0])

    return masked_step


def _run(program: Program, inputs: list[Value], mask: Tensor) -> list[Value]:
    """Each value on the way from h gets a masked twin, and products take the twins."""
    twins = {program.inputs[0]: inputs[0] * mask}
    products = []

    def run(instruction: Instruction, operands: list[Value]) -> Value:
        if not twins.keys().isdisjoint(instruction.inputs):
            masked = instruction.run(*map(twins.get, instruction.inputs, operands))
            if instruction.op is ops.matmul:
                products.append(instruction)
                return masked
            twins.update(zip(instruction.outputs, masked))
        return None

    results = program(*inputs, rewriter=run)
    return results if products else program(twins[program.inputs[0]], *inputs[1:])
