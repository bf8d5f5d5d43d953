"""The loop that runs fused element-wise statements over one row.

Where the width is no multiple of the vector, the last vector is moved back to end with the row. It
computes a few elements twice, and nothing is ever read or written past the row's end.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack

from minigrad.compiler.memory import NEUTRAL, Assign, Buffer, Place, View
from minigrad.compiler.native.functions import NATIVE
from minigrad.compiler.native.ir import Function, Pointer, Val, Variable
from minigrad.compiler.native.target import Vectors
from minigrad.compiler.passes.fuse import Map

Locator = Callable[[Buffer], Pointer]
_STREAMED = Place.SEQUENCE, Place.SAVED  # these are not in cache unless they are sent for


def emit_map(code: Function, loop: Map, vectors: Vectors, locate: Locator, ahead: Locator) -> None:
    """`locate` gives a buffer's address for this row, and `ahead` for a row that is soon due."""
    *outer, width = loop.assignments[0].target.shape
    lanes = 1 if loop.assignments[0].serial else _lanes(width, vectors)
    locate, ahead = functools.cache(locate), functools.cache(ahead)

    with ExitStack() as nest:
        position = [nest.enter_context(code.loop(0, size)) for size in outer]

        def start(view: View, locate: Locator) -> Pointer:
            offsets = (i * stride for i, stride in zip(position, view.strides))
            return locate(view.buffer) + sum(offsets, code.constant(view.offset))

        def neutral(statement: Assign) -> Val:
            assert statement.fold
            return code.constant(NEUTRAL[statement.fold.name], vectors.kind, lanes)

        along_row = [a for a in loop.assignments if a.fold and a.target.strides[-1] == 0]
        totals = {a: Variable(neutral(a)) for a in along_row}
        starts = {view: start(view, locate) for view in loop.in_memory()}
        far = [v for v in starts if v.buffer.place in _STREAMED and v.strides[-1] == 1]
        soon = {view: start(view, ahead) for view in far}
        written = {a.target for a in loop.stored}

        with code.loop(0, width, lanes) as nominal:
            column = nominal.at_most(width - lanes) if width % lanes else nominal
            values: dict[View, Val] = {}
            for view, place in soon.items():
                (place + column).prefetch(view in written)

            def here(view: View) -> Pointer:
                return starts[view] + column * view.strides[-1]

            def read(view: View) -> Val:
                if view.buffer.place is Place.LITERAL:
                    return code.constant(view.buffer.at, vectors.kind, lanes)
                if view not in values:
                    values[view] = here(view).load(lanes, view.strides[-1])
                return values[view]

            for a in loop.assignments:
                operands = [read(view) for view in a.sources]
                x = NATIVE[a.op](*operands, **a.settings) if a.op else operands[0]
                if a.fold:
                    if width % lanes:  # count no element twice
                        done = (nominal - column).convert("trunc", "i32")
                        x = (code.vector(range(lanes), "i32") >= done).choose(x, neutral(a))
                    if a in totals:
                        totals[a].set(NATIVE[a.fold](totals[a].get(), x))
                        continue
                    x = NATIVE[a.fold](read(a.target), x)
                values[a.target] = x
                if a in loop.stored:
                    here(a.target).store(x, a.target.strides[-1])

        for a, total in totals.items():
            assert a.fold
            x = _across_lanes(NATIVE[a.fold], total.get())
            if 0 in a.target.strides[:-1]:
                x = NATIVE[a.fold](starts[a.target].load(), x)
            starts[a.target].store(x)


def _lanes(width: int, vectors: Vectors) -> int:
    return min(vectors.lanes, 1 << (width.bit_length() - 1))


def _across_lanes(combine: Callable[..., Val], x: Val) -> Val:
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(x.shuffle(x, range(half)), x.shuffle(x, range(half, x.lanes)))
    return x
