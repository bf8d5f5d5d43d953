"""Rolls the steps that a Python loop has left in a program back into a scan.

    x0, x1, x2 = unstack(xs)
    h1 = tanh(h0 @ W + x0)
    h2 = tanh(h1 @ W + x1)          →           h3, ys = scan(step, h0, xs, W)
    h3 = tanh(h2 @ W + x2)
    ys = stack(h1, h2, h3)

The results are exactly the same. What does not repeat, such as an odd first step, stays as it is.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minigrad import ops
from minigrad.graph import Op
from minigrad.tensors import Shape, Value
from minigrad.tracing.axes import WHOLE
from minigrad.tracing.program import Instruction, Program
from minigrad.tracing.rewriting import literal_op
from minigrad.tracing.runs import MANY, Run, runs
from minigrad.tracing.scans import scan_op
from minigrad.tracing.tracer import record

FEWEST = 4  # steps; and a run that carries no state, as an optimizer's does not, needs MANY


def reroll(program: Program, same: Mapping[int, int] | None = None) -> Program:
    """The program with a scan for each run of steps. It takes the same inputs in the same order.

    `same` maps the slots of inputs to that of one that is known to hold an equal value. Those are
    read as one constant, instead of being stacked.
    """
    found = runs(program, same or {}, _is_worth_rolling)
    if not found:
        return program
    specs = program.specs_of(program.inputs)
    rolled, _ = record(lambda *inputs: _Roller(program, inputs).run(found), specs)

    read, kept = set(rolled.outputs), []
    for each in reversed(rolled.instructions):
        replaced = each.op in (ops.index_op, ops.unstack_op, literal_op) and len(each.inputs) < 2
        if not (replaced and read.isdisjoint(each.outputs)):
            kept.append(each)
            read.update(each.inputs)
    return replace(rolled, instructions=tuple(reversed(kept)))


def _is_worth_rolling(run: Run) -> bool:
    return bool(run.scan.step.outputs) and run.steps >= (FEWEST if run.scan.states else MANY)


class Slice(NamedTuple):
    """One position along one axis of something."""

    whole: Hashable
    axis: int
    position: int


def sliced_at(op: Op, settings: Mapping[str, Any], result: int, shape: Shape) -> Any:
    """The axis and the position, if this result of an op is a slice of an array of that shape."""
    if op is ops.unstack_op:
        return settings["axis"], result
    key = settings["key"] if op is ops.index_op else ()
    picks = [i for i, k in enumerate(key) if k != WHOLE and k is not ...]
    if len(picks) != 1 or type(key[i := picks[0]]) is not int:
        return None
    axis = len(shape) - len(key) + i if ... in key[:i] else i
    return axis, key[i] % shape[axis]


class _Roller:
    """Runs a program on tracers, and remembers which of its slots are slices of which."""

    def __init__(self, program: Program, inputs: Sequence[Value]) -> None:
        self.program = program
        self.values: dict[Hashable, Value] = dict(zip(program.inputs, inputs))
        self.slices: dict[int, Slice] = {}

    def run(self, found: list[Run]) -> list[Value]:
        instructions, done = self.program.instructions, 0
        for run in found:
            for each in (*instructions[done : run.start], *run.early):
                self._copy(each)
            self._roll(run)
            done = run.stop
        for each in instructions[done:]:
            self._copy(each)
        for slot, name in self.program.names:
            if slot in self.values:
                self.values[slot].named(name)
        return [self.values[slot] for slot in self.program.outputs]

    def _copy(self, instruction: Instruction) -> None:
        op, inputs, outputs, settings = instruction
        specs = self.program.specs_of(inputs)
        joins = op in (ops.stack_op, ops.concat_op) and len({*specs}) == 1
        if joins and sum(slot in self.slices for slot in inputs) > 2:
            whole = _moved(self._stacked(inputs), 0, instruction.get("axis"))
            shape = self.program.specs[outputs[0]].shape
            results = [whole if op is ops.stack_op else ops.reshape(whole, shape)]
        else:
            results = [*instruction.run(*(self.values[slot] for slot in inputs))]
        self.values.update(zip(outputs, results))
        for result, slot in enumerate(outputs if inputs else ()):
            if place := sliced_at(op, dict(settings), result, specs[0].shape):
                self.slices[slot] = Slice(inputs[0], *place)

    def _roll(self, run: Run) -> None:
        scan, columns, step = run.scan, run.columns, run.scan.step
        states, xs, constants, _ = scan.given(step.inputs)
        reverse = any(self._descends(columns[x][:2]) for x in xs)
        order = -1 if reverse else 1
        results = scan_op(
            *(self.values[columns[slot][0]] for slot in states),
            *(self._stacked(columns[x][::order]).astype(step.specs[x].dtype) for x in xs),
            *(self.values[columns[slot][0]] for slot in constants),
            scan=scan._replace(reverse=reverse),
            steps=run.steps,
        )
        new, ys, _ = scan.made(step.outputs)
        for y, whole in zip(ys, results[scan.states :]):
            column = columns[y][::order]
            self.values[run.start, y] = whole
            self.slices |= {slot: Slice((run.start, y), 0, t) for t, slot in enumerate(column)}
            read = [t for t, slot in enumerate(column) if slot in run.read_later]
            pieces = ops.unstack(whole) if len(read) > 2 else {t: whole[t] for t in read}
            self.values.update((column[t], pieces[t]) for t in read)
        self.values.update(zip((columns[slot][-1] for slot in new), results))

    def _descends(self, pair: Sequence[int]) -> bool:
        first, second = map(self.slices.get, pair)
        return first is not None and second == first._replace(position=first.position - 1)

    def _stacked(self, slots: Sequence[int]) -> Value:
        """`stack` of their values. Neighbouring slices of one array are taken as one view of it."""

        def groups(heading: int) -> list[list[int]]:
            def origin(numbered: tuple[int, int]) -> Slice | None:
                own = self.slices.get(numbered[1])
                return own and own._replace(position=own.position - heading * numbered[0])

            grouped = itertools.groupby(enumerate(slots), origin)
            return [[slot for _, slot in group] for _, group in grouped]

        forward, backward = groups(1), groups(-1)
        parts = [*map(self._view, forward if len(forward) <= len(backward) else backward)]
        return parts[0] if len(parts) == 1 else ops.concat(parts)

    def _view(self, slots: list[int]) -> Value:
        if slots[0] not in self.slices:
            return ops.stack([self.values[slot] for slot in slots])
        (source, axis, first), last = self.slices[slots[0]], self.slices[slots[-1]].position
        whole = _moved(self.values[source], axis, 0)
        if len(slots) < len(whole):
            whole = whole[min(first, last) : max(first, last) + 1]
        return ops.flip(whole, 0) if last < first else whole


def _moved(x: Value, source: int, destination: int) -> Value:
    return x if source == destination else ops.moveaxis(x, source, destination)
