"""Recurrent dropout for any cell: the same units of h are hidden at every step.

The method is Gal and Ghahramani's (2016). h is the first part of the state. It is hidden from the
step's matrix products only, because a GRU also carries h on directly, where the mask's 1 / (1 − p)
would compound from step to step.
"""

from typing import Any

from minigrad.graph import Kind
from minigrad.loops.body import Step
from minigrad.loops.nesting import flatten, unflatten
from minigrad.tensors import Tensor, Value
from minigrad.tracing.program import Instruction, Program, Spec
from minigrad.tracing.tracer import Trace


def with_mask(step: Step, mask: Tensor) -> Step:
    """The step, with h times the mask wherever it goes into a product."""

    def masked_step(state: Any, x: Value) -> Any:
        inputs, given = flatten((state, x))
        nestings = []

        def flat_step(*arguments: Tensor) -> list[Tensor]:
            results, nesting = flatten(step(*unflatten(arguments, given)))
            nestings.append(nesting)
            return results

        trace = Trace([*map(Spec.of, inputs)], lambda: inputs)
        if trace.call(flat_step) is not None:
            raise ValueError(
                f"recurrent_dropout has to find the step's products, and cannot, because "
                f"{trace.obstacle}; change that, or multiply h by a mask in the step yourself"
            )
        results = _run(trace.program(), [*inputs, *trace.constants.values()], mask)
        return unflatten(results, nestings[0])

    return masked_step


def _run(program: Program, inputs: list[Value], mask: Tensor) -> list[Value]:
    """Each value on the way from h gets a masked twin, and products take the twins."""
    twins = {program.inputs[0]: inputs[0] * mask}
    products = []

    def run(instruction: Instruction, operands: list[Value]) -> Value:
        if not twins.keys().isdisjoint(instruction.inputs):
            masked = instruction.run(*map(twins.get, instruction.inputs, operands))
            if instruction.op.kind is Kind.CONTRACTION:
                products.append(instruction)
                return masked
            twins.update(zip(instruction.outputs, masked))
        return None

    results = program(*inputs, rewriter=run)
    if not products:
        raise ValueError(
            "recurrent_dropout hides h, the first part of the state, from the step's matrix "
            "products, and this cell has none with h; use dropout= between the layers instead"
        )
    return results
