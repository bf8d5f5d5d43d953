"""`x[key]`, and its mirror image, which adds a gradient back to where the elements came from.

Index arrays are inputs of the node. The rest of the key is a setting, in a form that can be hashed:
a slice is `(start, stop, step)`, and `ARRAY` marks the place of the next index array. An index
that only counts along its axis, as the first one of `x[np.arange(len(x)), labels]` does, is `Each`.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.graph import Kind, Op
from minigrad.ops.shapes import along_one
from minigrad.tensors import Array, Shape, Tensor, Value, shape_of

Key = tuple[Any, ...]
ARRAY = "array"


@dataclass(frozen=True)
class Each:
    """`np.arange(size)`, with `trailing` more axes of size 1."""

    size: int
    trailing: int = 0


def numpy_key(key: Key, arrays: Sequence[Value] = ()) -> Key:
    rest = iter(arrays)

    def item(k: Any) -> Any:
        if type(k) is Each:
            return np.arange(k.size).reshape(k.size, *[1] * k.trailing)
        return slice(*k) if type(k) is tuple else next(rest) if k is ARRAY else k

    return tuple(map(item, key))


def add_at(total: Array, values: Array, *arrays: Array, key: Key) -> Array:
    """`total[key] += values`, in place. An element that is picked twice gets both values."""
    picked = numpy_key(key, arrays)
    if all(array.dtype == bool for array in arrays):  # nothing can be picked twice
        total[picked] += values
    elif values.size < 1024 or not total.flags.c_contiguous:
        np.add.at(total, picked, values)
    else:  # `add.at` is only fast on flat arrays
        np.add.at(total.reshape(-1), _places(total.shape, picked).reshape(-1), values.reshape(-1))
    return total


def _places(shape: Shape, picked: Key) -> Value:
    """Where each picked element is in the flattened array."""
    if not all(isinstance(k, np.ndarray) and k.dtype.kind == "i" for k in picked):
        return np.arange(math.prod(shape)).reshape(shape)[picked]
    # Whole rows, as in an embedding, whose table may be far larger than what is picked.
    rows = np.ravel_multi_index(picked, shape[: len(picked)], mode="wrap")
    width = math.prod(shape[len(picked) :])
    return rows if width == 1 else np.add.outer(rows * width, np.arange(width))


def _scatter(values: Array, *arrays: Array, key: Key, shape: Shape) -> Array:
    return add_at(np.zeros(shape, values.dtype), values, *arrays, key=key)


index_op: Op = Op(
    "index",
    Kind.GATHER,
    lambda x, *arrays, key: np.asarray(x)[numpy_key(key, arrays)],
    lambda g, y, x, *arrays, key: scatter_op(g, *arrays, key=key, shape=x.shape),
    passes_nan=True,
)
scatter_op: Op = Op(
    "scatter",
    Kind.GATHER,
    _scatter,
    lambda g, y, values, *arrays, key, shape: index_op(g, *arrays, key=key),
)


def getitem(x: Value, key: Any) -> Value:
    """x[key], for every key that NumPy takes."""
    items: list[Any] = []
    arrays = []
    for k in key if type(key) is tuple else (key,):
        if type(k) is slice:
            bounds = k.start, k.stop, k.step
            items.append(tuple(None if n is None else operator.index(n) for n in bounds))
        elif k is None or k is Ellipsis or type(k) in (int, Each):
            items.append(k)
        elif isinstance(k, np.integer):
            items.append(int(k))
        elif type(key) is tuple and _counts(k):
            items.append(Each(len(k), k.ndim - 1))
        else:
            items.append(ARRAY)
            arrays.append(_index_array(k))
    return index_op(x, *arrays, key=tuple(items))


def _counts(k: Value) -> bool:
    if type(k) is not np.ndarray or k.dtype.kind != "i" or k.shape[:1] != (k.size,):
        return False
    return bool((k.ravel() == np.arange(k.size)).all())


def _index_array(k: Value) -> Value:
    if not isinstance(k, Tensor | np.ndarray):
        k = np.asarray(k) if np.size(k) else np.asarray(k, int)
    if k.dtype.kind not in "biu":
        raise IndexError(f"an index must be integers or booleans, not {k.dtype}; use .astype(int)")
    return k


def take_along_axis(x: Value, indices: Value, axis: int | None = -1) -> Tensor:
    """For each position on the other axes, the elements that `indices` picks along `axis`.

    >>> mg.take_along_axis(mg.tensor([[1, 2], [3, 4]]), [[1], [0]], axis=1)
    tensor([[2],
            [3]])
    """
    x, axis = along_one(x, axis)
    shape = shape_of(x)
    if len(shape_of(indices)) != len(shape):
        raise ValueError(
            f"indices need as many axes as x, of shape {shape}, but have shape "
            f"{shape_of(indices)}; add one with indices[..., None]"
        )
    key: list[Any] = [Each(size, len(shape) - 1 - i) for i, size in enumerate(shape)]
    key[axis] = indices
    return getitem(x, tuple(key))
