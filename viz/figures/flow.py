"""The backward flow: the gradient of each value on show, and the weight of line that shows it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minigrad.graph import history
from minigrad.loops.sweeps import route_from, sweep
from minigrad.loops.timelines import norms
from minigrad.tensors import Array, Tensor
from minigrad.viz.figures.parts import Sample


def norm(x: Array) -> float:
    return float(norms(np.asarray(x)[None])[0])


class Flow:
    """∂L/∂sample, where L is the sum of the outputs. No hook runs, and no `.grad` is touched."""

    def __init__(
        self, outputs: Sequence[Tensor], samples: Sequence[Sample], weights: Sequence[Tensor] = ()
    ) -> None:
        self.is_of_sum = [y.size for y in outputs] != [1]
        seeds = [(y, np.ones(y.shape, y.dtype)) for y in outputs if y.requires_grad]
        sources = [x for x, _, _ in samples if isinstance(x, Tensor) and (x.node or x.tracked)]
        self.found = sweep(route_from([*sources, *weights], history(outputs))[0], seeds)

        sizes = filter(None, map(self.size, samples))
        powers = [math.log10(size) for size in sizes if size < math.inf]
        self._highest = max(powers, default=0)
        self._span = max(self._highest - min(powers, default=0), 1.5)

    def of(self, sample: Sample) -> Array | None:
        gradient = self.found.get(getattr(sample.tensor, "key", None))
        return None if gradient is None else np.asarray(gradient)[sample.pick]

    def size(self, sample: Sample) -> float | None:
        gradient = self.of(sample)
        return None if gradient is None else norm(gradient)

    def weight(self, size: float) -> float:
        """From 0 for the smallest gradient on show to 1 for the largest, on a log scale."""
        if not 0 < size < math.inf:
            return float(size != 0)
        return 1 - (self._highest - math.log10(size)) / self._span
