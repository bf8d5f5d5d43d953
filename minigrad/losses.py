"""Losses that stay accurate at extreme logits, and refuse targets that do not fit."""

import operator
from typing import Literal

import numpy as np

from minigrad import ops
from minigrad.graph import Kind, Op
from minigrad.modes import Backend
from minigrad.tensors import Shape, Tensor, Value, as_tensor, broadcasts_to, shape_of

Reduction = Literal["mean", "sum", "none"]


def mse_loss(prediction: Value, target: Value, reduction: Reduction = "mean") -> Tensor:
    """(prediction − target)². The two must have the same shape."""
    _check_same_shape("mse_loss", prediction, target)
    error = ops.as_float(as_tensor(prediction)) - target
    return _reduce(ops.widened(error) ** 2, reduction).astype(error.dtype)


# p · x, where 0 · ∞ is 0: what never happens costs nothing, however sure the logits are of that.
weigh_op = ops.elementwise(
    "weigh",
    lambda p, x: p * ops.where((p == 0) & (abs(x) == np.inf), 0, x),
    lambda g, y, p, x: g * x,
    lambda g, y, p, x: g * p,
    in_ops=True,
)


def binary_cross_entropy_with_logits(
    logits: Value,
    target: Value,
    reduction: Reduction = "mean",
    *,
    weight: Value = None,
    pos_weight: Value = None,
) -> Tensor:
    """−t log σ(x) − (1 − t) log σ(−x), for targets t from 0 to 1 in the shape of the logits x.

    `weight` scales each loss, and `pos_weight` its first term. Both broadcast to that shape.
    """
    _check_same_shape("binary_cross_entropy_with_logits", logits, target)
    x = ops.as_float(as_tensor(logits))
    t = _probabilities(target, x, "targets are from 0 to 1, not {}; for ±1, pass (t + 1) / 2")
    positive = t if pos_weight is None else t * _weights("pos_weight", pos_weight, x)
    losses = weigh_op(positive, ops.softplus(-x)) + weigh_op(1 - t, ops.softplus(x))
    if weight is not None:
        losses = weigh_op(_weights("weight", weight, x), losses)
    return _reduce(losses, reduction)


@np.errstate(invalid="ignore", divide="ignore")  # an ignored row may hold anything
def _cross_entropy(logits: Value, labels: Value, ignore: int, smoothing: float) -> Value:
    counted = labels != ignore
    shifted = logits - ops.peak(logits, (logits.ndim - 1,))
    picked = ops.take_along_axis(shifted, ops.where(counted, labels, 0)[..., None])[..., 0]
    if smoothing:
        picked = picked * (1 - smoothing) + ops.mean(shifted, -1) * smoothing
    return ops.where(counted, ops.log(ops.sum(ops.exp(shifted), -1)) - picked, 0)


def _cross_entropy_rule(
    g: Value, logits: Value, labels: Value, ignore: int, smoothing: float
) -> Value:
    counted, classes = labels != ignore, np.arange(logits.shape[-1], dtype=np.int32)
    predicted = ops.softmax_op(ops.where(counted[..., None], logits, 0), axis=(labels.ndim,))
    right = ops.astype(ops.astype(labels, np.int32)[..., None] == classes, logits.dtype)
    return ops.where(counted, g, 0)[..., None] * (predicted - _smoothed(right, smoothing))


def _smoothed(p: Value, smoothing: float) -> Value:
    return p * (1 - smoothing) + smoothing / p.shape[-1] if smoothing else p


cross_entropy_op = Op(
    "cross_entropy",
    Kind.REDUCTION,
    lambda *x, axis, **options: Backend.run(_cross_entropy, *x, **options),
    lambda g, y, *x, axis, **options: Backend.run(_cross_entropy_rule, g, *x, **options),
    in_ops=lambda *x, axis, **options: _cross_entropy(*x, **options),
)


def cross_entropy(
    logits: Value,
    targets: Value,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    *,
    weight: Value = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """−log softmax(logits)[target], in nats, for logits of shape (..., classes).

    Targets are integers (...), or probabilities (..., classes). Integers equal to `ignore_index`
    add nothing, and the mean does not count them. As in PyTorch, `weight` scales each class, and
    `label_smoothing` is the share of each target that is spread evenly over all classes.

    >>> round(mg.cross_entropy(mg.tensor([[0.0, 0.0]]), [1]).item(), 4)
    0.6931
    """
    logits, targets = ops.as_float(as_tensor(logits)), ops.tensor_or_array(targets)
    x, smoothing, ignore = ops.widened(logits), float(label_smoothing), operator.index(ignore_index)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is a share, from 0 to 1, not {label_smoothing!r}")
    if weight is not None:
        weight = as_tensor(weight).astype(x.dtype)
        if weight.shape != x.shape[-1:]:
            raise ValueError(f"weight needs shape {x.shape[-1:]}, the classes, not {weight.shape}")

    if x.ndim and targets.shape == x.shape and targets.dtype.kind == "f":
        if ignore != -100:
            raise ValueError("ignore_index needs class numbers as targets, not probabilities")
        p = _probabilities(targets, x, "probabilities as targets are from 0 to 1, not {}")
        return _reduce(_expected(x, p, weight, smoothing), reduction).astype(logits.dtype)

    labels, counted = _labels(targets, x.shape, ignore)
    shares = counted  # of each row in the mean
    if weight is not None:
        shares = ops.where(counted, weight[ops.where(counted, labels, 0)], 0)
    if smoothing and weight is not None:  # each class then has its own share of each row
        p = (as_tensor(labels)[..., None] == np.arange(x.shape[-1])).astype(x.dtype)
        losses = _expected(ops.where(counted[..., None], x, 0), p, weight, smoothing)
        losses = ops.where(counted, losses, 0)
    else:
        losses = cross_entropy_op(
            x, labels, axis=(labels.ndim,), ignore=ignore, smoothing=smoothing
        )
        losses = losses if weight is None else weigh_op(shares, losses)
    return _reduce(losses, reduction, shares).astype(logits.dtype)


def _expected(logits: Value, p: Value, weight: Value, smoothing: float) -> Value:
    """−Σ weight · p · log softmax(logits), over the classes."""
    p = _smoothed(p, smoothing)
    return -ops.sum(weigh_op(p if weight is None else p * weight, ops.log_softmax(logits)), -1)


def _labels(targets: Value, shape: Shape, ignore_index: int) -> tuple[Value, Value]:
    """The targets, checked against logits of this shape, and which of them count."""
    if not shape or targets.shape != shape[:-1]:
        raise ValueError(
            f"logits of shape {shape}, with classes on the last axis, need targets of shape "
            f"{shape[:-1]}, not {targets.shape}; or probabilities, as floats, in their own shape"
        )
    if targets.size and targets.dtype.kind not in "iu":
        raise TypeError(f"targets must be class numbers, not {targets.dtype}; use .astype(int)")
    classes, labels = shape[-1], targets.astype(int)
    counted = labels != ignore_index
    message = f"target {{}} is not a class: expected 0 to {classes - 1}, or {ignore_index=}"
    return ops.require(labels, counted & ((labels < 0) | (labels >= classes)), message), counted


def _probabilities(targets: Value, logits: Tensor, message: str) -> Value:
    p = as_tensor(targets).astype(logits.dtype)
    return ops.require(p, (p < 0) | (p > 1), message)


def _weights(name: str, weights: Value, logits: Tensor) -> Value:
    weights = as_tensor(weights).astype(logits.dtype)
    if not broadcasts_to(weights.shape, logits.shape):
        raise ValueError(
            f"{name} must broadcast to the logits' shape {logits.shape}, and has {weights.shape}"
        )
    return weights


def _reduce(losses: Tensor, reduction: Reduction, shares: Value = None) -> Tensor:
    match reduction:
        case "mean" if shares is not None:
            total = shares.sum()
            return losses.sum() / ops.where(total == 0, 1, total).astype(losses.dtype)
        case "mean":
            return losses.mean()
        case "sum":
            return losses.sum()
        case "none":
            return losses
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


def _check_same_shape(name: str, prediction: Value, target: Value) -> None:
    if shape_of(prediction) != shape_of(target):
        raise ValueError(
            f"{name} needs a target of the prediction's shape {shape_of(prediction)}, "
            f"not {shape_of(target)}; reshape one of them"
        )
