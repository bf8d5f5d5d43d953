"""Tells whether an op on whole sequences acts on each step separately, as a head or a loss does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from minigrad import ops
from minigrad.graph import Node
from minigrad.loops.opening import outputs_of
from minigrad.tensors import Shape, Tensor
from minigrad.tracing.axes import WHOLE, links
from minigrad.tracing.graphs import program_of
from minigrad.viz.figures.parts import needs_gradient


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


def times_of_inputs(node: Node, time: Time, steps: int) -> list[Time | None] | None:
    """Where time is in each input, given where it is in the result. None is a constant.

    If a step of the result may depend on other steps, there is no answer.
    """
    result, shapes = outputs_of(node)[0].shape, [np.shape(value) for value in node.values]
    if node.op is ops.reshape_op:  # which may merge time with the batch, either way round
        stride = time.run * math.prod(result[time.axis + 1 :])
        for other in possible_times(shapes[0], steps):
            if other.run * math.prod(shapes[0][other.axis + 1 :]) == stride:
                return [other]
        return None
    program, _ = program_of([node], [], [])
    for link in links(program.instructions[0], program):
        if (len(shapes), time.axis) in link and min(link)[0] < len(shapes):
            axes = dict(link)
            return [Time(axes[i], time.run) if i in axes else None for i in range(len(shapes))]
    return None


def delay_of(x: Tensor, time: Time, steps: int) -> tuple[Tensor, int] | None:
    """If x is another sequence, padded and sliced along time: that one, and how far x lags it."""
    source, lag, axis = x, 0, time.axis
    while (node := source.node) and (source is x or source.shape[axis] != steps):
        longest = max(node.inputs, key=lambda y: (needs_gradient(y), np.size(y)), default=x)
        *others, cut = node.settings.get("key") or [None]
        if node.op is ops.concat_op and node.settings["axis"] == axis:
            place = [each is longest for each in node.inputs].index(True)
            lag += sum(each.shape[axis] for each in node.inputs[:place])
            if any(needs_gradient(each) for each in node.inputs if each is not longest):
                return None
        elif node.op is ops.index_op and others == [WHOLE] * axis and type(cut) is tuple:
            start, _, stride = slice(*cut).indices(longest.shape[axis])
            lag -= start
            if stride != 1:
                return None
        else:
            return None
        source = longest
    return (source, lag) if source is not x and source.shape == x.shape else None


def moves_only_time(node: Node, time: Time) -> bool:
    """Whether each step of the result is that step of the input, as with `batch_first`."""
    others = [a for i, a in enumerate(node.settings.get("axes", ())) if i != time.axis]
    return node.op is ops.transpose_op and others == sorted(others)
