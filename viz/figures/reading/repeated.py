"""A loop that left all its ops in the graph: a plain scan, or one written by hand.

Its steps are laid side by side as a table, with a row for each step and a column for each op. The
loop counts only if each column holds one op, wired one way.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad import ops
from minigrad.graph import Node
from minigrad.tensors import Array, Tensor, Value, as_tensor
from minigrad.viz.figures.parts import (
    Part,
    Sample,
    State,
    Untileable,
    applied,
    name_of,
    needs_gradient,
)
from minigrad.viz.figures.reading.reader import Reader
from minigrad.viz.figures.reading.stepwise import Time, results_of, step_picked

_VIEWS = {ops.transpose_op, ops.reshape_op, ops.index_op, ops.astype_op, ops.identity, ops.split_op}
DIFFER = "the recorded steps of its loop differ"

Origins = dict[Node, Hashable]  # for each view of a weight, such as W.T, what it shows
Use = tuple[Value, Value]  # an input of a node, and what it held at the time


def views_of_weights(nodes: Sequence[Node]) -> Origins:
    """`W.T` makes a new node at each step, but they all stand for one constant."""
    origins: Origins = {}
    for node in nodes:
        if node.op in _VIEWS and len(node.inputs) == 1:
            x = node.inputs[0]
            if is_weight(x) or x.node in origins:
                origins[node] = node.op, *node.settings.items(), identity(x, origins)
    return origins


def identity(x: Value, origins: Origins) -> Hashable:
    if not isinstance(x, Tensor):
        return repr(x)
    return x if x.node is None else (origins.get(x.node, x.node), x.index)


def _signature(node: Node) -> Any:
    if node.op.name == "scan":
        raise Untileable("it has a loop inside a loop")
    return node.op, node.settings, len(node.inputs), results_of(node)[0].shape


class Link(NamedTuple):
    """Where an input comes from: so many rows back, which column, and which of its results."""

    back: int
    column: int
    result: int


class RepeatedLoop:
    """`rows[k]` has the nodes of the k-th step to run.

    An op on values that need no gradient leaves no node, so the first row may have gaps. And the
    last step is followed by whatever came after the loop, which is cut off.
    """

    def __init__(self, steps: list[list[Node]], origins: Origins, reverse: bool | None) -> None:
        self.steps, self.origins = len(steps), origins
        self.lengths: Array | None = None
        self.masks: set[Node | None] = set()  # the `where`s of lengths, which the legend explains
        self.carried: dict[Hashable, Tensor] = {}  # from old state to new, if there is one step

        first = _aligned(steps[0], steps[min(1, self.steps - 1)])
        rows: list[Any] = [first, *steps[1:-1], steps[-1][: len(first)]]
        self.rows = rows[: self.steps]
        if not first or any(len(row) != len(first) for row in self.rows):
            raise Untileable(DIFFER)
        self.place = {n: (k, j) for k, row in enumerate(self.rows) for j, n in enumerate(row) if n}
        self.nodes = sorted(self.place, key=lambda node: node.serial)
        self.columns = [*zip(*self.rows)]
        self.wiring = [self._wiring(column) for column in self.columns]
        operands = [operand for wiring in self.wiring for operand in wiring]
        self.has_state = any(link and link.back for link, _ in operands)
        if reverse is None:
            taken = next(filter(None, (self._slices(uses) for _, uses in operands)), None)
            reverse = taken is not None and taken[2][-1] < taken[2][0]
        self.reverse = reverse

    def turn(self, time: int) -> int:
        """The row of a time, and also the time of a row."""
        return self.steps - 1 - time if self.reverse else time

    def _wiring(self, column: Sequence[Node | None]) -> list[tuple[Link | None, list[Use]]]:
        """For each input of a column's op, its link within the loop and its use at each step."""
        nodes = [node for node in column if node]
        signature = _signature(nodes[-1])
        if any(_signature(node) != signature for node in nodes):
            raise Untileable(DIFFER)
        wiring = []
        for i in range(len(nodes[-1].inputs)):
            uses = [(n.inputs[i], n.values[i]) if n else (None, None) for n in column]
            links = [self._link(k, x) for k, (x, _) in enumerate(uses)]
            first, link = links[0], links[-1]
            if link is None:  # a weight would have put the op on record in the first step too
                fits = first is None and bool(column[0] or not needs_gradient(uses[-1][0]))
            elif link.back:  # a state, whose initial value comes from outside
                fits = first is None and link.back == 1
            elif self.rows[0][link.column] is None:
                fits = first is None and not needs_gradient(uses[0][0])
            else:
                fits = first == link
            if not fits or any(other != link for other in links[1:]):
                raise Untileable(DIFFER)
            wiring.append((link, uses))
        return wiring

    def _link(self, row: int, x: Value) -> Link | None:
        place = self.place.get(getattr(x, "node", None))
        return None if place is None else Link(row - place[0], place[1], x.index)

    def _slices(self, uses: list[Use]) -> tuple[Use, Time, list[Any]] | None:
        """If the uses are steps of one sequence: the sequence, its time axis, and which steps."""
        nodes: list[Any] = [getattr(x, "node", None) for x, _ in uses if x is not None]
        if not all(node and node.op in (ops.unstack_op, ops.index_op) for node in nodes):
            return None
        whole, time = nodes[0].inputs[0], Time(nodes[0].settings.get("axis", 0))
        taken = [
            x.index if x.node.op is ops.unstack_op else step_picked(x.node, time, self.steps)
            for x, _ in uses[-len(nodes) :]
        ]
        one = len({(node.inputs[0].key, node.settings.get("axis")) for node in nodes}) == 1
        fits = one and None not in taken and whole.shape[time.axis] == self.steps
        return ((whole, nodes[0].values[0]), time, taken) if fits else None

    def read(self, reader: Reader) -> None:
        self._states: dict[Link, tuple[Part, Value]] = {}  # each with its initial value
        self._data: list[tuple[Part, list[Use]]] = []
        self._made: list[Sequence[Part]] = []
        for column, wiring in zip(self.columns, self.wiring):
            model = column[-1]
            results = [
                self._part("op", [_result(node, i) for node in column])
                for i in range(len(results_of(model)))
            ]
            if model.op is ops.identity or model in self.masks:
                passed = self._operand(reader, *wiring[model in self.masks])
                passed.name = passed.name or results[0].name
                results = [passed]
            else:
                operands = [self._operand(reader, *each) for each in wiring]
                applied(model.op.name, model.settings, operands, results)
                results[0].unrecorded = None if column[0] else self.turn(0)
            self._made.append(results)

        for link, (before, start) in self._states.items():
            made = self._made[link.column][link.result]
            reader.add_state(State.between(before, made, self.reverse), start)
        for node, (k, j) in self.place.items():
            for i, part in enumerate(self._made[j]):
                reader.found_step((node, i), part, self.turn(k))

    def _part(self, kind: str, uses: Sequence[Use]) -> Part:
        names = {name_of(x) for x, _ in uses[-2:] if x is not None}
        if len(names) > 1:  # "h1" and "h2" are both h
            names = {name and re.sub(r"[_ ]?\d+$", "", name) for name in names}
        name = names.pop() if len(names) == 1 else None
        return Part(
            kind, np.shape(uses[-1][1]), name, lambda t: Sample(*uses[self.turn(t)]), loop=self
        )

    def _operand(self, reader: Reader, link: Link | None, uses: list[Use]) -> Part:
        start = uses[0][0]
        if isinstance(start, Tensor) and start.key in self.carried:
            link = self._link(1, self.carried[start.key])
        if link is None:
            return self._from_outside(reader, uses)
        if not link.back:
            return self._made[link.column][link.result]
        before, known = self._states.get(link) or (self._part("state", uses), None)
        if known is None:
            before.name = name_of(start)
            before.at = lambda time: Sample(*uses[self.turn(time)])
            self._states[link] = before, start
        elif start is not None and not _same(start, known):
            raise Untileable(DIFFER)
        return before

    def _from_outside(self, reader: Reader, uses: list[Use]) -> Part:
        """A step of a sequence, a constant, or else data that is new at each step."""
        given, found = [x for x, _ in uses if x is not None], self._slices(uses)
        if found and found[2] == [*map(self.turn, range(self.steps))][-len(given) :]:
            return reader.sequence(*found[0], found[1])
        if len({identity(x, self.origins) for x in given}) == 1:
            return reader.constant(*uses[-1])
        for x in given:
            view = getattr(x, "node", None) in self.origins and x.node.op is not ops.index_op
            if not isinstance(x, Tensor) or is_weight(x) or view:
                raise Untileable("a Python number or a weight changes from step to step")
        for part, others in self._data:
            if all(x is None or y is None or _same(x, y) for (x, _), (y, _) in zip(uses, others)):
                return part
        reader.sources += filter(needs_gradient, given)
        self._data.append((self._part("input", uses), uses))
        return self._data[-1][0]


def _aligned(first: list[Node], second: list[Node]) -> list[Node | None]:
    """The first step, with a gap for each op of the second that it lacks."""
    row: list[Node | None] = []
    twins = iter(second)
    for node in first:
        for twin in twins:
            if _signature(twin) == _signature(node):
                break
            row.append(None)
        else:
            raise Untileable(DIFFER)
        row.append(node)

    # An op on the initial state alone had nothing to tell its time by. Its user leads to it.
    columns: dict[Any, int] = {twin: j for j, twin in enumerate(second[: len(row)])}
    for j in reversed(range(len(row))):
        for x, y in zip(getattr(row[j], "inputs", ()), second[j].inputs):
            source, gap = getattr(x, "node", None), columns.get(getattr(y, "node", None))
            if source and gap is not None and not row[gap] and source not in row:
                row[gap] = source if _signature(source) == _signature(second[gap]) else None
    return row


def _result(node: Node | None, index: int) -> Use:
    if node is None:
        return None, None
    value = results_of(node)[index]
    return Tensor(value, value.dtype.kind == "f", node, index), value


def is_weight(x: Tensor) -> bool:
    return x.node is None and x.requires_grad


def _same(a: Value, b: Value) -> bool:
    """An array is copied into a new tensor at each use, so those are compared by value."""
    if needs_gradient(a) or needs_gradient(b):
        return len({identity(a, {}), identity(b, {})}) == 1
    return np.array_equal(as_tensor(a).numpy(), as_tensor(b).numpy(), equal_nan=True)
