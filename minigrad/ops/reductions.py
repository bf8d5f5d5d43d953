"""Ops along axes: sums, extremes, and the softmax family."""

import builtins
import functools
import math
import operator

import numpy as np

from minigrad.graph import Kind, Op, Rule
from minigrad.ops.elementwise import (
    abs,
    as_float,
    astype,
    exp,
    in_one_pass,
    log,
    sqrt,
    where,
    widened,
)
from minigrad.ops.shapes import along_one, axes_of, broadcast_op, flip_op, reshape, reshape_op
from minigrad.tensors import Axes, Shape, Tensor, Value

LONG = 1024  # a sum of more elements than this needs care to stay accurate
_FEW = 64  # NumPy may add this many one after another, and lose only the last digit

_add_up: Rule = np.add.reduce


def _kept(y: Value, x: Value, axis: Shape) -> Value:
    """A reduced value with its lost axes back, at size 1, so that it broadcasts against x."""
    return reshape_op(y, shape=tuple([1 if i in axis else n for i, n in enumerate(x.shape)]))


def _spread(g: Value, x: Value, axis: Shape) -> Value:
    return broadcast_op(_kept(g, x, axis) if g.ndim else g, shape=x.shape)


def _count(x: Value, axis: Shape) -> int:
    return math.prod(map(x.shape.__getitem__, axis))


def _among_ties(g: Value, y: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    """The elements that equal the extreme share its gradient equally."""
    chosen = astype((x == _kept(y, x, axis)) | (x != x), g.dtype)
    return chosen * (_kept(g, x, axis) / sum_op(chosen, axis=axis, keepdims=True))


def _wide_sum(x: Value, axis: Shape, keepdims: bool) -> Value:
    """A sum of floats, in float64. NumPy's own is pairwise only along the innermost axis."""
    if x.dtype.itemsize < 8:
        if x.dtype.itemsize == 4 and math.prod(x.shape[axis[0] :]) > 8 * LONG:
            x = _in_eighths(x, axis[0])  # widening is slow, so there should be less to widen
        return _add_up(x, axis, float, keepdims=keepdims)
    for i in axis:
        while x.shape[i] > 16 and not (i == x.ndim - 1 and x.flags.c_contiguous):
            x = _in_eighths(x, i)
        x = x.sum(i, keepdims=True)
    return x if keepdims else x.squeeze(axis)


def _in_eighths(x: Value, axis: int) -> Value:
    """Add the eighths of x to one another. What is left over follows them."""
    x = x.swapaxes(0, axis)
    parts, rest = x[len(x) % 8 :], x[: len(x) % 8]
    total = parts.reshape(8, len(x) // 8, *x.shape[1:]).sum(0)
    return (np.concatenate([total, rest]) if len(rest) else total).swapaxes(0, axis)


def _needs_care(x: Value, axis: Shape) -> bool:
    is_long = x.size > _FEW and _count(x, axis) > _FEW
    return bool(x.dtype.char == "e" or (is_long and x.dtype.kind == "f"))


def _sum(x: Value, axis: Shape, keepdims: bool) -> Value:
    if _needs_care(x := np.asarray(x), axis):
        return _wide_sum(x, axis, keepdims).astype(x.dtype)
    return _add_up(x, axis, keepdims=keepdims)


def _mean(x: Value, axis: Shape, keepdims: bool) -> Value:
    if _needs_care(x := as_float(np.asarray(x)), axis):
        return (_wide_sum(x, axis, keepdims) / _count(x, axis)).astype(x.dtype)
    return _add_up(x, axis, keepdims=keepdims) / _count(x, axis)


def _cumsum(x: Value, axis: int) -> Value:
    if not _needs_care(x, (axis,)):
        return np.cumsum(x, axis)
    totals = np.cumsum(x, axis, np.promote_types(x.dtype, float))
    if x.dtype.itemsize >= 8 and np.isfinite(totals).all():  # add what each addition rounded away
        totals += np.cumsum(x - np.diff(totals, axis=axis, prepend=0), axis)
    return totals.astype(x.dtype)


def _mean_in_ops(x: Value, axis: Shape, keepdims: bool) -> Value:
    x = as_float(x)
    wide = np.promote_types(x.dtype, float if _count(x, axis) > LONG else np.float32)
    return astype(sum_op(astype(x, wide), axis=axis, keepdims=keepdims) / _count(x, axis), x.dtype)


sum_op: Op = Op("sum", Kind.REDUCTION, _sum, lambda g, y, x, axis, keepdims: _spread(g, x, axis))
mean_op = Op(
    "mean",
    Kind.REDUCTION,
    _mean,
    lambda g, y, x, axis, keepdims: _spread(g * (1 / builtins.max(_count(x, axis), 1)), x, axis),
    in_ops=_mean_in_ops,
)
max_op = Op("max", Kind.REDUCTION, np.maximum.reduce, _among_ties)
min_op = Op("min", Kind.REDUCTION, np.minimum.reduce, _among_ties)
cumsum_op: Op = Op(
    "cumsum",
    Kind.REDUCTION,
    _cumsum,
    lambda g, y, x, axis: flip_op(cumsum_op(flip_op(g, axis=axis), axis=axis), axis=axis),
)


def sum(x: Value, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum along the given axes, or of everything."""
    return sum_op(x, axis=axes_of(x, axis), keepdims=keepdims)


def mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean along the given axes, or of everything."""
    return mean_op(x, axis=axes_of(x, axis), keepdims=keepdims)


def var(x: Value, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Tensor:
    """The mean squared distance from the mean. As in NumPy, it divides by n − ddof."""
    x = as_float(x)
    centred = widened(x) - mean(widened(x), axis, keepdims=True)
    centred = centred - mean(centred, axis, keepdims=True)  # or the mean's rounding is a spread
    freedom = builtins.max(_count(x, axes_of(x, axis)) - float(ddof), 0)
    return astype(sum(centred**2, axis, keepdims) / freedom, x.dtype)


def std(x: Value, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Tensor:
    """The square root of `var`. Where there is no spread, its gradient is 0."""
    x = as_float(x)
    return astype(root(var(widened(x), axis, keepdims, ddof)), x.dtype)


def root(x: Value, degree: float = 2) -> Value:
    """The root of a sum of powers. At 0 the gradient is 0, as it is for `abs`, and not 0 · ∞."""
    zero = x == 0
    x = where(zero, 1, x)
    return where(zero, 0, sqrt(x) if degree == 2 else x ** (1 / degree))


def max(x: Value, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element along the given axes. Ties share the gradient."""
    return max_op(x, axis=axes_of(x, axis), keepdims=keepdims)


def min(x: Value, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element along the given axes. Ties share the gradient."""
    return min_op(x, axis=axes_of(x, axis), keepdims=keepdims)


def _first_where(extreme: Op) -> Rule:
    def first(x: Value, axis: Shape, keepdims: bool) -> Value:
        count = _count(x, axis)
        places = np.arange(count, dtype=np.int32).reshape(-1, *[1] * (x.ndim - 1 - axis[0]))
        hit = (x == extreme(x, axis=axis, keepdims=True)) | (x != x)
        return astype(min_op(where(hit, places, count), axis=axis, keepdims=keepdims), np.intp)

    return first


def _position(name: str, extreme: Op) -> Op:
    def forward(x: Value, axis: Shape, keepdims: bool) -> Value:
        return getattr(np, name)(x, axis[0], keepdims=keepdims)

    return Op(name, Kind.REDUCTION, forward, in_ops=_first_where(extreme))


argmax_op, argmin_op = _position("argmax", max_op), _position("argmin", min_op)


def _one_axis(op: Op, x: Value, axis: int | None, keepdims: bool) -> Value:
    if axis is not None:
        return op(x, axis=axes_of(x, operator.index(axis)), keepdims=keepdims)
    return reshape(op(reshape(x, -1), axis=(0,), keepdims=False), (1,) * np.ndim(x) * keepdims)


def argmax(x: Value, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first largest element is, along an axis or in the flattened x."""
    return _one_axis(argmax_op, x, axis, keepdims)


def argmin(x: Value, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first smallest element is, along an axis or in the flattened x."""
    return _one_axis(argmin_op, x, axis, keepdims)


def cumsum(x: Value, axis: int | None = None) -> Tensor:
    """Running totals along an axis, or of the flattened x."""
    x, axis = along_one(x, axis)
    return cumsum_op(x, axis=axis)


def sum_to(g: Value, shape: Shape) -> Value:
    """Undo broadcasting: add up the copies that stretched `shape` into the shape of g."""
    total = sum_op(g, axis=_stretched(shape, g.shape), keepdims=False)
    return total if total.shape == shape else reshape_op(total, shape=shape)


@functools.lru_cache(maxsize=256)
def _stretched(shape: Shape, wide: Shape) -> Shape:
    extra = len(wide) - len(shape)
    return tuple(i for i, n in enumerate(wide) if i < extra or n != shape[i - extra])


# The softmax family. Their forwards are written in ops too, so the compiler can look inside.


def peak(x: Value, axis: Shape) -> Value:
    """What to subtract so that exp cannot overflow."""
    if _count(x, axis) == 0:
        return 0
    top = max_op(x, axis=axis, keepdims=True)
    return where(abs(top) == math.inf, 0, top)


@np.errstate(divide="ignore", under="ignore")  # a row of −∞ has the sum 0, and log 0 = −∞ is right
def _logsumexp(x: Value, axis: Shape, keepdims: bool) -> Value:
    top = peak(x, axis)
    y = log(sum_op(exp(x - top), axis=axis, keepdims=True)) + top
    kept = tuple(n for i, n in enumerate(y.shape) if i not in axis)
    return y if keepdims else reshape_op(y, shape=kept)


@np.errstate(under="ignore")
def _logsumexp_rule(g: Value, y: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    """g · softmax(x). Where x is huge, y has lost digits, so the weights are still added up."""
    y = _kept(y, x, axis)
    weights = exp(x - where(y == -math.inf, 0, y))
    total = sum_op(weights, axis=axis, keepdims=True)
    return weights * (_kept(g, x, axis) / where(y == -math.inf, 1, total))


@np.errstate(under="ignore")
def _softmax(x: Value, axis: Shape) -> Value:
    weights = exp(x - peak(x, axis))
    return weights / sum_op(weights, axis=axis, keepdims=True)


@np.errstate(divide="ignore", under="ignore")
def _log_softmax(x: Value, axis: Shape) -> Value:
    shifted = x - peak(x, axis)
    return shifted - log(sum_op(exp(shifted), axis=axis, keepdims=True))


logsumexp_op = in_one_pass("logsumexp", _logsumexp, _logsumexp_rule, kind=Kind.REDUCTION)
softmax_op = in_one_pass(
    "softmax",
    _softmax,
    lambda g, y, x, axis: y * (g - sum_op(g * y, axis=axis, keepdims=True)),
    kind=Kind.REDUCTION,
)
log_softmax_op = in_one_pass(
    "log_softmax",
    _log_softmax,
    lambda g, y, x, axis: g - exp(y) * sum_op(g, axis=axis, keepdims=True),
    kind=Kind.REDUCTION,
)


def _on_floats(op: Op, x: Value, axis: Axes, **settings: bool) -> Value:
    x = as_float(x)
    return astype(op(widened(x), axis=axes_of(x, axis), **settings), x.dtype)


def logsumexp(x: Value, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log Σ exp(x), without overflow."""
    return _on_floats(logsumexp_op, x, axis, keepdims=keepdims)


def softmax(x: Value, axis: Axes = -1) -> Tensor:
    """exp(x) / Σ exp(x), without overflow."""
    return _on_floats(softmax_op, x, axis)


def log_softmax(x: Value, axis: Axes = -1) -> Tensor:
    """x − log Σ exp(x), without overflow."""
    return _on_floats(log_softmax_op, x, axis)
