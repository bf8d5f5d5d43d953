"""The remedy for exploding gradients."""

from collections.abc import Iterable

import numpy as np

from minigrad import ops
from minigrad.modes import Backend, mode
from minigrad.optim.parameters import distinct
from minigrad.tensors import Tensor, Value


def clip_grad_norm(parameters: Tensor | Iterable[Tensor], max_norm: float) -> float:
    """Scale the gradients together, so that their norm is at most `max_norm`. Return what it was.

    A NaN or an infinity raises `FloatingPointError`, and nothing changes.

    >>> w = mg.tensor([0.0, 0.0], requires_grad=True)
    >>> (w * [3, 4]).sum().backward()
    >>> clip_grad_norm([w], 1.0), w.grad
    (5.0, array([0.6, 0.8]))
    """
    gradients = _gradients(parameters, max_norm)
    norms = [_finite(p, Backend.run(_norm, g)) for p, g in gradients]
    norm = _norm(ops.stack(norms)) if norms else 0.0
    if mode.trace is not None or norm > max_norm:
        factor = ops.where(norm > max_norm, max_norm / ops.where(norm > 0, norm, 1), 1)
        for p, g in gradients:
            p.grad = Backend.run(_scaled, g, factor)
    return norm if isinstance(norm, Tensor) else float(norm)  # type: ignore[return-value]


def clip_grad_value(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Hold each element of each gradient within ±`clip_value`."""
    checked = [(p, _finite(p, g)) for p, g in _gradients(parameters, clip_value)]
    for p, g in checked:
        p.grad = ops.clip(g, -clip_value, clip_value)


def _gradients(parameters: Tensor | Iterable[Tensor], limit: float) -> list[tuple[Tensor, Value]]:
    if not limit >= 0:
        raise ValueError(f"the limit for clipping must be 0 or more, not {limit!r}")
    return [(p, g) for p in distinct(parameters) if (g := p.grad) is not None]


@np.errstate(all="ignore")
def _norm(g: Value) -> Value:
    """In float64, the squares of narrower floats stay in range. Its own are scaled first."""
    wide = ops.astype(g, float)
    unit: Value = 1.0
    if g.dtype.itemsize == 8 and g.size:
        unit = ops.maximum(ops.max(ops.abs(g)), np.finfo(float).tiny)
        wide = wide / unit
    return unit * ops.sqrt(ops.sum(wide * wide))


def _scaled(g: Value, factor: Value) -> Value:
    return ops.astype(ops.astype(g, float) * factor, g.dtype)  # the factor may be below float32's


def _finite(parameter: Tensor, x: Value) -> Value:
    name = parameter.describe().replace("{", "{{").replace("}", "}}")
    message = (
        f"the gradient of {name} holds NaN or infinity, which clipping cannot mend; lower the "
        "learning rate, or find its source with mg.detect_anomaly()"
    )
    return ops.require(x, ~(ops.abs(x) < np.inf), message, FloatingPointError)
