"""Sharing a batch among the ranks, and putting its gradient together again.

Each rank has the whole model and a share of each batch. If rank r has the mean
loss L_r over n_r targets, the batch's loss is Σ n_r L_r / Σ n_r, and so is its gradient.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.optim.parameters import distinct
from minigrad.parallel.job import broadcast, gather, rank, size, summed
from minigrad.random import uniform
from minigrad.tensors import Shape, Tensor, Value, Watched


@dataclass
class _Share(Watched):
    """This rank's `rows` of a batch."""

    rows: range | None = None
    batch_size: int = 0


_last = _Share()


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
    _last.rows, _last.batch_size = range(start, stop), batch_size
    return slice(start, stop)


def average_gradients(parameters: Iterable[Tensor], count: float | None = None) -> None:
    """Turn each `.grad`, of this rank's mean loss, into that of the whole batch's mean loss.

    `count` is how many terms this rank's mean has. By default it is the rows in its `share`.
    """
    if count is None:
        count = 1 if _last.rows is None else len(_last.rows)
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
    total = summed(mine)
    for p, start, stop in zip(leaves, ends, ends[1:]):
        p.grad = total[start:stop].reshape(p.shape)


def random_rows(shape: Shape) -> Value:
    """Uniform numbers for (..., rows, features): this rank's part of what one process draws."""
    if size() == 1:
        return uniform(shape)
    rows = _last.rows
    if rows is None or shape[-2:-1] != (len(rows),):
        return uniform((*shape, size()))[..., rank()]
    return uniform((*shape[:-2], _last.batch_size, shape[-1]))[..., rows.start : rows.stop, :]
