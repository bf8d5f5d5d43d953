"""A compiled scan. Its step is on record; to see values in it, the scan is run again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from minigrad import compiler, ops
from minigrad.graph import Node, history
from minigrad.loops.compiled import compiled
from minigrad.modes import switched
from minigrad.tensors import Tensor, Value
from minigrad.tracing.plain_loop import Course, PlainLoop, looped
from minigrad.tracing.program import Program
from minigrad.viz.figures.parts import SMALL, Part, Sample, State, applied, drawable, name_of
from minigrad.viz.figures.reading.reader import Reader
from minigrad.viz.figures.reading.stepwise import Time


class CompiledLoop:
    def __init__(self, node: Node, gradients: bool) -> None:
        self.node, self.nodes, self.gradients = node, [node], gradients
        self.program: Program = node.settings["step"]
        self.course: Course = node.settings["course"]
        self.steps, self.lengths = self.course.steps, self.course.lengths
        self.shown: list[int] = []  # none, if no panel reads this loop
        self._slots: dict[int, dict[int, Value]] = {}  # by time, and then by slot
        self._replayed: list[Node] = []

    def read(self, reader: Reader) -> None:
        program, course, count = self.program, self.course, self.course.states
        self.shown, names = reader.panel.shown, dict(program.names)

        def own(kind: str, slot: int) -> Part:
            shape = program.specs[slot].shape
            return Part(kind, shape, names.get(slot), partial(self._sample, slot), loop=self)

        parts = {}
        given = zip(program.inputs, self.node.inputs, self.node.values)
        for i, (slot, x, value) in enumerate(given):
            if i < count:
                parts[slot] = own("state", slot)
                parts[slot].name = names.get(slot, name_of(x))
            elif i < len(program.arguments):
                parts[slot] = reader.sequence(x, value, Time(), name=names.get(slot))
            else:
                parts[slot] = reader.constant(x, value)
        for op, inputs, outputs, settings in program.instructions:
            results = [own("op", slot) for slot in outputs]
            applied(op.name, dict(settings), [parts[slot] for slot in inputs], results)
            parts.update(zip(outputs, results))

        for i, slot in enumerate(program.outputs):
            if i < count:
                state = State.between(parts[program.inputs[i]], parts[slot], course.reverse)
                reader.add_state(state, self.node.inputs[i])
                last = 0 if course.reverse else self.steps - 1
                reader.found_step((self.node, i), state.after.inputs[0], last)
            else:
                reader.found_sequence((self.node, i), drawable(parts[slot]), Time())

    def _sample(self, slot: int, time: int) -> Sample:
        if not self.gradients and math.prod(self.program.specs[slot].shape) > SMALL:
            return Sample()
        self.replay()
        x = self._slots[time][slot]
        skipped = self.lengths is not None and (self.lengths <= time).any()
        return Sample(x, None if skipped else getattr(x, "value", x))

    @switched("grad", True)
    @np.errstate(all="ignore")
    def replay(self) -> list[Node]:
        """The nodes of a second run, which starts from the recorded arrays.

        The steps on show, and those that hand them their states, are run op by op.
        The long stretch between them stays compiled.
        """
        if self._replayed:
            return self._replayed
        course, count, arguments = self.course, self.course.states, len(self.program.arguments)
        inputs = [*map(_as_recorded, self.node.inputs, self.node.values)]
        state, xs, constants = inputs[:count], inputs[count:arguments], inputs[arguments:]
        opened = {t + d for t in self.shown for d in (0, 1 if course.reverse else -1)}
        cuts = sorted({t + d for t in opened for d in (0, 1)} & {*range(self.steps + 1)})

        order, ys = -1 if course.reverse else 1, []
        for start, stop in [*itertools.pairwise(cuts)][::order]:
            lengths = None if self.lengths is None else (self.lengths - start).clip(0, stop - start)
            stretch = course._replace(steps=stop - start, lengths=lengths)
            given = [x[start:stop] for x in xs]
            if start in opened:
                step = partial(self._opened_step, start, constants)
                results = PlainLoop(state, given, stretch).run(step)
            else:
                results = self._run_compiled([*state, *given, *constants], stretch)
            state = [*results[:count]]
            ys.append(results[count:])
        ends = looped(*state, *map(ops.concat, zip(*ys[::order])), course=course, moments=())
        self._replayed = history(ends, since=self.node.serial + 1)
        return self._replayed

    def _opened_step(self, time: int, constants: list[Value], *arguments: Tensor) -> list[Value]:
        slots = self._slots[time] = self.program.evaluate([*arguments, *constants])
        return [slots[slot] for slot in self.program.outputs]

    def _run_compiled(self, inputs: list[Value], course: Course) -> Sequence[Tensor]:
        # Asking for the same gradients as the first run did finds its code in the cache.
        wanted = [i in self.node.needs_grad for i in range(len(inputs))]
        if self.gradients:
            wanted[: course.states] = [x.requires_grad for x in inputs[: course.states]]
        run = compiler.prepare(self.program, course, tuple(wanted), False)
        return tuple(compiled(*inputs, step=self.program, course=course, run=run))


def _as_recorded(x: Value, value: Value) -> Value:
    """What x held when the scan ran, as a tensor that leads back to x."""
    if not isinstance(x, Tensor):
        return x
    return Tensor(value, value.dtype.kind == "f", Node(ops.identity, [x], [value], {}, value))
