"""The backward walk: the chain rule, applied to a graph from its newest node to its oldest.

Rules do calculus and nothing else. The walk skips what nobody asked for, sums away broadcasting,
casts, and adds up what arrives along different paths.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Node, check_finite, history
from minigrad.modes import mode
from minigrad.tensors import Notes, Tensor, Value, as_tensor


def walk(
    seeds: Sequence[tuple[Tensor, Value]],
    targets: Sequence[Tensor] | None = None,
    *,
    create_graph: bool = False,
) -> dict[Tensor, Value]:
    """Send each seed's gradient back, and return those that reach `targets`. Changes nothing.

    With no targets, they are the leaves and the tensors that called `retain_grad`. Rules get
    arrays, or tensors if `create_graph`.
    """
    leads_on = None if targets is None else _leading_to(targets, (x for x, _ in seeds))
    kept = {x.key for x in targets} if targets else ()
    found: dict[Any, Value] = {}
    at_leaves: dict[Tensor, Value] = {}
    at_nodes: dict[Node, dict[int, Value]] = {}
    newest_first: list[tuple[int, Node]] = []
    indexed: set[Hashable] = set()

    def send(x: Tensor, g: Value) -> None:
        node = x.node
        if node is None:
            at_leaves[x] = at_leaves[x] + g if x in at_leaves else g
        elif (arrived := at_nodes.get(node)) is None:
            at_nodes[node] = {x.index: g}
            heapq.heappush(newest_first, (-node.serial, node))
        else:
            arrived[x.index] = arrived[x.index] + g if x.index in arrived else g

    for x, g in seeds:
        send(x, g)

    while newest_first:
        # Whatever used this node is newer, and so is done: its gradients are complete.
        node = heapq.heappop(newest_first)[1]
        arrived = at_nodes.pop(node)
        if node.notes or kept:
            for index in arrived:
                if node.notes and (notes := node.notes.get(index)):
                    arrived[index] = _hooked(notes, arrived[index], create_graph)
                    if targets is None and notes.keeper and (keeper := notes.keeper()) is not None:
                        found[keeper] = arrived[index]
                if (node, index) in kept:
                    found[node, index] = arrived[index]

        wanted = []
        for i in node.wanted:
            x = node.inputs[i]
            if x.tracked and (leads_on is None or leads_on(x)):
                if x.value is not node.values[i]:
                    raise _updated(x)
                wanted.append(i)
        if not wanted:
            continue

        if node.op is ops.indexing and x.ndim and not create_graph and mode.recording is None:
            # The first x[t] to get here leaves x a gradient that nothing else holds. The rest add
            # into it, because a whole array of zeros for each would make a loop over t quadratic.
            if x.key in indexed:
                total = at_leaves[x] if x.node is None else at_nodes[x.node][x.index]
                ops.add_at(total, arrived[0], *node.values[1:], **node.settings)
                continue
            indexed.add(x.key)
        apply_rules(node, arrived, wanted, send, create_graph)

    for leaf in at_leaves:
        if leaf.leaf_notes and leaf.leaf_notes.hooks:
            at_leaves[leaf] = _hooked(leaf.leaf_notes, at_leaves[leaf], create_graph)
    found.update(at_leaves)
    return found if targets is None else {x: found[x.key] for x in targets if x.key in found}


def apply_rules(
    node: Node,
    arrived: dict[int, Value],
    wanted: list[int],
    send: Callable[[Tensor, Value], None],
    create_graph: bool = False,
) -> None:
    """Send each wanted input its gradient, in its own shape and dtype."""
    op, y, inputs = node.op, node.result, node.values
    g = [*map(arrived.get, range(len(y)))] if type(y) is tuple else arrived[0]
    if create_graph:
        y, inputs = node.outputs(), tuple(map(_for_recording, node.inputs, inputs))

    arguments, settings = (g, y, *inputs), node.settings
    joint = op.joint(*arguments, **settings) if op.joint else None
    for i in wanted:
        if joint is not None:
            gradient = joint[i]
        elif i < len(op.rules) and (rule := op.rules[i]):
            gradient = rule(*arguments, **settings) if settings else rule(*arguments)
        else:
            continue
        if gradient is None:
            continue
        value = node.values[i]
        if gradient.shape != value.shape:
            gradient = ops.sum_to(gradient, value.shape)
        if gradient.dtype != value.dtype:
            gradient = ops.astype(gradient, value.dtype)
        if mode.anomaly:
            check_finite(f"the gradient of {op.name}", node.step, [*arrived.values()], gradient)
        send(node.inputs[i], gradient)


def _for_recording(x: Value, value: Value) -> Value:
    """An input as a rule must see it for the rule's own ops to be differentiated."""
    if not isinstance(x, Tensor) or not x.requires_grad:
        return value
    if x.value is not value:
        raise _updated(x)
    return x


def _leading_to(targets: Sequence[Tensor], outputs: Iterable[Tensor]) -> Callable[[Value], bool]:
    """A test of whether a tensor is one of `targets`, or was computed from one."""
    keys = {x.key for x in targets}
    downstream: set[Node] = set()

    def leads_on(x: Value) -> bool:
        return isinstance(x, Tensor) and (x.node in downstream or x.key in keys)

    oldest = min((x.node.serial if x.node else 0 for x in targets), default=0)
    for node in history(outputs, since=oldest):
        if any(map(leads_on, node.inputs)):
            downstream.add(node)
    return leads_on


def _hooked(notes: Notes, g: Value, create_graph: bool) -> Value:
    for hook in list(notes.hooks):  # a hook may remove itself
        changed = hook(as_tensor(g) if create_graph else np.array(g))
        if changed is None:
            continue
        if np.shape(changed) != g.shape:
            raise ValueError(
                f"a hook was given a gradient of shape {g.shape} and returned shape "
                f"{np.shape(changed)}; return the same shape, or None to leave it alone"
            )
        changed = as_tensor(changed)
        g = (changed if create_graph else changed.value).astype(g.dtype)
    return g


def _updated(parameter: Tensor) -> RuntimeError:
    return RuntimeError(
        f"{parameter.describe()} was updated after the forward pass that used it. Call backward() "
        "before the optimizer's step(), and .detach() any state carried from batch to batch"
    )
