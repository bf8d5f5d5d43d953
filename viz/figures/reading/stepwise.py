"""Tells whether an op on whole sequences acts on each step separately, as a head or a loss does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from minigrad import ops
from minigrad.graph import Node, Op
from minigrad.losses import surprise
from minigrad.tensors import Shape

ELEMENTWISE = {op.name: op for op in vars(ops.elementwise).values() if isinstance(op, Op)}
_ALONG_AXES = {"concat", "split", "flip", "cumsum", "softmax", "log_softmax"}
_WHOLE = (None, None, None)  # the slice `:`


class Time(NamedTuple):
    """Where time is in an array. Along `axis`, index i belongs to step `i // run % steps`.

    `run` is 1 until a reshape merges time with the batch.
    """

    axis: int = 0
    run: int = 1

    def pick(self, shape: Shape, steps: int, time: int) -> tuple[Any, ...]:
        """The index of one step."""
        rows = np.flatnonzero(np.arange(shape[self.axis]) // self.run % steps == time)
        return (*[slice(None)] * self.axis, time if shape[self.axis] == steps else rows)

    def step_shape(self, shape: Shape, steps: int) -> Shape:
        rows = [] if shape[self.axis] == steps else [shape[self.axis] // steps]
        return (*shape[: self.axis], *rows, *shape[self.axis + 1 :])


def possible_times(shape: Shape, steps: int) -> Iterator[Time]:
    for axis, size in enumerate(shape):
        if size and size % steps == 0:
            yield from {Time(axis): None, Time(axis, size // steps): None}


def results_of(node: Node) -> tuple[Any, ...]:
    return node.result if type(node.result) is tuple else (node.result,)


def times_of_inputs(node: Node, time: Time, steps: int) -> list[Time | None] | None:
    """Where time is in each input, given where it is in the result. None is a constant.

    If a step of the result may depend on other steps, there is no answer.
    """
    name, settings, axis = node.op.name, node.settings, time.axis
    result, shapes = results_of(node)[0].shape, [np.shape(value) for value in node.values]
    along = np.atleast_1d(settings.get("axis", [])).tolist()

    def at(axis: int) -> Time:
        return Time(axis, time.run)

    if name in ELEMENTWISE or name == "broadcast_to":
        axes = [axis - len(result) + len(shape) for shape in shapes]
        times = [at(a) if a >= 0 and s[a] == result[axis] else None for a, s in zip(axes, shapes)]
        return times if any(times) else None
    if name in _ALONG_AXES or settings.get("keepdims"):
        return None if axis in along else [time] * len(shapes)
    if "keepdims" in settings or name == "unstack":
        return [at([a for a in range(len(shapes[0])) if a not in along][axis])]
    if name == "stack":
        return None if axis in along else [at(axis - (axis > along[0]))] * len(shapes)
    if name == "transpose":
        return [at(settings["axes"][axis])]
    if name == "reshape":
        stride = time.run * math.prod(result[axis + 1 :])
        for other in possible_times(shapes[0], steps):
            if other.run * math.prod(shapes[0][other.axis + 1 :]) == stride:
                return [other]
    if name == "matmul" and len(shapes[1]) <= 2 and axis < len(shapes[0]) - 1:
        return [time, None]
    if name == "matmul" and len(shapes[0]) == len(shapes[1]) == 2:
        return [None, time]
    if name == "index" and settings["key"] == (ops.ARRAY,) and node.values[1].dtype != bool:
        return [None, time] if axis < len(shapes[1]) else None
    if name == "index" and len(shapes) == 1:
        key = settings["key"]
        untouched = key[: axis + 1] == (_WHOLE,) * (axis + 1) or (
            key[:1] == (...,) and axis <= min(len(shapes[0]), len(result)) - len(key)
        )
        return [time] if untouched else None
    return [time, time, None] if node.op is surprise else None


def moves_only_time(node: Node, time: Time) -> bool:
    """Whether each step of the result is that step of the input, as with `batch_first`."""
    others = [a for i, a in enumerate(node.settings.get("axes", ())) if i != time.axis]
    return node.op is ops.transpose_op and others == sorted(others)


def step_picked(node: Node, time: Time, steps: int) -> int | None:
    """Which step `sequence[-1]` and the like take."""
    if node.op is not ops.index_op or time.run != 1 or node.values[0].shape[time.axis] != steps:
        return None
    key = list(node.settings["key"])
    index = key.pop(time.axis) if len(key) > time.axis else None
    return index % steps if type(index) is int and all(k == _WHOLE for k in key) else None
