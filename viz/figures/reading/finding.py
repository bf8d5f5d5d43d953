"""Finds the loops in a graph, and groups them into panels."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from minigrad.graph import Node, history
from minigrad.loops.compiled import compiled
from minigrad.tensors import Tensor
from minigrad.tracing.plain_loop import looped
from minigrad.viz.figures.parts import Panel, Untileable
from minigrad.viz.figures.reading.compiled import CompiledLoop
from minigrad.viz.figures.reading.dealing import next_loop, plain_loop
from minigrad.viz.figures.reading.reader import Loop, Reader
from minigrad.viz.figures.reading.repeated import views_of_weights

MOST_LOOPS, MOST_PANELS = 16, 4
MOST_NODES = 60_000  # a larger graph is not searched for steps


def find_loops(nodes: Sequence[Node], gradients: bool) -> list[Loop]:
    """The loops among `nodes`, oldest first."""
    if len(nodes) > MOST_NODES:
        return []
    scans = [node for node in nodes if node.op in (compiled, looped)]
    if len(scans) > MOST_LOOPS:
        raise Untileable(f"it has more than {MOST_LOOPS} loops")
    origins = views_of_weights(nodes)
    loops: list[Loop] = [
        CompiledLoop(n, gradients) if n.op is compiled else plain_loop(n, nodes, origins)
        for n in scans
    ]
    while len(loops) < MOST_LOOPS:
        taken = {*scans, *(node for loop in loops for node in loop.nodes)}
        try:
            loop = next_loop([node for node in nodes if node not in taken], origins)
        except Untileable:
            if not loops:
                raise
            break
        if loop is None:
            break
        loops.append(loop)
    return sorted(loops, key=lambda loop: loop.nodes[0].serial)


def read_panels(outputs: list[Tensor], loops: list[Loop], most_steps: int) -> list[Panel]:
    """The panels, oldest first.

    A loop that feeds another by any other way than step for step, as an encoder does a decoder,
    gets a panel of its own.
    """
    panels: list[Panel] = []
    links: dict[Hashable, str] = {}
    while outputs:
        nodes = history(outputs)
        behind = set(nodes)
        loops = [loop for loop in loops if loop.nodes[0] in behind]
        if not loops or len(panels) == MOST_PANELS:
            raise Untileable("its loops do not fit in one picture")
        _, alike = next(itertools.groupby(loops[::-1], lambda loop: loop.steps))
        for count in range(len([*alike]), 0, -1):
            reader = Reader(loops[-count:], loops[:-count], most_steps, dict(links))
            if reader.read(nodes, outputs):
                break
        else:
            raise Untileable("its loop feeds itself by another way than its states")
        panels.insert(0, reader.panel)
        outputs, loops, links = reader.linked, loops[:-count], reader.links
    return panels
