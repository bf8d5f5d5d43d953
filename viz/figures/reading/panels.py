"""Groups the loops of a graph into panels."""

from __future__ import annotations

import itertools
from collections.abc import Hashable

from minigrad.graph import history
from minigrad.loops.loop import Irregular, Loop
from minigrad.tensors import Tensor
from minigrad.viz.figures.parts import Panel
from minigrad.viz.figures.reading.reader import Reader

MOST_LOOPS, MOST_PANELS = 16, 4


def read_panels(outputs: list[Tensor], loops: list[Loop], most_steps: int) -> list[Panel]:
    """The panels, oldest first.

    A loop that feeds another by any other way than step for step, as an encoder does a decoder,
    gets a panel of its own.
    """
    for loop in reversed(loops):
        _ = loop.scan  # the outermost is the first to say that it is irregular
    if len(loops) > MOST_LOOPS:
        raise Irregular(f"it has more than {MOST_LOOPS} loops")
    panels: list[Panel] = []
    links: dict[Hashable, str] = {}
    while outputs:
        nodes = history(outputs)
        behind = set(nodes)
        loops = [loop for loop in loops if loop.nodes[-1] in behind]
        if not loops or len(panels) == MOST_PANELS:
            raise Irregular("its loops do not fit in one picture")
        _, alike = next(itertools.groupby(loops[::-1], lambda loop: loop.steps))
        for count in range(len([*alike]), 0, -1):
            reader = Reader(loops[-count:], loops[:-count], most_steps, dict(links))
            if reader.read(nodes, outputs):
                break
        else:
            raise Irregular("its loop feeds itself by another way than its states")
        panels.insert(0, reader.panel)
        outputs, loops, links = reader.linked, loops[:-count], reader.links
    return panels
