"""Dividing a machine's cores among the ranks on it."""

from __future__ import annotations

import contextlib
import os
from fractions import Fraction
from typing import Any

from minigrad.compiler import get_num_threads, set_num_threads


def share_cores(machine: Any) -> None:
    """A core that n ranks may run on counts as 1/n for each, whether they are bound or not."""
    bound = hasattr(os, "sched_getaffinity")
    mine = os.sched_getaffinity(0) if bound else set(range(os.cpu_count() or 1))
    everyones = machine.allgather(mine)
    fair = sum(Fraction(1, sum(core in cores for cores in everyones)) for core in mine)
    set_num_threads(min(get_num_threads(), max(1, int(fair))))
    with contextlib.suppress(ImportError):  # NumPy's BLAS has threads of its own
        from threadpoolctl import threadpool_limits

        threadpool_limits(get_num_threads())
