"""Data-parallel training under `mpiexec`. In a lone process, all of it does nothing.

Each process is a *rank*, with the whole model and a share of each batch. If rank r has the mean
loss L_r over n_r targets, the batch's loss is Σ n_r L_r / Σ n_r, and so is its gradient.

Every exchange begins with `gather`, which is also a roll call: a rank that is on its way out
answers it with a farewell, so that the others stop and do not wait for ever.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from minigrad.compiler import get_num_threads, set_num_threads
from minigrad.optim.parameters import distinct
from minigrad.seeding import generator
from minigrad.tensors import Array, Shape, Tensor

T = TypeVar("T")

GRACE = 10.0  # seconds that the others have to save and stop, once a rank has failed

# What the launcher says. MPICH's and Open MPI's give the number of ranks, and plain PMIx does not.
_LAUNCHED = int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 0)
_IN_A_JOB = _LAUNCHED > 1 or (not _LAUNCHED and "PMIX_RANK" in os.environ)


@dataclass
class _Place:
    """This process in the job, and its `rows` of the last batch that was shared out."""

    rank: int = 0
    size: int = 1
    world: Any = None
    rows: range | None = None
    batch_size: int = 0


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


def synchronize(model: Any) -> None:
    """Give a module, or an optimizer, the `state_dict` that it has on rank 0."""
    if size() > 1:
        model.load_state_dict(broadcast(model.state_dict()))


def share(batch_size: int) -> slice:
    """This rank's rows of a batch. Gradients and dropout go by the share that was last taken.

    >>> share(32)
    slice(0, 32, None)
    """
    start, stop = batch_size * rank() // size(), batch_size * (rank() + 1) // size()
    _here.rows, _here.batch_size = range(start, stop), batch_size
    return slice(start, stop)


def average_gradients(parameters: Iterable[Tensor], count: float | None = None) -> None:
    """Turn each `.grad`, of this rank's mean loss, into that of the whole batch's mean loss.

    `count` is how many terms this rank's mean has. By default it is the rows in its `share`.
    """
    if count is None:
        count = 1 if _here.rows is None else len(_here.rows)
    if not 0 <= count < np.inf:
        raise ValueError(f"count is the number of terms in this rank's loss, not {count!r}")
    if size() == 1:
        return
    leaves = distinct(parameters)
    counts, shapes, reached = zip(
        *gather((count, [p.shape for p in leaves], [p.grad is not None for p in leaves]))
    )
    if len(set(map(tuple, shapes))) > 1:
        raise ValueError("the ranks' parameters differ in shape; build the same model on each")
    # A parameter that no rank's loss reached keeps None, so that the optimizer passes over it.
    leaves = [p for p, used in zip(leaves, np.any(reached, axis=0)) if used]
    ends = np.cumsum([0, *(p.size for p in leaves)])
    mine = np.zeros(ends[-1], np.result_type(np.float32, *(p.dtype for p in leaves)))
    for p, start, stop in zip(leaves, ends, ends[1:]):
        if count and p.grad is not None:
            np.multiply(p.grad.ravel(), float(count / sum(counts)), out=mine[start:stop])
    total = np.empty_like(mine)
    _here.world.Allreduce(mine, total)
    for p, start, stop in zip(leaves, ends, ends[1:]):
        p.grad = total[start:stop].reshape(p.shape)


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


def random_rows(shape: Shape) -> Array:
    """Uniform numbers for (..., rows, features): this rank's part of what one process draws."""
    # A stream of its own, because a rank whose sequences are shorter takes fewer numbers.
    seed, rows = int(generator().integers(2**62)), _here.rows
    if rows is None or shape[-2:-1] != (len(rows),) or _here.size == 1:
        return np.random.default_rng([seed, _here.rank]).random(shape, np.float32)
    whole = (*shape[:-2], _here.batch_size, shape[-1])
    numbers = np.random.default_rng([seed, 0]).random(whole, np.float32)
    return numbers[..., rows.start : rows.stop, :]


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
    if not _IN_A_JOB:
        return _here
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "training under mpiexec needs mpi4py and an MPI library: pip install 'minigrad[mpi]' "
            f"({error})"
        ) from error
    world = MPI.COMM_WORLD.Dup()  # so that a user's own messages never meet ours
    if _LAUNCHED not in (0, world.size):
        raise ImportError(
            f"mpiexec started {_LAUNCHED} ranks, but mpi4py sees {world.size}; "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    _here.rank, _here.size, _here.world = world.rank, world.size, world
    _share_cores(world.Split_type(MPI.COMM_TYPE_SHARED))
    atexit.register(_leave)
    return _here


def _share_cores(machine: Any) -> None:
    """A core that n ranks may run on counts as 1/n for each, whether they are bound or not."""
    bound = hasattr(os, "sched_getaffinity")
    mine = os.sched_getaffinity(0) if bound else set(range(os.cpu_count() or 1))
    everyones = machine.allgather(mine)
    fair = sum(Fraction(1, sum(core in cores for cores in everyones)) for core in mine)
    set_num_threads(min(get_num_threads(), max(1, int(fair))))
    with contextlib.suppress(ImportError):  # NumPy's BLAS has threads of its own
        from threadpoolctl import threadpool_limits

        threadpool_limits(get_num_threads())


def _report_and_fail(report: Callable[..., Any], *error: Any) -> None:
    report(*error)
    if _here.size == 1:  # the ranks have not met, and until then MPICH notices only a signal
        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)
    fail()


if _IN_A_JOB:
    sys.excepthook = functools.partial(_report_and_fail, sys.excepthook)
