"""Ops along axes: sums, extremes, and the softmax family."""

import builtins
import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad.graph import Op, Rule
from minigrad.ops.elementwise import abs, as_float, astype, exp, log, sqrt, where
from minigrad.ops.shapes import axes_of, broadcasting, flipping, reshape, reshaping
from minigrad.tensors import Axes, Shape, Value, shape_of

_add_up: Rule = np.add.reduce


def _kept(y: Value, x: Value, axis: Shape) -> Value:
    """A reduced value with its lost axes back, at size 1, so that it broadcasts against x."""
    return reshaping(y, shape=tuple([1 if i in axis else n for i, n in enumerate(x.shape)]))


def _spread(g: Value, x: Value, axis: Shape) -> Value:
    return broadcasting(_kept(g, x, axis) if g.ndim else g, shape=x.shape)


def _count(x: Value, axis: Shape) -> int:
    return math.prod(map(shape_of(x).__getitem__, axis))


def _among_ties(g: Value, y: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    """The elements that equal the extreme share its gradient equally."""
    chosen = astype((x == _kept(y, x, axis)) | (x != x), g.dtype)
    return chosen * (_kept(g, x, axis) / summing(chosen, axis=axis, keepdims=True))


def _sum(x: Value, axis: Shape, keepdims: bool) -> Value:
    x = np.asarray(x)
    if x.dtype.char == "e":  # counting in float16 gets stuck at 2048
        return _sum(x.astype(np.float32), axis, keepdims).astype(np.float16)
    return _add_up(x, axis, keepdims=keepdims)


def _mean(x: Value, axis: Shape, keepdims: bool) -> Value:
    x = np.asarray(x)
    if x.dtype.char in "fd":  # np.mean's other cases cost more than a small sum does
        return _sum(x, axis, keepdims) / _count(x, axis)
    return x.mean(axis, keepdims=keepdims)


summing = Op("sum", _sum, lambda g, y, x, axis, keepdims: _spread(g, x, axis))
averaging = Op(
    "mean",
    _mean,
    lambda g, y, x, axis, keepdims: _spread(g * (1 / builtins.max(_count(x, axis), 1)), x, axis),
)
largest = Op("max", np.maximum.reduce, _among_ties)
smallest = Op("min", np.minimum.reduce, _among_ties)
accumulating: Op = Op(
    "cumsum",
    np.cumsum,
    lambda g, y, x, axis: flipping(accumulating(flipping(g, axis=axis), axis=axis), axis=axis),
)


def sum(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The sum along the given axes, or of everything."""
    return summing(x, axis=axes_of(x, axis), keepdims=keepdims)


def mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The mean along the given axes, or of everything."""
    return averaging(x, axis=axes_of(x, axis), keepdims=keepdims)


def var(x: Value, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Value:
    """The mean squared distance from the mean. As in NumPy, it divides by n − ddof."""
    freedom = builtins.max(_count(x, axes_of(x, axis)) - float(ddof), 0)
    return sum((x - mean(x, axis, keepdims=True)) ** 2, axis, keepdims) / freedom


def std(x: Value, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Value:
    """The square root of `var`."""
    return sqrt(var(x, axis, keepdims, ddof))


def max(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The largest element along the given axes. Ties share the gradient."""
    return largest(x, axis=axes_of(x, axis), keepdims=keepdims)


def min(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The smallest element along the given axes. Ties share the gradient."""
    return smallest(x, axis=axes_of(x, axis), keepdims=keepdims)


def cumsum(x: Value, axis: int | None = None) -> Value:
    """Running totals along an axis, or of the flattened x."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    return accumulating(x, axis=normalize_axis_index(axis, len(shape_of(x))))


def sum_to(g: Value, shape: Shape) -> Value:
    """Undo broadcasting: add up the copies that stretched `shape` into the shape of g."""
    if g.shape[1:] == shape and g.dtype.char != "e":  # the usual case: a bias, and not float16
        return g.sum(0)
    extra = g.ndim - len(shape)
    stretched = [extra + i for i, n in enumerate(shape) if n != g.shape[extra + i]]
    total = summing(g, axis=(*range(extra), *stretched), keepdims=False)
    return reshaping(total, shape=shape) if stretched else total


# The softmax family. Their forwards are written in ops too, so the compiler can look inside.


def _peak(x: Value, axis: Shape) -> Value:
    """What to subtract so that exp cannot overflow."""
    if _count(x, axis) == 0:
        return 0
    peak = largest(x, axis=axis, keepdims=True)
    return where(abs(peak) == math.inf, 0, peak)


@np.errstate(divide="ignore", under="ignore")  # a row of −∞ has the sum 0, and log 0 = −∞ is right
def _logsumexp(x: Value, axis: Shape, keepdims: bool) -> Value:
    peak = _peak(x, axis)
    y = log(summing(exp(x - peak), axis=axis, keepdims=True)) + peak
    kept = tuple(n for i, n in enumerate(y.shape) if i not in axis)
    return y if keepdims else reshaping(y, shape=kept)


def _logsumexp_rule(g: Value, y: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    empty = _kept(y, x, axis) == -math.inf
    return where(empty, 0, _kept(g, x, axis) * softmaxing(where(empty, 0, x), axis=axis))


@np.errstate(under="ignore")
def _softmax(x: Value, axis: Shape) -> Value:
    weights = exp(x - _peak(x, axis))
    return weights / summing(weights, axis=axis, keepdims=True)


@np.errstate(divide="ignore", under="ignore")
def _log_softmax(x: Value, axis: Shape) -> Value:
    shifted = x - _peak(x, axis)
    return shifted - log(summing(exp(shifted), axis=axis, keepdims=True))


logsumexping = Op("logsumexp", _logsumexp, _logsumexp_rule)
softmaxing = Op(
    "softmax",
    _softmax,
    lambda g, y, x, axis: y * (g - summing(g * y, axis=axis, keepdims=True)),
)
log_softmaxing = Op(
    "log_softmax",
    _log_softmax,
    lambda g, y, x, axis: g - exp(y) * summing(g, axis=axis, keepdims=True),
)


def logsumexp(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """log Σ exp(x), without overflow."""
    return logsumexping(as_float(x), axis=axes_of(x, axis), keepdims=keepdims)


def softmax(x: Value, axis: Axes = -1) -> Value:
    """exp(x) / Σ exp(x), without overflow."""
    return softmaxing(as_float(x), axis=axes_of(x, axis))


def log_softmax(x: Value, axis: Axes = -1) -> Value:
    """x − log Σ exp(x), without overflow."""
    return log_softmaxing(as_float(x), axis=axes_of(x, axis))
