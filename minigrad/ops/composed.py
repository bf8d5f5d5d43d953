"""Functions that only call ops, and so need no rule."""

import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.ops.elementwise import abs, as_float, astype, multiply, require, where, widened
from minigrad.ops.indexing import getitem
from minigrad.ops.reductions import max, min, root, sum
from minigrad.ops.shapes import (
    along_one,
    axes_of,
    broadcast_to,
    concat,
    expand_dims,
    reshape,
    split,
    stack,
    tensor_or_array,
    unstack,
)
from minigrad.tensors import Axes, Tensor, Value, as_tensor, shape_of


def norm(
    x: Value, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    """(Σ |x|^ord)^(1/ord), by default the Euclidean length. At 0 its gradient is 0."""
    x = as_float(x)
    if ord is None or ord == "fro":
        ord = 2
    elif isinstance(ord, str) or ord == 0 or len(axes_of(x, axis)) != 1:
        raise ValueError(
            f"norm takes an ord other than 0 along one axis, not {ord=} with {axis=} of shape "
            f"{x.shape}; pass axis=, or leave ord out for the Euclidean length"
        )
    if math.isinf(ord := float(ord)):
        return (max if ord > 0 else min)(abs(x), axis, keepdims)
    wide = widened(x)
    powers = wide * wide if ord == 2 else abs(wide) ** ord
    return astype(root(sum(powers, axis, keepdims), ord), x.dtype)


def cumprod(x: Value, axis: int | None = None) -> Tensor:
    """Running products along an axis, or of the flattened x. Gradients are exact at a 0 too."""
    x, axis = along_one(x, axis)
    x = astype(x, np.cumprod(np.ones(0, x.dtype)).dtype)  # small integers widen
    return stack(itertools.accumulate(unstack(x, axis), multiply), axis) if x.size else x


def pad(
    x: Value, pad_width: Value, mode: Any = "constant", constant_values: ArrayLike = 0
) -> Tensor:
    """x with (before, after) more elements on each axis.

    >>> mg.pad(mg.tensor([1, 2]), (2, 1))
    tensor([0, 0, 1, 2, 0])
    """
    x, widths = tensor_or_array(x), np.asarray(pad_width)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"pad's mode is constant, edge, reflect, symmetric or wrap, not {mode!r}")
    fits = widths.shape[:-1] in ((), (1,), (x.ndim,)) and widths.shape[-1:] in ((), (1,), (2,))
    if not fits or (widths < 0).any():
        raise ValueError(
            f"pad needs (before, after), 0 or more, for each axis of {x.shape}, not {pad_width}"
        )
    values = np.full((x.ndim, 2), np.asarray(constant_values, x.dtype))
    for axis, ends in enumerate(np.full((x.ndim, 2), widths).tolist()):
        if mode == "constant" and any(ends):
            before = _filling(x, axis, ends[0], values[axis, 0])
            after = _filling(x, axis, ends[1], values[axis, 1])
            x = concat([*before, x, *after], axis)
        elif any(ends):
            x = _take(x, np.pad(np.arange(x.shape[axis]), ends, mode), axis)
    return x


def _filling(x: Value, axis: int, width: int, value: Value) -> list[Value]:
    if not width:
        return []
    value = as_tensor(value) if isinstance(x, Tensor) else value  # a trace then sees one number
    return [broadcast_to(value, (*x.shape[:axis], width, *x.shape[axis + 1 :]))]


def roll(x: Value, shift: int | tuple[int, ...], axis: Axes = None) -> Tensor:
    """x, moved on by `shift` places. What falls off the end comes back at the start."""
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), shape_of(x))
    for places, along in np.broadcast(shift, axis):
        x, along = along_one(x, along)
        x = concat(split(x, [-operator.index(places) % (x.shape[along] or 1)], along)[::-1], along)
    return x


def repeat(x: Value, repeats: Value, axis: int | None = None) -> Tensor:
    """Each element `repeats` times in a row, along an axis or in the flattened x."""
    x, axis = along_one(x, axis)
    places = np.repeat(np.arange(x.shape[axis]), np.asarray(repeats))
    if np.ndim(repeats):
        return _take(x, places, axis)
    shape = list(x.shape)
    copies = broadcast_to(expand_dims(x, axis + 1), np.insert(shape, axis + 1, repeats))
    shape[axis] = len(places)
    return reshape(copies, shape)


def tril(x: Value, k: int = 0) -> Tensor:
    """x with zeros above the k-th diagonal of its last two axes."""
    return where(_triangle(x, k), x, False)


def triu(x: Value, k: int = 0) -> Tensor:
    """x with zeros below the k-th diagonal of its last two axes."""
    return where(_triangle(x, k - 1), False, x)


def _triangle(x: Value, k: int) -> Value:
    if not (shape := shape_of(x)):
        raise ValueError("a triangle is part of a matrix, and this is a single number")
    return np.tri(shape[-2:][0], shape[-1], k, bool)


def one_hot(indices: Value, num_classes: int, dtype: DTypeLike = np.float32) -> Tensor:
    """From integers (...) to (..., num_classes), with a 1 at each index and 0 elsewhere."""
    indices = tensor_or_array(indices)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"one_hot takes integers, not {indices.dtype}; use .astype(int)")
    message = f"index {{}} is not a class: expected 0 to {num_classes - 1}"
    indices = require(indices, (indices < 0) | (indices >= num_classes), message)
    return astype(expand_dims(indices, -1) == np.arange(operator.index(num_classes)), dtype)


def _take(x: Value, places: Value, axis: int) -> Value:
    return getitem(x, (*[slice(None)] * axis, places))
