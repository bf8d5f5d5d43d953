"""The loop that runs fused element-wise statements.

Where the width is no multiple of the vector, the last vector is moved back to end with the row. It
computes a few elements twice, and nothing is ever read or written past the row's end.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from minigrad import ops
from minigrad.compiler.llvm.functions import COSTS, apply
from minigrad.compiler.llvm.ir import Function, Operand, Pointer, Val, kind_of
from minigrad.compiler.passes.lower import neutral, offset_op
from minigrad.compiler.statements import WIDEST_TOTAL, Assign, Map, View

FAULT, INTERRUPTED = 1, 2  # what a call's status may become
MOST_UNROLLED = 40  # vector operations in a row


class Access(NamedTuple):
    """Where a view starts, its strides, and where it will start a little later if that is far."""

    start: Pointer
    strides: Sequence[Operand]
    ahead: Pointer | None = None


def widest(loop: Map, vector_bytes: int) -> int:
    """The most lanes that a loop can use."""
    first = loop.assignments[0]
    scatters = first.indexed and first.fold
    if first.serial == -1 or (
        scatters and (first.sources[-1].strides[-1] or not first.target.strides[-1])
    ):
        return 1
    sizes = {
        view.dtype.itemsize
        for a in loop.assignments
        for view in a.targets
        if view.dtype.kind == "f"
    }
    sizes = sizes or {
        view.dtype.itemsize for a in loop.assignments for view in a.sources + a.targets
    }
    has_singles = any(view.dtype == "f4" for a in loop.assignments for view in a.sources)
    return vector_bytes // (4 if has_singles or 4 in sizes or max(sizes) < 8 else 8)


class MapWriter:
    """Sizes and strides may be numbers, or values that are only known when the code runs."""

    def __init__(
        self, code: Function, loop: Map, locate: Callable[[View], Access], status: Pointer
    ) -> None:
        self.code, self.loop, self.status = code, loop, status
        self.nominal: Operand = 0  # where the vector at hand would start
        self.column: Operand = 0  # and where it does
        self.access = {view: locate(view) for view in dict.fromkeys(loop.sources + loop.targets)}

    def emit(self, shape: Sequence[Operand], lanes: int) -> None:
        (*self.outer, self.width), self.lanes = shape, lanes
        self.overlaps = lanes > 1 and (isinstance(self.width, Val) or self.width % lanes > 0)
        self.totals: dict[Assign, Pointer] = {}  # a vector, or one for each vector of the row
        self._nest([])

    def _nest(self, position: list[Val]) -> None:
        """The loops from this axis on. A fold that they finish is kept apart until they have."""
        held = [a for a in self.loop.assignments if self._first_folded(a) == len(position)]
        for a in held:
            self._open_total(a, self._row(a.target, position))
        if len(position) < len(self.outer):
            with self.code.loop(0, self.outer[len(position)]) as i:
                self._nest([*position, i])
        else:
            self._last_axis(position)
        for a in held:
            self._close_total(a, self._row(a.target, position))

    def _first_folded(self, a: Assign) -> int | None:
        """The axis from which on all the outer ones are folded. None if it folds in memory."""
        if not a.fold or a.indexed:
            return None
        *strides, along = self.access[a.target].strides
        first = len(strides)
        while first and strides[first - 1] == 0:
            first -= 1
        is_narrow = isinstance(self.width, int) and self.width <= WIDEST_TOTAL
        return first if along == 0 or (first < len(strides) and is_narrow) else None

    def _row(self, view: View, position: list[Val], start: Pointer | None = None) -> Pointer:
        terms = [i * step for i, step in zip(position, self.access[view].strides) if step != 0]
        return (start or self.access[view].start) + (sum(terms[1:], terms[0]) if terms else 0)

    def _columns(self, cost: int = 1) -> Iterator[None]:
        """Set `nominal` and `column` for each vector of a row. A short loop is written out."""
        width, lanes = self.width, self.lanes
        if isinstance(width, int) and -(-width // lanes) * cost <= MOST_UNROLLED:
            for nominal in range(0, width, lanes):
                self.nominal, self.column = nominal, min(nominal, width - lanes)
                yield
        else:
            with self.code.loop(0, width, lanes) as start:
                self.nominal = start
                self.column = start.at_most(width - lanes) if self.overlaps else start
                yield

    def _open_total(self, a: Assign, row: Pointer) -> None:
        stride, kind = self.access[a.target].strides[-1], kind_of(a.target.dtype)
        count = 1 if stride == 0 else -(-a.target.shape[-1] // self.lanes)
        self.totals[a] = total = self.code.allocate(kind, self.lanes, count)
        if stride == 0:
            total.store(self._neutral(a))
            return
        for _ in self._columns():
            old = (row + self.column * stride).load(self.lanes, stride) if a.adds_on else None
            (total + self.nominal).store(old or self._neutral(a))

    def _close_total(self, a: Assign, row: Pointer) -> None:
        stride, total = self.access[a.target].strides[-1], self.totals[a]
        if stride != 0:
            for _ in self._columns():
                (row + self.column * stride).store((total + self.nominal).load(self.lanes), stride)
            return
        x = total.load(self.lanes)
        while x.lanes > 1:
            halves = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
            x = self._fold(a, *(x.shuffle(x, half) for half in halves))
        row.store(self._fold(a, row.load(), x) if a.adds_on else x)

    def _last_axis(self, position: list[Val]) -> None:
        self.rows = {view: self._row(view, position) for view in self.access}
        ahead = {
            view: self._row(view, position, later)
            for view, (_, strides, later) in self.access.items()
            if later is not None and strides[-1] == 1
        }
        fixed = {
            view: self.rows[view].load(self.lanes, 0)
            for a in self.loop.assignments
            for view in a.sources[a.indexed and not a.fold :]
            if view in self.loop.sources and view.strides[-1] == 0 and a.serial is None
        }
        for _ in self._columns(sum(COSTS.get(a.op, 1) for a in self.loop.assignments)):
            self.values = dict(fixed)
            for view, place in ahead.items():
                (place + self.column).prefetch(view in self.loop.targets)
            for assignment in self.loop.assignments:
                self._assign(assignment)

    def _assign(self, a: Assign) -> None:
        offsets = self._read(a.sources[-1]) if a.indexed else None
        if offsets is not None and not a.fold:
            x = self._gather(a.sources[0], offsets, alike=a.sources[-1].strides[-1] == 0)
        else:
            x = self._compute(a, [*map(self._read, a.sources[: len(a.sources) - a.indexed])])
        x = x.cast(kind_of(a.target.dtype))
        by_column = a in self.totals and a.target.strides[-1] != 0
        if a.fold and self.overlaps and not by_column:  # count no element twice
            repeated = self.code.integer(self.nominal - self.column).cast("i32")
            x = (self.code.vector(range(self.lanes), "i32") >= repeated).choose(x, self._neutral(a))
        if a in self.totals:
            total = self.totals[a] + (self.nominal if by_column else 0)
            total.store(self._fold(a, total.load(self.lanes), x))
        elif a in self.loop.stored:
            place, stride = self._here(a.target), self.access[a.target].strides[-1]
            place = place + offsets.lane(0) if offsets and a.fold else place
            place.store(
                self._fold(a, place.load(self.lanes, stride), x) if a.adds_on else x, stride
            )
        self.values[a.target] = x

    def _compute(self, a: Assign, operands: list[Val]) -> Val:
        if a.op is ops.require_op:
            self._check(operands[1].cast("i1"))
        elif a.op is offset_op:
            index, size, stride, start = operands
            wrapped = (index < 0).choose(index.cast("i64") + size, index.cast("i64"))
            outside = wrapped.convert("bitcast", "u64") >= size
            self._check(outside)
            return start + outside.choose(0, wrapped) * stride
        elif a.op is not None:
            return apply(a.op, operands, **dict(a.settings))
        return operands[0]

    def _check(self, wrong: Val) -> None:
        with self.code.when(wrong.any()):
            self.status[0] = FAULT

    def _gather(self, table: View, offsets: Val, alike: bool) -> Val:
        place, stride = self._here(table), self.access[table].strides[-1]
        if alike:
            return (place + offsets.lane(0)).load(self.lanes, stride)
        return Val.joined([place[offsets.lane(i) + stride * i] for i in range(self.lanes)])

    def _here(self, view: View) -> Pointer:
        stride = self.access[view].strides[-1]
        return self.rows[view] + (self.column if stride == 1 else self.column * stride)

    def _read(self, view: View) -> Val:
        if view not in self.values:
            self.values[view] = self._here(view).load(self.lanes, self.access[view].strides[-1])
        return self.values[view]

    def _neutral(self, a: Assign) -> Val:
        assert a.fold
        return self.code.constant(
            neutral(a.fold, a.target.dtype), kind_of(a.target.dtype), self.lanes
        )

    def _fold(self, a: Assign, total: Val, x: Val) -> Val:
        assert a.fold
        return apply(a.fold, [total, x]).cast(x.kind)
