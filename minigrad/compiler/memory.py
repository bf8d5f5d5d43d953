"""Where values live while a loop runs, and the statements that work on them.

All sizes and strides are in elements, and describe one row of the batch at one step.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler.matrices import Matrix
from minigrad.graph import Op
from minigrad.tensors import Array, Shape


class Place(Enum):
    # The caller's arrays
    SEQUENCE = auto()  # an entry for each step and row
    BY_ROW = auto()  # an entry for each row
    SHARED = auto()  # one entry
    # The workspace
    SAVED = auto()  # kept from the forward loop for the backward one
    CHUNK = auto()  # kept for a few steps, so that products can take all their rows at once
    STEP = auto()  # written again at each step
    CARRY = auto()  # likewise, and read by the next
    # No memory
    LITERAL = auto()


@dataclass(eq=False)
class Buffer:
    """`at` is an array's number among the caller's, an offset in the workspace, or a literal."""

    place: Place
    size: int
    at: Any = None
    inside: View | None = None  # set when it turns out that it can live in another buffer
    movable: bool = False

    @property
    def in_workspace(self) -> bool:
        return self.place in (Place.SAVED, Place.CHUNK, Place.STEP, Place.CARRY)

    def view(self, shape: Shape) -> View:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(self, 0, shape, strides)


class View(NamedTuple):
    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @staticmethod
    def literal(value: float, shape: Shape) -> View:
        return View(Buffer(Place.LITERAL, 1, value), 0, shape, (0,) * len(shape))

    def through(self, move: Callable[[Array], Any]) -> list[View] | None:
        """What a NumPy function such as transpose makes of this view, or None if it would copy."""
        memory = np.empty(self.buffer.size, np.uint8)
        moved = move(np.ndarray(self.shape, np.uint8, memory, self.offset, self.strides))
        arrays = moved if type(moved) is tuple else [moved]
        if not all(np.may_share_memory(array, memory) for array in arrays):
            return None
        start = memory.ctypes.data
        return [View(self.buffer, a.ctypes.data - start, a.shape, a.strides) for a in arrays]

    def stretched(self, shape: Shape) -> View:
        """Broadcast to `shape`, less its axes of size 1: the form that loops run over."""
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        strides = [0] * (len(shape) - len(strides)) + strides
        axes = [(size, stride) for size, stride in zip(shape, strides) if size != 1] or [(1, 0)]
        return View(self.buffer, self.offset, *map(tuple, zip(*axes)))

    def settled(self) -> View:
        """The same elements, in the buffer that really holds them."""
        home = self.buffer.inside
        if home is None:
            return self
        return self._replace(buffer=home.buffer, offset=home.offset + self.offset).settled()

    @property
    def contiguous(self) -> bool:
        dense = self.buffer.view(self.shape).strides
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense))

    @property
    def span(self) -> tuple[int, int]:
        """The first element touched, and the last."""
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)]
        low = self.offset + sum(n for n in reach if n < 0)
        return low, self.offset + sum(n for n in reach if n > 0)

    def overlaps(self, other: View) -> bool:
        if self.buffer is not other.buffer:
            return False
        (low, high), (other_low, other_high) = self.span, other.span
        return low <= other_high and other_low <= high


@dataclass(eq=False)
class Assign:
    """target = op(*sources), element by element; with no op, a copy.

    With `fold`, the target has stride 0 on some axes, and the elements along them are combined by
    that op. A `serial` statement reads what it has just written, so it cannot use vectors.
    """

    target: View
    sources: list[View]
    op: Op | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    fold: Op | None = None
    serial: bool = False


@dataclass(eq=False)
class Product:
    """target = sources[0] @ matrix"""

    target: View
    sources: list[View]
    matrix: Matrix


@dataclass(eq=False)
class Outer:
    """The matrix's gradient += sources[0].T @ sources[1], over all rows and steps."""

    sources: list[View]
    matrix: Matrix
    target: None = None


Statement = Assign | Product | Outer

NEUTRAL = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}  # what each fold starts from
