"""Rewrites a program in the ops that ONNX has.

Nothing is simplified, since what can be depends on sizes, and each size must give the same ops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Kind, Op
from minigrad.models.export.fusion import Fusable
from minigrad.models.export.translations import TRANSLATIONS
from minigrad.random import reserve_op
from minigrad.tensors import Shape, Tensor, Value
from minigrad.tracing.program import Instruction, Program, ScanSpec, Spec
from minigrad.tracing.requests import differentiate
from minigrad.tracing.rewriting import literal_op, pruned
from minigrad.tracing.rows import without_lengths
from minigrad.tracing.scans import scan_op
from minigrad.tracing.tracer import CannotTrace, Direct, gradients_op, record


def _log1p(x: Value) -> Value:
    """Near 0, the digits of x that 1 + x lost are added back."""
    u = 1.0 + x
    return ops.log(u) + ops.where(ops.abs(x) < 1, (x - (u - 1)) / u, 0)


def _expm1(x: Value) -> Value:
    """Near 0, the rounding of exp cancels against that of its log."""
    u = ops.exp(x)
    return ops.where(u == 1, x, (u - 1) * ops.where(ops.abs(x) < 1, x / ops.log(u), 1))


def _split(x: Value, cuts: Shape, axis: int) -> list[Value]:
    return [x[(*[slice(None)] * axis, slice(*ends))] for ends in zip((0, *cuts), (*cuts, None))]


IN_OTHER_OPS: dict[Op, Callable[..., Value]] = {
    ops.log1p: _log1p,
    ops.expm1: _expm1,
    # ONNX Runtime's own Sigmoid rounds small results to 0, which ruins log(sigmoid(x)).
    ops.sigmoid: lambda x: 1 / (1 + ops.exp(-ops.as_float(x))),
    ops.relu: lambda x: ops.maximum(x, 0),
    ops.clip_op: lambda x, low, high: ops.minimum(ops.maximum(x, low), high),
    ops.fixed_power: lambda x, exponent: ops.power_op(x, exponent),
    ops.not_equal: lambda a, b: ~ops.equal(a, b),
    ops.right_shift: lambda a, b: ops.floor_divide(a, ops.power_op(np.int64(2), b)),
    ops.require_op: lambda x, wrong, **_: x,
    ops.split_op: _split,
}

# A whole step as one op, which other passes cannot look into.
_sealed_op = Direct("sealed", NotImplemented, lambda *_, step: (*step.specs_of(step.outputs),))


def lowered(
    program: Program, constants: Sequence[Value], cells: Sequence[Fusable]
) -> tuple[Program, list[Value]]:
    """The new program, and its constants."""
    if any(each.op is gradients_op for each in program.instructions):
        program = differentiate(without_lengths(program))
    program, constants = _closed(program, constants, functools.partial(_lower, cells))
    return pruned(program), constants


def _closed(
    program: Program, constants: Sequence[Value], lower: Any
) -> tuple[Program, list[Value]]:
    specs = program.specs_of(program.inputs[: len(program.inputs) - len(constants)])
    return record(lambda *arguments: program(*arguments, *constants, rewriter=lower), specs)


def _lower(cells: Sequence[Fusable], instruction: Instruction, operands: list[Value]) -> Value:
    lower, op, settings = functools.partial(_lower, cells), instruction.op, instruction.settings
    if op is reserve_op:
        raise CannotTrace("it draws random numbers; leave that out when self.training is false")
    if op is literal_op:
        return [op.forward(**dict(settings))]
    if op is _sealed_op:
        return instruction.get("step")(*operands, rewriter=lower)
    if scan := instruction.get("scan"):
        fused = next(filter(None, (cell.run(scan, operands) for cell in cells)), None)
        return fused or _scan(scan, operands, instruction.get("steps"), lower)
    if op.kind is Kind.GATHER:
        return _with_arrays(instruction, *operands)
    if op in TRANSLATIONS or not (function := IN_OTHER_OPS.get(op, op.in_ops)):
        return None
    if not any(isinstance(x, Tensor) for x in operands):
        return None
    return _through(lambda *given: function(*given, **dict(settings)), operands, lower)


def _through(function: Callable[..., Value], operands: Sequence[Value], lower: Any) -> list[Value]:
    """Call `function`, with its own ops lowered."""

    def listed() -> Sequence[Value]:
        results = function(*operands)
        return results if type(results) in (tuple, list) else [results]

    program, constants = record(listed, [])
    return program(*constants, rewriter=lower)


def _with_arrays(instruction: Instruction, x: Value, *arrays: Value) -> Value:
    """An index that counts becomes an array like any other."""
    key = instruction.get("key")
    picks = [k is ops.ARRAY or type(k) is ops.Each for k in key]
    given = [k for k, pick in zip(ops.numpy_key(key, arrays), picks) if pick]
    return instruction.run(x, *given, key=tuple(ops.ARRAY if p else k for k, p in zip(key, picks)))


def _scan(scan: ScanSpec, operands: list[Value], steps: int, lower: Any) -> Value:
    states, xs, constants, lengths = scan.given(operands)
    if not scan.ragged:
        step, constants = _closed(scan.step, constants, lower)
        return scan_op(*states, *xs, *constants, scan=scan._replace(step=step), steps=steps)

    # One more step of padding changes nothing, and with it there is always a first x to read.
    xs = [ops.concat([x, np.zeros((1, *x.shape[1:]), x.dtype)]) for x in xs]
    specs = scan.step.specs_of(scan.step.inputs)
    sealed, _ = record(functools.partial(_sealed_op, step=scan.step), specs)
    run = functools.partial(scan_op, scan=scan._replace(step=sealed), steps=steps + 1)
    operands = [*states, *xs, *constants, *lengths]
    program, _ = record(run, [*map(Spec.of, operands)])
    states, ys, totals = scan.made(without_lengths(program)(*operands, rewriter=lower))
    return [*states, *(y[:-1] for y in ys), *totals]
