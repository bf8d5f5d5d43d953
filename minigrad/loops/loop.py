"""A loop in a graph. Compiled, plain or written by hand, each is read in the same way."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from minigrad import ops
from minigrad.graph import Node, history
from minigrad.loops.opening import outputs_of, serial_of
from minigrad.tensors import Array, Tensor, Value, as_tensor
from minigrad.tracing.graphs import program_of
from minigrad.tracing.plain_loop import StepRecord, loop_end
from minigrad.tracing.program import Program, ScanSpec

Row = dict[int, Value]  # what each slot of a step held at one time
DIFFER = "the recorded steps of its loop differ"


class Irregular(ValueError):
    """No one step stands for all the steps of a loop. The message follows "because"."""


@dataclass(eq=False)
class Loop:
    """A loop that has left its ops in the graph. `records` are in the order in which they ran."""

    nodes: list[Node]
    records: list[StepRecord]
    first: Sequence[Value]  # the states before the first step
    final: Sequence[Tensor]  # and after the last; here and in `records`, a running total is none
    sequences: Sequence[tuple[Value, int] | None]  # what each x is a slice of, and the axis
    steps: int
    reverse: bool
    lengths: Array | None = None

    @cached_property
    def nodes_by_step(self) -> list[list[Node]]:
        cuts = [bisect.bisect_left(self.nodes, r.since, key=serial_of) for r in self.records]
        return [self.nodes[start:stop] for start, stop in itertools.pairwise([*cuts, None])]

    @cached_property
    def table(self) -> tuple[Program, dict[int, Row]]:
        """The step, and its row for each time."""
        programs, rows = [], {}
        for record in self.records:
            given, made = [*record.state, *record.x], [*record.new_state, *record.y]
            nodes = history(made, record.since)
            if any(node.op is loop_end for node in nodes):
                raise Irregular("it has a loop inside a loop")
            program, constants = program_of(nodes, given, made)
            programs.append(program)
            rows[record.time] = row_of(program, given + constants, nodes)
        if any(program != programs[0] for program in programs):
            raise Irregular(DIFFER)
        return programs[0], rows

    def column(self, slot: int) -> list[Value]:
        """What a slot of the step held, in the order of time, wherever that is on record."""
        return [row[slot] for _, row in sorted(self.table[1].items()) if slot in row]

    @cached_property
    def scan(self) -> ScanSpec:
        """Whatever the step reads that changes with time is an x. Raises Irregular."""
        step, count = self.table[0], len(self.first) + len(self.sequences)
        others = step.inputs[count:]
        constants = [slot for slot in others if all_same(self.column(slot))]
        changing = [*step.inputs[:count], *(slot for slot in others if slot not in constants)]
        step = named(replace(step, inputs=(*changing, *constants)), [*self.table[1].values()])
        states, ragged = len(self.first), self.lengths is not None
        return ScanSpec(step, states, len(changing) - states, 0, self.reverse, ragged)

    @property
    def inputs(self) -> list[Value]:
        """For each of the step's, a value whose name and need of a gradient stand for it."""
        _, xs, constants, _ = self.scan.given(self.scan.step.inputs)
        data = [
            sequence[0] if sequence else ops.identity(self.column(slot)[-1])  # with no step's name
            for slot, sequence in itertools.zip_longest(xs, self.sequences)
        ]
        return [*self.first, *data, *(self.column(slot)[-1] for slot in constants)]


def row_of(program: Program, inputs: Sequence[Value], nodes: Sequence[Node]) -> Row:
    """The tensor in each slot of the program of these nodes."""
    row = dict(zip(program.inputs, inputs))
    for instruction, node in zip(program.instructions, nodes):
        row.update(zip(instruction.outputs, outputs_of(node)))
    return row


def all_same(values: Sequence[Value]) -> bool:
    """An array is copied into a new tensor at each use, so those are compared by value."""
    if any(isinstance(x, Tensor) and x.tracked for x in values):
        return len({getattr(x, "key", None) for x in values}) == 1
    first, *others = (as_tensor(x).numpy() for x in values)
    return all(x is first or np.array_equal(x, first, equal_nan=True) for x in others)


def content(x: Value) -> Hashable:
    """Equal for what is one value to whoever wrote it. A slice of a tensor is no copied array."""
    if not isinstance(x, Tensor):
        return repr(x)
    if x.tracked or x.node or x.name or x._value.base is not None:
        return x.key
    return x.shape, x.dtype, x._value.tobytes()


def is_weight(x: Value) -> bool:
    return isinstance(x, Tensor) and x.node is None and x.tracked


def is_total(step: Program, old: int, new: int) -> bool:
    """Whether a state only has things added to it, as a running loss does."""
    users = [each for each in step.instructions if old in each.inputs or new in each.inputs]
    return users == [step.makers.get(new)] and users[0].op is ops.add


def named(step: Program, rows: Sequence[Row]) -> Program:
    """The step, with the names that the last two rows agree on. "h1" and "h2" are both h."""
    found = []
    for slot in range(len(step.specs)):
        names = {getattr(row[slot], "name", None) for row in rows[-2:] if slot in row}
        if len(names) > 1:
            names = {name and re.sub(r"[_ ]?\d+$", "", name) for name in names}
        found += [(slot, name) for name in names if name and len(names) == 1]
    return replace(step, names=tuple(found))
