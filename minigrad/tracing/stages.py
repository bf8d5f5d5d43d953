"""Cuts a program where one of its results is computed from another.

    f(x): h = tanh(x); return h, sum(h)     →       f1(x): return tanh(x);  f2(x, h): return sum(h)

As one node in a graph, f's results would be siblings, and the sum would have no gradient at h.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from minigrad import ops
from minigrad.graph import Kind
from minigrad.tensors import Value
from minigrad.tracing.derivatives import tracked_slots
from minigrad.tracing.program import Instruction, Program
from minigrad.tracing.requests import asks_for_gradients, differentiate
from minigrad.tracing.rewriting import pruned, rewrite
from minigrad.tracing.rows import without_lengths
from minigrad.tracing.tracer import watch_op


class Stage(NamedTuple):
    """After the whole's inputs, `program` takes the results `earlier`, and gives those in `own`."""

    program: Program
    needs_grad: tuple[int, ...]
    earlier: list[int]
    own: list[int]


def depths_of(program: Program, count: int, tracked: set[int]) -> list[int]:
    """For each of the first `count` outputs, how many others a gradient may pass on its way."""
    cuts = tracked.intersection(program.outputs[:count]).difference(program.inputs)
    depths = dict.fromkeys(program.inputs, 0)
    for each in program.instructions:
        depth = max((depths[slot] + (slot in cuts) for slot in each.inputs), default=0)
        depths.update({slot: depth * (slot in tracked) for slot in each.outputs})
    return [depths[slot] for slot in program.outputs[:count]]


def stages_of(program: Program, count: int, needs_grad: Sequence[int]) -> list[Stage]:
    """For the first `count` outputs, if the inputs at these positions require gradients."""
    program = pruned(replace(program, outputs=program.outputs[:count]))
    if asks_for_gradients(program):  # it would find its way cut
        program = differentiate(without_lengths(_with_views_kept(program)))
    tracked = tracked_slots(program, [program.inputs[i] for i in needs_grad])
    depths, cuts = depths_of(program, count, tracked), tracked.difference(program.inputs)
    stages: list[Stage] = []
    for level in sorted({*depths}):
        earlier = [i for i, y in enumerate(program.outputs) if depths[i] < level and y in cuts]
        earlier = sorted({program.outputs.index(program.outputs[i]) for i in earlier})
        own = [i for i in range(count) if depths[i] == level]
        cut = _given(program, earlier, own)
        sources = (*needs_grad, *range(len(program.inputs), len(cut.inputs)))
        read = tuple(i for i in sources if cut.inputs[i] in cut.slots_read)
        stages.append(Stage(cut, read, earlier, own))
    return stages


def _with_views_kept(program: Program) -> Program:
    """A result that only shows another value is watched, or rewriting might merge the two."""

    def rewriter(each: Instruction, operands: list[Value]) -> Value:
        is_view = each.op.kind is Kind.VIEW or each.op is ops.identity
        is_result = not {*program.outputs}.isdisjoint(each.outputs)
        return [*map(watch_op, each.run(*operands))] if is_view and is_result else None

    return rewrite(program, rewriter)


def _given(program: Program, earlier: list[int], own: list[int]) -> Program:
    new = {program.outputs[i]: slot for slot, i in enumerate(earlier, len(program.specs))}
    cut = replace(
        program,
        specs=(*program.specs, *program.specs_of([*new])),
        inputs=(*program.inputs, *new.values()),
        instructions=tuple(
            each._replace(inputs=tuple(new.get(slot, slot) for slot in each.inputs))
            for each in program.instructions
        ),
        outputs=tuple(program.outputs[i] for i in own),
    )
    return pruned(cut)
