"""A `Recurrent` layer: a loop for each of its cells."""

from __future__ import annotations

from typing import NamedTuple, TypeGuard, TypeVar

import numpy as np

from minigrad.models.export.graph import Graph, Wire
from minigrad.models.export.loop import scan
from minigrad.models.export.step import Step
from minigrad.models.export.translations import stack
from minigrad.models.module import Module
from minigrad.models.recurrent import Recurrent

M = TypeVar("M", bound=Module)


class Takes(NamedTuple):
    """Which inputs the file has, beside "input"."""

    state: bool
    lengths: bool


class Run(NamedTuple):
    ys: list[Wire]
    state: list[Wire]
    lengths: Wire | None


def whole_layer(g: Graph, layer: Recurrent, takes: Takes) -> list[Wire]:
    """Give g the layer's input and outputs, and return its final state."""
    axes = ("batch", "steps") if layer.batch_first else ("steps", "batch")
    x = g.input("input", layer.dtype, (*axes, layer.input_size))
    ys, state, _ = recurrent(g, layer, swapped(g, x) if layer.batch_first else x, takes)
    for i, y in enumerate(ys):
        g.output(f"output_{i}" if i else "output", swapped(g, y) if layer.batch_first else y)
    return state


def recurrent(g: Graph, layer: Recurrent, x: Wire, takes: Takes) -> Run:
    """What `Recurrent` computes from x, which is (steps, batch, ...)."""
    require(layer, Recurrent)
    count = len(layer.cells)
    first = Step(g, layer.cells[0], x, layer.dtype)
    given = [
        g.input(f"state_{i}", dtype, (count, *axes))
        for i, (dtype, axes) in enumerate(first.state_specs if takes.state else [])
    ]
    lengths = g.input("lengths", np.int64, ("batch",)) if takes.lengths else None

    ends, ys = [], [x]
    for index, cell in enumerate(layer.cells):
        reverse = layer.bidirectional and index % 2 == 1
        if not reverse:
            (x,) = ys
        step = Step(g, cell, x, layer.dtype) if index else first
        start = [g.op("Gather", part, index).shaped(*part.shape[1:]) for part in given]
        last, outputs = scan(g, step, start or step.initial_state(), x, reverse, lengths)
        ys = [_joined(g, *pair) for pair in zip(ys, outputs)] if reverse else outputs
        ends.append(last)
    state = [stack(g, *parts, axis=0).shaped(count, *parts[0].shape) for parts in zip(*ends)]
    return Run(ys, state, lengths)


def _joined(g: Graph, a: Wire, b: Wire) -> Wire:
    width = int(a.shape[-1]) + int(b.shape[-1])
    return g.op("Concat", a, b, axis=-1).shaped(*a.shape[:-1], width)


def swapped(g: Graph, x: Wire) -> Wire:
    order = [1, 0, *range(2, len(x.shape))]
    return g.op("Transpose", x, perm=order).shaped(*(x.shape[i] for i in order))


def behaves_as(model: object, kind: type[M]) -> TypeGuard[M]:
    return isinstance(model, kind) and type(model).forward is kind.forward


def require(part: object, kind: type[M]) -> M:
    if not behaves_as(part, kind):
        raise TypeError(f"export_onnx cannot take a {type(part).__name__} for the {kind.__name__}")
    return part
