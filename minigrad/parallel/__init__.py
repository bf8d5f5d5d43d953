"""Data-parallel training under `mpiexec`. In a lone process, all of it does nothing."""

from minigrad.parallel.batches import average_gradients, random_rows, share, synchronize
from minigrad.parallel.job import broadcast, fail, gather, rank, size

__all__ = [
    "average_gradients",
    "broadcast",
    "fail",
    "gather",
    "random_rows",
    "rank",
    "share",
    "size",
    "synchronize",
]
