"""How many threads there may be, and how a scan's work is shared among them."""

import functools
import os
from collections.abc import Callable

import numpy as np

from minigrad.compiler.llvm.row_loop import Sizes, scratch_of
from minigrad.compiler.llvm.step import StepCode
from minigrad.compiler.llvm.thread_pool import MOST_THREADS
from minigrad.compiler.statements import Place
from minigrad.tensors import Changes
from minigrad.tracing.program import ScanSpec

CHUNK_POSITIONS = 128  # weight gradients are one product for about this many
CHUNK_BYTES = 1 << 20  # unless what they keep is larger than this
WORTH_THREADS = 1_500_000  # multiply-adds for each thread
WORTH_COLUMNS = 180_000  # and in each step, since those threads meet at every product
CACHE_BYTES = 800_000  # of weights that a core can keep close

_chosen_threads: int | None = None


def set_num_threads(count: int) -> None:
    """Use up to this many threads in compiled code.

    The default is the physical cores that the process may run on, within any quota of its
    container's, or `OMP_NUM_THREADS` if that is fewer.
    """
    global _chosen_threads
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"the number of threads must be a whole number from 1 up, not {count!r}")
    _chosen_threads = min(int(count), MOST_THREADS)
    Changes.attributes += 1


def get_num_threads() -> int:
    """How many threads compiled code may use."""
    if _chosen_threads is not None:
        return _chosen_threads
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else MOST_THREADS
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(_cores(allowed), (asked.isdecimal() and int(asked)) or MOST_THREADS, MOST_THREADS)


@functools.cache
def _cores(allowed: int) -> int:
    from loky import cpu_count

    return min(allowed, int(cpu_count(only_physical_cores=True)))


def share_out(
    code: StepCode, scan: ScanSpec, steps: int, batch: int, threads_for: Callable[[int], int]
) -> Sizes:
    # Even one step of large weights gains from more caches.
    for_caches = 2 * code.weight_bytes // CACHE_BYTES * WORTH_THREADS
    threads = threads_for(max(code.work * steps * batch, for_caches))
    # With few rows the time goes on reading weights, so if those are large, they are shared out.
    by_columns = batch <= 2 * threads and code.work >= WORTH_COLUMNS
    by_columns &= batch == 1 or code.weight_bytes > CACHE_BYTES
    parts, team = (1, threads) if by_columns else (min(threads, batch), 1)
    rows = -(-batch // parts)
    fitting = min(CHUNK_POSITIONS, CHUNK_BYTES // (code.frames[Place.CHUNK] + 1))
    chunk = rows * min(steps, max(1, fitting // rows))
    flags = scan.reverse, scan.derivative
    return Sizes(
        steps,
        batch,
        *flags,
        code.work,
        parts,
        team,
        chunk,
        *scratch_of(code, steps, batch, rows, chunk),
    )
