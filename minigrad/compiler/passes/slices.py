"""Turn the slices of one value into one split.

    i, f = z[:, :8], z[:, 8:]       →       i, f = split(z, [8], axis=1)

The gradient of each slice is as wide as z and mostly zeros. That of a split is a concat, which
costs nothing.
"""

import itertools
from collections import defaultdict

from minigrad import ops
from minigrad.tensors import Value
from minigrad.tracing.axes import WHOLE, Picks
from minigrad.tracing.program import Instruction, Program
from minigrad.tracing.rewriting import rewrite, shaped


def split_slices(program: Program) -> Program:
    spans = {each: span for each in program.instructions if (span := _span(each, program))}
    taken: dict[tuple[int, int], set[tuple[int, int]]] = defaultdict(set)
    for instruction, (axis, start, stop) in spans.items():
        taken[instruction.inputs[0], axis].add((start, stop))
    cuts = {
        source: sorted({0, *itertools.chain(*own)} - {program.specs[source[0]].shape[source[1]]})
        for source, own in taken.items()
        if len(own) > 1 and all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(own)))
    }
    parts: dict[tuple[int, int], dict[int, Value]] = {}

    def from_split(instruction: Instruction, operands: list[Value]) -> Value:
        if instruction not in spans:
            return None
        axis, start, _ = spans[instruction]
        if (source := (instruction.inputs[0], axis)) not in cuts:
            return None
        if source not in parts:
            parts[source] = dict(zip(cuts[source], ops.split(operands[0], cuts[source][1:], axis)))
        return shaped(parts[source][start], program.specs[instruction.outputs[0]].shape)

    return rewrite(program, from_split) if cuts else program


def _span(instruction: Instruction, program: Program) -> tuple[int, int, int] | None:
    """(axis, start, stop), if the instruction takes one unbroken stretch of one axis."""
    if instruction.op is not ops.index_op:
        return None
    shape = program.specs[instruction.inputs[0]].shape
    picks = Picks.of(instruction.get("key"), len(shape))
    key = [item for item in picks.basic if item is not None]
    narrowed = [axis for axis, item in enumerate(key) if item != WHOLE]
    if picks.picked or len(narrowed) != 1:
        return None
    (axis,) = narrowed
    taken = range(shape[axis])[ops.numpy_key((key[axis],))[0]]
    if isinstance(taken, int):
        return axis, taken, taken + 1
    return (axis, taken.start, taken.stop) if taken and taken.step == 1 else None
