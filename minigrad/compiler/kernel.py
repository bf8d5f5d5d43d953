"""The forward and backward loops of a one-row step: the later passes, in a row."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minigrad.compiler import workspace
from minigrad.compiler.matrices import Block, Matrix
from minigrad.compiler.memory import Buffer, Place, Product
from minigrad.compiler.native import crew
from minigrad.compiler.native.layout import Layout, frame
from minigrad.compiler.native.loop import Loop
from minigrad.compiler.native.target import Vectors
from minigrad.compiler.passes.derive import Pullback, pullback, run_backward, to_save
from minigrad.compiler.passes.expand import expand
from minigrad.compiler.passes.fuse import Map, Stages, fuse
from minigrad.compiler.passes.lower import lower
from minigrad.compiler.passes.products import merge_products
from minigrad.compiler.passes.rewriting import trace
from minigrad.compiler.passes.rows import Role
from minigrad.compiler.passes.slices import split_slices
from minigrad.compiler.schedule import Cost, Schedule
from minigrad.loops.program import Program
from minigrad.tensors import Array, Value

_PLACES = {
    Role.STATE: Place.BY_ROW,
    Role.SEQUENCE: Place.SEQUENCE,
    Role.BY_ROW: Place.BY_ROW,
    Role.SHARED: Place.SHARED,
}


class Backward(NamedTuple):
    """A backward loop. Its arrays are the step's inputs; the gradients so far of the `carried`
    inputs; those of the outputs `ys`; and then, to be filled, those of the inputs `results`."""

    loop: Loop
    carried: list[int]
    ys: list[int]
    results: list[int]


class Kernel:
    """The forward loop's arrays are the step's inputs, and then its outputs, to be filled."""

    def __init__(
        self, step: Program, roles: tuple[Role, ...], wanted: tuple[bool, ...], vectors: Vectors
    ) -> None:
        self.step, self.matrices = merge_products(split_slices(step), roles, vectors.dtype)
        self.roles, self.vectors = roles, vectors
        self.states = roles.count(Role.STATE)
        self.wanted = [*wanted, *(any(wanted[b.source] for b in m.blocks) for m in self.matrices)]
        self.weights = sorted({block.source for m in self.matrices for block in m.blocks})
        self._pullback = functools.cache(functools.partial(pullback, self.step, self.wanted))
        self._backward: dict[tuple[bool, ...], Backward] = {}

        everything = tuple(range(len(step.outputs)))
        slots = to_save(self.step, self.states, self._pullback(everything)) if any(wanted) else []
        self.saved = {slot: Buffer(Place.SAVED, self._size(slot)) for slot in slots}
        self.saved_frame = frame(self.saved.values(), vectors)
        self.forward = self._forward_loop()
        self.cost = _cost(self.forward.stages, vectors)

    def backward(self, flags: tuple[bool, ...]) -> Backward:
        """The loop that starts from gradients of the flagged outputs. The others send nothing back,
        not even 0 · NaN, unless they are states that a later step's gradient reaches."""
        if flags not in self._backward:
            given = tuple(i for i, flag in enumerate(flags) if flag)
            reached = self._pullback(given).reached
            closed = tuple(
                flag or (i < self.states and i in reached) for i, flag in enumerate(flags)
            )
            self._backward[flags] = (
                self._backward_loop(given) if closed == flags else self.backward(closed)
            )
        return self._backward[flags]

    def run(self, loop: Loop, plan: Schedule, saved: Array, arrays: list[Array]) -> None:
        """Make the native call. The caller has checked each array's shape, dtype and strides."""
        sizes, layout, call = plan.sizes, loop.layout, loop.call
        if sizes.threads > 1:
            crew.wake(self.vectors.target, sizes.threads)
        each = layout.scratch(sizes.rows, sizes.chunk_rows)[2]
        scratch = workspace.take(sizes.parts * each * layout.itemsize + layout.packed_in_scratch)
        if layout.packed_in_scratch:
            call((*plan.tables, scratch, scratch, saved, *arrays), True)
        else:
            weights = [*map(arrays.__getitem__, self.weights)]
            key = (layout, *map(id, weights))
            kept = workspace.packed(key)
            packed = workspace.take(layout.packed_size * layout.itemsize) if kept is None else kept
            call((*plan.tables, packed, scratch, saved, *arrays), kept is None)
            if kept is None:
                workspace.keep_packed(key, packed, weights)
        workspace.give_back(scratch)

    def _forward_loop(self) -> Loop:
        step, count = self.step, len(self.roles)
        sinks = [
            Buffer(Place.BY_ROW if i < self.states else Place.SEQUENCE, self._size(slot), count + i)
            for i, slot in enumerate(step.outputs)
        ]
        program = replace(step, outputs=(*step.outputs, *self.saved))
        stages = self._stages(program, self._inputs(), [*sinks, *self.saved.values()], self.states)
        return Loop(stages, Layout(stages, self.vectors, self.saved_frame), count + len(sinks))

    def _backward_loop(self, given: tuple[int, ...]) -> Backward:
        step, derived, count = self.step, self._pullback(given), len(self.roles)

        def reached(role: Role) -> list[int]:
            return [i for i in derived.reached if i < count and self.roles[i] is role]

        ys = [i for i in given if i >= self.states]
        # A row's own constant has a gradient that is summed over time, and so is carried too.
        carried = [i for i in given if i < self.states] + reached(Role.BY_ROW)
        sequences = reached(Role.SEQUENCE)
        sums = {
            i: Matrix((Block.whole(i, -1, (1, self._size(step.inputs[i]))),))
            for i in reached(Role.SHARED)
        } | {i: self.matrices[i - count] for i in derived.reached if i >= count}
        uses = list(dict.fromkeys((b.source, b.use) for m in sums.values() for b in m.blocks))

        numbers = iter(range(count, 1 << 30))

        def arrays(place: Place, slots: Sequence[int]) -> list[Buffer]:
            return [Buffer(place, self._size(slot), next(numbers)) for slot in slots]

        carried_slots = [step.inputs[i] for i in carried]
        y_slots = [step.outputs[i] for i in ys]
        sources: list[Buffer | Matrix] = [
            *arrays(Place.BY_ROW, carried_slots),
            *arrays(Place.SEQUENCE, y_slots),
            *self._inputs()[self.states :],
            *self.saved.values(),
        ]
        sinks: list[Buffer | Matrix] = [
            *arrays(Place.BY_ROW, carried_slots),
            *arrays(Place.SEQUENCE, [step.inputs[i] for i in sequences]),
            *sums.values(),
        ]
        gradients = dict(zip(uses, numbers))

        program = self._backward_step(derived, carried, y_slots, [*sequences, *sums])
        stages = self._stages(program, sources, sinks, len(carried))
        layout = Layout(stages, self.vectors, self.saved_frame)
        loop = Loop(stages, layout, next(numbers), gradients)
        return Backward(loop, carried, ys, [*carried, *sequences, *(source for source, _ in uses)])

    def _backward_step(
        self, derived: Pullback, carried: list[int], ys: list[int], others: list[int]
    ) -> Program:
        step = self.step
        known = [*step.inputs[self.states :], *self.saved]

        def backward(*arguments: Value) -> list[Value]:
            carries, rest = dict(zip(carried, arguments)), arguments[len(carried) :]
            gradients = [g for i, g in carries.items() if i < self.states] + [*rest[: len(ys)]]
            found = run_backward(step, derived, dict(zip(known, rest[len(ys) :])), gradients)
            for i, so_far in carries.items():
                if i >= self.states:
                    found[i] = so_far + found[i]
                elif i not in found:
                    found[i] = np.zeros(so_far.shape, so_far.dtype)
            return [found[i] for i in carried + others]

        slots = [*(step.inputs[i] for i in carried), *ys, *known]
        return trace(backward, [step.specs[slot] for slot in slots])

    def _stages(
        self,
        program: Program,
        sources: Sequence[Buffer | Matrix],
        sinks: Sequence[Buffer | Matrix],
        carried: int,
    ) -> Stages:
        return fuse(lower(expand(program), sources, sinks, carried, self.vectors.lanes))

    def _inputs(self) -> list[Buffer | Matrix]:
        slots = zip(self.step.inputs, self.roles)
        arrays = [
            Buffer(_PLACES[role], self._size(slot), i) for i, (slot, role) in enumerate(slots)
        ]
        return [*arrays, *self.matrices]

    def _size(self, slot: int) -> int:
        return math.prod(self.step.specs[slot].shape)


def _cost(stages: Stages, vectors: Vectors) -> Cost:
    work = 0
    for each in stages.before + stages.step + stages.after:
        if isinstance(each, Map):  # an element takes about as long as four multiply-adds
            size = max(math.prod(each.assignments[0].target.shape), vectors.lanes)
            work += 4 * size * len(each.assignments)
        else:
            work += each.sources[0].shape[0] * math.prod(each.matrix.shape)
    weights = sum(math.prod(w.matrix.shape) for w in stages.step if isinstance(w, Product))
    return Cost(max(work, 1), weights * vectors.dtype.itemsize)
