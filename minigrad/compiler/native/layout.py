"""Lays out a loop's workspace.

The buffers of one place stand side by side in a frame, and there is one frame for each row at each
step that the place covers. A thread's scratch is its step frames, its chunk frames, and its sums of
the weights' gradients.
"""

from collections.abc import Iterable
from typing import Any

from minigrad.compiler.matrices import Matrix, round_up
from minigrad.compiler.memory import Buffer, Outer, Place, Product
from minigrad.compiler.native.target import Vectors
from minigrad.compiler.passes.fuse import Map, Stages, touched

WORTH_KEEPING = 1 << 15  # bytes


def frame(buffers: Iterable[Buffer], vectors: Vectors) -> int:
    """Give each buffer its offset, and return the frame's size.

    That is an odd number of cache lines, so that frames do not compete for the same cache sets.
    """
    size = 0
    for buffer in buffers:
        buffer.at = size
        size += round_up(buffer.size, vectors.line)
    return (size // vectors.line | 1) * vectors.line if size else 0


class Layout:
    def __init__(self, stages: Stages, vectors: Vectors, saved_frame: int) -> None:
        work = [each for stage in stages for each in stage]
        views = (v for w in work for v in (w.in_memory() if isinstance(w, Map) else touched(w)))
        buffers = list(dict.fromkeys(view.buffer for view in views))
        self.vectors, self.line, self.saved_frame = vectors, vectors.line, saved_frame
        each_step = [buffer for buffer in buffers if buffer.place in (Place.STEP, Place.CARRY)]
        each_chunk = [buffer for buffer in buffers if buffer.place is Place.CHUNK]
        self.step_frame, self.chunk_frame = frame(each_step, vectors), frame(each_chunk, vectors)

        multiplied = [each.matrix for each in work if isinstance(each, Product)]
        summed = [each.matrix for each in work if isinstance(each, Outer)]
        self.packed, self.packed_size = self._in_a_row(multiplied)
        self.sums, self.sums_size = self._in_a_row(summed)
        self.itemsize = vectors.dtype.itemsize
        # Small weights are packed again faster than they are looked up. Their bytes, or else 0:
        packed_bytes = (self.packed_size + vectors.line) * self.itemsize
        self.packed_in_scratch = packed_bytes if packed_bytes < WORTH_KEEPING else 0

    def _in_a_row(self, matrices: Iterable[Matrix]) -> tuple[dict[Matrix, int], int]:
        offsets, size = {}, 0
        for matrix in matrices:
            offsets[matrix] = size
            size += round_up(matrix.packed_size(self.vectors.lanes), self.vectors.line)
        return offsets, size

    def scratch(self, rows: Any, chunk_rows: Any) -> tuple[Any, Any, Any]:
        """Where a thread's chunk frames and sums start, and where its scratch ends.

        Python asks with numbers, to allocate it, and native code with its own values.
        """
        chunk = rows * self.step_frame
        # A product reads whole vectors, perhaps a little past the last frame.
        sums = chunk + chunk_rows * self.chunk_frame + self.line
        return chunk, sums, sums + self.sums_size
