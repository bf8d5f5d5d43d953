"""The remedy for exploding gradients."""

import math
from collections.abc import Iterable

import numpy as np

from minigrad.optim.parameters import distinct
from minigrad.tensors import Array, Tensor


def clip_grad_norm(parameters: Tensor | Iterable[Tensor], max_norm: float) -> float:
    """Scale the gradients together, so that their norm is at most `max_norm`. Return what it was.

    A NaN or an infinity raises `FloatingPointError`, and nothing changes.

    >>> w = mg.tensor([0.0, 0.0], requires_grad=True)
    >>> (w * [3, 4]).sum().backward()
    >>> clip_grad_norm([w], 1.0), w.grad
    (5.0, array([0.6, 0.8]))
    """
    gradients = _gradients(parameters, max_norm)
    norm = math.hypot(*(_norm(p, g) for p, g in gradients))
    if norm > max_norm:
        for p, g in gradients:
            p.grad = g * np.float64(max_norm / norm)  # the factor may be too small for float32
    return norm


def clip_grad_value(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Hold each element of each gradient within ±`clip_value`."""
    gradients = _gradients(parameters, clip_value)
    for p, g in gradients:
        _check_finite(p, g)
    for p, g in gradients:
        p.grad = np.clip(g, -clip_value, clip_value)


def _gradients(parameters: Tensor | Iterable[Tensor], limit: float) -> list[tuple[Tensor, Array]]:
    if not limit >= 0:
        raise ValueError(f"the limit for clipping must be 0 or more, not {limit!r}")
    return [(p, p.grad) for p in distinct(parameters) if p.grad is not None]


@np.errstate(over="ignore", under="ignore")
def _norm(parameter: Tensor, g: Array) -> float:
    # Not np.linalg.norm: it wakes BLAS's threads, which then spin and slow the compiled loops.
    norm = math.sqrt(np.square(g).sum())
    if 1e-12 < norm < math.inf:
        return norm
    _check_finite(parameter, g)
    peak = float(np.abs(g).max(initial=0))  # the squares left the dtype's range, so scale first
    return peak * math.sqrt(np.square(g / peak, dtype=np.float64).sum()) if peak else 0.0


def _check_finite(parameter: Tensor, g: Array) -> None:
    if not np.isfinite(g).all():
        raise FloatingPointError(
            f"the gradient of {parameter.describe()} holds NaN or infinity, which clipping cannot "
            "mend; lower the learning rate, or find its source with mg.detect_anomaly()"
        )
