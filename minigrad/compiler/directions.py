"""The two loops of a one-row step, forward and backward: which array is which, and the last passes.

A loop's arrays start with the step's inputs. The forward loop's go on with the outputs to fill.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minigrad.compiler.matrices import Block, Matrix
from minigrad.compiler.memory import Buffer, Place
from minigrad.compiler.native.layout import Layout, frame
from minigrad.compiler.native.loop import Loop
from minigrad.compiler.native.target import Vectors
from minigrad.compiler.passes.derive import Pullback, pullback, run_backward, to_save
from minigrad.compiler.passes.expand import expand
from minigrad.compiler.passes.fuse import fuse
from minigrad.compiler.passes.lower import lower
from minigrad.compiler.passes.rows import Role
from minigrad.tensors import Value
from minigrad.tracing.program import Program
from minigrad.tracing.rewriting import trace

_PLACES = {
    Role.STATE: Place.BY_ROW,
    Role.SEQUENCE: Place.SEQUENCE,
    Role.BY_ROW: Place.BY_ROW,
    Role.SHARED: Place.SHARED,
}


class Backward(NamedTuple):
    """After the step's inputs, the loop's arrays are the gradients so far of the `carried` inputs;
    those of the outputs `ys`; and then, to be filled, those of the inputs `results`."""

    loop: Loop
    carried: list[int]
    ys: list[int]
    results: list[int]


class Directions:
    """The step's inputs are arrays, one for each of the `roles`, and then the packed `matrices`."""

    def __init__(
        self,
        step: Program,
        roles: tuple[Role, ...],
        matrices: list[Matrix],
        wanted: Sequence[bool],
        vectors: Vectors,
    ) -> None:
        self.step, self.roles, self.matrices, self.vectors = step, roles, matrices, vectors
        self.states = roles.count(Role.STATE)
        wanted = [*wanted, *(any(wanted[block.source] for block in m.blocks) for m in matrices)]
        self.pullback = functools.cache(functools.partial(pullback, step, wanted))

        everything = tuple(range(len(step.outputs)))
        slots = to_save(step, self.states, self.pullback(everything)) if any(wanted) else []
        self.saved = {slot: Buffer(Place.SAVED, self._size(slot)) for slot in slots}
        self.saved_frame = frame(self.saved.values(), vectors)

    def forward(self) -> Loop:
        step, numbers = self.step, itertools.count(len(self.roles))
        sinks = [
            *self._arrays(Place.BY_ROW, step.outputs[: self.states], numbers),
            *self._arrays(Place.SEQUENCE, step.outputs[self.states :], numbers),
            *self.saved.values(),
        ]
        program = replace(step, outputs=(*step.outputs, *self.saved))
        return self._loop(program, self._inputs(), sinks, self.states, next(numbers))

    def backward(self, given: tuple[int, ...]) -> Backward:
        """The loop that starts from gradients of the `given` outputs."""
        step, derived = self.step, self.pullback(given)
        ys = [i for i in given if i >= self.states]
        # A row's own constant has a gradient that is summed over time, and so is carried too.
        carried = [i for i in given if i < self.states] + self._reached(derived, Role.BY_ROW)
        sequences, sums = self._reached(derived, Role.SEQUENCE), self._sums(derived)
        carried_slots, y_slots = [step.inputs[i] for i in carried], [step.outputs[i] for i in ys]

        numbers = itertools.count(len(self.roles))
        sources = [
            *self._arrays(Place.BY_ROW, carried_slots, numbers),
            *self._arrays(Place.SEQUENCE, y_slots, numbers),
            *self._inputs()[self.states :],
            *self.saved.values(),
        ]
        sinks: list[Buffer | Matrix] = [
            *self._arrays(Place.BY_ROW, carried_slots, numbers),
            *self._arrays(Place.SEQUENCE, [step.inputs[i] for i in sequences], numbers),
            *sums.values(),
        ]
        uses = dict.fromkeys((b.source, b.use) for matrix in sums.values() for b in matrix.blocks)
        gradients = dict(zip(uses, numbers))

        program = self._backward_step(derived, carried, y_slots, [*sequences, *sums])
        loop = self._loop(program, sources, sinks, len(carried), next(numbers), gradients)
        return Backward(loop, carried, ys, [*carried, *sequences, *(source for source, _ in uses)])

    def _reached(self, derived: Pullback, role: Role) -> list[int]:
        return [i for i, own in enumerate(self.roles) if own is role and i in derived.reached]

    def _sums(self, derived: Pullback) -> dict[int, Matrix]:
        """The inputs whose gradients are summed over rows and steps. A bias counts as one row."""
        sums = {
            i: Matrix((Block.whole(i, -1, (1, self._size(self.step.inputs[i]))),))
            for i in self._reached(derived, Role.SHARED)
        }
        packed = enumerate(self.matrices, start=len(self.roles))
        return sums | {i: matrix for i, matrix in packed if i in derived.reached}

    def _backward_step(
        self, derived: Pullback, carried: list[int], y_slots: list[int], others: list[int]
    ) -> Program:
        """(carried gradients, the ys' gradients, known values) -> (carried gradients, others)"""
        step = self.step
        known = [*step.inputs[self.states :], *self.saved]

        def backward(*arguments: Value) -> list[Value]:
            rest = iter(arguments)
            carries = dict(zip(carried, rest))
            gradients = [g for i, g in carries.items() if i < self.states]
            gradients += itertools.islice(rest, len(y_slots))
            found = run_backward(step, derived, dict(zip(known, rest)), gradients)
            for i, so_far in carries.items():
                if i >= self.states:
                    found[i] = so_far + found[i]
                elif i not in found:
                    found[i] = np.zeros(so_far.shape, so_far.dtype)
            return [found[i] for i in carried + others]

        slots = [*(step.inputs[i] for i in carried), *y_slots, *known]
        return trace(backward, [step.specs[slot] for slot in slots])

    def _loop(
        self,
        program: Program,
        sources: Sequence[Buffer | Matrix],
        sinks: Sequence[Buffer | Matrix],
        carried: int,
        arrays: int,
        gradients: dict[tuple[int, int], int] | None = None,
    ) -> Loop:
        stages = fuse(lower(expand(program), sources, sinks, carried, self.vectors.lanes))
        return Loop(stages, Layout(stages, self.vectors, self.saved_frame), arrays, gradients)

    def _inputs(self) -> list[Buffer | Matrix]:
        slots = enumerate(zip(self.step.inputs, self.roles))
        arrays = [Buffer(_PLACES[role], self._size(slot), i) for i, (slot, role) in slots]
        return [*arrays, *self.matrices]

    def _arrays(self, place: Place, slots: Sequence[int], numbers: Iterator[int]) -> list[Buffer]:
        return [Buffer(place, self._size(slot), next(numbers)) for slot in slots]

    def _size(self, slot: int) -> int:
        return math.prod(self.step.specs[slot].shape)
