"""Rewrites a program in primitives. Nothing is simplified, so that each size gives the same ops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Kind, Op
from minigrad.models.export.fusion import fused
from minigrad.models.export.primitives import PRIMITIVES
from minigrad.random import reserve_op
from minigrad.tensors import Tensor, Value
from minigrad.tracing.program import Instruction, Program, ScanSpec, Spec
from minigrad.tracing.rewriting import literal_op, pruned
from minigrad.tracing.rows import without_lengths
from minigrad.tracing.scans import scan_op
from minigrad.tracing.tracer import CannotTrace, Direct, record

Traced = tuple[Program, list[Value]]  # with its constants

# A whole step as one op, so that `without_lengths` cannot simplify it.
_sealed_op = Direct("sealed", lambda: None, lambda *_, step: tuple(step.specs_of(step.outputs)))


def _along(x: Value, axis: int, *keys: Any) -> list[Value]:
    return [ops.getitem(x, (*[slice(None)] * axis, key)) for key in keys]


def _log1p(x: Value) -> Value:
    u = 1.0 + x  # near 0, the digits of x that this loses are added back
    return ops.log(u) + ops.where(ops.abs(x) < 1, (x - (u - 1)) / u, 0)


def _expm1(x: Value) -> Value:
    u = ops.exp(x)  # near 0, its rounding cancels against that of its log
    return ops.where(u == 1, x, (u - 1) * ops.where(ops.abs(x) < 1, x / ops.log(u), 1))


IN_OPS: dict[Op, Callable[..., Value]] = {
    literal_op: literal_op.forward,
    _sealed_op: lambda *inputs, step: step(*inputs),
    ops.require_op: lambda x, wrong, **_: x,
    ops.log1p: _log1p,
    ops.expm1: _expm1,
    # ONNX Runtime's own Sigmoid rounds small results to 0, which ruins log(sigmoid(x)).
    ops.sigmoid: lambda x: 1 / (1 + ops.exp(-ops.as_float(x))),
    ops.relu: lambda x: ops.maximum(x, 0),
    ops.clip_op: lambda x, low, high: ops.minimum(ops.maximum(x, low), high),
    ops.fixed_power: lambda x, exponent: ops.power_op(x, exponent),
    ops.not_equal: lambda a, b: ~ops.equal(a, b),
    ops.right_shift: lambda a, b: ops.floor_divide(a, np.int64(2) ** b).astype(a.dtype),
    ops.flip_op: lambda x, axis: x[*(np.s_[:: -1 if i in axis else None] for i in range(x.ndim))],
    ops.split_op: lambda x, cuts, axis: _along(x, axis, *map(slice, (0, *cuts), (*cuts, None))),
    ops.unstack_op: lambda x, axis: _along(x, axis, *range(x.shape[axis])),
    ops.stack_op: lambda *xs, axis: ops.concat([_along(x, axis, None)[0] for x in xs], axis),
}


def lowered(program: Program, constants: Sequence[Value], cells: Sequence[Any]) -> Traced:
    """`cells` are those that are `fusable`."""
    specs = program.specs_of(program.inputs[: len(program.inputs) - len(constants)])
    lower = partial(_lower, cells)
    program, constants = record(lambda *given: program(*given, *constants, rewriter=lower), specs)
    return pruned(program), constants


def _lower(cells: Sequence[Any], instruction: Instruction, operands: list[Value]) -> Value:
    op, settings = instruction.op, dict(instruction.settings)
    if scan := settings.get("scan"):
        results = next(filter(None, (fused(scan, operands, *cell) for cell in cells)), None)
        return results or (_masked if scan.ragged else _loop)(cells, *operands, **settings)
    if op.kind is Kind.GATHER:  # an integer, or an index that counts, becomes an array
        picks = [k is ops.ARRAY or type(k) in (int, ops.Each) for k in settings["key"]]
        items = [*zip(ops.numpy_key(settings["key"], operands[1:]), settings["key"], picks)]
        key = tuple(ops.ARRAY if pick else k for _, k, pick in items)
        return instruction.run(operands[0], *(k for k, _, pick in items if pick), key=key)
    if op in PRIMITIVES or (operands and not any(isinstance(x, Tensor) for x in operands)):
        return None
    if not (function := IN_OPS.get(op, op.in_ops)):
        what = "a draw of random numbers" if op is reserve_op else f"the op {op.name}"
        raise CannotTrace(f"{what} has no translation; leave it out of what is exported")

    def listed() -> Sequence[Value]:
        results = function(*operands, **settings)
        return results if type(results) in (tuple, list) else [results]

    program, constants = record(listed, [])
    return program(*constants, rewriter=partial(_lower, cells))


def _loop(cells: Sequence[Any], *operands: Value, scan: ScanSpec, steps: int) -> list[Value]:
    """A scan that runs forwards, with no totals."""
    states, xs, constants, _ = scan.given(operands)
    step, constants = lowered(scan.step, constants, cells)
    order = np.s_[:: -1 if scan.reverse else None]
    plain = ScanSpec(step, len(states), len(xs))
    results = scan_op(*states, *(x[order] for x in xs), *constants, scan=plain, steps=steps)
    states, ys, totals = scan.made(results)
    # After no steps, a Loop does not know the sizes of its outputs.
    ys, totals = ([y.reshape(y.shape)[order] for y in part] for part in (ys, totals))
    return [*states, *ys, *(total.sum(0) for total in totals)]


def _masked(cells: Sequence[Any], *operands: Value, scan: ScanSpec, steps: int) -> list[Value]:
    """One more step of padding changes nothing, and with it there is always a first x to read."""
    states, xs, constants, lengths = scan.given(operands)
    xs = [ops.concat([x, np.zeros((1, *x.shape[1:]), x.dtype)]) for x in xs]
    inputs = [*states, *xs, *constants, *lengths]
    sealed, _ = record(partial(_sealed_op, step=scan.step), scan.step.specs_of(scan.step.inputs))
    run = partial(scan_op, scan=scan._replace(step=sealed), steps=steps + 1)
    program = without_lengths(record(run, [*map(Spec.of, inputs)])[0])
    states, ys, totals = scan.made(program(*inputs, rewriter=partial(_lower, cells)))
    return [*states, *(y[:-1] for y in ys), *totals]
