"""Deals the nodes of a plain scan, or of a loop written by hand, into steps."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Hashable, Sequence

from minigrad import ops
from minigrad.graph import Node, Op, history
from minigrad.tensors import Tensor
from minigrad.viz.figures.parts import Untileable
from minigrad.viz.figures.reading.repeated import Origins, RepeatedLoop, identity, is_weight

# A clock is a weight or an unstacked input, in one place of one op. Each use of it is a tick.
Clocks = dict[tuple[Op, int, Hashable], list[Node]]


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
        for stack in [node for node in nodes if node.op is ops.stack_op][:2]:
            behind = {*history(_tensors(stack))}
            if loop := _handwritten([node for node in nodes if node in behind], origins):
                return loop
        raise


def _handwritten(nodes: Sequence[Node], origins: Origins) -> RepeatedLoop | None:
    """A loop among `nodes`. It tries the likeliest numbers of steps, and the table checks them."""
    nodes = [node for node in nodes if node not in origins]
    clocks = _clocks(nodes, origins)

    refusal = None
    for count in _likely_counts(clocks, nodes)[:3]:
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


def _clocks(nodes: list[Node], origins: Origins) -> Clocks:
    clocks: Clocks = collections.defaultdict(list)
    for node in nodes:
        for i, x in enumerate(_tensors(node)):
            if is_weight(x) or x.node in origins:
                clocks[node.op, i, identity(x, origins)].append(node)
            elif x.node is not None and x.node.op is ops.unstack_op:
                clocks[node.op, i, x.node].append(node)
    # A learnt initial state may be used several times too, but all within the first step.
    spans = {key: users[-1].serial - users[0].serial for key, users in clocks.items()}
    half = max(spans.values(), default=0) / 2
    return {key: clocks[key] for key in clocks if spans[key] >= half or isinstance(key[2], Node)}


def _likely_counts(clocks: Clocks, nodes: list[Node]) -> list[int]:
    """How many steps there may be. The count that explains the most uses comes first."""
    lengths = {len(source.result) for _, _, source in clocks if isinstance(source, Node)}
    sizes = [len(users) for users in clocks.values()]
    # x * w * w * w uses w three times, but is no loop without an activation for each.
    bends = sum(node.op in (ops.tanh, ops.sigmoid, ops.relu) for node in nodes)
    products = {
        len(users)
        for (op, _, _), users in clocks.items()
        if op is ops.matmul or (op is ops.multiply and bends >= len(users))
    }
    counts = {n for n in lengths | products if n > (1 if lengths else 2)}
    counts -= {n - 1 for n in counts if n in sizes}  # a step must not go missing
    return sorted(counts, key=lambda n: (-n * sum(size % n == 0 for size in sizes), n))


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
