"""Finds the step of a loop that left all its ops in the graph: a plain scan, or one by hand.

The nodes are dealt into steps, and the steps are laid side by side as a table, with a row for each
step and a column for each op. The loop counts only if each column holds one op, wired one way.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import os
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad import ops
from minigrad.graph import Node
from minigrad.tensors import Array, Tensor, Value
from minigrad.viz.figures.parts import Part, Sample, State, Untileable, applied, name_of
from minigrad.viz.figures.stepwise import Time, results_of, step_picked

if TYPE_CHECKING:
    from minigrad.viz.figures.reading import Reader

_VIEWS = {ops.transposing, ops.reshaping, ops.indexing, ops.cast, ops.identity, ops.splitting}
DIFFER = "the steps of its loop differ"

Origins = dict[Node, Hashable]  # for each view of a weight, such as W.T, what it shows
Use = tuple[Value, Value]  # an input of a node, and what it held at the time


def views_of_weights(nodes: Sequence[Node]) -> Origins:
    """`W.T` makes a new node at each step, but they all stand for one constant."""
    origins: Origins = {}
    for node in nodes:
        if node.op in _VIEWS and len(node.inputs) == 1:
            x = node.inputs[0]
            if (x.node is None and x.requires_grad) or x.node in origins:
                origins[node] = node.op, *node.settings.items(), _identity(x, origins)
    return origins


def _identity(x: Value, origins: Origins) -> Hashable:
    if not isinstance(x, Tensor):
        return type(x), x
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


def handwritten_loop(nodes: Sequence[Node], origins: Origins) -> RepeatedLoop | None:
    """A loop among `nodes`. The n-th use of a weight, or of an unstacked input, is in step n."""
    uses = collections.defaultdict(list)
    nodes = [node for node in nodes if node not in origins]
    for node in nodes:
        for i, x in enumerate(node.inputs):
            if isinstance(x, Tensor):
                if x.node in origins or (x.node is None and x.requires_grad):
                    uses[node.op, i, _identity(x, origins)].append(node)
                elif x.node is not None and x.node.op is ops.unstacking:
                    uses[node.op, i, x.node].append(node)
    counts = collections.Counter(len(users) for users in uses.values() if len(users) > 1)
    if not counts:
        return None
    count = min(counts, key=lambda n: (-counts[n], n))
    clocks = {key: users for key, users in uses.items() if len(users) == count}
    # x * w * w uses w twice, but nobody thinks of that as a loop.
    unstacked = any(x.node and x.node.op is ops.unstacking for n in nodes for x in _tensors(n))
    if not unstacked and (count < 3 or not any(op is ops.matmul for op, _, _ in clocks)):
        return None

    times = {node: time for users in clocks.values() for time, node in enumerate(users)}
    first_use: dict[Node, int] = {}
    for node in nodes:
        if earlier := [times[x.node] for x in _tensors(node) if x.node in times]:
            times[node] = max(times.get(node, 0), *earlier)
    # So far `concat([h, x])` is in the step that made h. But no such op follows the last h.
    closing = {_kind(node) for node, time in times.items() if time == count - 1}
    steps: list[list[Node]] = [[] for _ in range(count)]
    for node in reversed(nodes):
        if (time := times.get(node)) is not None:
            if first_use.get(node, time) > time and _kind(node) not in closing:
                time += 1
            steps[time].append(node)
            for x in _tensors(node):
                if x.node is not None:
                    first_use[x.node] = min(first_use.get(x.node, time), time)
    loop = RepeatedLoop([step[::-1] for step in steps], origins, reverse=None)
    return loop if loop.carried_columns else None


def _tensors(node: Node) -> list[Tensor]:
    return [x for x in node.inputs if isinstance(x, Tensor)]


def _kind(node: Node) -> Hashable:
    return node.op, *(x.node and x.node.op for x in _tensors(node))


def _signature(node: Node) -> Any:
    if node.op.name == "scan":
        raise Untileable("it has a loop inside a loop")
    return node.op, node.settings, len(node.inputs), results_of(node)[0].shape


class RepeatedLoop:
    """`rows[k]` has the nodes of the k-th step to run.

    An op on values that need no gradient leaves no node, so the first row may have gaps, and the
    last step is followed by whatever came after the loop.
    """

    lengths: Array | None = None

    def __init__(self, steps: list[list[Node]], origins: Origins, reverse: bool | None) -> None:
        self.steps, self.origins = len(steps), origins
        self.carried: dict[Hashable, Tensor] = {}
        self.masks: set[Node] = set()  # the `where`s of lengths, which the legend tells of instead
        first: list[Any] = []
        model = iter(steps[min(1, self.steps - 1)])
        for node in steps[0]:
            for twin in model:
                if _signature(twin) == _signature(node):
                    break
                first.append(None)
            else:
                raise Untileable(DIFFER)
            first.append(node)
        self.rows = [first, *steps[1:-1], steps[-1][: len(first)]][: self.steps]
        if not first or any(len(row) != len(first) for row in self.rows):
            raise Untileable(DIFFER)
        self.place = {n: (k, j) for k, row in enumerate(self.rows) for j, n in enumerate(row) if n}
        self.nodes = sorted(self.place, key=lambda node: node.serial)
        self.columns = [*zip(*self.rows)]
        self.carried_columns = False
        self.wiring = [self._wiring(column) for column in self.columns]
        self.reverse = self._reads_backwards() if reverse is None else reverse

    def _wiring(self, column: Sequence[Node]) -> list[tuple[Any, list[Use]]]:
        """For each input of an op: (steps back, column, result) or None, and its use at each step."""
        model, present = column[-1], [(k, node) for k, node in enumerate(column) if node]
        signature = _signature(model)
        if any(_signature(node) != signature for _, node in present):
            raise Untileable(DIFFER)
        wiring = []
        for i in range(len(model.inputs)):
            uses = [(n.inputs[i], n.values[i]) if n else (None, None) for n in column]
            first, *_ = roles = [self._role(k, x) for k, (x, _) in enumerate(uses)]
            role, start = roles[-1], uses[0][0]
            if role is None:
                fits = first is None and (column[0] or not _needs_gradient(uses[-1][0]))
            elif role[0] == 1:  # a state, whose initial value comes from outside
                fits = self.carried_columns = first is None
            elif self.rows[0][role[1]] is None:
                fits = first is None and not _needs_gradient(start)
            else:
                fits = role[0] == 0 and first == role
            if not fits or any(other != role for other in roles[1:]):
                raise Untileable(DIFFER)
            wiring.append((role, uses))
        return wiring

    def _role(self, k: int, x: Value) -> tuple[int, int, int] | None:
        place = self.place.get(x.node) if isinstance(x, Tensor) else None  # type: ignore[arg-type]
        return place and (k - place[0], place[1], x.index)

    def _reads_backwards(self) -> bool:
        slices = (self._slices(uses) for wiring in self.wiring for role, uses in wiring if not role)
        return any(found and found[2][-1] < found[2][0] for found in slices)

    def _slices(self, uses: list[Use]) -> tuple[Use, Time, list[int]] | None:
        """If the uses are steps of one sequence: the sequence, its time axis, and which steps."""
        taken, wholes = [], set()
        for x in (x for x, _ in uses if x is not None):
            node = getattr(x, "node", None)
            if node is None or node.op not in (ops.unstacking, ops.indexing):
                return None
            time = Time(node.settings.get("axis", 0))
            taken.append(
                x.index if "axis" in node.settings else step_picked(node, time, self.steps)
            )
            wholes.add((node.inputs[0].key, time, node.values[0].shape[time.axis :][:1]))
            whole = node.inputs[0], node.values[0]
        if len(wholes) > 1 or None in taken or wholes.pop()[2] != (self.steps,):
            return None
        return whole, time, taken  # type: ignore[return-value]

    def turn(self, time: int) -> int:
        """The row of a time, and also the time of a row."""
        return self.steps - 1 - time if self.reverse else time

    def _part(self, kind: str, uses: Sequence[Use]) -> Part:
        names = [name_of(x) or "" for x, _ in uses[:3] if x is not None]
        name = names[0] if len({*names}) == 1 else os.path.commonprefix(names).rstrip("_ [")
        shape = np.shape(uses[-1][1])
        return Part(kind, shape, name or None, lambda t: Sample(*uses[self.turn(t)]), loop=self)

    def read(self, reader: Reader) -> None:
        made = [
            [
                self._part("op", [_result(node, i) for node in column])
                for i in range(len(results_of(column[-1])))
            ]
            for column in self.columns
        ]
        states: dict[tuple[int, int, int], tuple[Part, Value]] = {}
        inputs: dict[Hashable, Part] = {}

        def operand(role: Any, uses: list[Use]) -> Part:
            start, value = uses[0]
            if isinstance(start, Tensor) and start.key in self.carried:
                new = self._role(1, self.carried[start.key])
                role = new or role
            if role is None:
                identities = tuple(_identity(x, self.origins) for x, _ in uses[-2:])
                if identities not in inputs or len({*identities}) == 1:
                    inputs[identities] = self._from_outside(reader, uses)
                return inputs[identities]
            if role[0] == 0:
                return made[role[1]][role[2]]  # type: ignore[no-any-return]
            if role not in states or states[role][1] is None:
                before = states[role][0] if role in states else Part("state", loop=self)
                before.shape, before.name = np.shape(uses[-1][1]), name_of(start)
                before.at = lambda time: Sample(*uses[self.turn(time)])
                states[role] = before, start
            elif start is not None and not _same(start, states[role][1]):
                raise Untileable(DIFFER)
            return states[role][0]

        for column, wiring, results in zip(self.columns, self.wiring, made):
            model = column[-1]
            if model.op is ops.identity or model in self.masks:
                passed = operand(*wiring[model in self.masks])
                passed.name = passed.name or results[0].name
                results[0] = passed
                continue
            operands = [operand(*each) for each in wiring]
            applied(model.op.name, model.settings, operands, results, type(model.result) is tuple)
            results[0].unrecorded = None if column[0] else self.turn(0)
        for (_, j, i), (before, start) in states.items():
            reader.add_state(State.between(before, made[j][i], self.reverse), start)
        for node, (k, j) in self.place.items():
            for i, part in enumerate(made[j]):
                reader.found_step((node, i), part, self.turn(k))

    def _from_outside(self, reader: Reader, uses: list[Use]) -> Part:
        """A constant, a step of a sequence, or else data that comes from nowhere in the graph."""
        given = [x for x, _ in uses if x is not None]
        if found := self._slices(uses):
            whole, time, taken = found
            if taken != [*map(self.turn, range(self.steps))][-len(taken) :]:
                raise Untileable("its loop does not take its inputs in one order")
            return reader.sequence(*whole, time)
        if len({_identity(x, self.origins) for x in given}) == 1:
            return reader.constant(*uses[-1])
        if any(not isinstance(x, Tensor) or (x.requires_grad and not x.node) for x in given):
            raise Untileable(DIFFER)  # other numbers, or other weights
        if any(x.node in self.origins and x.node.op is not ops.indexing for x in given):
            raise Untileable(DIFFER)
        reader.sources += given
        return self._part("input", uses)


def _result(node: Node | None, index: int) -> Use:
    if node is None:
        return None, None
    value = results_of(node)[index]
    return Tensor(value, value.dtype.kind == "f", node, index), value


def _needs_gradient(x: Value) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _same(a: Value, b: Value) -> bool:
    """An array is copied into a new tensor at each use, so those are compared by value."""
    if _needs_gradient(a) or _needs_gradient(b):
        return bool(getattr(a, "key", None) == getattr(b, "key", None))
    return np.array_equal(getattr(a, "value", a), getattr(b, "value", b), equal_nan=True)
