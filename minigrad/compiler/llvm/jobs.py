"""Each statement of a kernel as a job: code that serves any sizes, and a record that holds them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler.llvm.driver import Job
from minigrad.compiler.llvm.ir import Module, Operand, kind_of
from minigrad.compiler.llvm.maps import Access, MapWriter, widest
from minigrad.compiler.llvm.packing import Copy, copy_code
from minigrad.compiler.llvm.pairs import pair_rows
from minigrad.compiler.llvm.product import Operands, emit_product, panel_code
from minigrad.compiler.llvm.row_loop import BETWEEN_POLLS, row_loop_job
from minigrad.compiler.llvm.target import Loaded, Target, Vectors, load_for_good
from minigrad.compiler.passes.lower_kernel import RowLoop
from minigrad.compiler.passes.lower_step import Stages
from minigrad.compiler.statements import Map, Pack, Pair, Place, Product, Statement, View

LEAST_RANK = 3  # a loop with fewer axes gets some of size 1, so that it can share its code
MOST_MAPS = 1024  # whose code is kept

_maps: dict[Hashable, tuple[Loaded, str]] = {}


class Entry(NamedTuple):
    """A job's address, and a record for each of its parts, or one for all."""

    address: int
    parts: int
    records: list[list[int]]
    work: int  # in multiply-adds, or their like
    threads: int = 1


class Jobs:
    """`locate` gives a view's array and offset in bytes. `threads_for` says what work is worth."""

    def __init__(
        self,
        statements: Sequence[Statement],
        target: Target,
        locate: Callable[[View], tuple[int, int]],
        threads_for: Callable[[int], int],
    ) -> None:
        self.target, self.locate, self.threads_for = target, locate, threads_for
        keys = {each: (target, _outline(each)) for each in statements if type(each) is Map}
        if len(_maps) > MOST_MAPS:
            _maps.clear()
        if new := {key: each for each, key in keys.items() if key not in _maps}:
            module = target.module("maps")
            for number, each in enumerate(new.values()):
                _emit_map(Job(module, f"map{number}"), each)
            loaded = Loaded(module)
            _maps.update({key: (loaded, f"map{number}") for number, key in enumerate(new)})
        self.code = {each: _maps[key] for each, key in keys.items()}

    def entries(self, statement: Any) -> Iterator[Entry]:
        kinds: Any = {
            Map: self._map,
            Pack: self._pack,
            Pair: self._pair,
            Product: self._product,
            RowLoop: self._row_loop,
        }
        entries: Iterator[Entry] = kinds[type(statement)](statement)
        return entries

    def _map(self, loop: Map) -> Iterator[Entry]:
        """Threads share an axis along which nothing is folded."""
        shape, work = loop.shape, 8 * math.prod(loop.shape) * len(loop.assignments)
        axes = [a for a in range(len(shape)) if all(y.strides[a] for y in loop.targets)]
        axes = axes if loop.assignments[0].serial is None else []
        parts = self.threads_for(work) if axes else 1
        axis = next(
            (a for a in axes if shape[a] >= 4 * parts), max(axes, key=shape.__getitem__, default=0)
        )
        parts, padding, records = min(parts, shape[axis]), max(LEAST_RANK - len(shape), 0), []
        for start, stop in itertools.pairwise(shape[axis] * i // parts for i in range(parts + 1)):
            record = [*[1] * padding, *shape[:axis], stop - start, *shape[axis + 1 :]]
            for view in _in_memory(loop):
                if view.buffer.place is Place.LITERAL:
                    record.append(int.from_bytes(view.buffer.at.tobytes(), "little", signed=True))
                else:
                    record += [
                        *self.locate(view.part(axis, start, 1)),
                        *[0] * padding,
                        *view.strides,
                    ]
            records.append(record)
        loaded, name = self.code[loop]
        yield Entry(loaded[name], parts, records, work, parts)

    def _pack(self, pack: Pack) -> Iterator[Entry]:
        (source,), target, work = pack.sources, pack.target, 24 * pack.sources[0].size
        depth = target.shape[-2] if pack.corner else 0
        block = *source.shape[-2:], *source.strides[-2:], *(pack.corner or (0, 0))
        copy = Copy._make([*block, depth, target.strides[-2]])
        address = _address(_pack_job(Vectors(self.target, source.dtype)))
        parts = self.threads_for(work)
        for stack in self._stacks([source, target]):
            yield Entry(address, parts, [[*stack, *copy]], work, parts)

    def _pair(self, pair: Pair) -> Iterator[Entry]:
        panels, work = pair.target, 8 * pair.target.size
        address = _address(_pair_job(Vectors(self.target, panels.dtype, paired=True)))
        for stack in self._stacks([panels]):
            yield Entry(address, 1, [[*stack, panels.shape[-2], panels.strides[-2]]], work)

    def _product(self, product: Product) -> Iterator[Entry]:
        """Threads share the rows, or if those are few, the panels. Ctrl-C comes between entries."""
        (a, b), c = product.sources, product.target
        vectors = Vectors(self.target, c.dtype, product.paired)
        (rows, depth), width = a.shape[-2:], c.shape[-1]
        last, work = _address(panel_code(vectors, vectors.last_panel(width))), c.size * depth
        threads = self.threads_for(work)
        parts, team = (threads, 1) if rows >= min(width, 256 * threads) else (1, threads)
        count = parts * min(-(-work // (32 * BETWEEN_POLLS)), -(-rows // parts))
        records = []
        for start, stop in itertools.pairwise(rows * i // count for i in range(count + 1)):
            views = [a.part(-2, start, 1), b, c.part(-2, start, 1)]
            sizes = *a.strides[-2:], c.strides[-2], stop - start, depth, -(-width // vectors.lanes)
            records.append([[*stack, *sizes, last, team] for stack in self._stacks(views)])
        for first in range(0, count, parts):
            for own in zip(*records[first : first + parts]):
                yield Entry(
                    _address(_product_job(vectors)), parts, [*own], work * parts // count, threads
                )

    def _stacks(self, views: list[View]) -> Iterator[list[int]]:
        """For stacks of matrices: how many the last stack axis has, and each view's start and step
        along it, for each place on the axes before."""
        views = [view.indexed([None, *[(None,)] * len(view.shape)]) for view in views]
        *outer, count = views[0].shape[:-2]
        for place in np.ndindex(*outer):
            own = [view.indexed([*place, *[(None,)] * 3]) for view in views]
            yield [count, *itertools.chain(*((*self.locate(v), v.strides[0]) for v in own))]

    def _row_loop(self, loop: RowLoop) -> Iterator[Entry]:
        sizes, code = loop.sizes, loop.code
        record = [*sizes, *map(code.loaded.get, Stages._fields), loop.lengths is not None]
        record += [
            len(loop.operands),
            *self.locate(loop.scratch),
            *self.locate(loop.lengths or loop.scratch),
        ]
        for buffer, view in zip(code.operands, loop.operands):
            first, second = (stride * view.dtype.itemsize for stride in (*view.strides, 0, 0)[:2])
            strides = {
                Place.SEQUENCE: (first, second, 0),
                Place.BY_ROW: (0, first, 0),
                Place.BY_THREAD: (0, 0, first),
            }
            record += [*self.locate(view), *strides.get(buffer.place, (0, 0, 0))]
        work = sizes.steps * sizes.batch * sizes.work
        yield Entry(
            _address(row_loop_job(self.target)),
            sizes.parts,
            [record],
            work,
            sizes.parts * sizes.team,
        )


def _address(module: Module) -> int:
    return load_for_good(module)[module.name]


def _in_memory(loop: Map) -> list[View]:
    return [*dict.fromkeys(loop.sources + loop.targets)]


def _outline(loop: Map) -> Hashable:
    """All that a loop's code depends on."""
    numbers = {view: i for i, view in enumerate(_in_memory(loop))}

    def outline(view: View) -> Hashable:
        stride, is_literal = view.strides[-1], view.buffer.place is Place.LITERAL
        return (
            numbers.setdefault(view, len(numbers)),
            view.dtype,
            stride if stride in (0, 1) else 2,
            is_literal,
        )

    return max(len(loop.shape), LEAST_RANK), *(
        (
            a.op,
            a.settings,
            a.fold,
            a.adds_on,
            a.indexed,
            a.serial,
            a in loop.stored,
            *map(outline, a.targets + a.sources),
        )
        for a in loop.assignments
    )


def _emit_map(job: Job, loop: Map) -> None:
    code, rank = job.code, max(len(loop.shape), LEAST_RANK)
    shape = [job.number() for _ in range(rank)]

    def access(view: View) -> Access:
        if view.buffer.place is Place.LITERAL:
            return Access(code.record([job.number()]).to(kind_of(view.dtype)), [0] * rank)
        start = job.address().pointer(kind_of(view.dtype))
        strides: list[Operand] = [job.number() for _ in range(rank)]
        return Access(
            start, [*strides[:-1], view.strides[-1] if view.strides[-1] in (0, 1) else strides[-1]]
        )

    writer = MapWriter(code, loop, access, job.status)
    lanes = widest(loop, code.module.target.vector_bytes)
    with code.when(shape[-1] >= lanes):
        writer.emit(shape, lanes)
    if lanes > 1:
        with code.when(shape[-1] < lanes):
            writer.emit(shape, 1)


def _stacked(job: Job, kind: str, count: int) -> tuple[Any, Callable[[Any], list[Any]]]:
    """Read what `_stacks` wrote: how many matrices there are, and where each view's i-th is."""
    size, views = job.number(), [(job.address().pointer(kind), job.number()) for _ in range(count)]
    return size, lambda i: [start + i * step for start, step in views]


@functools.cache
def _pack_job(vectors: Vectors) -> Module:
    module = vectors.module("pack")
    job = Job(module, module.name)
    count, matrices = _stacked(job, vectors.kind, 2)
    with job.code.loop(0, count) as i:
        job.code.call(
            job.code.library(copy_code(vectors)), *matrices(i), job.rest, job.part, job.parts
        )
    return module


@functools.cache
def _pair_job(vectors: Vectors) -> Module:
    module = vectors.module("pair")
    job = Job(module, module.name)
    count, matrices = _stacked(job, vectors.kind, 1)
    code, depth, width = job.code, job.number(), job.number()
    with code.loop(0, count) as i, code.loop(0, width, vectors.panel) as left:
        panel, own = matrices(i)[0] + left * depth, (width - left).at_most(vectors.panel)
        code.call(code.library(pair_rows(vectors)), panel, own, depth, own, panel, own)
    return module


@functools.cache
def _product_job(vectors: Vectors) -> Module:
    module = vectors.module("matmul")
    job = Job(module, module.name)
    count, matrices = _stacked(job, vectors.kind, 3)
    a_row, a_depth, c_step, rows, depth, across, last, team = (job.number() for _ in range(8))
    with job.code.loop(0, count) as i:
        a, b, c = matrices(i)
        operands = Operands(a, a_row, a_depth, b, 0, c, c_step, rows, depth, across, packed=1)
        emit_product(job.code, vectors, operands, last.pointer("i64"), team)
    return module
