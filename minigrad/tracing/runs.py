"""Finds the runs in a program: stretches in which one step repeats, wired the same way each time.

First the ops and shapes alone show where something repeats, and with what period. Then each such
stretch is laid out as a table, with a row for each step, and the wiring of the rows is compared.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad import ops
from minigrad.random import reserve_op
from minigrad.tracing.plain_loop import loop_end
from minigrad.tracing.program import Instruction, Program, ScanSpec, Spec
from minigrad.tracing.rewriting import literal_op
from minigrad.tracing.tracer import Direct

MANY = 16  # a stretch with this many steps is rolled before one with fewer that holds it
MOST_ALIKE = 8  # a step may be so many parts with the same ops, as stacked cells are
LOOP_COST = 4  # in periods; so one loop with an unrolled inner one beats many inner loops

Column = tuple[int, ...]  # a slot of the program for each step
Link = tuple[int, int] | None  # how far before its step an operand is made, and as which result


class Run(NamedTuple):
    """The instructions from `start` to `stop`, as `early` ones and then a loop.

    The early ones, such as `xs[t]`, differ from step to step but need nothing from the loop.
    `columns[slot][k]` is the program's slot for which a slot of the step stands at step k.
    """

    start: int
    stop: int
    early: list[Instruction]
    scan: ScanSpec
    columns: list[Column]
    read_later: set[int]  # the slots that it makes and that are read after it

    @property
    def steps(self) -> int:
        return len(self.columns[0])


def runs(program: Program, same: Mapping[int, int], wanted: Callable[[Run], bool]) -> list[Run]:
    """Those that are wanted, in order. Inputs that `same` maps to one slot count as one value."""
    finder, found = _Finder(program, same, wanted), []
    taken = bytearray(len(program.instructions))
    stretches = [*_repeats(_tokens(program))]
    stretches.sort(key=lambda s: (s[1] - s[0] < MANY * s[2], s[0] - s[1]))
    for start, stop, period in stretches:
        if (start := taken.find(0, start, stop)) >= 0:
            stop = end if (end := taken.find(1, start, stop)) >= 0 else stop
            for run in finder.best(start, stop, period):
                taken[run.start : run.stop] = b"\1" * (run.stop - run.start)
                found.append(run)
    return sorted(found, key=lambda run: run.start)


def _tokens(program: Program) -> list[int]:
    """Equal numbers for instructions with one op and the same specs, if a loop may hold them."""
    numbers: dict[Hashable, int] = {}
    tokens = []
    for i, (op, inputs, outputs, _) in enumerate(program.instructions):
        alone = op is loop_end or (isinstance(op, Direct) and op is not literal_op)
        # NumPy's float64 is equal to Python's float, but does not promote as it does.
        specs = [(spec, spec.kind) for spec in program.specs_of(inputs + outputs)]
        tokens.append(numbers.setdefault(i if alone else (op, len(inputs), *specs), i))
    return tokens


def _repeats(tokens: list[int]) -> Iterator[tuple[int, int, int]]:
    """The start, stop and shortest period of each stretch that is at least two periods long.

    Such a stretch holds a multiple of its period, so n log n places are enough to look at.
    """
    count = len(tokens)
    ends: dict[int, dict[int, int]] = {}  # by place and period, where a known stretch stops
    for period in range(1, count // 2 + 1):
        stop = 0
        for place in range(0, count - period, period):
            if place < stop or tokens[place] != tokens[place + period]:
                continue
            known = ends.get(place, {}).items()
            if any(period % shorter == 0 and place + period < end for shorter, end in known):
                continue
            start = stop = place
            while start and tokens[start - 1] == tokens[start - 1 + period]:
                start -= 1
            while stop + period < count and tokens[stop] == tokens[stop + period]:
                stop += 1
            if stop - start >= period:
                yield start, stop + period, period
                for inside in range(start, stop):
                    ends.setdefault(inside, {})[period] = stop + period


class _Finder:
    def __init__(
        self, program: Program, same: Mapping[int, int], wanted: Callable[[Run], bool]
    ) -> None:
        self.program, self.same, self.wanted = program, dict(same), wanted
        firsts: dict[Hashable, int] = {}
        for op, _, (slot, *_), settings in program.instructions:
            if op is literal_op:
                self.same[slot] = firsts.setdefault((settings, program.specs[slot].kind), slot)
        numbered = [*enumerate(program.instructions)]
        self.made = {y: (i, j) for i, each in numbered for j, y in enumerate(each.outputs)}
        self.last_read = {slot: i for i, each in numbered for slot in each.inputs}
        self.last_read |= dict.fromkeys(program.outputs, len(numbered))
        self.names = dict(program.names)

    def best(self, start: int, stop: int, shortest: int) -> list[Run]:
        """The runs that shorten a stretch the most, and then have the fewest states."""

        def worth(found: list[Run]) -> tuple[bool, int, int]:
            saved = sum((run.stop - run.start) // run.steps * (run.steps - 1) for run in found)
            cost = LOOP_COST * shortest * (len(found) - 1)
            return bool(found), saved - cost, -sum(run.scan.states for run in found)

        best: list[Run] = []
        for period in range(shortest, shortest * MOST_ALIKE + 1, shortest):
            if best and worth(best)[1] > stop - start - period:
                break
            for first in dict.fromkeys([start + (stop - start) % period, start]):
                best = max(best, [*self._along(first, stop, period)], key=worth)
        return best

    def _along(self, start: int, stop: int, period: int) -> Iterator[Run]:
        while start + 2 * period <= stop:
            run = self._longest(start, stop, period)
            if run and self.wanted(run):
                yield run
                start = run.stop
            else:
                start = max(start + period, run.stop - period if run else 0)

    def _longest(self, start: int, stop: int, period: int) -> Run | None:
        """The run from `start`. Its second step is the model, since that shows what is carried."""
        instructions = self.program.instructions
        first, model = (instructions[at : at + period] for at in (start, start + period))
        early = {j for j, pair in enumerate(zip(first, model)) if _goes_early(*pair)}
        body = [j for j in range(period) if j not in early]

        def link(slot: int, at: int) -> Link:
            i, result = self.made.get(slot, (-1, 0))
            return None if i < start or (i - start) % period in early else (at - i, result)

        def wiring(at: int) -> list[Link]:
            row = instructions[at : at + period]
            return [link(slot, at) for each in row for slot in each.inputs]

        places = [(j, n) for j, each in enumerate(model) for n in range(len(each.inputs))]
        links = wiring(start + period)
        at_first = [each if each and each[0] <= 0 else None for each in links]
        if not body or any(each and j in early for (j, _), each in zip(places, links)):
            return None
        outside = {p: _Outside() for p, to in zip(places, links) if not to and p[0] not in early}
        rows: list[Sequence[Instruction]] = []
        for at in range(start, stop - period + 1, period):
            row = instructions[at : at + period]
            if wiring(at) != (links if rows else at_first):
                break
            if not all(_alike(row[j], model[j]) for j in body):
                break
            if not all(seen.takes(row[j], n, self) for (j, n), seen in outside.items()):
                break
            rows.append(row)
        if len(rows) < 2:
            return None
        stop = start + len(rows) * period
        made = (y for row in rows for j in body for y in row[j].outputs)
        read_later = {slot for slot in made if self.last_read.get(slot, 0) >= stop}
        loop = self._loop([[row[j] for j in body] for row in rows], read_later)
        return Run(start, stop, [row[j] for row in rows for j in sorted(early)], *loop, read_later)

    def _loop(
        self, rows: list[list[Instruction]], read_later: set[int]
    ) -> tuple[ScanSpec, list[Column]]:
        """The loop of rows that are known to be alike, and the column of each of its slots."""
        slots: dict[Hashable, int] = {}  # of the step
        specs: list[Spec] = []
        columns: list[Column] = []

        def slot_of(column: Column, spec: Spec) -> int:
            key = *(self.same.get(slot, slot) for slot in column), spec, spec.kind
            if slots.setdefault(key, len(specs)) == len(specs):
                specs.append(spec)
                columns.append(column)
            return slots[key]

        instructions = []
        makers: dict[int, int] = {}  # from the slots that the first step makes to the step's
        for alike in zip(*rows):
            inputs = []
            for n, column in enumerate(zip(*(each.inputs for each in alike))):
                spec = self.program.specs[column[0]]
                if spec.kind == "-" and not self.is_constant(column):
                    spec = Spec((), _dtype_for_number(alike[0], n, self.program))
                inputs.append(slot_of(column, spec))
            results = zip(*(each.outputs for each in alike))
            outputs = [slot_of(column, self.program.specs[column[0]]) for column in results]
            makers.update(zip(alike[0].outputs, outputs))
            instructions.append(alike[0]._replace(inputs=tuple(inputs), outputs=tuple(outputs)))

        given = sorted({*range(len(specs))} - {*makers.values()})
        states = [slot for slot in given if columns[slot][1] in makers]
        constants = [slot for slot in given if self.is_constant(columns[slot])]
        xs = sorted({*given} - {*states, *constants})
        new = [makers[columns[slot][1]] for slot in states]
        ys = [y for y in makers.values() if read_later & {*columns[y][: -1 if y in new else None]}]
        names = tuple((y, self.names[c[1]]) for y, c in enumerate(columns) if c[1] in self.names)
        step = Program((*specs,), (*states, *xs, *constants), (*instructions,), (*new, *ys), names)
        return ScanSpec(step, len(states), len(xs)), columns

    def is_constant(self, column: Sequence[int]) -> bool:
        return len({self.same.get(slot, slot) for slot in column}) == 1


class _Outside:
    """An operand from outside a run. It is one value at every step, or a new one at each."""

    def __init__(self) -> None:
        self.steps = 0
        self.slots: set[int] = set()
        self.values: set[int] = set()

    def takes(self, instruction: Instruction, position: int, finder: _Finder) -> bool:
        slot, program = instruction.inputs[position], finder.program
        self.steps += 1
        self.slots.add(slot)
        self.values.add(finder.same.get(slot, slot))
        if len(self.values) == 1:
            return True
        is_number = program.specs[slot].kind == "-"
        if is_number and _dtype_for_number(instruction, position, program) is None:
            return False
        return len(self.slots) == self.steps


def _goes_early(first: Instruction, second: Instruction) -> bool:
    if first.op is ops.index_op:
        return first.settings != second.settings
    return first.op in (literal_op, reserve_op)


def _alike(a: Instruction, b: Instruction) -> bool:
    try:
        return a.settings == b.settings
    except ValueError:  # a user's op has arrays among them
        return False


def _dtype_for_number(instruction: Instruction, position: int, program: Program) -> Any:
    """The dtype in which an array does just what a Python number does in this place, if any."""
    op, skipped = instruction.op, int(instruction.op is ops.where)
    if position < skipped or not (type(op.forward) is np.ufunc or op in (ops.where, ops.clip_op)):
        return None
    specs = program.specs_of(instruction.inputs[skipped:])
    dtype = np.result_type(*(spec.zeros() for spec in specs))
    return dtype if dtype.kind == "f" or dtype == np.int64 else None
