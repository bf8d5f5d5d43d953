"""The backward pass: the chain rule, applied to a graph from its newest node to its oldest.

Rules do calculus and nothing else. The pass skips what nobody asked for, sums away broadcasting,
casts, and adds up what arrives along different paths.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Node, check_finite, history
from minigrad.modes import mode
from minigrad.tensors import Notes, Tensor, Value, as_tensor

Route = Iterable[tuple[Node, Sequence[int]]]  # nodes, newest first, and which inputs to go on to
Visitor = Callable[[Node, int, Value], Value]  # sees an output's gradient, and returns it


def chain_rule(
    route: Route, totals: Totals, visit: Visitor | None = None, create_graph: bool = False
) -> None:
    """Pass the gradients in `totals` back along the route. Those that go no further stay there."""
    for node, positions in route:
        # Whatever used this node is newer, and so is done: its gradients are complete.
        arrived = totals.pop(node, None)
        if arrived is None:
            continue
        if visit is not None:
            arrived = {i: visit(node, i, g) for i, g in arrived.items()}
        if positions and not (node.op is ops.index_op and totals.add_in_place(node, arrived)):
            for x, gradient in apply_rules(node, arrived, positions, create_graph):
                totals.add(x, gradient)


def apply_rules(
    node: Node, arrived: dict[int, Value], positions: Sequence[int], create_graph: bool = False
) -> list[tuple[Tensor, Value]]:
    """The inputs at these positions, each with its gradient, in its own shape and dtype."""
    op, y, inputs, settings = node.op, node.result, node.values, node.settings
    g = [*map(arrived.get, range(len(y)))] if type(y) is tuple else arrived[0]
    if create_graph:
        y, inputs = node.outputs(), tuple(map(_in_graph, node.inputs, inputs))
    joint = op.joint(g, y, *inputs, **settings) if op.joint else None
    if callable(joint):
        joint = joint(positions)

    results = []
    for i in positions:
        if joint is not None:
            gradient = joint[i]
        else:
            rule = op.rules[i] if i < len(op.rules) else None
            gradient = rule and rule(g, y, *inputs, **settings)
        if gradient is None:
            continue
        value = node.values[i]
        if gradient.shape != value.shape:
            gradient = ops.sum_to(gradient, value.shape)
        if gradient.dtype != value.dtype:
            gradient = ops.astype(gradient, value.dtype)
        if mode.anomaly and mode.trace is None:
            check_finite(f"the gradient of {op.name}", node.step, [*arrived.values()], gradient)
        results.append((node.inputs[i], gradient))
    return results


class Totals(dict[Any, dict[int, Value]]):
    """The gradients so far: by node and then output, with a leaf as its own output 0."""

    def __init__(self, seeds: Iterable[tuple[Tensor, Value]] = ()) -> None:
        self.scattered: set[Hashable] = set()
        for y, g in seeds:
            self.add(y, g)

    def add(self, x: Tensor, g: Value) -> None:
        if (arrived := self.get(x.node or x)) is None:
            self[x.node or x] = {x.index: g}
        else:
            arrived[x.index] = arrived[x.index] + g if x.index in arrived else g

    def of(self, x: Tensor) -> Value:
        return self.get(x.node or x, {}).get(x.index)

    def add_in_place(self, node: Node, arrived: dict[int, Value]) -> bool:
        """The first x[t] leaves x a gradient that nothing else holds. The rest add into it, because
        a whole array of zeros for each would make a loop over t quadratic."""
        if type(arrived[0]) not in (np.ndarray, node.result.dtype.type):
            return False
        x = node.inputs[0]
        if x.key in self.scattered and type(total := self.of(x)) is np.ndarray:
            ops.add_at(total, arrived[0], *node.values[1:], **node.settings)
            return True
        self.scattered.add(x.key)
        return False


def backpropagate(
    seeds: Sequence[tuple[Tensor, Value]],
    targets: Sequence[Tensor] | None = None,
    create_graph: bool = False,
) -> dict[Tensor, Value]:
    """Send each seed's gradient back, through any hooks, and return those that reach `targets`.

    With no targets, they are the leaves and the tensors that called `retain_grad`. Rules get
    arrays, or tensors if `create_graph`. Nothing is changed.
    """
    kept = {x.key: x for x in targets or ()}
    found: dict[Any, Value] = {}

    def visit(node: Node, index: int, g: Value) -> Value:
        if node.notes and (notes := node.notes.get(index)):
            g = _hooked(notes, g, create_graph)
            if targets is None and notes.keeper and (keeper := notes.keeper()) is not None:
                found[keeper] = g
        if (node, index) in kept:
            found[node, index] = g
        return g

    oldest = min((x.node.serial if x.node else 0 for x in kept.values()), default=0)
    nodes = history([y for y, _ in seeds], since=oldest)
    watched = kept or any(node.notes for node in nodes)
    totals = Totals(seeds)
    chain_rule(_route(nodes, targets, totals), totals, visit if watched else None, create_graph)
    for leaf, arrived in totals.items():
        if isinstance(leaf, Tensor):
            found[leaf] = _hooked(leaf.leaf_notes, arrived[0], create_graph)
    return found if targets is None else {x: found[x.key] for x in targets if x.key in found}


def _route(nodes: list[Node], targets: Sequence[Tensor] | None, totals: Totals) -> Route:
    """The way back through `nodes`, by those inputs only that lead to a target."""
    keys, downstream = {x.key for x in targets or ()}, set()

    def leads_on(x: Value) -> bool:
        return isinstance(x, Tensor) and (x.node in downstream or x.key in keys)

    for node in nodes if keys else ():
        if any(map(leads_on, node.inputs)):
            downstream.add(node)
    for node in filter(totals.__contains__, reversed(nodes)):
        positions = []
        for i in node.needs_grad:
            x = node.inputs[i]
            if x.tracked and (targets is None or leads_on(x)):
                if x._value is not node.values[i]:
                    raise _updated(x)
                positions.append(i)
        yield node, positions


def _in_graph(x: Value, value: Value) -> Value:
    """An input as a rule must see it for the rule's own ops to be differentiated."""
    if not isinstance(x, Tensor) or not x.requires_grad:
        return value
    if x._value is not value:
        raise _updated(x)
    return x


def _hooked(notes: Notes | None, g: Value, create_graph: bool) -> Value:
    for hook in list(notes.hooks) if notes else ():  # a hook may remove itself
        changed = hook(as_tensor(g) if create_graph else np.array(g))
        if changed is None:
            continue
        if np.shape(changed) != g.shape:
            raise ValueError(
                f"a hook was given a gradient of shape {g.shape} and returned shape "
                f"{np.shape(changed)}; return the same shape, or None to leave it alone"
            )
        changed = as_tensor(changed)
        g = (changed if create_graph else changed._value).astype(g.dtype)
    return g


def _updated(parameter: Tensor) -> RuntimeError:
    return RuntimeError(
        f"{parameter.describe()} was updated after the forward pass that used it. Call backward() "
        "before the optimizer's step(), and .detach() any state carried from batch to batch"
    )
