"""Find the batch axis, and rewrite the step for one row of it.

    h: (32, 8), mask: (32, 8), b: (8,)      →     h: (1, 8), mask: (1, 8) by row, b: (8,) shared
    return tanh(h * mask + b)                     return tanh(h * mask + b)

The batch axis starts as axis 0 of the states and is followed from op to op; sizes alone decide
nothing. If every op keeps the rows apart, the same code serves any batch size, and threads can
share out the rows. If not, as with `h.mean(axis=0)` or a step for single vectors, the whole step
counts as one row.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

from minigrad import ops
from minigrad.tensors import Shape, Value
from minigrad.tracing.program import Instruction, Program, Spec
from minigrad.tracing.rewriting import ELEMENTWISE, WHOLE_AXIS, rewrite


class Role(Enum):
    STATE = auto()
    SEQUENCE = auto()  # another value at each step
    BY_ROW = auto()  # fixed in time, and each row has its own
    SHARED = auto()  # the same for all steps and rows


class OneRow(NamedTuple):
    """`batch` is None if the step could not be taken apart. `batched` is said of each input."""

    step: Program
    roles: tuple[Role, ...]
    batch: int | None
    batched: tuple[bool, ...]


def one_row(step: Program, states: int, ragged: bool, dtype: Any) -> OneRow:
    """`ragged` promises a batch axis. Python numbers become arguments of `dtype`."""
    batch = _batch_size(step, states, ragged)
    batched = None if batch is None else _follow_batch(step, batch)
    if batched is None:
        batch, batched = None, set()

    def row_shape(slot: int) -> Shape:
        shape = step.specs[slot].shape
        return (1, *shape[1:]) if slot in batched else shape

    def resized(instruction: Instruction, operands: list[Value]) -> Value:
        if instruction.op in (ops.reshape_op, ops.broadcast_op):
            return instruction.op(*operands, shape=row_shape(instruction.outputs[0]))
        return None

    def row_spec(slot: int) -> Spec:
        spec = step.specs[slot]
        return Spec(row_shape(slot), dtype if spec.kind == "-" else spec.dtype)

    roles = [Role.STATE] * states + [Role.SEQUENCE] * (len(step.arguments) - states)
    roles += [Role.BY_ROW if slot in batched else Role.SHARED for slot in step.constants]
    flags = tuple(slot in batched for slot in step.inputs)
    rewritten = rewrite(step, resized, [*map(row_spec, step.inputs)])
    return OneRow(rewritten, tuple(roles), batch, flags)


def _batch_size(step: Program, states: int, ragged: bool) -> int | None:
    shapes = [step.specs[slot].shape for slot in step.arguments[: states or 1]]
    leading = {shape[:1] for shape in shapes}
    if len(leading) != 1 or max(map(len, shapes)) < (1 if ragged else 2):
        return None
    return shapes[0][0]


def _follow_batch(step: Program, batch: int) -> set[int] | None:
    """The slots whose axis 0 is the batch, or None if some op mixes the rows."""
    batched = {slot for slot in step.arguments if step.specs[slot].shape[:1] == (batch,)}
    lined_up = set(step.outputs)  # must have a row for each row of the batch
    whole: set[int] = set()  # must be seen whole by each row
    for instruction in step.instructions:
        if batched.isdisjoint(instruction.inputs):
            whole.update(instruction.inputs)
            continue
        along = _carried_through(instruction, step)
        for slot, carried in zip(instruction.inputs, along):
            (lined_up if carried else whole).add(slot)
        batched.update(instruction.outputs)

    by_row = lined_up - batched
    fits = (
        all(step.specs[slot].shape[:1] == (batch,) for slot in batched.union(step.outputs))
        and by_row.issubset(step.constants)
        and whole.isdisjoint(batched | by_row)
    )
    return batched | by_row if fits else None


def _carried_through(instruction: Instruction, step: Program) -> list[bool]:
    """For each input, whether its axis 0 becomes axis 0 of the result, with no rows mixed."""
    op, settings = instruction.op, dict(instruction.settings)
    ranks = [len(step.specs[slot].shape) for slot in instruction.inputs]
    rank = len(step.specs[instruction.outputs[0]].shape)
    if op in ELEMENTWISE or op is ops.broadcast_op:
        return [each == rank for each in ranks]
    if op is ops.matmul:
        return [ranks[0] == 2, False] if max(ranks) <= 2 else [r == max(ranks) for r in ranks]
    if op is ops.transpose_op:
        return [settings["axes"][0] == 0]
    if op is ops.index_op:
        return [_keeps_axis_0(settings["key"], ranks[0])] + [False] * (len(ranks) - 1)
    if "axis" in settings:
        axes = settings["axis"]
        return [0 not in (axes if isinstance(axes, tuple) else [axes])] * len(ranks)
    # A reshape keeps the rows if it keeps their number, which the caller checks.
    return [op is ops.reshape_op] * len(ranks)


def _keeps_axis_0(key: tuple[Any, ...], rank: int) -> bool:
    if key and key[0] is Ellipsis:
        return sum(k is not None for k in key[1:]) < rank
    return not key or key[0] == WHOLE_AXIS
