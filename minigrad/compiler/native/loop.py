"""The whole time loop, forward or backward, as one native call.

    pack the weights
    each thread, on its own rows:
        enter
        for each chunk of steps:
            before
            for each step in the chunk: step
            after
        leave
    add up the threads' gradients, and unpack them

The code knows nothing of time's direction, of lengths, or of the batch size. It counts positions,
and the schedule's tables say which step and row each position stands for.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from minigrad.compiler.matrices import Matrix, round_up
from minigrad.compiler.memory import Buffer, Outer, Place, Product, View
from minigrad.compiler.native import crew
from minigrad.compiler.native.arrays import addresses_of
from minigrad.compiler.native.ir import Function, Operand, Pointer, Val
from minigrad.compiler.native.layout import Layout
from minigrad.compiler.native.maps import emit_map
from minigrad.compiler.native.moves import Move, move_job, packing, undone
from minigrad.compiler.native.product import Operands, panel_code, product_job
from minigrad.compiler.native.target import load
from minigrad.compiler.passes.fuse import Map, Stages, Work
from minigrad.compiler.schedule import Sizes

# A call passes these arrays, and then the caller's own.
SIZES, STARTS, ENTRIES, ROWS, PACKED, SCRATCH, SAVED, FIRST = range(8)
WORTH_SHARING = 1 << 15  # multiply-adds in a product


class Loop:
    """`gradients` has the number of the array that takes each (source, use) of a weight."""

    def __init__(
        self,
        stages: Stages,
        layout: Layout,
        arrays: int,
        gradients: dict[tuple[int, int], int] | None = None,
    ) -> None:
        self.stages, self.layout, self.vectors = stages, layout, layout.vectors
        self.backward, self.gradients = gradients is not None, gradients or {}
        self.module = self.vectors.module("loop")
        _Part(self, self.module.function("part", "addresses", "part", "parts")).emit()
        self._emit_entry(self.module.function("entry", "arrays", "pack"), FIRST + arrays)

    @cached_property
    def call(self) -> Any:
        """call(arrays, pack), which releases the GIL."""
        return load(self.module, "entry", ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_int64))

    def _emit_entry(self, code: Function, count: int) -> None:
        addresses = addresses_of(code["arrays"], count, aligned=(PACKED, SCRATCH, SAVED))
        sizes = addresses[SIZES].pointer("i64").fields(Sizes)
        addresses[SCRATCH] = addresses[SCRATCH] + self.layout.packed_in_scratch
        with code.when(code["pack"].differs(0)):
            moves = self._moves(self.layout.packed, PACKED, lambda source, use: source)
            self._emit_moves(code, "packing", moves, addresses, sizes.threads, 1, 0)
        with crew.float_mode(code) if self.backward else nullcontext():
            crew.share(code, code.symbol("part"), addresses, sizes.parts)

        _, sums, scratch = self.layout.scratch(sizes.rows, sizes.chunk_rows)
        addresses[SCRATCH] = addresses[SCRATCH].pointer(self.vectors.kind) + sums
        moves = self._moves(self.layout.sums, SCRATCH, lambda *use: self.gradients[use])
        moves = [undone(move) for move in moves]
        with code.when(sizes.chunk_steps > 0):  # if no row has a step, the gradients stay zeros
            copies = sizes.parts, scratch
            self._emit_moves(code, "unpacking", moves, addresses, sizes.threads, *copies)

    def _moves(self, matrices: dict[Matrix, int], panels: int, array_of: Any) -> list[Move]:
        return [
            packing(piece, FIRST + array_of(piece.block.source, piece.block.use), panels, offset)
            for matrix, offset in matrices.items()
            for piece in matrix.pieces(self.vectors.lanes, self.vectors.panel)
        ]

    def _emit_moves(
        self,
        code: Function,
        name: str,
        moves: list[Move],
        addresses: Pointer,
        threads: Val,
        *copies: Operand,
    ) -> None:
        if moves:
            # Threads take equal runs of the table, so each run should hold a bit of every matrix.
            moves = [move for start in range(8) for move in moves[start::8]]
            self.module.table(name, [*map(int, itertools.chain(*moves))])
            record = code.record([code.symbol(name), len(moves), addresses, *copies])
            crew.share(code, code.library(move_job(self.vectors)), record, threads)


class _Part:
    """Writes the job that runs one thread's rows."""

    def __init__(self, loop: Loop, code: Function) -> None:
        self.loop, self.code, self.layout, self.vectors = loop, code, loop.layout, loop.vectors
        self.addresses = code["addresses"].pointer("i64")
        self.sizes = sizes = self.addresses[SIZES].pointer("i64").fields(Sizes)
        chunk, sums, size = self.layout.scratch(sizes.rows, sizes.chunk_rows)
        self.step_frames = self.array(SCRATCH) + code["part"] * size
        self.chunk_frames, self.sums = self.step_frames + chunk, self.step_frames + sums
        self.chunk_start = self.step_start = self.turn = self.chunks_done = code.constant(0)

    def array(self, number: int) -> Pointer:
        return self.addresses[number].pointer(self.vectors.kind)

    def emit(self) -> None:
        code, stages, chunk_steps = self.code, self.loop.stages, self.sizes.chunk_steps
        table = self.addresses[STARTS].pointer("i64") + code["part"] * self.sizes.table_width
        steps, all_rows, starts = table[0], table[1], table + 2

        def in_order(turn: Val, first: Operand, stop: Val) -> Val:
            return stop - 1 - turn + first if self.loop.backward else turn

        self.step_start, self.last = all_rows, starts[steps] - 1
        self.stage(stages.enter, all_rows, starts[0])
        chunks = (steps + chunk_steps - 1) // chunk_steps.at_least(1)
        with code.loop(0, chunks) as self.chunks_done:
            first = in_order(self.chunks_done, 0, chunks) * chunk_steps
            stop = (first + chunk_steps).at_most(steps)
            self.chunk_start, self.turn = starts[first], self.chunks_done
            self.stage(stages.before, starts[first], starts[stop])
            with code.loop(first, stop) as self.turn:
                step = in_order(self.turn, first, stop)
                self.step_start = starts[step]
                self.stage(stages.step, self.step_start, starts[step + 1])
            self.turn = self.chunks_done
            self.stage(stages.after, starts[first], starts[stop])
        self.step_start = all_rows
        self.stage(stages.leave, all_rows, starts[0])

    def stage(self, work: Sequence[Work], start: Val, stop: Val) -> None:
        for each in work:
            if isinstance(each, Map):
                self.map(each, start, stop)
            elif each.sources[-1].shape[0] == 1:  # the positions are the rows of one product
                self.product(each, start, stop - start, self.chunks_done)
            else:  # each position has rows of its own
                with self.code.loop(start, stop) as position:
                    self.product(each, position, None, self.chunks_done | (position - start))

    def map(self, work: Map, start: Val, stop: Val) -> None:
        lead = (stop - start).at_least(8).at_most(32)  # about a step
        with self.code.loop(start, stop) as now:
            if self.loop.backward:
                soon = (now - lead).at_least(0)
            else:
                soon = (now + lead).at_most(self.last)
            locators = (lambda buffer, at=at: self.locate(buffer, at)[0] for at in (now, soon))
            emit_map(self.code, work, self.vectors, *locators)

    def locate(self, buffer: Buffer, position: Val) -> tuple[Pointer, int]:
        """Where a buffer is for one position, and in the workspace, how far on for the next."""
        if buffer.place is Place.LITERAL:
            number = self.code.allocate(self.vectors.kind)
            number.store(self.code.constant(buffer.at, self.vectors.kind))
            return number, 0
        if buffer.place is Place.SHARED:
            return self.array(FIRST + buffer.at), 0
        if not buffer.in_workspace:
            table = self.addresses[ENTRIES if buffer.place is Place.SEQUENCE else ROWS]
            return self.array(FIRST + buffer.at) + table.pointer("i64")[position] * buffer.size, 0
        if buffer.place is Place.SAVED:
            frames, index, size = self.array(SAVED), position, self.layout.saved_frame
        elif buffer.place is Place.CHUNK:
            frames, index = self.chunk_frames, position - self.chunk_start
            size = self.layout.chunk_frame
        else:
            frames, index = self.step_frames, position - self.step_start
            size = self.layout.step_frame
        return frames + index * size + buffer.at, size

    def product(self, work: Product | Outer, position: Val, count: Val | None, add: Val) -> None:
        def rows_of(view: View) -> tuple[Pointer, int]:
            start, frame = self.locate(view.buffer, position)
            return start + view.offset, view.strides[0] if count is None else frame

        code, vectors, x = self.code, self.vectors, work.sources[0]
        depth, width = work.matrix.shape
        across = round_up(width, vectors.lanes) // vectors.lanes
        rows = code.integer(x.shape[0] if count is None else count)
        a, row_step = rows_of(x)
        if isinstance(work, Product):
            b = self.array(PACKED) + self.layout.packed[work.matrix]
            factors = a, row_step, x.strides[1], b, 0, *rows_of(work.target)
            operands = Operands(*factors, rows, depth, across, backwards=self.turn & 1)
        else:
            c = self.sums + self.layout.sums[work.matrix]
            factors = a, x.strides[1], row_step, *rows_of(work.sources[1]), c, 0
            operands = Operands(*factors, depth, rows, across, add=add)
        last_panel = code.library(panel_code(vectors, vectors.last_panel(width)))
        record = code.record([*operands, last_panel])
        team = (rows * (depth * width) < WORTH_SHARING).choose(1, self.sizes.team)
        crew.share(code, code.library(product_job(vectors)), record, team)
