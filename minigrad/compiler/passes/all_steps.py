"""Run what was recorded for one step on all the steps at once, with time as a new first axis.

    x: (32, 2)                              xs: (100, 32, 2)
    e = E[x[:, 0] + 1]              →       es = E[xs[:, :, 0] + 1]

Nothing in an op's equations knows of time, so it is enough to shift its axes by one.
"""

from collections.abc import Sequence

import numpy as np

from minigrad import ops
from minigrad.tensors import Value
from minigrad.tracing.program import Instruction, Program
from minigrad.tracing.rewriting import ELEMENTWISE, WHOLE_AXIS, shaped


def works_on_all_steps(instruction: Instruction, program: Program, in_time: set[int]) -> bool:
    op, inputs, outputs, settings = instruction
    if in_time.isdisjoint(inputs) or 0 in program.specs[outputs[0]].shape:
        return False
    if op is ops.index_op:  # either the table may change, or the indices
        return inputs[0] not in in_time or in_time.isdisjoint(inputs[1:])
    along_axes = len(inputs) == 1 and "axis" in dict(settings)
    return along_axes or op in ELEMENTWISE or op in (ops.reshape_op, ops.transpose_op)


def on_all_steps(program: Program, in_time: set[int], inputs: Sequence[Value]) -> list[Value]:
    """The program's outputs, where the slots `in_time` hold a value for each step."""

    def rewriter(instruction: Instruction, operands: list[Value]) -> Value:
        timed = [slot in in_time for slot in instruction.inputs]
        if not any(timed):
            return None
        op, settings = instruction.op, dict(instruction.settings)
        shape = program.specs[instruction.outputs[0]].shape
        if op in ELEMENTWISE:
            return op(*_lined_up(operands, timed, len(shape)), **settings)
        if op is ops.index_op:
            return _index(operands, timed, settings["key"])
        (x,) = operands
        if op is ops.reshape_op:
            return op(x, shape=(len(x), *shape))
        if op is ops.transpose_op:
            return op(x, axes=(0, *_shifted(settings["axes"])))
        return op(x, **settings | {"axis": _shifted(settings["axis"])})

    return program(*inputs, rewriter=rewriter)


def _shifted(axes: Value) -> Value:
    return tuple(axis + 1 for axis in axes) if isinstance(axes, tuple) else axes + 1


def _lined_up(operands: list[Value], timed: list[bool], rank: int) -> list[Value]:
    """With axes of size 1 after time, so that each step broadcasts to `rank` axes as before."""
    return [
        shaped(x, (len(x), *(1,) * (rank + 1 - x.ndim), *x.shape[1:])) if has_time else x
        for x, has_time in zip(operands, timed)
    ]


def _index(operands: list[Value], timed: list[bool], key: tuple[Value, ...]) -> Value:
    table, *indices = operands
    rank = max((x.ndim - has_time for x, has_time in zip(indices, timed[1:])), default=0)
    operands = [table, *_lined_up(indices, timed[1:], rank)]
    if timed[0]:
        key = (WHOLE_AXIS, *key)
    result = ops.index_op(*operands, key=key)

    # NumPy's rules may put time on any axis. A trial on no steps at all shows which.
    shapes = [(0, *x.shape[1:]) if has_time else x.shape for x, has_time in zip(operands, timed)]
    trial = ops.index_op(*(np.broadcast_to(0, shape) for shape in shapes), key=key)
    time = trial.shape.index(0)
    others = [axis for axis in range(result.ndim) if axis != time]
    return ops.transpose(result, (time, *others)) if time else result
