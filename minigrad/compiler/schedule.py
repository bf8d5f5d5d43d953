"""Shares out the rows among threads, and lists the work of each in the order that it is done.

A position is one row at one step. With lengths [3, 1, 2] and one thread, the positions are

    position     0  1  2      3  4  5      6  7      8
    row          0  2  1      0  2  1      0  2      0
    time         (start)      0  0  0      1  1      2

Rows are sorted by length, so those that have ended drop off the end, and padding costs nothing.
"""

import functools
import os
from typing import Any, NamedTuple

import numpy as np

MOST_THREADS = 64
from minigrad.tensors import Array

CHUNK_ROWS = 128  # weight gradients are one product for about this many positions
WORTH_THREADS = 2_500_000  # multiply-adds for each thread
WORTH_COLUMNS = 180_000  # and in each step, since those threads meet at every product
CACHE_BYTES = 800_000  # of weights that a core can keep close

_chosen_threads: int | None = None


def set_num_threads(count: int) -> None:
    """Use up to this many threads in compiled code.

    The default is the cores that the process may run on, or `OMP_NUM_THREADS` if that is fewer.
    """
    global _chosen_threads
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"the number of threads must be a whole number from 1 up, not {count!r}")
    _chosen_threads = min(int(count), MOST_THREADS)


def get_num_threads() -> int:
    """How many threads compiled code may use."""
    if _chosen_threads is not None:
        return _chosen_threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores or 1, (asked.isdecimal() and int(asked)) or MOST_THREADS, MOST_THREADS)
