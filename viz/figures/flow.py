"""The backward flow: the gradient of each value on show, and the weight of line that shows it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minigrad.graph import Node, history
from minigrad.loops.sweeps import Gradients, PlainGraph
from minigrad.loops.timelines import norms
from minigrad.tensors import Array, Tensor
from minigrad.viz.figures.parts import Sample, needs_gradient


class _DrawnGraph(PlainGraph):
    """A graph in which only the given scans are opened, and only wanted gradients flow."""

    def __init__(self, replays: dict[Node, list[Node]]) -> None:
        self.replays = replays

    def plain(self, node: Node) -> Node:
        return self.replays[node][-1] if node in self.replays else node

    def inputs(self, node: Node) -> dict[int, Tensor]:
        node = self.plain(node)
        return {i: node.inputs[i] for i in node.needs_grad}


class Flow:
    """∂L/∂sample, where L is the sum of the outputs. No hook runs, and no `.grad` is touched."""

    def __init__(
        self, outputs: Sequence[Tensor], samples: Sequence[Sample], replays: dict[Node, list[Node]]
    ) -> None:
        self.is_of_sum = [y.size for y in outputs] != [1]
        seeds: Gradients = {}
        for y in filter(needs_gradient, outputs):
            seeds[y.key] = seeds.get(y.key, 0) + np.ones(y.shape, y.dtype)
        graph, sources = _DrawnGraph(replays), filter(needs_gradient, (s.tensor for s in samples))
        route, _ = graph.route(sources, history(outputs))
        self._found = graph.sweep(route, seeds)

        sizes = filter(None, map(self.size, samples))
        powers = [math.log10(size) for size in sizes if size < math.inf]
        self._highest = max(powers, default=0)
        self._span = max(self._highest - min(powers, default=0), 1.5)

    def of(self, sample: Sample) -> Array | None:
        gradient = self._found.get(getattr(sample.tensor, "key", None))
        return None if gradient is None else np.asarray(gradient)[sample.pick]

    def size(self, sample: Sample) -> float | None:
        gradient = self.of(sample)
        return None if gradient is None else float(norms(np.asarray(gradient)[None])[0])

    def weight(self, size: float) -> float:
        """From 0 for the smallest gradient on show to 1 for the largest, on a log scale."""
        if not 0 < size < math.inf:
            return float(size != 0)
        return 1 - (self._highest - math.log10(size)) / self._span
