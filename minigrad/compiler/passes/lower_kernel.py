"""The statements of a whole program. Each becomes a job for the threads.

    W = concat([A.T, B.T], 1)           pack A.T and B.T side by side, in panels
    h, ys = scan(step, h, xs, W)   →    the loop over rows
    loss = sum(ys * ys)                 one loop of arithmetic

Sizes are known here, but no job's code depends on them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.compiler.passes.fuse import fuse, settled
from minigrad.compiler.passes.lower import Lowering, Machine, fits_the_kernel
from minigrad.compiler.statements import Buffer, Pack, Pair, Place, Product, Statement, View
from minigrad.tensors import Array, Shape
from minigrad.tracing.program import Instruction, Program


@dataclass(eq=False)
class RowLoop(Statement):
    """A scan. Each of the `operands` has any axes of time, and then of rows or threads, first."""

    targets: list[View]
    sources: list[View]
    code: Any
    operands: list[View]
    scratch: View
    lengths: View | None
    sizes: Any


def lower_kernel(
    program: Program, stable: int, machine: Machine, plan: Callable[[Instruction], Any]
) -> tuple[list[Statement], list[Statement], list[Array]]:
    """The statements that only need the inputs from `stable` on; the others; and their tables.

    The arguments are the inputs, the outputs and the tables. `plan` gives a scan's code and sizes.
    """
    lowering = _Kernel(program, machine, plan)
    slots = program.inputs + program.outputs
    arguments = [
        Buffer(Place.ARGUMENT, np.dtype(dtype), math.prod(shape), number).view(shape)
        for number, (shape, dtype) in enumerate(program.specs_of(slots))
    ]
    lowering.values.update(zip(program.inputs, arguments))
    for instruction in program.instructions:
        lowering.instruction(instruction)
    for slot, argument in zip(program.outputs, arguments[len(program.inputs) :]):
        lowering.store_slot(argument, lowering.dense.get(slot, slot))

    statements = _needed(settled(lowering.statements))
    weights = {x.buffer for x in arguments[stable : len(program.inputs)] if x.shape}
    setup = _from_weights_alone(statements, weights)
    parts = [[s for s in statements if (s in setup) is first] for first in (True, False)]
    first, rest = fuse(parts)
    return first, rest, lowering.tables


def _needed(statements: list[Statement]) -> list[Statement]:
    read: set[Buffer] = set()
    kept = []
    for each in reversed(statements):
        if any(y.buffer in read or y.buffer.place is Place.ARGUMENT for y in each.targets):
            read.update(x.buffer for x in each.sources)
            read.update(y.buffer for y in each.targets)
            kept.append(each)
    return kept[::-1]


def _from_weights_alone(statements: list[Statement], weights: set[Buffer]) -> set[Statement]:
    """Also moves what those statements make to `Place.SETUP`."""
    buffers = {view.buffer for each in statements for view in each.sources + each.targets}
    changing = {b for b in buffers - weights if b.place is Place.ARGUMENT} if weights else buffers
    setup, count = set(statements), 0
    while count != len(setup):
        count = len(setup)
        for each in statements:
            if type(each) is RowLoop or any(
                v.buffer in changing for v in each.sources + each.targets
            ):
                setup.discard(each)
                changing.update(y.buffer for y in each.targets)
    for each in setup:
        each.target.buffer.place = Place.SETUP
    return setup


class _Kernel(Lowering):
    place = Place.WORKSPACE

    def __init__(
        self, program: Program, machine: Machine, plan: Callable[[Instruction], Any]
    ) -> None:
        super().__init__(program, machine)
        self.plan = plan
        self.tables: list[Array] = []
        self.dense: dict[int, int] = {}  # from a transposed slot to a new one, which is not
        self.panels: dict[int, View] = {}

    def table(self, values: Array) -> View:
        number = len(self.program.inputs + self.program.outputs) + len(self.tables)
        self.tables.append(values)
        return Buffer(Place.ARGUMENT, values.dtype, values.size, number).view(values.shape)

    def operand(self, slot: int) -> View:
        x = self.values[slot]
        if _is_turned(x) and slot not in self.dense:
            self.dense[slot] = ~slot
            self.values[~slot] = self.fresh(x.shape, x.dtype, dense=True)
            self.store_slot(self.values[~slot], slot)
        return self.values[self.dense.get(slot, slot)]

    def blocks(self, slot: int) -> list[tuple[Shape, View]]:
        """A value as the parts that were joined to make it, each with the place of its corner."""
        maker, x = self.program.makers.get(slot), self.values[slot]
        if maker and maker.op is ops.transpose_op:
            order = maker.get("axes")
            inner = self.blocks(maker.inputs[0])
            return [(tuple(at[axis] for axis in order), part.axes(order)) for at, part in inner]
        if not maker or maker.op is not ops.concat_op:
            return [((0,) * len(x.shape), x)] if x.size else []
        found, start, axis = [], 0, maker.get("axis")
        for each in maker.inputs:
            found += [
                ((*at[:axis], at[axis] + start, *at[axis + 1 :]), p) for at, p in self.blocks(each)
            ]
            start += self.values[each].shape[axis]
        return found

    def store_slot(self, target: View, slot: int) -> None:
        """Copy a value. If that transposes it, its parts are never joined first."""
        if not _is_turned(self.values[slot]):
            return self.store(target, self.values[slot])
        for corner, part in self.blocks(slot):
            own = target
            for axis, start in enumerate(corner):
                own = own.part(axis, start, part.shape[axis])
            if _is_turned(part):
                self.statements.append(Pack([own], [part]))
            else:
                self.assign(own, [part])
        return None

    def packed(self, shape: Shape, blocks: list[tuple[Shape, View]]) -> View:
        panels = self.padded(shape, blocks[0][1].dtype)
        self.movable.remove(panels.buffer)
        for (*first, row, column), part in blocks:
            target = panels
            for axis, start in enumerate(first):
                target = target.part(axis, start, part.shape[axis])
            part = part if 1 in part.strides[-2:] else self.copied(part)
            self.statements.append(Pack([target], [part], (row, column)))
        if self.machine.pairs(panels):
            self.statements.append(Pair([panels], [panels]))
        return panels

    def packed_slot(self, slot: int) -> View:
        if slot not in self.panels:
            self.panels[slot] = self.packed(self.values[slot].shape, self.blocks(slot))
        return self.panels[slot]

    def on_the_kernel(self, instruction: Instruction, a: View, b: View) -> View | None:
        shape, rank = (*a.shape[:-1], b.shape[-1]), len(a.shape)
        turned = [*range(rank - 2), rank - 1, rank - 2]
        if not any(b.strides[:-2]) and rank > 2:  # one tall product is faster than a stack
            a, b = self.reshaped(a, (math.prod(a.shape[:-1]), a.shape[-1])), b.axes(turned[:-3:-1])
        elif a.strides[-2] == 1 and shape[-1] > shape[-2] > 3 and fits_the_kernel(a, b):
            # As in a weight's gradient: only the smaller one is packed.
            return self._product(b.axes(turned), a.axes(turned)).axes(turned)
        return self.reshaped(self._product(a, b), shape) if fits_the_kernel(a, b) else None

    def _product(self, a: View, b: View) -> View:
        result = self.padded((*a.shape[:-1], b.shape[-1]), a.dtype)
        panels = self.packed(b.shape, [((0,) * len(b.shape), b)])
        paired = self.machine.pairs(a)
        a = self.copied(a) if paired and 1 not in a.strides[-2:] else a
        self.statements.append(Product([result], [a, panels], packed=True, paired=paired))
        return result

    def scan(self, instruction: Instruction) -> list[View]:
        scan, (code, sizes) = instruction.get("scan"), self.plan(instruction)
        results = [
            self.fresh(*spec, dense=True) for spec in self.program.specs_of(instruction.outputs)
        ]
        first_total, shares = len(results) - scan.totals, {}
        for i, total in enumerate(code.totals, first_total):
            if total.buffer.place is Place.BY_THREAD:
                shares[i] = self.fresh((sizes.parts, total.buffer.size), total.dtype, dense=True)
                self.movable.remove(shares[i].buffer)
        written = [shares.get(i, y) for i, y in enumerate(results)]
        for y in written[scan.states if scan.ragged else first_total :]:
            self.fill(y, 0)

        operands, sources = [], []
        for buffer in code.operands:
            role, i = buffer.at
            if role == "output":
                operands.append(written[i])
                continue
            slot = instruction.inputs[i]
            leading = {Place.SEQUENCE: 2, Place.BY_ROW: 1}.get(buffer.place, 0)
            sources.append(
                self.packed_slot(slot) if role == "packed" else self._in_rows(slot, leading)
            )
            operands.append(sources[-1])
        lengths = [self._in_rows(slot, 0) for slot in scan.given(instruction.inputs)[3]]
        scratch = Buffer(Place.WORKSPACE, np.dtype("u1"), sizes.parts * sizes.scratch)
        targets = [*written, scratch.view((scratch.size,))]
        loop = RowLoop(
            targets,
            sources + lengths,
            code,
            operands,
            targets[-1],
            next(iter(lengths), None),
            sizes,
        )
        self.statements.append(loop)

        for i, total in enumerate(code.totals, first_total):
            if i in shares:
                strides = total.buffer.size, *total.strides
                each = View(shares[i].buffer, 0, (sizes.parts, *total.shape), strides)
                results[i] = self._added(self.pieces(each, 0, [total.shape] * sizes.parts))
        return results

    def _added(self, terms: list[View]) -> View:
        total, *rest = terms
        for term in rest:
            total, sources = self.fresh(total.shape, total.dtype, dense=True), [total, term]
            self.assign(total, sources, op=ops.add)
        return total

    def _in_rows(self, slot: int, leading: int) -> View:
        """A value in memory, with its axes after the `leading` ones in one piece."""
        x = self.operand(slot)
        in_one_piece = x.axes(range(leading, len(x.shape))).contiguous
        return x if in_one_piece and x.buffer.place is not Place.LITERAL else self.copied(x)


def _is_turned(x: View) -> bool:
    """Whether it is the transpose of a matrix in memory, which is best copied in tiles."""
    is_matrix = len(x.shape) == 2 and min(x.shape) > 4 and x.dtype.char in "fd"
    return is_matrix and x.strides[0] == 1 and x.strides[1] > 1
