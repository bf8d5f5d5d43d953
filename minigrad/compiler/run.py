"""Runs a recorded step by replaying it, behind the interface of a compiled loop."""

from minigrad.modes import switched
from minigrad.tensors import Tensor
from minigrad.walk import walk


class Run:
    def __init__(self, program, course, wanted):
        self.program, self.course, self.wanted = program, course, wanted

    def _unroll(self, values, grad):
        from minigrad.loops.compiled import unroll

        own = [Tensor(x, w) if hasattr(x, "shape") else x for x, w in zip(values, self.wanted)]
        with switched("grad", grad):
            return own, unroll(self.program, self.course, own)

    def forward(self, values):
        return tuple(y.value for y in self._unroll(values, False)[1])

    def backward(self, values, gs):
        own, ys = self._unroll(values, True)
        found = walk([(y, g) for y, g in zip(ys, gs) if g is not None and y.requires_grad])
        return [found.get(x) if w else None for x, w in zip(own, self.wanted)]
