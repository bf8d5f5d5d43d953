"""Move out of the loop what does not depend on the state, and is better done once.

    step(h, token):                         before:   x = E[tokens];  keep = sigmoid(a)
        keep = sigmoid(a)             →     step(h, x):
        return keep * h + E[token]              return keep * h + x

What is moved runs as ordinary ops, so it needs no native form. A weight's transpose stays, because
packing the weight does that for free.
"""

from dataclasses import replace
from typing import NamedTuple

from minigrad import ops
from minigrad.compiler.passes.rewriting import pruned, slots_read
from minigrad.loops.program import Instruction, Program


class Hoisted(NamedTuple):
    """`before` turns the scan's inputs into those of `step`, which has that many `sequences`."""

    before: Program
    step: Program
    sequences: int


def hoist(program: Program, states: int) -> Hoisted:
    program = pruned(program)
    fixed, sequences = list(program.constants), list(program.arguments[states:])
    outside, inside = [], []
    for instruction in program.instructions:
        if all(slot in fixed for slot in instruction.inputs):
            if _transposes_a_weight(instruction, program):
                inside.append(instruction)
            else:
                outside.append(instruction)
                fixed += instruction.outputs
        elif _looks_up(instruction, fixed, sequences):
            outside.append(instruction)
            sequences += instruction.outputs
        else:
            inside.append(instruction)

    step = replace(program, instructions=tuple(inside))
    read = slots_read(step)
    sequences = [slot for slot in sequences if slot in read]
    step = replace(
        step,
        arguments=(*program.arguments[:states], *sequences),
        constants=tuple(slot for slot in fixed if slot in read),
    )
    before = replace(program, instructions=tuple(outside), outputs=step.inputs)
    return Hoisted(before, step, len(sequences))


def _transposes_a_weight(instruction: Instruction, program: Program) -> bool:
    if instruction.op is not ops.transposing or dict(instruction.settings)["axes"] != (1, 0):
        return False
    (slot,) = instruction.outputs
    varying = set(program.arguments)
    for other in program.instructions:
        if not varying.isdisjoint(other.inputs):
            varying.update(other.outputs)
        if slot in other.inputs and (other.op is not ops.matmul or other.outputs[0] not in varying):
            return False
    return slot not in program.outputs


def _looks_up(instruction: Instruction, fixed: list[int], sequences: list[int]) -> bool:
    """Whether this is `table[x]`, which works just as well on all the steps' x at once."""
    if instruction.op is not ops.indexing or len(instruction.inputs) != 2:
        return False
    table, index = instruction.inputs
    first, *rest = dict(instruction.settings)["key"]
    only_slices = all(k is Ellipsis or type(k) is tuple for k in rest)
    return table in fixed and index in sequences and first == ops.ARRAY and only_slices
