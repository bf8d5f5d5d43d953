"""Finds the loops in a graph: compiled, plain or written by hand."""

from __future__ import annotations

import bisect

from minigrad.graph import Node
from minigrad.loops.by_hand import followers, loops_by_hand
from minigrad.loops.loop import Irregular, Loop
from minigrad.loops.opening import Opened, serial_of
from minigrad.tracing.plain_loop import loop_end


def loops_in(graph: Opened, with_followers: bool = False) -> list[Loop]:
    """In the order in which they ended. Raises Irregular if all there is are steps that differ.

    A follower goes over the steps of a recurrence and is none itself, as `[W @ h for h in hs]`.
    """
    nodes = graph.nodes
    loops = [_ended_by(node, nodes, i) for i, node in enumerate(nodes) if node.op is loop_end]

    def rest() -> list[Node]:
        inside = {node for loop in loops for node in loop.nodes if node.op is not loop_end}
        return [node for node in nodes if node not in inside]

    try:
        loops += loops_by_hand(rest(), graph.outputs)
    except Irregular:
        if not loops:
            raise
    if loops and with_followers:
        loops += followers(rest(), graph.outputs, loops)
    return sorted(loops, key=lambda loop: loop.nodes[-1].serial)


def _ended_by(end: Node, nodes: list[Node], place: int) -> Loop:
    facts = end.settings
    count = len(facts["records"][0].state)
    return Loop(
        nodes[bisect.bisect_left(nodes, facts["since"], key=serial_of) : place + 1],
        facts["records"],
        facts["given"][:count],
        end.inputs[:count],
        [(xs, 0) for xs in facts["given"][count:]],
        facts["steps"],
        facts["reverse"],
        facts["lengths"],
    )
