"""The ONNX form of each op: a function of the graph, the op's inputs and its settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Op
from minigrad.models.export.graph import Graph, Wire
from minigrad.tensors import Shape, Value

Translation = Callable[..., Any]

COMPARISONS = {ops.less, ops.less_equal, ops.equal, ops.not_equal}
_LOGICAL = {ops.bitwise_and, ops.bitwise_or, ops.invert}
_END = 2**62  # beyond either end of any axis


def translate(
    g: Graph, op: Op, inputs: Sequence[Value], dtype: np.dtype[Any], **settings: Any
) -> list[Wire]:
    """Apply an op that works in `dtype`. Unlike NumPy, ONNX wants its inputs cast to that first."""
    # Runtimes have few kernels for the narrow types.
    if dtype.kind == "f":
        dtype = np.promote_types(dtype, np.float32)
    elif dtype.kind != "b" or op not in _LOGICAL:
        dtype = np.dtype(np.int64)
    dtypes: list[Any] = [dtype] * len(inputs)
    if op is ops.where:
        dtypes[0] = bool
    elif op is ops.index_op:
        dtypes[1:] = [np.int64] * len(inputs[1:])
    result = TRANSLATIONS[op](g, *map(g.wire, inputs, dtypes), **settings)
    return result if type(result) is list else [result]


def where(g: Graph, condition: Wire, a: Wire, b: Value) -> Wire:
    (chosen,) = translate(g, ops.where, [condition, a, b], a.dtype)
    return g.wire(chosen, a.dtype).shaped(*a.shape)


def flip(g: Graph, x: Wire, axis: Shape) -> Wire:
    for each in axis:
        x = g.op("Slice", x, [-1], [-_END], [each], [-1])
    return x


def sliced(g: Graph, x: Wire, axis: int, start: Value, stop: Value, step: Value = None) -> Wire:
    """x[start:stop:step] along an axis."""
    if isinstance(step, int) and step < 0:  # going backwards, ONNX clips bounds unlike NumPy
        start, stop = (None if n is None else g.op("Sub", -1, n) for n in (start, stop))
        x, step = flip(g, x, (axis,)), -step
    bounds = start or 0, _END if stop is None else stop
    return g.op("Slice", x, *map(g.ints, (*bounds, axis, step or 1)))


def _node(kind: str, **settings: Any) -> Translation:
    return lambda g, *inputs: g.op(kind, *inputs, **settings)


def _logical(kind: str) -> Translation:
    return lambda g, *xs: g.op(kind if xs[0].dtype == bool else f"Bitwise{kind}", *xs)


def _reduction(kind: str) -> Translation:
    return lambda g, x, axis, keepdims: (
        g.op(kind, x, g.ints(*axis), keepdims=int(keepdims)) if axis else x
    )


def _sigmoid(g: Graph, x: Wire) -> Wire:
    """ONNX Runtime's own Sigmoid rounds small results to 0, which ruins log(sigmoid(x))."""
    return g.op("Reciprocal", g.op("Add", g.op("Exp", g.op("Neg", x)), g.wire(1, x.dtype)))


def _log1p(g: Graph, x: Wire) -> Wire:
    """log(u) for u = 1 + x. Near 0, the digits of x that u lost are added back."""
    one = g.wire(1, x.dtype)
    u = g.op("Add", one, x)
    lost = g.op("Div", g.op("Sub", x, g.op("Sub", u, one)), u)
    near_0 = g.op("Less", g.op("Abs", x), one, dtype=bool)
    return g.op("Add", g.op("Log", u), where(g, near_0, lost, 0))


def _split(g: Graph, x: Wire, cuts: Shape, axis: int) -> list[Wire]:
    return [sliced(g, x, axis, start, stop) for start, stop in zip((0, *cuts), (*cuts, None))]


def stack(g: Graph, *parts: Wire, axis: int) -> Wire:
    return g.op("Concat", *(g.op("Unsqueeze", x, [axis]) for x in parts), axis=axis)


def _unstack(g: Graph, x: Wire, axis: int) -> list[Wire]:
    return [g.op("Gather", x, i, axis=axis) for i in range(int(x.shape[axis]))]


def _index(g: Graph, x: Wire, *arrays: Wire, key: tuple[Any, ...]) -> Wire:
    """NumPy's x[key]: first the slices and new axes, then whatever integers and arrays pick."""
    unnamed = len(x.shape) - sum(k is not None and k is not ... for k in key)
    rank = len(x.shape) + key.count(None)
    axis, rest, picks, places = 0, iter(arrays), {}, []
    for place, k in enumerate(key):
        if k is None:
            x = g.op("Unsqueeze", x, [axis])
        elif type(k) is tuple:
            x = x if k == (None, None, None) else sliced(g, x, axis, *k)
        elif k is not ...:
            picks[axis] = next(rest) if k is ops.ARRAY else g.wire(k, np.int64)
            places.append(place)
        axis += unnamed if k is ... else 1
    if len(picks) == 1 or not arrays:
        for axis in reversed(picks):
            x = g.op("Gather", x, picks[axis], axis=axis)
        return x

    # Several picks broadcast together. Their axes come first, unless they were side by side.
    others = [axis for axis in range(rank) if axis not in picks]
    shape = g.op("Shape", g.op("Max", *picks.values()))
    points = stack(g, *(g.op("Expand", pick, shape) for pick in picks.values()), axis=-1)
    x = g.op("GatherND", g.op("Transpose", x, perm=[*picks, *others]), points)
    if places[-1] - places[0] >= len(places) or min(picks) == 0:
        return x
    new = max(len(pick.shape) for pick in picks.values())
    old = range(new, new + len(others))
    return g.op("Transpose", x, perm=[*old[: min(picks)], *range(new), *old[min(picks) :]])


TRANSLATIONS: dict[Op, Translation] = {
    ops.add: _node("Add"),
    ops.subtract: _node("Sub"),
    ops.multiply: _node("Mul"),
    ops.divide: _node("Div"),
    ops.negative: _node("Neg"),
    ops.matmul: _node("MatMul"),
    ops.power_op: _node("Pow"),
    ops.fixed_power: lambda g, x, exponent: g.op("Pow", x, g.wire(exponent, x.dtype)),
    ops.exp: _node("Exp"),
    ops.log: _node("Log"),
    ops.log1p: _log1p,
    ops.sqrt: _node("Sqrt"),
    ops.sin: _node("Sin"),
    ops.cos: _node("Cos"),
    ops.abs: _node("Abs"),
    ops.sign: _node("Sign"),
    ops.sigmoid: _sigmoid,
    ops.tanh: _node("Tanh"),
    ops.relu: lambda g, x: g.op("Max", x, g.wire(0, x.dtype)),
    ops.maximum: _node("Max"),
    ops.minimum: _node("Min"),
    ops.clip_op: lambda g, x, low, high: g.op("Min", g.op("Max", x, low), high),
    ops.where: lambda g, condition, a, b: g.op("Where", condition, a, b, dtype=a.dtype),
    ops.less: _node("Less", dtype=bool),
    ops.less_equal: _node("LessOrEqual", dtype=bool),
    ops.equal: _node("Equal", dtype=bool),
    ops.not_equal: lambda g, a, b: g.op("Not", g.op("Equal", a, b, dtype=bool)),
    ops.bitwise_and: _logical("And"),
    ops.bitwise_or: _logical("Or"),
    ops.invert: _logical("Not"),
    ops.sum_op: _reduction("ReduceSum"),
    ops.mean_op: _reduction("ReduceMean"),
    ops.max_op: _reduction("ReduceMax"),
    ops.min_op: _reduction("ReduceMin"),
    ops.cumsum_op: lambda g, x, axis: g.op("CumSum", x, axis),
    ops.reshape_op: lambda g, x, shape: g.op("Reshape", x, g.ints(*shape), allowzero=1),
    ops.broadcast_op: lambda g, x, shape: g.op("Expand", x, g.ints(*shape)),
    ops.transpose_op: lambda g, x, axes: g.op("Transpose", x, perm=axes) if axes else x,
    ops.flip_op: flip,
    ops.concat_op: lambda g, *parts, axis: g.op("Concat", *parts, axis=axis),
    ops.split_op: _split,
    ops.stack_op: stack,
    ops.unstack_op: _unstack,
    ops.index_op: _index,
}
