"""Reads the step of a compiled scan, and runs the scan again to see inside the steps on show."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from minigrad import compiler
from minigrad.graph import Node
from minigrad.loops.compiled import compiled
from minigrad.loops.plain import Course, PlainLoop
from minigrad.loops.program import Program
from minigrad.modes import switched
from minigrad.tensors import Array, Tensor, Value
from minigrad.viz.figures.parts import Part, Sample, State, applied, name_of, passing
from minigrad.viz.figures.stepwise import Time

if TYPE_CHECKING:
    from minigrad.viz.figures.reading import Reader

SMALL = 16  # a value is written out if it has at most this many elements


class CompiledLoop:
    def __init__(self, node: Node, gradients: bool) -> None:
        self.node, self.nodes, self.gradients = node, [node], gradients
        self.program: Program = node.settings["step"]
        self.course: Course = node.settings["course"]
        self.steps, self.lengths = self.course.steps, self.course.lengths

    def read(self, reader: Reader) -> None:
        program, course, count = self.program, self.course, self.course.states
        self.shown, names = reader.shown, dict(program.names)

        def own(kind: str, slot: int) -> Part:
            shape = program.specs[slot].shape
            return Part(kind, shape, names.get(slot), partial(self._sample, slot), loop=self)

        parts = {}
        for i, (slot, x, value) in enumerate(
            zip(program.inputs, self.node.inputs, self.node.values)
        ):
            if i < count:
                parts[slot] = own("state", slot)
                parts[slot].name = names.get(slot, name_of(x))
            elif i < len(program.arguments):
                parts[slot] = reader.sequence(x, value, Time(), name=names.get(slot))
            else:
                parts[slot] = reader.constant(x, value)
        for op, inputs, outputs, settings in program.instructions:
            results = [own("op", slot) for slot in outputs]
            several = op.name in ("split", "unstack")
            applied(op.name, dict(settings), [parts[slot] for slot in inputs], results, several)
            parts.update(zip(outputs, results))

        for i, slot in enumerate(program.outputs):
            if i < count:
                state = State.between(parts[program.inputs[i]], parts[slot], course.reverse)
                reader.add_state(state, self.node.inputs[i])
                last = 0 if course.reverse else self.steps - 1
                reader.found_step((self.node, i), state.after.inputs[0], last)
            else:
                reader.found_sequence((self.node, i), passing("", parts[slot]).inputs[0], Time())

    def _sample(self, slot: int, time: int) -> Sample:
        if not self.gradients and math.prod(self.program.specs[slot].shape) > SMALL:
            return Sample()
        x = self._replay[0][time][slot]
        skipped = self.lengths is not None and (self.lengths <= time).any()
        return Sample(x, None if skipped else getattr(x, "value", x))

    def seeds(self, found: dict[Hashable, Array]) -> list[tuple[Tensor, Array]]:
        """Where gradients enter the second run, given those that reached the scan's results."""
        ends = [(x, found.get((self.node, i)), span) for i, x, span in self._replay[1]]
        return [(x, g[span]) for x, g, span in ends if g is not None and x.requires_grad]

    @cached_property
    @switched("grad", True)
    @np.errstate(all="ignore")
    def _replay(self) -> tuple[dict[int, dict[int, Value]], list[tuple[int, Tensor, Value]]]:
        """The slots of each step on show, and which stretch of which result each end stands for.

        The steps on show, and those that hand them their states, are run op by op.
        The long stretch between them stays compiled.
        """
        program, course, count = self.program, self.course, self.course.states
        values, arguments = self.node.values, len(program.arguments)
        slots: dict[int, dict[int, Value]] = {}
        ends = []
        state = [_leaf(value, self.gradients) for value in values[:count]]

        seen = {t + d for t in self.shown for d in (0, 1 if course.reverse else -1)}
        cuts = sorted({t + d for t in seen for d in (0, 1)} & {*range(self.steps + 1)})
        for start, stop in [*itertools.pairwise(cuts)][:: -1 if course.reverse else 1]:
            lengths = None if self.lengths is None else (self.lengths - start).clip(0, stop - start)
            stretch = course._replace(steps=stop - start, lengths=lengths)
            rest = [*(x[start:stop] for x in values[count:arguments]), *values[arguments:]]
            given = [_leaf(value, self.gradients and start in seen) for value in rest]
            xs, constants = given[: course.sequences], given[course.sequences :]

            def step(*now: Tensor, time: int = start, constants: Value = constants) -> list[Value]:
                slots[time] = program.evaluate([*now, *constants])
                return [slots[time][slot] for slot in program.outputs]

            if start in seen:
                results = PlainLoop(state, xs, stretch).run(step)
            else:
                results = self._run_compiled([*state, *given], stretch)
            state = [*results[:count]]
            ends += [(i, y, slice(start, stop)) for i, y in enumerate(results) if i >= count]
        return slots, ends + [(i, x, ...) for i, x in enumerate(state)]

    def _run_compiled(self, inputs: list[Value], course: Course) -> Sequence[Tensor]:
        wanted = tuple(
            i in self.node.wanted for i in range(len(inputs))
        )  # its code is there already
        if self.gradients:
            wanted = tuple(getattr(x, "requires_grad", False) for x in inputs)
        run = compiler.prepare(self.program, course, wanted, False)
        return tuple(compiled(*inputs, step=self.program, course=course, run=run))


def _leaf(value: Value, wanted: bool) -> Value:
    if not isinstance(value, np.ndarray):
        return value
    return Tensor(value, wanted and value.dtype.kind == "f")
