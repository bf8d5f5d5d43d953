"""Write out the casts that NumPy implies, so that each op computes in one dtype.

x: float32, mask: bool              a = astype(0.5, float32)
y = (x * 0.5) * mask        →       y = (x * a) * astype(mask, float32)
"""

import math
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Kind
from minigrad.tensors import Value
from minigrad.tracing.program import Instruction, Program, Rewriter, Spec

_SUMS = ops.sum_op, ops.mean_op, ops.cumsum_op
_AS_THEY_ARE = ops.astype_op, ops.require_op


def promoter(program: Program, long: float = math.inf) -> Rewriter:
    """A float32 sum of more than `long` elements is taken in float64."""

    def rewriter(instruction: Instruction, operands: list[Value]) -> Value:
        op, dtype = instruction.op, program.specs[instruction.outputs[0]].dtype
        specs = program.specs_of(instruction.inputs)
        if op in _SUMS:
            count = np.prod(np.take(specs[0].shape, np.array(instruction.get("axis"), int)))
            wide = (
                np.promote_types(dtype, "f8" if count > long else "f4")
                if dtype.kind == "f"
                else dtype
            )
        elif op.kind is Kind.CONTRACTION:
            wide = np.promote_types(dtype, {"f": "f4", "b": "i8"}.get(dtype.kind, dtype))
        elif op.kind not in (Kind.ELEMENTWISE, Kind.JOIN) or op.in_ops or op in _AS_THEY_ARE:
            return None
        elif op is ops.where:
            return op(_cast(operands[0], np.dtype(bool)), *(_cast(x, dtype) for x in operands[1:]))
        else:
            wide = _common(specs) if dtype.kind == "b" else dtype
        operands = [_cast(x, wide) for x in operands]
        if op is ops.power_op and dtype.kind != "f":
            return _integer_power(*operands)
        return _cast(instruction.run(*operands)[0], dtype)

    return rewriter


def _common(specs: list[Spec]) -> np.dtype[Any]:
    """What a comparison works in. A Python number does not widen a float, and fits no small int."""
    dtype = np.result_type(*(spec.dtype() if spec.kind == "-" else spec.dtype for spec in specs))
    has_number = any(spec.dtype is int for spec in specs)
    return np.promote_types(dtype, np.int64) if has_number and dtype.kind in "iu" else dtype


def _cast(x: Value, dtype: np.dtype[Any]) -> Value:
    if x.dtype is int and dtype.kind in "iu" and dtype != np.int64:
        low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
        x = _unless(ops.astype_op(x, dtype=np.dtype(np.int64)), low, high)
    return x if x.spec.kind != "-" and x.dtype == dtype else ops.astype_op(x, dtype=dtype)


def _unless(x: Value, low: int, high: int) -> Value:
    """x, if it is within these bounds. If not, NumPy takes over, and computes or complains."""
    return ops.require(x, (x < np.array(low, x.dtype)) | (x > np.array(high, x.dtype)), "{}")


def _integer_power(base: Value, exponent: Value) -> Value:
    exponent, one = _unless(exponent, 0, 63), np.ones((), base.dtype)
    result = one
    for bit in range(6):
        result = result * ops.where(ops.not_equal(exponent & (one << bit), 0 * one), base, one)
        base = base * base
    return result
