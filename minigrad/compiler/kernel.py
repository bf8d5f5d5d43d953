"""A one-row step as native code: its loops, what they cost, and the call that runs one."""

import math

from minigrad.compiler import workspace
from minigrad.compiler.directions import Backward, Directions
from minigrad.compiler.memory import Product
from minigrad.compiler.native import crew
from minigrad.compiler.native.loop import Loop
from minigrad.compiler.native.target import Vectors
from minigrad.compiler.passes.fuse import Map, Stages
from minigrad.compiler.passes.products import merge_products
from minigrad.compiler.passes.rows import Role
from minigrad.compiler.passes.slices import split_slices
from minigrad.compiler.schedule import Cost, Schedule
from minigrad.tensors import Array
from minigrad.tracing.program import Program


class Kernel:
    """The forward loop is written at once, and a backward loop when it is first needed."""

    def __init__(
        self, step: Program, roles: tuple[Role, ...], wanted: tuple[bool, ...], vectors: Vectors
    ) -> None:
        step, matrices = merge_products(split_slices(step), roles, vectors.dtype)
        self.directions = Directions(step, roles, matrices, wanted, vectors)
        self.states, self.saved_frame = self.directions.states, self.directions.saved_frame
        self.target = vectors.target
        self.weights = sorted({block.source for matrix in matrices for block in matrix.blocks})
        self.forward = self.directions.forward()
        self.cost = _cost(self.forward.stages, vectors)
        self._backward: dict[tuple[bool, ...], Backward] = {}

    def backward(self, flags: tuple[bool, ...]) -> Backward:
        """The loop that starts from gradients of the flagged outputs. The others send nothing back,
        not even 0 · NaN, unless they are states that a later step's gradient reaches."""
        if flags not in self._backward:
            given = tuple(i for i, flag in enumerate(flags) if flag)
            states = {i for i in self.directions.pullback(given).reached if i < self.states}
            if states.issubset(given):
                self._backward[flags] = self.directions.backward(given)
            else:
                wider = tuple(flag or i in states for i, flag in enumerate(flags))
                self._backward[flags] = self.backward(wider)
        return self._backward[flags]

    def run(self, loop: Loop, schedule: Schedule, saved: Array, arrays: list[Array]) -> None:
        """Make the native call. The caller has checked each array's shape, dtype and strides."""
        sizes, layout, call = schedule.sizes, loop.layout, loop.call
        if sizes.threads > 1:
            crew.wake(self.target, sizes.threads)
        each = layout.scratch(sizes.rows, sizes.chunk_rows)[2]
        scratch = workspace.take(sizes.parts * each * layout.itemsize + layout.packed_in_scratch)
        if layout.packed_in_scratch:
            call((*schedule.tables, scratch, scratch, saved, *arrays), True)
        else:
            weights = [*map(arrays.__getitem__, self.weights)]
            key = (layout, *map(id, weights))
            kept = workspace.packed(key)
            packed = workspace.take(layout.packed_size * layout.itemsize) if kept is None else kept
            call((*schedule.tables, packed, scratch, saved, *arrays), kept is None)
            if kept is None:
                workspace.keep_packed(key, packed, weights)
        workspace.give_back(scratch)


def _cost(stages: Stages, vectors: Vectors) -> Cost:
    work = 0
    for each in stages.before + stages.step + stages.after:
        if isinstance(each, Map):  # an element takes about as long as four multiply-adds
            size = max(math.prod(each.assignments[0].target.shape), vectors.lanes)
            work += 4 * size * len(each.assignments)
        else:
            work += each.sources[0].shape[0] * math.prod(each.matrix.shape)
    weights = sum(math.prod(w.matrix.shape) for w in stages.step if isinstance(w, Product))
    return Cost(max(work, 1), weights * vectors.dtype.itemsize)
