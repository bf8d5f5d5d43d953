"""Where values live, and the statements that work on them. A kernel is a list of statements.

Sizes and strides are in elements. Inside a loop over rows, they describe one row at one step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from minigrad.graph import Op
from minigrad.tensors import Shape

WIDEST_TOTAL = 512  # a step folds rows up to this wide without going through its target


class Place(Enum):
    LITERAL = auto()  # `at` is its value
    # In a kernel
    ARGUMENT = auto()  # `at` is its number among the arrays of a call
    WORKSPACE = auto()
    SETUP = auto()  # made from weights alone, and kept while they last
    # The operands of a loop over rows
    SEQUENCE = auto()  # an entry for each step and row
    BY_ROW = auto()
    SHARED = auto()
    BY_THREAD = auto()  # each thread's share of a total
    # A thread's scratch
    STEP = auto()  # an entry for each row, written again at each step
    CHUNK = auto()  # kept for a few steps, so that products can take all their rows at once
    LOCAL = auto()  # a single entry
    # `at` is a `Window`
    WINDOW = auto()


@dataclass(eq=False)
class Buffer:
    place: Place
    dtype: np.dtype[Any]
    size: int
    at: Any = None
    inside: View | None = None  # set when it turns out that it can live in another buffer

    @property
    def home(self) -> Buffer:
        """The buffer whose memory this one uses."""
        holder = self.inside or (self.at.view if self.place is Place.WINDOW else None)
        return holder.buffer.home if holder else self

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def view(self, shape: Shape) -> View:
        return View(self, 0, shape, dense_strides(shape))


class Window(NamedTuple):
    """Memory that moves with a loop's time: it starts `step` · time elements into `view`.

    A state has two copies that take turns. `turn` is 0 for the one that is read and 1 for the one
    that is written, and the time then only counts as odd or even.
    """

    view: View
    clock: Clock
    step: int
    turn: int | None = None


class Clock:
    """The time of one loop."""


def dense_strides(shape: Shape) -> Shape:
    strides, size = [], 1
    for n in reversed(shape):
        strides.append(size)
        size *= n
    return tuple(strides[::-1])


class View(NamedTuple):
    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @staticmethod
    def literal(value: Any, dtype: Any, shape: Shape = ()) -> View:
        number = np.array(value).astype(dtype)
        return View(Buffer(Place.LITERAL, number.dtype, 1, number), 0, shape, (0,) * len(shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape))
        return all(n == 1 or stride == dense for n, stride, dense in axes)

    @property
    def span(self) -> tuple[int, int]:
        """The first element touched, and the last."""
        low = high = self.offset
        for n, stride in zip(self.shape, self.strides):
            low, high = low + min(stride, 0) * (n - 1), high + max(stride, 0) * (n - 1)
        return low, high

    def axes(self, order: Sequence[int]) -> View:
        """These axes, in this order. The others stay at their first element."""
        shape, strides = (tuple([each[axis] for axis in order]) for each in self[2:])
        return View(self.buffer, self.offset, shape, strides)

    def part(self, axis: int, start: int, count: int, step: int = 1) -> View:
        shape, strides = [*self.shape], [*self.strides]
        shape[axis], strides[axis] = count, step * strides[axis]
        return View(self.buffer, self.offset + start * self.strides[axis], (*shape,), (*strides,))

    def indexed(self, key: Sequence[Any]) -> View:
        """By a key of slices, integers and None, with an item for every axis."""
        offset, shape, strides, axes = self.offset, [], [], zip(self.shape, self.strides)
        for item in key:
            size, stride = (1, 0) if item is None else next(axes)
            taken = range(size)[item if type(item) is int else slice(*item or [None])]
            if isinstance(taken, range):
                shape.append(len(taken))
                strides.append(stride * taken.step)
            offset += stride * (taken.start if isinstance(taken, range) else taken)
        return View(self.buffer, offset, tuple(shape), tuple(strides))

    def broadcast(self, shape: Shape) -> View:
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return View(self.buffer, self.offset, shape, (*[0] * (len(shape) - len(own)), *own))

    def reshaped(self, shape: Shape) -> View | None:
        """None if that takes a copy."""
        if 0 in shape:
            return self._replace(shape=shape, strides=dense_strides(shape))
        runs = [*zip(*merged_axes([self])[0][2:])]
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return View(self.buffer, self.offset, shape, tuple(strides[::-1]))

    def settled(self) -> View:
        """The same elements, in the buffer that they were moved into."""
        home = self.buffer.inside
        if home is None:
            return self
        return self._replace(buffer=home.buffer, offset=home.offset + self.offset).settled()


def merged_axes(views: Sequence[View]) -> list[View]:
    """Views of one shape, with as few axes as will do for all of them."""
    shape: list[int] = []
    columns: list[list[int]] = []
    for axis, size in enumerate(views[0].shape):
        strides = [view.strides[axis] for view in views]
        if size > 1 and columns and columns[-1] == [stride * size for stride in strides]:
            shape[-1], columns[-1] = shape[-1] * size, strides
        elif size > 1:
            shape.append(size)
            columns.append(strides)
    rows = zip(*columns) if columns else [(0,)] * len(views)
    return [View(v.buffer, v.offset, (*shape,) or (1,), row) for v, row in zip(views, rows)]


class Statement:
    """It reads `sources` and writes `targets`."""

    sources: list[View]
    targets: list[View]

    @property
    def target(self) -> View:
        return self.targets[0]

    def extents(self) -> Iterator[tuple[Buffer, int, int, bool]]:
        """Each buffer that it touches, from which element to which, and whether it writes there."""
        for views, writes in (self.sources, False), (self.targets, True):
            for view in views:
                first, last = view.span if self.is_regular else (0, view.buffer.size)
                yield view.buffer, first, last, writes

    @property
    def is_regular(self) -> bool:
        """Whether it stays within its views."""
        return True


@dataclass(eq=False)
class Assign(Statement):
    """target = op(*sources), element by element; with no op, a copy.

    With `fold`, the elements along the axes where the target has stride 0 are combined by that op,
    and so is what the target holds if the statement `adds_on`. If `indexed`, the last source has
    offsets into the target if there is a fold, and otherwise into the first source. A `serial`
    statement reads what it has just written along that axis.
    """

    targets: list[View]
    sources: list[View]
    op: Op | None = None
    settings: tuple[tuple[str, Any], ...] = ()
    fold: Op | None = None
    adds_on: bool = False
    indexed: bool = False
    serial: int | None = None

    @property
    def is_regular(self) -> bool:
        return not self.indexed


@dataclass(eq=False)
class Map(Statement):
    """Assignments of one shape, run in one loop. Only those in `stored` write to memory."""

    assignments: list[Assign]
    stored: set[Assign] = field(default_factory=set)
    sources: list[View] = field(default_factory=list)  # what it loads
    targets: list[View] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return self.assignments[0].target.shape


@dataclass(eq=False)
class Product(Statement):
    """target = sources[0] @ sources[1], or += if it `adds_on`. All three have the same stack axes.

    The kernel reads and writes whole vectors, so the rows of the last two must allow for that. If
    `packed`, each matrix of sources[1] is in the panels that a `Pack` makes.
    """

    targets: list[View]
    sources: list[View]
    packed: bool = False
    adds_on: bool = False
    paired: bool = False  # its factors are rounded to bfloat16


@dataclass(eq=False)
class Pack(Statement):
    """Copies a stack of matrices, transposing them if need be.

    With a `corner`, they go to that row and column of the target's matrices, which are in panels.
    """

    targets: list[View]
    sources: list[View]
    corner: tuple[int, int] | None = None


@dataclass(eq=False)
class Pair(Statement):
    """Rounds panels to bfloat16, where they are."""

    targets: list[View]
    sources: list[View]


@dataclass(eq=False)
class Loop(Statement):
    """A loop inside a step: `enter` at its first time, `step` at each, and `leave` at its last."""

    clock: Clock
    steps: int
    reverse: bool
    enter: list[Statement]
    step: list[Statement]
    leave: list[Statement]
    targets: list[View] = field(default_factory=list)
    sources: list[View] = field(default_factory=list)

    @property
    def is_regular(self) -> bool:
        return False


def all_inside(statements: Sequence[Statement]) -> Iterator[Statement]:
    """The statements, with those inside each loop in its place."""
    for each in statements:
        yield from all_inside(each.enter + each.step + each.leave) if type(each) is Loop else [each]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
