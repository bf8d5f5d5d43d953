"""Backward passes that only look: the machinery under timelines.

A sweep applies the walk's rules, but keeps every gradient, runs no hook, and pays no heed to
`requires_grad`. It sees inside compiled scans, by replaying them from the arrays they were given.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable

import numpy as np

from minigrad import ops
from minigrad.backward import apply_rules
from minigrad.graph import Node, history
from minigrad.loops.compiled import call_op as compiled
from minigrad.modes import switched
from minigrad.tensors import Array, Tensor

Gradients = dict[Hashable, Array]  # by `Tensor.key`
Route = list[tuple[Node, list[int]]]  # nodes, oldest first, and which of their inputs matter


class PlainGraph:
    """All that is behind a tensor, with the plain loop standing in for each compiled scan."""

    def __init__(self, output: Tensor) -> None:
        self.recorded = history([output])
        self.replays: dict[Node, list[Node]] = {}

    def plain(self, node: Node) -> Node:
        """The node itself, or for a compiled scan, the node that ends its replay."""
        if node.op is not compiled:
            return node
        if node not in self.replays:
            self.replays[node] = _replay(node)
        return self.replays[node][-1]

    def expanded(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes, with the steps of each compiled scan put in front of it."""
        result = []
        for node in nodes:
            if self.plain(node) is not node:
                result += self.replays[node][:-1]
            result.append(node)
        return result

    def inputs(self, node: Node) -> dict[int, Tensor]:
        """The inputs that a gradient can reach, by position."""
        given = enumerate(self.plain(node).inputs)
        return {i: x for i, x in given if isinstance(x, Tensor) and x.dtype.kind == "f"}

    def route(self, sources: Iterable[Tensor], nodes: list[Node]) -> tuple[Route, set[Hashable]]:
        """The way from `sources` through `nodes`, and the key of each value along it."""
        route, reached = [], {x.key for x in sources}
        for node in self.expanded(nodes):
            if wanted := self._among(node, reached):
                route.append((node, wanted))
                reached.update(_keys(node))
        return route, reached

    @switched("anomaly", False)
    @np.errstate(all="ignore")
    def sweep(self, route: Route, seeds: Gradients) -> Gradients:
        """The gradient of each value on the route."""
        gradients, indexed = dict(seeds), set()
        for node, wanted in reversed(route):
            if node.op is ops.index_op and node.inputs[0].ndim and (node, 0) in gradients:
                if (key := node.inputs[0].key) in indexed:  # in place, as in the walk
                    ops.add_at(
                        gradients[key], gradients[node, 0], *node.values[1:], **node.settings
                    )
                    continue
                indexed.add(key)
            self._pass_back(node, wanted, gradients, into=gradients)
        return gradients

    @switched("anomaly", False)
    @np.errstate(all="ignore")
    def shares(self, nodes: list[Node], keys: Container[Hashable], totals: Gradients) -> Gradients:
        """What these nodes alone add to the `totals` of those inputs that are among `keys`."""
        shares: Gradients = {}
        for node in nodes:
            if wanted := self._among(node, keys):
                self._pass_back(node, wanted, totals, into=shares)
        return shares

    def _among(self, node: Node, keys: Container[Hashable]) -> list[int]:
        return [i for i, x in self.inputs(node).items() if x.key in keys]

    def _pass_back(self, node: Node, wanted: list[int], known: Gradients, into: Gradients) -> None:
        def send(x: Tensor, g: Array) -> None:
            into[x.key] = into[x.key] + g if x.key in into else g

        if arrived := {i: known[key] for i, key in enumerate(_keys(node)) if key in known}:
            apply_rules(self.plain(node), arrived, wanted, send)


def _replay(scan: Node) -> list[Node]:
    """The nodes of the plain loop. It starts from the recorded arrays, and leads to the inputs."""
    inputs = [
        wrap(value, value.dtype.kind == "f", Node(ops.identity, [x], [value], {}, value))
        if isinstance(x, Tensor)
        else x
        for x, value in zip(scan.inputs, scan.values)
    ]
    with switched("grad", True), switched("anomaly", False), np.errstate(all="ignore"):
        results = unroll(scan.settings["step"], scan.settings["course"], inputs)
    return history(results, since=scan.serial + 1)


def _keys(node: Node) -> list[Hashable]:
    return [(node, i) for i in range(len(node.result) if type(node.result) is tuple else 1)]
