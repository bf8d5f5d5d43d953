"""The matrix product, and NumPy's other names for it."""

import math
import operator

import numpy as np
from numpy import ndarray

from minigrad.graph import Kind, Op
from minigrad.modes import Backend
from minigrad.ops.elementwise import multiply
from minigrad.ops.shapes import moveaxis, reshape, swapaxes
from minigrad.tensors import Value, shape_of

_LARGE = 1 << 19  # multiply-adds; BLAS would start its threads at about this size


def _product(a: Value, b: Value) -> Value:
    if type(a) is not ndarray or type(b) is not ndarray:
        a, b = np.asarray(a), np.asarray(b)
    if a.ndim <= 2 and b.ndim <= 2 and a.size > 1 and b.size > 1:
        if len(a) * b.size >= _LARGE and a.ndim == b.ndim == 2:
            return Backend.run(operator.matmul, a, b, size=len(a) * b.size)
        return a.dot(b)  # the same, with half the overhead; but it takes one element as a number
    if a.ndim > b.ndim >= 2:  # a few large products are faster than a stack of small ones
        y, extra = _product(_rows(a, b.ndim), b), a.ndim - b.ndim
        y = y.reshape(*y.shape[:-2], *a.shape[:extra], a.shape[-2], y.shape[-1])
        return moveaxis(y, range(b.ndim - 2), range(extra, a.ndim - 2)) if b.ndim > 2 else y
    return a @ b


def _rows(x: Value, ndim: int = 2) -> Value:
    """x with `ndim` axes. Those before them become more rows of each matrix."""
    extra = x.ndim - ndim
    stack = x.shape[extra:-2]
    if extra and stack:
        x = moveaxis(x, range(extra, x.ndim - 2), range(len(stack)))
    return x.reshape(*stack, math.prod(x.shape[len(stack) : -1]), x.shape[-1]) if extra else x


def _left_rule(g: Value, y: Value, a: Value, b: Value) -> Value:
    if b.ndim == 1:
        return g[..., None] * b
    if a.ndim == 1:
        return matmul(b, g[..., None])[..., 0]
    return matmul(g, b.T if b.ndim == 2 else swapaxes(b, -1, -2))


def _right_rule(g: Value, y: Value, a: Value, b: Value) -> Value:
    if b.ndim == 1:
        return matmul(g.reshape(-1), _rows(a))
    if a.ndim == 1:
        return a[:, None] * g[..., None, :]
    if a.ndim > b.ndim:
        a, g = _rows(a, b.ndim), _rows(g, b.ndim)
    return matmul(a.T if a.ndim == 2 else swapaxes(a, -1, -2), g)


matmul: Op = Op(
    "matmul",
    Kind.CONTRACTION,
    _product,
    _left_rule,
    _right_rule,
    hint="a @ b needs (..., n, k) and (..., k, m), or a vector of k; is a .T missing?",
)


def dot(a: Value, b: Value) -> Value:
    """`np.dot`: a @ b, or a * b if either is a number."""
    if not shape_of(a) or not shape_of(b):
        return multiply(a, b)
    if len(shape_of(b)) > 2:
        raise TypeError(f"dot records for a vector or a matrix, not shape {shape_of(b)}; use a @ b")
    return matmul(a, b)


def outer(a: Value, b: Value) -> Value:
    """`np.outer`: each element of a times each element of b."""
    return reshape(a, (-1, 1)) * reshape(b, (1, -1))
