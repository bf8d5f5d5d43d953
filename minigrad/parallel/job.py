"""The processes, or *ranks*, that a launcher started: how they meet, exchange values and stop.

Every exchange begins with `gather`, which is also a roll call: a rank that is on its way out
answers it with a farewell, so that the others stop and do not wait for ever.
"""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from minigrad.parallel.cores import share_cores
from minigrad.tensors import Array

T = TypeVar("T")

GRACE = 10.0  # seconds that the others have to save and stop, once a rank has failed


def _launched() -> int | None:
    """How many ranks the launcher started, or None if it is plain PMIx, which does not say."""
    if os.environ.get("MINIGRAD_PARALLEL") == "0":
        return 1
    count = os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE")  # MPICH, Open MPI
    if not count:
        count = os.environ.get("SLURM_STEP_NUM_TASKS") if "PMIX_RANK" in os.environ else "1"
    return int(count) if count else None


_LAUNCHED = _launched()


@dataclass
class _Place:
    """This process in the job."""

    rank: int = 0
    size: int = 1
    world: Any = None


@dataclass
class _Farewell:
    message: str


_here = _Place()


def rank() -> int:
    """This process's number, from 0."""
    return _join().rank


def size() -> int:
    """How many ranks there are."""
    return _join().size


def gather(value: T) -> list[T]:
    """Each rank's value, in order of rank. Every rank calls it, and gets the same list."""
    answers: list[T] = [value] if size() == 1 else _here.world.allgather(value)
    for other, answer in enumerate(answers):
        if isinstance(answer, _Farewell):
            raise ConnectionAbortedError(f"rank {other} has stopped, and the rest cannot go on")
    return answers


def broadcast(value: T) -> T:
    """Rank 0's value. Every rank calls it."""
    return gather([value] if rank() == 0 else [])[0][0]


def summed(mine: Array) -> Array:
    """The sum of the ranks' arrays. It is no roll call, so it must follow a `gather`."""
    total = np.empty_like(mine)
    _here.world.Allreduce(mine, total)
    return total


def fail(message: str = "") -> None:
    """Leave the job, and see that it ends. Of ranks with the same message, one prints it."""

    def give_up() -> None:
        print(message, file=sys.stderr, flush=True)
        os._exit(1)  # at which the launcher kills the others

    deadline = threading.Timer(GRACE, give_up)
    deadline.start()
    said_already = _Farewell(message) in _leave(message)[: _here.rank]
    deadline.cancel()
    if message and not said_already:
        print(message, file=sys.stderr)


def _leave(message: str = "") -> list[_Farewell]:
    """Answer each roll call with a farewell, until all the ranks do."""
    world, _here.world = _here.world, None
    while world is not None and not sys.modules["mpi4py.MPI"].Is_finalized():
        answers: list[_Farewell] = world.allgather(_Farewell(message))
        if all(isinstance(answer, _Farewell) for answer in answers):
            return answers
    return []


@functools.cache
def _join() -> _Place:
    """Meet the other ranks, if a launcher has started any."""
    if _LAUNCHED == 1:
        return _here
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"training under mpiexec needs an MPI library and mpi4py ({error}): pip install mpi4py "
            "threadpoolctl. For each process to train on its own, set MINIGRAD_PARALLEL=0"
        ) from error
    world = MPI.COMM_WORLD.Dup()  # so that a user's own messages never meet ours
    if _LAUNCHED not in (None, world.size):
        raise ImportError(
            f"mpiexec started {_LAUNCHED} ranks, but mpi4py sees {world.size}; "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    _here.rank, _here.size, _here.world = world.rank, world.size, world
    share_cores(world.Split_type(MPI.COMM_TYPE_SHARED))
    atexit.register(_leave)
    return _here


def _report_and_fail(report: Callable[..., Any], *error: Any) -> None:
    report(*error)
    if hasattr(sys, "ps1") or sys.flags.inspect:  # at a prompt, the process lives on
        return
    if not _join.cache_info().currsize:  # until the ranks have met, MPICH notices only a signal
        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)
    fail()


if _LAUNCHED != 1:
    sys.excepthook = functools.partial(_report_and_fail, sys.excepthook)
