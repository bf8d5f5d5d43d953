"""Ops that move elements about. The rule of each moves the gradient back."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.graph import Kind, Op
from minigrad.tensors import Axes, Shape, Tensor, Value, shape_of, to_array

reshape_op: Op = Op(
    "reshape",
    Kind.VIEW,
    lambda x, shape: np.asarray(x).reshape(shape),
    lambda g, y, x, shape: reshape_op(g, shape=x.shape),
    hint="the new shape must hold the same number of elements; -1 works out one axis",
)
transpose_op: Op = Op(
    "transpose",
    Kind.VIEW,
    lambda x, axes: np.asarray(x).transpose(axes),
    lambda g, y, x, axes: transpose_op(g, axes=tuple(map(axes.index, range(len(axes))))),
)


def _stretch(x: Value, shape: Shape) -> Value:
    if getattr(x, "shape", None) == ():  # every loss comes this way, and NumPy's own is slow
        return np.ndarray(shape, x.dtype, x.data.toreadonly(), 0, (0,) * len(shape))
    return np.broadcast_to(x, shape)


broadcast_op = Op("broadcast_to", Kind.VIEW, _stretch, lambda g, y, x, shape: g)
flip_op: Op = Op("flip", Kind.VIEW, np.flip, lambda g, y, x, axis: flip_op(g, axis=axis))


@functools.lru_cache(maxsize=256)
def _keys_between(cuts: Shape, axis: int) -> list[tuple[slice, ...]]:
    return [(*[slice(None)] * axis, slice(*ends)) for ends in zip((0, *cuts), (*cuts, None))]


def _cut(x: Value, cuts: Shape, axis: int) -> tuple[Value, ...]:
    return tuple(map(np.asarray(x).__getitem__, _keys_between(cuts, axis)))


def _seams(parts: Sequence[Value], axis: int) -> Shape:
    return tuple(itertools.accumulate([part.shape[axis] for part in parts[:-1]]))


def _or_zeros(gradients: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    return [np.zeros(y.shape, y.dtype) if g is None else g for g, y in zip(gradients, outputs)]


concat_op: Op = Op(
    "concat",
    Kind.JOIN,
    lambda *parts, axis: np.concatenate(parts, axis),
    joint=lambda g, y, *parts, axis: split_op(g, cuts=_seams(parts, axis), axis=axis),
    hint="they must agree on every axis but the one that is joined; check axis=",
)
split_op: Op = Op(
    "split", Kind.VIEW, _cut, lambda gs, ys, x, cuts, axis: concat_op(*_or_zeros(gs, ys), axis=axis)
)
stack_op: Op = Op(
    "stack",
    Kind.JOIN,
    lambda *parts, axis: np.stack(parts, axis),
    joint=lambda g, y, *parts, axis: unstack_op(g, axis=axis),
    hint="they must all have one shape; pad them, or use mg.concat",
)
unstack_op: Op = Op(
    "unstack",
    Kind.VIEW,
    lambda x, axis: tuple(map(np.asarray, np.moveaxis(x, axis, 0))),
    lambda gs, ys, x, axis: stack_op(*_or_zeros(gs, ys), axis=axis),
)


def axes_of(x: Value, axis: Axes) -> Shape:
    """`axis` as a tuple of axes of x, counted from 0. None is all of them."""
    ndim = len(shape_of(x))
    if type(axis) is int:
        return (normalize_axis_index(axis, ndim),)
    if isinstance(axis, (Tensor, float, np.floating)):
        given = axis.describe() if isinstance(axis, Tensor) else axis
        raise TypeError(
            f"an axis is an integer or a tuple of them, not {given}; "
            "to combine two values element by element, use mg.maximum, mg.minimum or +"
        )
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def tensor_or_array(x: Value) -> Value:
    return x if isinstance(x, Tensor) or type(x) is np.ndarray else to_array(x)


def along_one(x: Value, axis: int | None) -> tuple[Value, int]:
    """x and `axis`, counted from 0. None is the one axis of the flattened x."""
    if axis is None:
        return reshape(x, -1), 0
    return tensor_or_array(x), normalize_axis_index(axis, len(shape_of(x)))


def _as_shape(shape: int | Iterable[int]) -> Shape:
    return tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))


def reshape(x: Value, shape: int | Iterable[int]) -> Tensor:
    """The same elements in a new shape. One axis may be -1, for "whatever fits"."""
    return reshape_op(x, shape=_as_shape(shape))


def broadcast_to(x: Value, shape: int | Iterable[int]) -> Tensor:
    """x, repeated along new axes and axes of size 1 until it has `shape`."""
    return broadcast_op(x, shape=_as_shape(shape))


def transpose(x: Value, axes: Axes = None) -> Tensor:
    """x with its axes in the given order, or reversed."""
    order = tuple(range(len(shape_of(x)) - 1, -1, -1)) if axes is None else axes_of(x, axes)
    return transpose_op(x, axes=order)


def swapaxes(x: Value, axis1: int, axis2: int) -> Tensor:
    """x with two axes exchanged."""
    axes = list(axes_of(x, None))
    i, j = normalize_axis_index(axis1, len(axes)), normalize_axis_index(axis2, len(axes))
    axes[i], axes[j] = j, i
    return transpose_op(x, axes=tuple(axes))


def moveaxis(x: Value, source: Value, destination: Value) -> Tensor:
    """x with an axis, or several, in new places. The others keep their order."""
    old, new = axes_of(x, source), axes_of(x, destination)
    if len(old) != len(new):
        raise ValueError(f"moveaxis needs a destination for each of {source}, not {destination}")
    order = [axis for axis in axes_of(x, None) if axis not in old]
    for place, axis in sorted(zip(new, old)):
        order.insert(place, axis)
    return transpose_op(x, axes=tuple(order))


def expand_dims(x: Value, axis: int | Shape) -> Tensor:
    """x with new axes of size 1."""
    return reshape_op(x, shape=np.expand_dims(_hollow(x), axis).shape)


def squeeze(x: Value, axis: Axes = None) -> Tensor:
    """x without the given axes of size 1, or without all of them."""
    return reshape_op(x, shape=np.squeeze(_hollow(x), axis).shape)


def _hollow(x: Value) -> Value:
    """An array with the shape of x and no bytes, on which NumPy can work out a shape."""
    return np.empty(shape_of(x), dtype=[])


def flip(x: Value, axis: Axes = None) -> Tensor:
    """x, reversed along the given axes, or along all."""
    return flip_op(x, axis=axes_of(x, axis))


def concat(parts: Iterable[Value], axis: int | None = 0) -> Tensor:
    """Join along an existing axis.

    >>> mg.concat([mg.tensor([1, 2]), mg.tensor([3])])
    tensor([1, 2, 3])
    """
    parts = _some(parts, axis, "concat")
    if axis is None:
        return concat([reshape(part, -1) for part in parts])
    return concat_op(*parts, axis=normalize_axis_index(axis, len(shape_of(parts[0]))))


def stack(parts: Iterable[Value], axis: int = 0) -> Tensor:
    """Join along a new axis."""
    parts = _some(parts, axis, "stack")
    return stack_op(*parts, axis=normalize_axis_index(axis, len(shape_of(parts[0])) + 1))


def _some(parts: Iterable[Value], axis: Value, name: str) -> list[Value]:
    if getattr(axis, "ndim", 0):
        raise TypeError(f"{name} takes a list and an axis, not two tensors; write {name}([a, b])")
    if not (parts := list(parts)):
        raise ValueError(f"{name} needs at least one tensor, and the list is empty")
    return parts


def split(x: Value, sections: int | Iterable[int], axis: int = 0) -> list[Tensor]:
    """Cut x into that many equal parts, or at the given positions.

    >>> mg.split(mg.tensor([1, 2, 3, 4]), 2)
    [tensor([1, 2]), tensor([3, 4])]
    """
    shape = shape_of(x)
    axis = normalize_axis_index(axis, len(shape))
    size = shape[axis]
    if not isinstance(sections, (int, np.integer)):
        cuts = tuple(slice(cut).indices(size)[1] for cut in sections)
        if list(cuts) != sorted(cuts):
            raise ValueError(f"split needs its positions in rising order, not {cuts}")
    elif sections < 1 or size % sections:
        raise ValueError(
            f"axis {axis} of shape {shape} does not split into {sections} equal parts; "
            "check axis=, or pass the positions to cut at"
        )
    else:
        cuts = tuple([size // sections * i for i in range(1, sections)])
    return list(split_op(x, cuts=cuts, axis=axis))


def unstack(x: Value, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of x along an axis. One node serves them all, so a loop over them is linear."""
    return tuple(unstack_op(x, axis=normalize_axis_index(axis, len(shape_of(x)))))
