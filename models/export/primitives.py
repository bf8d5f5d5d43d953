"""The ONNX form of each primitive: a function of the graph, the op's inputs and its settings."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Kind, Op
from minigrad.models.export.fusion import fused_node, fused_op
from minigrad.models.export.graph import Graph, Wire
from minigrad.tensors import Shape, Value
from minigrad.tracing.axes import WHOLE, Picks
from minigrad.tracing.program import Spec
from minigrad.tracing.tracer import watch_op

_COMPARISONS = {ops.less: "Less", ops.less_equal: "LessOrEqual", ops.equal: "Equal"}
_LOGICAL = {ops.bitwise_and: "And", ops.bitwise_or: "Or", ops.bitwise_xor: "Xor", ops.invert: "Not"}
_SAME_NAME = ops.add, ops.abs, ops.sign, ops.sqrt, ops.exp, ops.log, ops.sin, ops.cos, ops.tanh
_END = 2**62  # beyond either end of any axis


def translate(g: Graph, op: Op, inputs: Sequence[Value], specs: list[Spec], settings: Any) -> Any:
    """ONNX wants the inputs in the dtype that the op works in: that of `specs` together."""
    dtype = np.result_type(*(spec.zeros() for spec in specs))
    if dtype.kind != "b" or op not in _LOGICAL:  # runtimes have few kernels for the narrow types
        dtype = np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(np.int64)
    dtypes: list[Any] = [None if op is fused_op else dtype] * len(inputs)
    if op is ops.where:
        dtypes[0] = bool
    elif op.kind is Kind.GATHER:
        dtypes[1:] = [np.int64] * len(inputs[1:])
    form, wires = PRIMITIVES[op], map(g.wire, inputs, dtypes)
    made = g.op(form, *wires, **settings) if isinstance(form, str) else form(g, *wires, **settings)
    dtype = np.dtype(bool) if op in _COMPARISONS else dtype
    return [y._replace(dtype=dtype) for y in (made if type(made) is list else [made])]


def _logical(kind: str) -> Callable[..., Wire]:
    return lambda g, *xs: g.op(kind if xs[0].dtype == bool else f"Bitwise{kind}", *xs)


def _reduction(kind: str) -> Callable[..., Wire]:
    return lambda g, x, axis, keepdims: g.op(kind, x, axis, keepdims=int(keepdims)) if axis else x


def _remainder(g: Graph, a: Wire, b: Wire) -> Wire:
    """It has the sign of b, which ONNX gives to integers only."""
    left = g.op("Mod", a, b, fmod=int(a.dtype.kind == "f"))
    opposed = g.op("Less", g.op("Mul", left, g.op("Sign", b)), g.wire(0, a.dtype))
    return g.op("Where", opposed, g.op("Add", left, b), left)


def _floor_divide(g: Graph, a: Wire, b: Wire) -> Wire:
    whole = g.op("Div", g.op("Sub", a, _remainder(g, a, b)), b)
    return g.op("Round", whole) if a.dtype.kind == "f" else whole


def _reshape(g: Graph, x: Wire, shape: Shape) -> Wire:
    if sum(isinstance(n, Wire) or n == -1 for n in shape) == 1 and 0 not in shape:
        shape = tuple(-1 if isinstance(n, Wire) else n for n in shape)  # nothing to compute
    return g.op("Reshape", x, g.ints(*shape), allowzero=1)


def _sliced(g: Graph, x: Wire, axis: int, start: Value, stop: Value, step: Value) -> Wire:
    if isinstance(step, int) and step < 0:  # going backwards, ONNX clips bounds unlike NumPy
        start, stop = (None if n is None else g.op("Sub", -1, n) for n in (start, stop))
        x, step = g.op("Slice", x, [-1], [-_END], [axis], [-1]), -step
    bounds = start or 0, _END if stop is None else stop
    return g.op("Slice", x, *map(g.ints, (*bounds, axis, step or 1)))


def _index(g: Graph, x: Wire, *arrays: Wire, key: tuple[Any, ...]) -> Wire:
    """NumPy's x[key]: first the slices and new axes, then what the arrays pick."""
    picks = Picks.of(key, len(x.shape))
    for axis, k in enumerate(picks.basic):
        if k != WHOLE:
            x = g.op("Unsqueeze", x, [axis]) if k is None else _sliced(g, x, axis, *k)
    if len(arrays) < 2:
        return g.op("Gather", x, *arrays, axis=min(picks.picked)) if arrays else x
    shape = g.op("Shape", g.op("Max", *arrays))  # they broadcast together
    points = [g.op("Unsqueeze", g.op("Expand", array, shape), [-1]) for array in arrays]
    x = g.op("Transpose", x, perm=[*picks.picked, *picks.others()])
    x = g.op("GatherND", x, g.op("Concat", *points, axis=-1))
    new = max(len(array.shape) for array in arrays)
    old = range(new, new + len(picks.others()))
    order = [*old[: picks.at], *range(new), *old[picks.at :]]
    return g.op("Transpose", x, perm=order) if picks.at else x


def _scatter(g: Graph, values: Wire, *arrays: Wire, key: tuple[Any, ...], shape: Shape) -> Wire:
    """Adds each value to the place in the flattened result that the key picks for it."""
    flat = g.op("Range", 0, g.op("ReduceProd", g.ints(*shape), keepdims=0), 1)
    places = _index(g, _reshape(g, flat, shape)._replace(shape=shape), *arrays, key=key)
    zeros = g.op("Expand", g.wire(0, values.dtype), g.op("Shape", flat))
    pairs = (g.op("Reshape", x, [-1]) for x in (places, values))
    return _reshape(g, g.op("ScatterElements", zeros, *pairs, reduction="add"), shape)


PRIMITIVES: dict[Op, str | Callable[..., Any]] = {
    **_COMPARISONS,
    **{op: _logical(kind) for op, kind in _LOGICAL.items()},
    **{op: op.name.title() for op in _SAME_NAME},
    ops.where: "Where",
    ops.concat_op: "Concat",
    ops.subtract: "Sub",
    ops.multiply: "Mul",
    ops.divide: "Div",
    ops.negative: "Neg",
    ops.power_op: "Pow",
    ops.matmul: "MatMul",
    ops.maximum: "Max",
    ops.minimum: "Min",
    ops.rint: "Round",
    ops.floor: lambda g, x: g.op("Floor", x) if x.dtype.kind == "f" else x,
    ops.remainder: _remainder,
    ops.floor_divide: _floor_divide,
    ops.astype_op: lambda g, x, dtype: x,  # a cast follows every op
    watch_op: "Identity",
    ops.sum_op: _reduction("ReduceSum"),
    ops.mean_op: _reduction("ReduceMean"),  # its form in ops depends on sizes
    ops.max_op: _reduction("ReduceMax"),
    ops.min_op: _reduction("ReduceMin"),
    ops.cumsum_op: lambda g, x, axis: g.op("CumSum", x, axis),
    ops.reshape_op: _reshape,
    ops.broadcast_op: lambda g, x, shape: g.op("Expand", x, g.ints(*shape)),
    ops.transpose_op: lambda g, x, axes: g.op("Transpose", x, perm=axes) if axes else x,
    ops.index_op: _index,
    ops.scatter_op: _scatter,
    fused_op: fused_node,
}
