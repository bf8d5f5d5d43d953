"""The remedy for exploding gradients."""

from collections.abc import Iterable

import numpy as np

from minigrad import ops
from minigrad.loops.jit import trusted
from minigrad.modes import mode
from minigrad.optim.parameters import distinct
from minigrad.tensors import Tensor, Value, as_tensor, tensor


@np.errstate(all="ignore")
def clip_grad_norm(parameters: Tensor | Iterable[Tensor], max_norm: float) -> float:
    """Scale the gradients together, so that their norm is at most `max_norm`. Return what it was.

    A NaN or an infinity raises `FloatingPointError`, and nothing changes.

    >>> w = mg.tensor([0.0, 0.0], requires_grad=True)
    >>> (w * [3, 4]).sum().backward()
    >>> clip_grad_norm([w], 1.0), w.grad
    (5.0, array([0.6, 0.8]))
    """
    norm = _clip_norm(_checked(parameters, max_norm), np.array(max_norm, float))
    return norm if mode.trace is not None else float(norm)  # type: ignore[return-value]


@trusted
def _clip_norm(parameters: list[Tensor], max_norm: Value) -> Tensor:
    gradients = _gradients(parameters)
    norm = _norm(ops.stack([_finite(p, _norm(g)) for p, g in gradients] or [tensor(0.0)]))
    factor = ops.where(norm > max_norm, max_norm / ops.where(norm > 0, norm, 1), 1)
    for p, g in gradients:
        p.grad = g * factor  # in float64, since the factor may be too small for float32
    return norm


def clip_grad_value(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Hold each element of each gradient within ±`clip_value`."""
    checked = [(p, _finite(p, g)) for p, g in _gradients(_checked(parameters, clip_value))]
    for p, g in checked:
        p.grad = ops.clip(g, -clip_value, clip_value)


def _checked(parameters: Tensor | Iterable[Tensor], limit: float) -> list[Tensor]:
    if not limit >= 0:
        raise ValueError(f"the limit for clipping must be 0 or more, not {limit!r}")
    return distinct(parameters)


def _gradients(parameters: list[Tensor]) -> list[tuple[Tensor, Value]]:
    return [(p, as_tensor(g)) for p in parameters if (g := p.grad) is not None]


def _norm(g: Value) -> Tensor:
    """In float64, the squares of narrower floats stay in range. Its own are scaled first."""
    wide = ops.astype(g, float)
    unit: Value = 1.0
    if g.dtype.itemsize == 8 and g.size:
        unit = ops.maximum(ops.max(ops.abs(g)), np.finfo(float).tiny)
        wide = wide / unit
    return as_tensor(unit * ops.sqrt(ops.sum(wide * wide)))


def _finite(parameter: Tensor, x: Value) -> Value:
    name = parameter.describe().replace("{", "{{").replace("}", "}}")
    message = (
        f"the gradient of {name} holds NaN or infinity, which clipping cannot mend; lower the "
        "learning rate, or find its source with mg.detect_anomaly()"
    )
    return ops.require(x, ~(ops.abs(x) < np.inf), message, FloatingPointError)
