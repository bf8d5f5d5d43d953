"""The remedy for exploding gradients."""

from collections.abc import Iterable

import numpy as np

from minigrad import ops
from minigrad.loops.jit import trusted
from minigrad.modes import mode
from minigrad.optim.parameters import distinct
from minigrad.tensors import Shape, Tensor, Value, as_tensor, tensor


@np.errstate(all="ignore")
def clip_grad_norm(parameters: Tensor | Iterable[Tensor], max_norm: float) -> float:
    """Scale the gradients together, so that their norm is at most `max_norm`. Return what it was.

    A NaN or an infinity raises `FloatingPointError`, and nothing changes.

    >>> w = mg.tensor([0.0, 0.0], requires_grad=True)
    >>> (w * [3, 4]).sum().backward()
    >>> clip_grad_norm([w], 1.0), w.grad
    (5.0, array([0.6, 0.8]))
    """
    gradients = _gradients(parameters, max_norm)
    norm, scaled = _scaled([(p.name, g) for p, g in gradients.items()], np.array(max_norm, float))
    for p, g in zip(gradients, scaled):
        p.grad = g
    return float(norm) if mode.trace is None else norm  # type: ignore[return-value]


@trusted
def _scaled(
    gradients: list[tuple[str | None, Value]], max_norm: Value
) -> tuple[Tensor, list[Tensor]]:
    """It is not given the parameters, because its traces would keep them alive."""
    norms = [_finite(_norm(as_tensor(g)), name, g.shape) for name, g in gradients]
    norm = _norm(ops.stack(norms or [tensor(0.0)]))
    factor = ops.where(norm > max_norm, max_norm / ops.where(norm > 0, norm, 1), 1)
    # In float64, since the factor may be too small for float32.
    return norm, [ops.astype(g * factor, g.dtype) for _, g in gradients]


def clip_grad_value(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Hold each element of each gradient within ±`clip_value`."""
    gradients = _gradients(parameters, clip_value).items()
    for p, g in [(p, _finite(as_tensor(g), p.name, p.shape)) for p, g in gradients]:
        p.grad = ops.clip(g, -clip_value, clip_value)


def _gradients(parameters: Tensor | Iterable[Tensor], limit: float) -> dict[Tensor, Value]:
    if not limit >= 0:
        raise ValueError(f"the limit for clipping must be 0 or more, not {limit!r}")
    return {p: g for p in distinct(parameters) if (g := p.grad) is not None}


def _norm(g: Value) -> Tensor:
    """In float64, the squares of narrower floats stay in range. Its own are scaled first."""
    wide = ops.astype(g, float)
    unit: Value = 1.0
    if g.dtype.itemsize == 8 and g.size:
        unit = ops.maximum(ops.max(ops.abs(g)), np.finfo(float).tiny)
        wide = wide / unit
    return as_tensor(unit * ops.sqrt(ops.sum(wide * wide)))


def _finite(x: Value, name: str | None, shape: Shape) -> Value:
    subject = repr(name).replace("{", "{{").replace("}", "}}") if name else "a tensor"
    message = (
        f"the gradient of {subject} of shape {shape} holds NaN or infinity, which clipping cannot "
        "mend; lower the learning rate, or find its source with mg.detect_anomaly()"
    )
    return ops.require(x, ~(ops.abs(x) < np.inf), message, FloatingPointError)
