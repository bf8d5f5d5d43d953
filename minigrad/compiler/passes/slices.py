"""Turn the slices of one value into one split.

    i, f = z[:, :8], z[:, 8:]       →       i, f = split(z, [8], axis=1)

The gradient of each slice is as wide as z and mostly zeros. That of a split is a concat, which
costs nothing.
"""

from collections import defaultdict

from minigrad import ops
from minigrad.tensors import Value
from minigrad.tracing.program import Instruction, Program
from minigrad.tracing.rewriting import WHOLE_AXIS, rewrite, shaped


def split_slices(step: Program) -> Program:
    spans = {each: span for each in step.instructions if (span := _span(each, step))}
    edges: dict[tuple[int, int], set[int]] = defaultdict(set)
    for instruction, (axis, start, stop) in spans.items():
        edges[instruction.inputs[0], axis] |= {start, stop}

    def from_split(instruction: Instruction, operands: list[Value]) -> Value:
        if instruction not in spans:
            return None
        (x,), (axis, start, stop) = operands, spans[instruction]
        starts = sorted(({0} | edges[instruction.inputs[0], axis]) - {x.shape[axis]})
        parts = [p for at, p in zip(starts, ops.split(x, starts[1:], axis)) if start <= at < stop]
        whole = parts[0] if len(parts) == 1 else ops.concat(parts, axis)
        return shaped(whole, step.specs[instruction.outputs[0]].shape)

    return rewrite(step, from_split) if spans else step


def _span(instruction: Instruction, step: Program) -> tuple[int, int, int] | None:
    """(axis, start, stop), if the instruction takes one unbroken stretch of one axis."""
    if instruction.op is not ops.index_op:
        return None
    key, shape = dict(instruction.settings)["key"], step.specs[instruction.inputs[0]].shape
    if Ellipsis in key:
        at = key.index(Ellipsis)
        key = key[:at] + (WHOLE_AXIS,) * (len(shape) - len(key) + 1) + key[at + 1 :]
    narrowed = [axis for axis, k in enumerate(key) if k != WHOLE_AXIS]
    if None in key or len(narrowed) != 1:
        return None
    (axis,) = narrowed
    taken = range(shape[axis])[ops.numpy_key(key)[axis]]
    if isinstance(taken, int):
        return axis, taken, taken + 1
    return (axis, taken.start, taken.stop) if taken.step == 1 else None
