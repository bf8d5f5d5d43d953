"""Answers what a traced function asked for and a pure program cannot hold: gradients, and draws."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from minigrad import ops
from minigrad.random import reserve_op
from minigrad.tensors import Value
from minigrad.tracing.derivatives import pull_back
from minigrad.tracing.program import Instruction, Program, ScanSpec, Spec
from minigrad.tracing.rewriting import filled, literal, trace
from minigrad.tracing.scans import scan_op
from minigrad.tracing.tracer import gradients_op, record


def with_counter(program: Program, position: int) -> tuple[Program, int]:
    """The program with the random counter as a new input, and how many numbers it takes from it.

    One that draws nothing stays as it is.
    """
    draws = [each for each in program.instructions if each.op is reserve_op]
    if not draws:
        return program, 0
    specs, counter, taken = [*program.specs], len(program.specs), 0
    specs.append(Spec((), np.dtype(np.int64)))
    instructions = []
    for each in program.instructions:
        if each.op is reserve_op:
            specs.append(Spec((), int))
            instructions.append(literal(len(specs) - 1, taken, specs[-1]))
            taken += each.get("count")
            each = Instruction(ops.add, (counter, len(specs) - 1), each.outputs)
        instructions.append(each)
    inputs = (*program.inputs[:position], counter, *program.inputs[position:])
    return Program(tuple(specs), inputs, tuple(instructions), program.outputs, program.names), taken


def asks_for_gradients(program: Program) -> bool:
    return any(each.op is gradients_op for each in program.instructions)


def differentiate(program: Program) -> Program:
    """Write out the derivatives that were asked for while the program was traced."""
    while request := next((e for e in program.instructions if e.op is gradients_op), None):
        program = _answered(program, request)
    return program


def _answered(program: Program, request: Instruction) -> Program:
    y, _, *targets = request.inputs
    before = program.instructions[: program.instructions.index(request)]

    def answered(*inputs: Value) -> list[Value]:
        values = dict(zip(program.inputs, inputs))

        def gradients(seed: Value) -> list[Value]:
            found = pull_back(replace(program, instructions=before), values, [(y, seed)], targets)
            return [filled(0, program.specs[x]) if g is None else g for x, g in zip(targets, found)]

        for each in program.instructions:
            operands = [*map(values.get, each.inputs)]
            if each is not request:
                results: Sequence[Value] = each.run(*operands)
            elif each.get("units"):
                results = _for_each_unit(gradients, program.specs[y])
            else:
                results = gradients(operands[1])
            values.update(zip(each.outputs, results))
        return [*map(values.get, program.outputs)]

    return trace(answered, program.specs_of(program.inputs))


def _for_each_unit(function: Callable[[Value], list[Value]], spec: Spec) -> Sequence[Value]:
    """A loop over the arrays that hold a single 1, as the rows of a Jacobian need."""
    count = int(np.prod(spec.shape))
    step, constants = record(function, [spec])
    units = np.eye(count, dtype=spec.dtype).reshape(count, *spec.shape)
    results: Sequence[Value] = scan_op(units, *constants, scan=ScanSpec(step, 0, 1), steps=count)
    return results
