"""Backward passes that only look: they keep every gradient and ignore hooks and `requires_grad`."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable

import numpy as np

from minigrad.backward import Totals, apply_rules, chain_rule
from minigrad.graph import Node
from minigrad.loops.opening import keys_of
from minigrad.modes import switched
from minigrad.tensors import Array, Tensor

Gradients = dict[Hashable, Array]  # by `Tensor.key`
Route = list[tuple[Node, list[int]]]  # nodes, oldest first, and which of their inputs matter
Seeds = list[tuple[Tensor, Array]]


def route_from(sources: Iterable[Tensor], nodes: Iterable[Node]) -> tuple[Route, set[Hashable]]:
    """The way from `sources` through `nodes`, and the key of each value along it."""
    route, reached = [], {x.key for x in sources}
    for node in nodes:
        if positions := _among(node, reached):
            route.append((node, positions))
            reached.update(keys_of(node))
    return route, reached


@switched("anomaly", False)
@np.errstate(all="ignore")
def sweep(route: Route, seeds: Seeds) -> Gradients:
    """The gradient of each value on the route."""
    found: Gradients = {}
    totals = Totals(seeds)
    chain_rule(reversed(route), totals, lambda node, i, g: found.setdefault((node, i), g))
    for maker, arrived in totals.items():
        found |= {(maker, i) if type(maker) is Node else maker: g for i, g in arrived.items()}
    return found


@switched("anomaly", False)
@np.errstate(all="ignore")
def shares(nodes: Iterable[Node], keys: Container[Hashable], gradients: Gradients) -> Seeds:
    """What these nodes alone send back to those of their inputs that are among `keys`."""
    sent = []
    for node in nodes:
        arrived = {i: gradients[key] for i, key in enumerate(keys_of(node)) if key in gradients}
        if arrived and (positions := _among(node, keys)):
            sent += apply_rules(node, arrived, positions)
    return sent


def gradient_of(x: Tensor, gradients: Gradients) -> Array:
    return gradients[x.key] if x.key in gradients else np.zeros(x.shape, x.dtype)


def _among(node: Node, keys: Container[Hashable]) -> list[int]:
    given = enumerate(node.inputs)
    return [i for i, x in given if isinstance(x, Tensor) and x.dtype.kind == "f" and x.key in keys]
