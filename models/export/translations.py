"""The ONNX form of each op: a function of the graph, the op's inputs and its settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Kind, Op
from minigrad.models.export.fusion import fused_op
from minigrad.models.export.graph import ABSENT, Graph, Wire
from minigrad.tensors import Shape, Value
from minigrad.tracing.program import ScanSpec, Spec
from minigrad.tracing.tracer import CannotTrace, watch_op

Translation = Callable[..., Any]

_LOGICAL = {ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, ops.invert}
_END = 2**62  # beyond either end of any axis


def translate(
    g: Graph, op: Op, inputs: Sequence[Value], specs: Sequence[Spec], y: Spec, /, **settings: Any
) -> list[Wire]:
    """Unlike NumPy, ONNX wants an op's inputs cast to the dtype that it works in."""
    if op not in TRANSLATIONS:
        raise CannotTrace(f"the op {op.name} has no translation; write it in minigrad's own ops")
    dtype = np.dtype(y.dtype)
    if dtype.kind == "b":  # a comparison works in its inputs' dtype, which a Python number fits
        dtype = np.result_type(
            *(spec.dtype() if spec.kind == "-" else spec.dtype for spec in specs)
        )
    if dtype.kind != "b" or op not in _LOGICAL:  # runtimes have few kernels for the narrow types
        dtype = np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(np.int64)
    dtypes: list[Any] = [dtype] * len(inputs)
    if op is ops.where:
        dtypes[0] = bool
    elif op.kind is Kind.GATHER:
        dtypes[1:] = [np.int64] * len(inputs[1:])
    elif op is fused_op:
        dtypes = [None] * len(inputs)
    result = TRANSLATIONS[op](g, *map(g.wire, inputs, dtypes), **settings)
    return result if type(result) is list else [result]


def loop(
    g: Graph,
    scan: ScanSpec,
    step: Callable[..., list[Wire]],
    steps: Value,
    states: list[Wire],
    xs: list[Wire],
    ys: list[Any],
) -> list[Wire]:
    """A scan as a Loop. ONNX also has Scan, but ONNX Runtime cannot run that for no steps."""

    def body(i: Wire, going: Wire, *state: Wire) -> list[Wire]:
        time = g.op("Sub", g.op("Sub", steps, 1), i) if scan.reverse else i
        return [going, *step(*state, *(g.op("Gather", x, time) for x in xs))]

    counters = [Wire("", np.dtype(np.int64)), Wire("", np.dtype(bool))]
    results = g.node(
        "Loop", [steps, True, *states], states + ys, body=g.body(body, counters + states)
    )
    for i, y in enumerate(ys, len(states)):
        # After no steps, a Loop does not know the sizes of its outputs.
        results[i] = g.op("Reshape", results[i], g.ints(steps, *y.shape), allowzero=1)
    states, ys, totals = scan.made(results)
    ys = [_flip(g, y, (0,)) if scan.reverse else y for y in ys]
    return states + ys + [g.op("ReduceSum", total, [0], keepdims=0) for total in totals]


def _fused(g: Graph, x: Wire, *rest: Wire, kind: str, reverse: bool, activation: Any) -> list[Wire]:
    """ONNX Runtime aborts on an empty x, and forgets the state of a row with no steps."""
    weights, lengths = rest[:3], [each for each in rest if each.dtype.kind == "i"]
    states = rest[3 : len(rest) - len(lengths)]
    size, like = states[0].shape[1], [*states, x._replace(shape=(None,) * 3)]
    options: dict[str, Any] = {"linear_before_reset": 1} if kind == "GRU" else {}
    if kind == "RNN":
        name = {"tanh": "Tanh", "relu": "Relu", "identity": "LeakyRelu"}[activation]
        options = {"activations": [name], "activation_alpha": [1.0]}
    options |= {"hidden_size": size, "direction": "reverse" if reverse else "forward"}

    def run() -> list[Wire]:
        counts = g.wire(lengths[0], np.int32) if lengths else ABSENT
        first = [g.op("Unsqueeze", state, [0]) for state in states]
        y, *last = g.node(kind, [x, *weights, counts, *first], like, **options)
        last = [g.op("Squeeze", state, [0]) for state in last]
        if lengths:
            ran = g.op("Unsqueeze", g.op("Less", 0, lengths[0], dtype=bool), [1])
            last = [g.op("Where", ran, new, old) for new, old in zip(last, states)]
        made = [*last, g.op("Squeeze", y, [1])]
        return [old._replace(name=new.name) for old, new in zip(like, made)]

    def skip() -> list[Wire]:
        shape = g.op("Concat", g.op("Shape", x, end=2), [size], axis=0)
        return [*states, *g.node("Expand", [np.float32(0), shape], like[-1:])]

    empty = g.op("Equal", g.op("Size", x), 0)
    return g.node("If", [empty], like, then_branch=g.body(skip), else_branch=g.body(run))


def _flip(g: Graph, x: Wire, axis: Shape) -> Wire:
    for each in axis:
        x = g.op("Slice", x, [-1], [-_END], [each], [-1])
    return x


def _sliced(g: Graph, x: Wire, axis: int, start: Value, stop: Value, step: Value = None) -> Wire:
    """x[start:stop:step] along an axis."""
    if isinstance(step, int) and step < 0:  # going backwards, ONNX clips bounds unlike NumPy
        start, stop = (None if n is None else g.op("Sub", -1, n) for n in (start, stop))
        x, step = _flip(g, x, (axis,)), -step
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


def _remainder(g: Graph, a: Wire, b: Wire) -> Wire:
    """It has the sign of b. Of integers, it is 0 where b is."""
    zero = g.wire(0, a.dtype)
    if a.dtype.kind != "f":
        return g.op("Mod", a, _or_1(g, b))
    left = g.op("Mod", a, b, fmod=1)
    opposed = g.op("Less", g.op("Mul", left, g.op("Sign", b)), zero)
    return g.op("Where", opposed, g.op("Add", left, b), left, dtype=a.dtype)


def _floor_divide(g: Graph, a: Wire, b: Wire) -> Wire:
    whole = g.op("Sub", a, _remainder(g, a, b))
    if a.dtype.kind != "f":
        return g.op("Mul", g.op("Div", whole, _or_1(g, b)), g.op("Abs", g.op("Sign", b)))
    by_zero = g.op("Equal", b, g.wire(0, b.dtype))
    return g.op("Round", g.op("Div", g.op("Where", by_zero, a, whole, dtype=a.dtype), b))


def _or_1(g: Graph, n: Wire) -> Wire:
    return g.op("Where", g.op("Equal", n, 0), 1, n, dtype=n.dtype)


def _stack(g: Graph, *parts: Wire, axis: int) -> Wire:
    return g.op("Concat", *(g.op("Unsqueeze", x, [axis]) for x in parts), axis=axis)


def _unstack(g: Graph, x: Wire, axis: int) -> list[Wire]:
    count: Any = x.shape[axis]
    return [g.op("Gather", x, i, axis=axis) for i in range(count)]


def _index(g: Graph, x: Wire, *arrays: Wire, key: tuple[Any, ...]) -> Wire:
    """NumPy's x[key]: first the slices and new axes, then whatever integers and arrays pick."""
    unnamed = len(x.shape) - sum(k is not None and k is not ... for k in key)
    rank = len(x.shape) + key.count(None)
    axis, rest, picks, places = 0, iter(arrays), {}, []
    for place, k in enumerate(key):
        if k is None:
            x = g.op("Unsqueeze", x, [axis])
        elif type(k) is tuple:
            x = x if k == (None, None, None) else _sliced(g, x, axis, *k)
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
    points = _stack(g, *(g.op("Expand", pick, shape) for pick in picks.values()), axis=-1)
    x = g.op("GatherND", g.op("Transpose", x, perm=[*picks, *others]), points)
    if places[-1] - places[0] >= len(places) or min(picks) == 0:
        return x
    new = max(len(pick.shape) for pick in picks.values())
    old = range(new, new + len(others))
    return g.op("Transpose", x, perm=[*old[: min(picks)], *range(new), *old[min(picks) :]])


def _scatter(g: Graph, values: Wire, *arrays: Wire, key: tuple[Any, ...], shape: Shape) -> Wire:
    """Adds each value to the place in the flattened result that the key picks for it."""
    sizes = g.ints(*shape)
    flat = g.op("Range", 0, g.op("ReduceProd", sizes, keepdims=0), 1)
    places = g.op("Reshape", flat, sizes, allowzero=1)._replace(shape=shape)
    picked = (g.op("Reshape", x, [-1]) for x in (_index(g, places, *arrays, key=key), values))
    zeros = g.op("Expand", g.wire(0, values.dtype), g.op("Shape", flat))
    total = g.op("ScatterElements", zeros, *picked, reduction="add")
    return g.op("Reshape", total, sizes, allowzero=1)


TRANSLATIONS: dict[Op, Translation] = {
    ops.add: _node("Add"),
    ops.subtract: _node("Sub"),
    ops.multiply: _node("Mul"),
    ops.divide: _node("Div"),
    ops.remainder: _remainder,
    ops.floor_divide: _floor_divide,
    ops.negative: _node("Neg"),
    ops.matmul: _node("MatMul"),
    ops.power_op: _node("Pow"),
    ops.exp: _node("Exp"),
    ops.log: _node("Log"),
    ops.sqrt: _node("Sqrt"),
    ops.sin: _node("Sin"),
    ops.cos: _node("Cos"),
    ops.tanh: _node("Tanh"),
    ops.abs: _node("Abs"),
    ops.sign: _node("Sign"),
    ops.floor: lambda g, x: g.op("Floor", x) if x.dtype.kind == "f" else x,
    ops.rint: _node("Round"),
    ops.maximum: _node("Max"),
    ops.minimum: _node("Min"),
    ops.where: lambda g, condition, a, b: g.op("Where", condition, a, b, dtype=a.dtype),
    ops.less: _node("Less", dtype=bool),
    ops.less_equal: _node("LessOrEqual", dtype=bool),
    ops.equal: _node("Equal", dtype=bool),
    ops.bitwise_and: _logical("And"),
    ops.bitwise_or: _logical("Or"),
    ops.bitwise_xor: _logical("Xor"),
    ops.invert: _logical("Not"),
    ops.astype_op: lambda g, x, dtype: x,  # a cast follows every op
    watch_op: lambda g, x: x,
    ops.sum_op: _reduction("ReduceSum"),
    ops.mean_op: _reduction("ReduceMean"),  # its form in ops depends on sizes
    ops.max_op: _reduction("ReduceMax"),
    ops.min_op: _reduction("ReduceMin"),
    ops.cumsum_op: lambda g, x, axis: g.op("CumSum", x, axis),
    ops.reshape_op: lambda g, x, shape: g.op("Reshape", x, g.ints(*shape), allowzero=1),
    ops.broadcast_op: lambda g, x, shape: g.op("Expand", x, g.ints(*shape)),
    ops.transpose_op: lambda g, x, axes: g.op("Transpose", x, perm=axes) if axes else x,
    ops.flip_op: _flip,
    ops.concat_op: lambda g, *parts, axis: g.op("Concat", *parts, axis=axis),
    ops.stack_op: _stack,
    ops.unstack_op: _unstack,
    ops.index_op: _index,
    ops.scatter_op: _scatter,
    fused_op: _fused,
}
