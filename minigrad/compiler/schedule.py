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

from minigrad.compiler.native.crew import MOST_THREADS
from minigrad.loops.plain import Course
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


def threads_for(work: int) -> int:
    """How many threads that many multiply-adds are worth."""
    return min(get_num_threads(), work // WORTH_THREADS) if work >= 2 * WORTH_THREADS else 1


class Cost(NamedTuple):
    """Of one row at one step: its multiply-adds or their like, and the weights that it reads."""

    work: int
    weight_bytes: int


class Sizes(NamedTuple):
    """Numbers in Python, and values in native code. Only one of `parts` and `team` exceeds 1."""

    threads: Any
    parts: Any  # threads that each take some rows
    team: Any  # threads that each take some columns of every large product
    rows: Any  # the most that a part has
    chunk_steps: Any
    chunk_rows: Any
    table_width: Any


class Schedule(NamedTuple):
    """`tables` are the sizes; each part's number of steps, first position, and the position at
    which each step starts; and for each position, its entry in a sequence, and its row."""

    sizes: Sizes
    positions: int
    tables: tuple[Array, Array, Array, Array]


def schedule(course: Course, batch: int, cost: Cost) -> Schedule:
    _, _, steps, reverse, lengths = course
    threads = threads_for(cost.work * (steps * batch if lengths is None else int(lengths.sum())))
    if threads == 1 and cost.weight_bytes > CACHE_BYTES:  # even one step gains from more caches
        threads = min(get_num_threads(), 2 * cost.weight_bytes // CACHE_BYTES)
    if lengths is not None:
        return _schedule(lengths, reverse, threads, cost)
    make = _remembered if steps * batch <= 1 << 16 else _even
    return make(steps, batch, reverse, threads, cost)


def _even(steps: int, batch: int, reverse: bool, threads: int, cost: Cost) -> Schedule:
    return _schedule(np.full(batch, steps), reverse, threads, cost)


_remembered = functools.lru_cache(maxsize=32)(_even)


def _schedule(lengths: Array, reverse: bool, threads: int, cost: Cost) -> Schedule:
    batch, steps, busy = len(lengths), int(lengths.max()), int(np.count_nonzero(lengths))
    # With few rows the time goes on reading weights, so if those are large, they are shared out.
    by_columns = busy <= 2 * threads and cost.work >= WORTH_COLUMNS
    by_columns &= busy == 1 or cost.weight_bytes > CACHE_BYTES
    parts = 1 if by_columns else max(1, min(threads, busy))
    order = np.argsort(-lengths, kind="stable")
    if lengths[order[-1]] == steps:
        shares = [order[batch * i // parts : batch * (i + 1) // parts] for i in range(parts)]
    else:
        shares = [order[i::parts] for i in range(parts)]

    turns = np.arange(steps)[:, None]
    starts = np.empty((parts, steps + 3), np.int64)
    entries, positions = [], 0
    for table, rows in zip(starts, shares):
        own = lengths[rows]
        live = turns < own
        times = own - 1 - turns if reverse else turns
        entries += [rows, (times * batch + rows)[live]]
        table[:3] = own[0], positions, positions + len(rows)
        table[3:] = table[2] + live.sum(axis=1).cumsum()
        positions = int(table[-1])

    most = max(map(len, shares))
    chunk_steps = min(steps, max(1, CHUNK_ROWS // most))
    team = threads if by_columns else 1
    sizes = Sizes(max(parts, team), parts, team, most, chunk_steps, chunk_steps * most, steps + 3)
    entry = np.concatenate(entries, dtype=np.int64)
    return Schedule(sizes, positions, (np.array(sizes, np.int64), starts, entry, entry % batch))
