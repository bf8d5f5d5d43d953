"""Finds the step of a loop that left all its ops in the graph: a plain scan, or one by hand.

The nodes are dealt into steps, and the steps are laid side by side as a table, with a row for each
step and a column for each op. The loop counts only if each column holds one op, wired one way.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import re
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minigrad import ops
from minigrad.graph import Node, history
from minigrad.tensors import Array, Tensor, Value, as_tensor
from minigrad.viz.figures.parts import Part, Sample, State, Untileable, applied, name_of
from minigrad.viz.figures.stepwise import Time, results_of, step_picked

if TYPE_CHECKING:
    from minigrad.viz.figures.reading import Reader

_VIEWS = {ops.transposing, ops.reshaping, ops.indexing, ops.cast, ops.identity, ops.splitting}
DIFFER = "the recorded steps of its loop differ"

Origins = dict[Node, Hashable]  # for each view of a weight, such as W.T, what it shows
Use = tuple[Value, Value]  # an input of a node, and what it held at the time


def views_of_weights(nodes: Sequence[Node]) -> Origins:
    """`W.T` makes a new node at each step, but they all stand for one constant."""
    origins: Origins = {}
    for node in nodes:
        if node.op in _VIEWS and len(node.inputs) == 1:
            x = node.inputs[0]
            if _is_weight(x) or x.node in origins:
                origins[node] = node.op, *node.settings.items(), _identity(x, origins)
    return origins


def _identity(x: Value, origins: Origins) -> Hashable:
    if not isinstance(x, Tensor):
        return repr(x)
    return x if x.node is None else (origins.get(x.node, x.node), x.index)


def plain_loop(end: Node, nodes: Sequence[Node], origins: Origins) -> RepeatedLoop:
    """The loop of a plain scan, whose last node is `end`. It knows where its steps began."""
    moments, course = end.settings["moments"], end.settings["course"]
    starts = [*(moment.since for moment in moments), end.serial]
    cuts = [bisect.bisect_left(nodes, start, key=lambda node: node.serial) for start in starts]
    entries = [[x.node for x in moment.state if x.node] for moment in moments]
    stacks = [x.node for x in end.inputs[course.states :] if x.node]
    around = {*stacks, *(node for entry in entries for node in entry)}
    steps = [
        [node for node in nodes[start:stop] if node not in origins and node not in around]
        for start, stop in itertools.pairwise(cuts)
    ]
    if len(steps) > 1:
        used = set(nodes)
        steps = [[*filter(used.__contains__, entry), *step] for entry, step in zip(entries, steps)]
    loop = RepeatedLoop(steps, origins, course.reverse)
    loop.lengths = course.lengths
    if len(steps) == 1:  # no second step shows what is carried
        loop.carried = {x.key: new for x, new in zip(moments[0].state, end.inputs)}
    if course.lengths is not None:  # what leaves the last step has been through a mask
        leaving = [
            *end.inputs[: course.states],
            *(s.inputs[loop.turn(len(steps) - 1)] for s in stacks),
        ]
        loop.masks = {x.node for x in leaving}
    return loop


def next_loop(nodes: Sequence[Node], origins: Origins) -> RepeatedLoop | None:
    """A hand-written loop. Two of them blur each other's steps, so look behind one stack too."""
    try:
        return _handwritten(nodes, origins)
    except Untileable:
        for stack in [node for node in nodes if node.op is ops.stacking][:2]:
            behind = {*history(_tensors(stack))}
            if loop := _handwritten([node for node in nodes if node in behind], origins):
                return loop
        raise


def _handwritten(nodes: Sequence[Node], origins: Origins) -> RepeatedLoop | None:
    """A loop among `nodes`. Its clocks are the weights and unstacked inputs that each step uses."""
    nodes = [node for node in nodes if node not in origins]
    clocks, lengths = collections.defaultdict(list), set()
    for node in nodes:
        for i, x in enumerate(_tensors(node)):
            if _is_weight(x) or x.node in origins:
                clocks[node.op, i, _identity(x, origins)].append(node)
            elif x.node is not None and x.node.op is ops.unstacking:
                clocks[node.op, i, x.node].append(node)
                lengths.add(len(x.node.result))
    # A learnt initial state may be used several times too, but all within the first step.
    spans = {key: users[-1].serial - users[0].serial for key, users in clocks.items()}
    longest = max(spans.values(), default=0)
    for key, span in spans.items():
        if 2 * span < longest and not isinstance(key[2], Node):
            del clocks[key]
    sizes = collections.Counter(map(len, clocks.values()))
    # x * w * w uses w twice, but nobody thinks of that as a loop.
    products = {len(users) for (op, _, _), users in clocks.items() if op is ops.matmul}
    counts = {n for n in lengths if n > 1} | {n for n in products if n > 2 or (n > 1 and lengths)}
    counts -= {size - 1 for size in sizes if size in counts}  # a step must not go missing
    ticks = {n: n * sum(many for size, many in sizes.items() if size % n == 0) for n in counts}

    refusal = None
    for count in sorted(counts, key=lambda n: (-ticks[n], n))[:3]:
        times = {
            node: i * count // len(users)
            for users in clocks.values()
            if len(users) % count == 0
            for i, node in enumerate(users)
        }
        try:
            loop = RepeatedLoop(_dealt(nodes, times, count), origins, reverse=None)
        except Untileable as error:
            refusal = error
            continue
        if loop.has_state:
            return loop
    if refusal:
        raise refusal
    return None


def _dealt(nodes: list[Node], times: dict[Node, int], count: int) -> list[list[Node]]:
    """The nodes of each step, given the times of a few. The rest follow from their inputs."""
    for node in nodes:
        if earlier := [times[x.node] for x in _tensors(node) if x.node in times]:
            times[node] = max(times.get(node, 0), *earlier)

    def kind(node: Node) -> Hashable:
        now = [x.node for x in _tensors(node) if x.node and times.get(x.node) == times[node]]
        return node.op, *(source.op for source in now)

    # So far `concat([h, x])` is in the step that made h. But no such op follows the last h.
    closing = {kind(node) for node, time in times.items() if time == count - 1}
    steps: list[list[Node]] = [[] for _ in range(count)]
    first_use: dict[Node | None, int] = {}
    for node in reversed(nodes):
        if (time := times.get(node)) is not None:
            if first_use.get(node, time) > time and kind(node) not in closing:
                time += 1
            steps[time].append(node)
            for x in _tensors(node):
                first_use[x.node] = min(first_use.get(x.node, time), time)
    return [step[::-1] for step in steps]


def _tensors(node: Node) -> list[Tensor]:
    return [x for x in node.inputs if isinstance(x, Tensor)]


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
                fits = first is None and bool(column[0] or not _needs_gradient(uses[-1][0]))
            elif link.back:  # a state, whose initial value comes from outside
                fits = first is None and link.back == 1
            elif self.rows[0][link.column] is None:
                fits = first is None and not _needs_gradient(uses[0][0])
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
        if not all(node and node.op in (ops.unstacking, ops.indexing) for node in nodes):
            return None
        whole, time = nodes[0].inputs[0], Time(nodes[0].settings.get("axis", 0))
        taken = [
            x.index if x.node.op is ops.unstacking else step_picked(x.node, time, self.steps)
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
                applied(
                    model.op.name, model.settings, operands, results, type(model.result) is tuple
                )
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
        if len({_identity(x, self.origins) for x in given}) == 1:
            return reader.constant(*uses[-1])
        for x in given:
            number = not isinstance(x, Tensor)
            if (
                number
                or _is_weight(x)
                or (x.node in self.origins and x.node.op is not ops.indexing)
            ):
                raise Untileable(DIFFER)
        for part, others in self._data:
            if all(x is None or y is None or _same(x, y) for (x, _), (y, _) in zip(uses, others)):
                return part
        reader.sources += filter(_needs_gradient, given)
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


def _needs_gradient(x: Value) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _is_weight(x: Tensor) -> bool:
    return x.node is None and x.requires_grad


def _same(a: Value, b: Value) -> bool:
    """An array is copied into a new tensor at each use, so those are compared by value."""
    if _needs_gradient(a) or _needs_gradient(b):
        return len({_identity(a, {}), _identity(b, {})}) == 1
    return np.array_equal(as_tensor(a).value, as_tensor(b).value, equal_nan=True)
