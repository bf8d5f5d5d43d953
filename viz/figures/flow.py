"""The backward flow: the gradient of each value on show, and the weight of line that shows it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from minigrad.tensors import Array, Tensor
from minigrad.viz.figures.compiled import CompiledLoop
from minigrad.viz.figures.labels import size_of
from minigrad.viz.figures.parts import Sample
from minigrad.walk import walk


class Flow:
    """∂L/∂value, where L is the sum of the outputs. No `.grad` is touched."""

    def __init__(
        self, outputs: Sequence[Tensor], samples: Sequence[Sample], loops: Iterable[object] = ()
    ) -> None:
        replayed = [loop for loop in loops if isinstance(loop, CompiledLoop)]
        targets = [s.tensor for s in samples if getattr(s.tensor, "requires_grad", False)]
        self._found: dict[Hashable, Array] = {}
        results = [y for loop in replayed for y in loop.node.outputs() if y.requires_grad]
        seeds = [(y, np.ones(y.shape, y.dtype)) for y in outputs if y.requires_grad]
        self._walk(seeds, targets + results)
        for loop in replayed:
            self._walk(loop.seeds(self._found), targets)

        sizes = [size_of(g) for g in map(self.of, samples) if g is not None]
        powers = [math.log10(size) for size in sizes if 0 < size < math.inf]
        self._highest = max(powers, default=0)
        self._span = max(self._highest - min(powers, default=0), 1.5)

    @np.errstate(all="ignore")
    def _walk(self, seeds: list[tuple[Tensor, Array]], targets: list[Tensor]) -> None:
        self._found |= {x.key: g for x, g in walk(seeds, targets, as_recorded=True).items()}

    def of(self, sample: Sample) -> Array | None:
        gradient = self._found.get(getattr(sample.tensor, "key", None))
        return None if gradient is None else np.asarray(gradient)[sample.pick]

    def weight(self, size: float) -> float:
        """From 0 for the smallest gradient on show to 1 for the largest, on a log scale."""
        if not 0 < size < math.inf:
            return float(size != 0)
        return 1 - (self._highest - math.log10(size)) / self._span
