"""A scan's own code: one function for each stage, which does it for a range of positions.

A position is one row at one step. The code knows nothing of the batch size, of lengths or of
direction: the row loop's tables say which time and row each position stands for.

Buffers of one place stand side by side in a frame, with a frame for each position that it covers.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from minigrad.compiler.llvm.ir import Function, Pointer, Val, kind_of
from minigrad.compiler.llvm.maps import Access, MapWriter, widest
from minigrad.compiler.llvm.product import Operands, emit_product, panel_code
from minigrad.compiler.llvm.target import Loaded, Target, Vectors
from minigrad.compiler.passes.lower_step import LoweredStep, Stages
from minigrad.compiler.statements import (
    Buffer,
    Clock,
    Loop,
    Map,
    Place,
    Product,
    Statement,
    View,
    all_inside,
    round_up,
)

LINE = 64  # bytes
WORTH_SHARING = 1 << 15  # multiply-adds in a product
WORTH_FETCHING = 1 << 12  # bytes in a row; the processor fetches longer ones by itself
MOST_IN_A_FUNCTION = 200  # assignments; LLVM's time grows faster than a function does
_SCRATCH = Place.LOCAL, Place.STEP, Place.CHUNK


class Context(NamedTuple):
    """What a stage is given. After it come an address and two strides for each operand."""

    status: Any
    local: Any
    step: Any
    chunk: Any
    times: Any
    rows: Any
    positions: Any  # how many the tables have
    reverse: Any
    team: Any  # threads that each take some columns of a large product


class StepCode:
    def __init__(self, lowered: LoweredStep, target: Target) -> None:
        self.stages, self.clock, self.totals = lowered
        statements = [*all_inside([*itertools.chain(*self.stages)])]
        buffers = dict.fromkeys(v.buffer.home for s in statements for v in s.sources + s.targets)
        self.operands = [b for b in buffers if b.place not in (*_SCRATCH, Place.LITERAL)]
        _keep_local([*itertools.chain(*map(_runs, self.stages))])
        self.frames = {
            place: _frame([b for b in buffers if b.place is place]) for place in _SCRATCH
        }
        self.work = max(1, _work(self.stages.before + self.stages.step + self.stages.after))
        products = (each for each in self.stages.step if type(each) is Product and each.packed)
        self.weight_bytes = sum(each.sources[1].buffer.bytes for each in products)

        self.module = target.module("step")
        for name, stage in zip(Stages._fields, self.stages):
            self._emit(name, _runs(stage))
        self.loaded = Loaded(self.module)

    def _emit(self, name: str, runs: list[list[Statement]]) -> None:
        code = self.module.function(name, "context", "start", "stop")
        if len(runs) == 1 or sum(map(_length, runs)) <= MOST_IN_A_FUNCTION:
            _Stage(self, code).emit(runs)
            return
        for i, half in enumerate([runs[: len(runs) // 2], runs[len(runs) // 2 :]]):
            self._emit(f"{name}.{i}", half)
            code.call(code.symbol(f"{name}.{i}"), code["context"], code["start"], code["stop"])


def _is_for_one_position(statement: Statement) -> bool:
    if type(statement) is Product:
        return not (statement.packed or statement.adds_on)
    return type(statement) is Map


def _length(run: list[Statement]) -> int:
    return sum(len(each.assignments) if type(each) is Map else 5 for each in all_inside(run))


def _runs(statements: Sequence[Statement]) -> list[list[Statement]]:
    """Each run of statements is done for one position before the next, while that is in cache."""
    runs: list[list[Statement]] = []
    length = math.inf
    for each in statements:
        own = _length([each]) if _is_for_one_position(each) else math.inf
        if length + own > MOST_IN_A_FUNCTION:
            runs.append([])
            length = 0
        runs[-1].append(each)
        length += own
    return runs


def _keep_local(runs: list[list[Statement]]) -> None:
    """What only one run uses needs no entry for each position."""
    users: dict[Buffer, set[int]] = collections.defaultdict(set)
    for number, run in enumerate(runs):
        if type(loop := run[0]) is Loop:
            runs += _runs(loop.enter) + _runs(loop.step) + _runs(loop.leave)
        for view in (view for each in run for view in each.sources + each.targets):
            is_private = _is_for_one_position(run[0]) and view.buffer.place is not Place.WINDOW
            users[view.buffer.home].update([number] if is_private else [-1, -2])
    for buffer, numbers in users.items():
        if buffer.place in _SCRATCH and len(numbers) == 1:
            buffer.place = Place.LOCAL


def _frame(buffers: list[Buffer]) -> int:
    """Give each buffer its offset, and return the frame's size in bytes.

    That is an odd number of cache lines, so that frames do not compete for the same cache sets.
    """
    size = 0
    for buffer in sorted(buffers, key=lambda buffer: buffer.bytes < LINE):
        buffer.at = size
        size += round_up(buffer.bytes, 8 if buffer.bytes < LINE else LINE)
    return (-(-size // LINE) | 1) * LINE if size else 0


def _work(statements: Sequence[Statement]) -> int:
    """In multiply-adds, of which an element of arithmetic takes about as long as four."""
    total = 0
    for each in statements:
        if type(each) is Loop:
            total += each.steps * _work(each.step)
        elif type(each) is Map:
            total += 4 * max(math.prod(each.shape), 8) * len(each.assignments)
        else:
            total += each.target.size * each.sources[0].shape[-1]
    return total


class _Stage:
    def __init__(self, step: StepCode, code: Function) -> None:
        self.step, self.code, self.target = step, code, code.module.target
        self.start, self.stop = code["start"], code["stop"]
        self.clocks: dict[Clock, tuple[Val, Val]] = {}  # of inner loops: the time, and `reverse`
        self.field = functools.cache(self._field)
        self.numbers = {buffer: number for number, buffer in enumerate(step.operands)}
        self.context = Context(*map(self.field, range(len(Context._fields))))

    def _field(self, number: int) -> Val:
        with self.code.at_entry():
            return self.code["context"].pointer("i64")[number]

    def emit(self, runs: list[list[Statement]]) -> None:
        for run in runs:
            if type(first := run[0]) is Loop:
                self._loop(first)
            elif type(first) is Product and not _is_for_one_position(first):
                self._product(first, self.start, self.stop - self.start)
            else:
                with self.code.loop(self.start, self.stop) as position:
                    for each in run:
                        if type(each) is Map:
                            self._map(each, position)
                        else:
                            self._product(each, position)

    def _loop(self, loop: Loop) -> None:
        def at(turn: Val, statements: list[Statement]) -> None:
            time = loop.steps - 1 - turn if loop.reverse else turn
            self.clocks[loop.clock] = time, self.code.constant(loop.reverse)
            self.emit(_runs(statements))

        at(self.code.constant(0), loop.enter)
        with self.code.loop(0, loop.steps) as turn:
            at(turn, loop.step)
        at(self.code.constant(loop.steps - 1), loop.leave)

    def _map(self, loop: Map, position: Val) -> None:
        soon = (position + 8).at_most(self.context.positions - 1)

        def access(view: View) -> Access:
            buffer = view.buffer
            is_far = buffer.place is Place.SEQUENCE and LINE <= buffer.bytes <= WORTH_FETCHING
            ahead = self._locate(view, soon) if is_far else None
            return Access(self._locate(view, position), view.strides, ahead)

        lanes = min(widest(loop, self.target.vector_bytes), 1 << (loop.shape[-1].bit_length() - 1))
        writer = MapWriter(self.code, loop, access, self.context.status.pointer("i64"))
        writer.emit(loop.shape, lanes)

    def _locate(self, view: View, position: Val) -> Pointer:
        view, context = view.settled(), self.context
        buffer, kind = view.buffer, kind_of(view.dtype)
        if buffer.place is Place.LITERAL:
            number = self.code.allocate(kind)
            number.store(self.code.constant(buffer.at.item(), kind))
            return number
        if buffer.place is Place.WINDOW:
            whole, clock, step, turn = buffer.at
            time, reverse = self.clocks.get(clock) or (
                self._entry(context.times, position),
                context.reverse,
            )
            count: Val = time if turn is None else (time + reverse + turn) & 1
            offset: Val = count * step + view.offset
            return self._locate(whole, position) + offset

        if buffer.place in _SCRATCH:
            frames = context[1 + _SCRATCH.index(buffer.place)]
            index = position - self.start if buffer.place is Place.STEP else position
            address: Val = frames + buffer.at + index * self._frame_step(buffer)
        else:
            first = len(Context._fields) + 3 * self.numbers[buffer]
            address = self.field(first)
            if buffer.place is Place.SEQUENCE:
                address += self._entry(context.times, position) * self.field(first + 1)
            if buffer.place in (Place.SEQUENCE, Place.BY_ROW):
                address += self._entry(context.rows, position) * self.field(first + 2)
        return address.pointer(kind) + view.offset

    def _entry(self, table: Val, position: Val) -> Val:
        return table.pointer("i64")[position]

    def _frame_step(self, buffer: Buffer) -> int:
        """How many bytes further on a buffer is for the next position."""
        place = buffer.home.place
        return self.step.frames[place] if place in (Place.STEP, Place.CHUNK) else 0

    def _product(self, product: Any, position: Val, count: Val | None = None) -> None:
        """With `count` positions at once, those are the product's rows, or for a total its depth.

        If each position has several rows, there is a product for each of whichever are fewer.
        """
        code, views = self.code, [*product.sources, product.target]
        vectors = Vectors(self.target, product.target.dtype, product.paired)
        (rows, depth), width = views[0].shape[-2:], product.target.shape[-1]
        a_row, a_depth = views[0].strides[-2:]
        b_step, c_step = (view.strides[-2] for view in views[1:])
        frames = [self._frame_step(view.buffer) // vectors.dtype.itemsize for view in views]
        last = code.library(panel_code(vectors, vectors.last_panel(width)))
        time = self._entry(self.context.times, position)

        with ExitStack() as nest:
            starts = [self._locate(view, position) for view in views]
            for axis, size in enumerate(product.target.shape[:-2]):
                i = nest.enter_context(code.loop(0, size))
                starts = [start + i * view.strides[axis] for start, view in zip(starts, views)]
            if count is not None and product.adds_on:
                depth, (a_depth, b_step, _), starts = self._longer(
                    nest, count, frames, depth, (a_depth, b_step, 0), starts
                )
            elif count is not None:
                rows, (a_row, _, c_step), starts = self._longer(
                    nest, count, frames, rows, (a_row, 0, c_step), starts
                )
            a, b, c = starts
            sizes = rows, depth, round_up(width, vectors.lanes) // vectors.lanes
            flags = product.packed, product.adds_on, time & 1
            operands = Operands(a, a_row, a_depth, b, b_step, c, c_step, *sizes, *flags)
            # Weights can stay in each core's cache. Moving a state there costs more than it gains.
            is_small = code.integer(rows) * depth * width < WORTH_SHARING
            team = 1 if count is None else is_small.choose(1, self.context.team)
            emit_product(code, vectors, operands, last, team)

    def _longer(
        self,
        nest: ExitStack,
        count: Val,
        frames: list[int],
        own: int,
        steps: Sequence[int],
        starts: list[Pointer],
    ) -> tuple[Any, Sequence[Any], list[Pointer]]:
        """Loop over the shorter of two axes. Return the other's size and steps, and the starts."""
        if own == 1:
            return count, frames, starts
        across = count >= own
        i = nest.enter_context(self.code.loop(0, across.choose(own, count)))
        starts = [start + i * across.choose(s, f) for start, s, f in zip(starts, steps, frames)]
        return (
            across.choose(count, own),
            [across.choose(f, s) for s, f in zip(steps, frames)],
            starts,
        )
