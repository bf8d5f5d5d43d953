"""The statements of a scan's step, and when each of them runs.

    p = x @ Wx                  for each chunk of steps:
    q = h @ Wh                      p = x @ Wx                  (all the chunk's rows at once)
    a = p + q           →           for each step:
    h = tanh(a)                         q = h @ Wh
                                        h = tanh(p + q)

A product that does not need the state runs before the chunk's steps, and one that the state does
not need runs after them. That includes each weight's gradient, which is a total.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad import ops
from minigrad.compiler.passes.fuse import Dependencies, dependencies, fuse, settled
from minigrad.compiler.passes.lower import Lowering, Machine, fits_the_kernel
from minigrad.compiler.statements import (
    Buffer,
    Clock,
    Loop,
    Place,
    Product,
    Statement,
    View,
    Window,
    all_inside,
    round_up,
)
from minigrad.tracing.program import Instruction, ScanSpec, Spec

WORTH_A_CALL = 512  # multiply-adds in a product of two values that both change


class Stages(NamedTuple):
    """`start` and `flush` run once for a thread, at first and after each chunk."""

    start: list[Statement]
    enter: list[Statement]
    before: list[Statement]
    step: list[Statement]
    after: list[Statement]
    flush: list[Statement]
    leave: list[Statement]


class LoweredStep(NamedTuple):
    """An operand's `at` is ("input", i), ("packed", i) or ("output", i), for the scan's i-th."""

    stages: Stages
    clock: Clock
    totals: list[View]


def lower_step(scan: ScanSpec, machine: Machine) -> LoweredStep:
    step, lowering = scan.step, _Step(scan, machine)
    flags = iter(scan.by_row)

    def operands(role: str, slots: Sequence[int], changing: int) -> list[View]:
        places = [Place.BY_ROW] * scan.states + [Place.SEQUENCE] * (changing - scan.states)
        other = Place.SHARED if role == "input" else Place.BY_THREAD
        places += [Place.BY_ROW if next(flags) else other for _ in slots[changing:]]
        return [
            Buffer(place, np.dtype(dtype), math.prod(shape), (role, i)).view(shape)
            for i, (place, (shape, dtype)) in enumerate(zip(places, step.specs_of(slots)))
        ]

    inputs = operands("input", step.inputs, scan.states + scan.sequences)
    states, ys, totals = scan.made(
        operands("output", step.outputs, len(step.outputs) - scan.totals)
    )
    totals = [*map(lowering.widened, totals)]
    enter, body, leave = lowering.loop(inputs, states + ys + totals)

    start, flush = _Step(scan, machine), _Step(scan, machine)
    for total, recent in lowering.recent.items():
        flush.assign(total, [recent], fold=ops.add, adds_on=True)
        flush.fill(recent, 0)
        start.fill(recent, 0)
    stages = _by_stage(body, dependencies(body), lowering.clock)
    for statement in all_inside(stages[0] + stages[2]):
        for view in statement.sources + statement.targets:
            if view.buffer.home.place is Place.STEP:
                view.buffer.home.place = Place.CHUNK
    parts = fuse([start.statements, enter, *stages, flush.statements, leave])
    return LoweredStep(Stages(*parts), lowering.clock, totals)


class _Step(Lowering):
    place = Place.STEP

    def __init__(self, scan: ScanSpec, machine: Machine, outer: _Step | None = None) -> None:
        super().__init__(scan.step, machine)
        self.spec, self.clock = scan, Clock()
        self.packed: dict[Buffer, Buffer] = outer.packed if outer else {}
        # Small terms are added up for a chunk before they join a total, so that none is lost.
        self.recent: dict[View, View] = outer.recent if outer else {}
        self.totals: dict[int, View] = {}  # the slots that are only ever added to one
        reads = (slot for each in scan.step.instructions for slot in each.inputs)
        self.uses = collections.Counter([*reads, *scan.step.outputs])

    def loop(self, inputs: list[View], outputs: list[View]) -> list[list[Statement]]:
        """What to do before the steps, in each, and after them. The views are those of one step."""
        scan, step = self.spec, self.program
        old, new = self._carries(step.specs_of(step.inputs[: scan.states]))
        for carry, first in zip(old, inputs):
            self.assign(carry, [first])
        enter, self.statements = self.statements, []

        self.values.update(zip(step.inputs, old + inputs[scan.states :]))
        states, ys, totals = scan.made([*zip(step.outputs, new + outputs[scan.states :])])
        loose = [pair for slot, total in totals for pair in self._terms(slot, total)]
        for instruction in step.instructions:
            if instruction.outputs[0] in self.totals and not instruction.get("scan"):
                self._add_instruction(self.totals[instruction.outputs[0]], instruction)
            else:
                self.instruction(instruction)
        for slot, total in loose:
            self._add(total, self.values[slot])
        for slot, target in states + ys:
            self.store(target, self.values[slot])
        body, self.statements = self.statements, []

        for last, carry in zip(outputs, new):
            self.assign(last, [carry])
        return [*map(settled, (enter, body, self.statements))]

    def _carries(self, specs: list[Spec]) -> tuple[list[View], list[View]]:
        old, new = [], []
        for shape, dtype in specs:
            size = round_up(math.prod(shape), self.vector_bytes // dtype.itemsize)
            both = Buffer(Place.STEP, dtype, 2 * size).view((2 * size,))
            old.append(self._window(both, size, shape, turn=0))
            new.append(self._window(both, size, shape, turn=1))
        return old, new

    def _window(self, x: View, step: int, shape: Any, turn: int | None = None) -> View:
        return Buffer(Place.WINDOW, x.dtype, x.buffer.size, Window(x, self.clock, step, turn)).view(
            shape
        )

    def scan(self, instruction: Instruction) -> list[View]:
        scan, steps = instruction.get("scan"), instruction.get("steps")
        inner = _Step(scan, self.machine, self)

        def at_each_time(x: View) -> View:
            return inner._window(x, x.strides[0], ())._replace(
                shape=x.shape[1:], strides=x.strides[1:]
            )

        operands = [*map(self.values.__getitem__, instruction.inputs)]
        results = [
            self.totals.get(slot) or self.fresh(*self.program.specs[slot], dense=True)
            for slot in instruction.outputs
        ]
        self.movable.difference_update(x.buffer for x in operands + results)
        for slot, total in scan.made([*zip(instruction.outputs, results)])[2]:
            if slot not in self.totals:
                self.fill(total, 0)
        (states, xs, constants, _), (last, ys, totals) = scan.given(operands), scan.made(results)
        inputs = [*states, *map(at_each_time, xs), *constants]
        enter, body, leave = inner.loop(inputs, [*last, *map(at_each_time, ys), *totals])
        recent = [*self.recent.values()] if totals else []
        loop = Loop(
            inner.clock, steps, scan.reverse, enter, body, leave, results + recent, operands
        )
        self.statements.append(loop)
        return results

    def on_the_kernel(self, instruction: Instruction, a: View, b: View) -> View | None:
        weights = self.values[instruction.inputs[1]]
        shape = (*a.shape[:-1], b.shape[-1])
        is_whole = (
            weights.contiguous and weights.size == weights.buffer.size and len(weights.shape) > 1
        )
        if weights.buffer.place is Place.SHARED and is_whole and a.dtype.kind == "f":
            panels = self.padded(weights.shape, a.dtype)
            at = "packed", weights.buffer.at[1]
            buffer = self.packed.setdefault(
                weights.buffer, Buffer(Place.SHARED, a.dtype, panels.buffer.size, at)
            )
            a = self.copied(a) if self.machine.pairs(a) and a.strides[-1] != 1 else a
            a, b = self._evenly_spaced(a), panels._replace(buffer=buffer).broadcast(b.shape)
            how = {"packed": True, "paired": self.machine.pairs(a)}
        elif wide := _side_by_side(a, b):
            y = self.on_the_kernel(instruction, a.axes((1, 2)), wide)
            return y and self.reshaped(y, (shape[1], shape[0], shape[2])).axes((1, 0, 2))
        elif fits_the_kernel(a, b) and a.shape[-2] * math.prod(b.shape[-2:]) >= WORTH_A_CALL:
            b, how = self._in_vectors(b), {}
        else:
            return None
        result = self.padded(shape, a.dtype)
        self.movable.discard(result.buffer)
        self.statements.append(Product([result], [a, b], **how))
        return result

    def _evenly_spaced(self, x: View) -> View:
        """A product takes many rows of the batch at once, which only scratch memory allows."""
        x = x if x.buffer.home.place is Place.STEP else self.copied(x)
        self.movable.discard(x.buffer)
        return x

    def _in_vectors(self, x: View) -> View:
        in_scratch = x.buffer.home.place is Place.STEP  # where reading past a row does no harm
        return x if in_scratch and (x.strides[-1] == 1 or x.shape[-1] == 1) else self.copied(x)

    # Totals

    def widened(self, total: View) -> View:
        """A thread's total, with room for the whole vectors that a product writes."""
        if total.buffer.place is not Place.BY_THREAD or len(total.shape) < 2:
            return total
        padded = self.padded(total.shape, total.dtype)
        total.buffer.size = padded.buffer.size
        return padded._replace(buffer=total.buffer)

    def _terms(self, slot: int, total: View) -> list[tuple[int, View]]:
        """Note the instructions that can add straight into the total. Return the other terms."""
        maker = self.program.makers.get(slot)
        if maker is None or self.uses[slot] > 1:
            return [(slot, total)]
        shapes = [spec.shape for spec in self.program.specs_of(maker.inputs)]
        if maker.op is ops.add and shapes == [total.shape] * 2:
            self.totals[slot] = total
            return [pair for term in maker.inputs for pair in self._terms(term, total)]
        if maker.op is ops.reshape_op and (part := total.reshaped(shapes[0])):
            self.totals[slot] = total
            return self._terms(maker.inputs[0], part)
        if maker.op is ops.transpose_op and maker.get("axes") == (1, 0):
            self.totals[slot] = total
            return self._terms(maker.inputs[0], total.axes((1, 0)))
        scan = maker.get("scan")
        is_total = scan and slot in scan.made(maker.outputs)[2]
        if not (is_total or maker.op in (ops.matmul, ops.scatter_op)):
            return [(slot, total)]
        self.totals[slot] = total
        return []

    def _add_instruction(self, total: View, instruction: Instruction) -> None:
        if instruction.op is ops.scatter_op:
            self.scatter(total if len(instruction.inputs) > 1 else self._recent(total), instruction)
        elif instruction.op is ops.matmul:
            a, b, shape = self.factors(instruction)
            if len(shape) == len(total.shape) == 2 and total.strides[0] == 1:  # (a b)ᵀ = bᵀ aᵀ
                total, a, b, shape = *(x.axes((1, 0)) for x in (total, b, a)), shape[::-1]
            lanes = self.vector_bytes // total.dtype.itemsize
            in_rows = len(shape) == len(total.shape) and shape[-1] > 1 and total.strides[-1] == 1
            in_rows = in_rows and total.strides[-2] == round_up(shape[-1], lanes)
            if total.buffer.place is Place.BY_THREAD and in_rows and a.size and b.size:
                sources = [self._kept(a), self._kept(self._in_vectors(b))]
                paired = self.machine.pairs(a) and sources[0].strides[-2] == 1
                self.statements.append(Product([total], sources, adds_on=True, paired=paired))
            else:
                target = self._recent(total).reshaped(shape)
                assert target is not None  # it only gains axes of size 1
                self.multiply_add(target, a, b, adds_on=True)

    def _kept(self, x: View) -> View:
        """x where it will still be after the chunk."""
        is_carried = x.buffer.place is Place.WINDOW and x.buffer.at.turn is not None
        return self._evenly_spaced(self.copied(x) if is_carried else x)

    def _add(self, total: View, x: View) -> None:
        self.assign(self._recent(total), [x], fold=ops.add, adds_on=True)

    def _recent(self, total: View) -> View:
        if total.buffer.place is not Place.BY_THREAD:
            return total
        recent = Buffer(Place.LOCAL, total.dtype, total.size).view(total.shape)
        return self.recent.setdefault(total, recent)


def _side_by_side(a: View, b: View) -> View | None:
    """If one matrix multiplies the whole stack b, that as a single wide matrix, where it is one."""
    if len(b.shape) != 3 or a.strides[0] or b.buffer.place is Place.SHARED:
        return None
    count, depth, width = b.shape
    return b.axes((1, 0, 2)).reshaped((depth, count * width))


def _by_stage(
    statements: list[Statement], waits_for: Dependencies, clock: Clock
) -> list[list[Statement]]:
    """Those to run before a chunk's steps, in each, and after them."""

    def downstream(seeds: set[Statement]) -> set[Statement]:
        for statement in statements:
            if not seeds.isdisjoint(waits_for[statement]):
                seeds.add(statement)
        return seeds

    def upstream(seeds: set[Statement]) -> set[Statement]:
        for statement in reversed(statements):
            if statement in seeds:
                seeds.update(waits_for[statement])
        return seeds

    def carries(statement: Statement) -> bool:
        buffers = (view.buffer for view in statement.sources + statement.targets)
        return any(b.place is Place.WINDOW and b.at.clock is clock for b in buffers)

    def uses_weights(statement: Statement) -> bool:
        inside = all_inside([statement])
        return any(type(each) is Product and (each.packed or each.adds_on) for each in inside)

    carrying, products = {*filter(carries, statements)}, {*filter(uses_weights, statements)}
    before = upstream(products - downstream(set(carrying)))
    after = downstream(products - upstream(carrying) - before)
    stage = {s: 0 if s in before else 2 if s in after else 1 for s in statements}
    return [[s for s in statements if stage[s] == number] for number in range(3)]
