"""Move out of the loop what does not depend on the state, and is better done once.

    step(h, x):                             before:   e = E[xs[:, :, 0]];  keep = sigmoid(a)
        keep = sigmoid(a)             →     step(h, e):
        return keep * h + E[x[:, 0]]            return keep * h + e

That is work on weights alone, and lookups and integer arithmetic on x, for all steps at once. What
is moved runs as ordinary ops, so it needs no native form. A weight's transpose stays, because
packing the weight does that for free.
"""

from dataclasses import replace
from typing import NamedTuple

from minigrad import ops
from minigrad.compiler.passes.all_steps import works_on_all_steps
from minigrad.tracing.program import Instruction, Program
from minigrad.tracing.rewriting import is_transpose, pruned, slots_read


class Hoisted(NamedTuple):
    """`before` turns the scan's inputs into those of `step`. Its slots `in_time` are sequences."""

    before: Program
    step: Program
    in_time: set[int]


def hoist(program: Program, states: int) -> Hoisted:
    program = pruned(program)
    fixed, in_time = set(program.constants), set(program.arguments[states:])
    for_lookups = _for_lookups(program)
    outside, inside = [], []
    for instruction in program.instructions:
        varying = set(instruction.inputs) - fixed
        if not varying and not _transposes_a_weight(instruction, program):
            outside.append(instruction)
            fixed.update(instruction.outputs)
        elif (
            instruction in for_lookups
            and in_time >= varying
            and works_on_all_steps(instruction, program, in_time)
        ):
            outside.append(instruction)
            in_time.update(instruction.outputs)
        else:
            inside.append(instruction)

    step = replace(program, instructions=tuple(inside))
    read = slots_read(step)
    arguments = (*program.arguments[:states], *sorted(in_time & read))
    step = replace(step, arguments=arguments, constants=tuple(sorted(fixed & read)))
    before = replace(program, instructions=tuple(outside), outputs=step.inputs)
    return Hoisted(before, step, in_time)


def _for_lookups(program: Program) -> set[Instruction]:
    """Lookups and integer ops, all that they need, and the transposes that put their rows first."""
    lookups = {y for each in program.instructions if _looks_up(each) for y in each.outputs}
    chosen, needed = set(), set(lookups)
    for each in reversed(program.instructions):
        on_integers = program.specs[each.outputs[0]].kind in "iu"
        turns_a_lookup = each.op is ops.transpose_op and each.inputs[0] in lookups
        if on_integers or turns_a_lookup or not needed.isdisjoint(each.outputs):
            chosen.add(each)
            needed.update(each.inputs)
    return chosen


def _looks_up(instruction: Instruction) -> bool:
    return instruction.op is ops.index_op and len(instruction.inputs) > 1


def _transposes_a_weight(instruction: Instruction, program: Program) -> bool:
    """Whether this is a `W.T` that is only ever multiplied by something that changes."""
    if not is_transpose(instruction):
        return False
    (slot,) = instruction.outputs
    varying = set(program.arguments)
    for other in program.instructions:
        if not varying.isdisjoint(other.inputs):
            varying.update(other.outputs)
        if slot in other.inputs and (other.op is not ops.matmul or other.outputs[0] not in varying):
            return False
    return slot not in program.outputs
