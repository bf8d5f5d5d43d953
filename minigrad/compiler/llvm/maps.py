"""The loop that runs fused element-wise statements.

Where the width is no multiple of the vector, the last vector is moved back to end with the row. It
computes a few elements twice, and nothing is ever read or written past the row's end.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from minigrad import ops
from minigrad.compiler.llvm.functions import apply
from minigrad.compiler.llvm.ir import Function, Operand, Pointer, Val, Variable, kind_of
from minigrad.compiler.passes.lower import neutral, offset_op
from minigrad.compiler.statements import Assign, Map, View

FAULT, INTERRUPTED = 1, 2  # what a call's status may become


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
        self.access = {view: locate(view) for view in dict.fromkeys(loop.sources + loop.targets)}

    def emit(self, shape: Sequence[Operand], lanes: int) -> None:
        code, (*outer, width), self.lanes = self.code, shape, lanes
        self.overlaps = lanes > 1 and (isinstance(width, Val) or width % lanes > 0)
        with ExitStack() as nest:
            position = [nest.enter_context(code.loop(0, size)) for size in outer]
            self.values: dict[View, Val] = {}
            self.rows: dict[View, Pointer] = {}
            ahead = {}
            for view, (start, strides, later) in self.access.items():
                terms = [i * stride for i, stride in zip(position, strides) if stride != 0]
                offset = sum(terms[1:], terms[0]) if terms else 0
                self.rows[view] = start + offset
                if later is not None and strides[-1] == 1:
                    ahead[view] = later + offset
            for a in self.loop.assignments:
                for view in a.sources[a.indexed and not a.fold :]:
                    if view in self.loop.sources and view.strides[-1] == 0 and a.serial is None:
                        self.values.setdefault(view, self.rows[view].load(lanes, 0))

            along = [
                a
                for a in self.loop.assignments
                if a.fold and not a.indexed and a.target.strides[-1] == 0
            ]
            self.totals = {a: Variable(self._neutral(a)) for a in along}
            with code.loop(0, width, lanes) as nominal:
                self.column = nominal.at_most(width - lanes) if self.overlaps else nominal
                self.repeated = nominal - self.column
                for view, place in ahead.items():
                    (place + self.column).prefetch(view in self.loop.targets)
                for assignment in self.loop.assignments:
                    self._assign(assignment)

            for a, total in self.totals.items():
                x = total.get()
                while x.lanes > 1:
                    halves = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
                    x = self._fold(a, *(x.shuffle(x, half) for half in halves))
                place = self.rows[a.target]
                place.store(self._fold(a, place.load(), x) if a.adds_on else x)

    def _assign(self, a: Assign) -> None:
        offsets = self._read(a.sources[-1]) if a.indexed else None
        if offsets is not None and not a.fold:
            x = self._gather(a.sources[0], offsets, alike=a.sources[-1].strides[-1] == 0)
        else:
            x = self._compute(a, [*map(self._read, a.sources[: len(a.sources) - a.indexed])])
        x = x.cast(kind_of(a.target.dtype))
        if a.fold and self.overlaps:  # count no element twice
            is_new = self.code.vector(range(self.lanes), "i32") >= self.repeated.cast("i32")
            x = is_new.choose(x, self._neutral(a))
        if a in self.totals:
            self.totals[a].set(self._fold(a, self.totals[a].get(), x))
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
