"""Losses that stay accurate at extreme logits, and refuse targets that do not fit."""

from typing import Literal

import numpy as np

from minigrad import ops
from minigrad.graph import Kind, Op
from minigrad.modes import Backend
from minigrad.tensors import Value, as_tensor, shape_of

Reduction = Literal["mean", "sum", "none"]


def mse_loss(prediction: Value, target: Value, reduction: Reduction = "mean") -> Value:
    """(prediction − target)². The two must have the same shape."""
    _check_same_shape("mse_loss", prediction, target)
    return _reduce((ops.as_float(as_tensor(prediction)) - target) ** 2, reduction)


def binary_cross_entropy_with_logits(
    logits: Value, target: Value, reduction: Reduction = "mean"
) -> Value:
    """−t log σ(x) − (1 − t) log σ(−x), for targets t from 0 to 1 in the shape of the logits x."""
    _check_same_shape("binary_cross_entropy_with_logits", logits, target)
    x = ops.as_float(as_tensor(logits))
    t = as_tensor(target).astype(x.dtype)
    t = ops.require(
        t, (t < 0) | (t > 1), "targets are from 0 to 1, not {}; for ±1, pass (t + 1) / 2"
    )
    return _reduce(t * ops.softplus(-x) + (1 - t) * ops.softplus(x), reduction)


def _cross_entropy(logits: Value, labels: Value) -> Value:
    shifted = logits - ops.peak(logits, (logits.ndim - 1,))
    picked = ops.take_along_axis(shifted, labels[..., None])[..., 0]
    return ops.log(ops.sum(ops.exp(shifted), -1)) - picked


def _cross_entropy_rule(g: Value, logits: Value, labels: Value) -> Value:
    classes = np.arange(logits.shape[-1], dtype=np.int32)
    return g[..., None] * (
        ops.softmax(logits) - (ops.astype(labels, np.int32)[..., None] == classes)
    )


cross_entropy_op = Op(
    "cross_entropy",
    Kind.REDUCTION,
    lambda logits, labels, axis: Backend.run(_cross_entropy, logits, labels),
    lambda g, y, logits, labels, axis: Backend.run(_cross_entropy_rule, g, logits, labels),
    in_ops=lambda logits, labels, axis: _cross_entropy(logits, labels),
)


def cross_entropy(
    logits: Value, targets: Value, reduction: Reduction = "mean", ignore_index: int = -100
) -> Value:
    """−log softmax(logits)[target], in nats. Logits are (..., classes), and targets integers (...).

    Targets equal to `ignore_index` add nothing, and the mean does not count them.

    >>> round(mg.cross_entropy(mg.tensor([[0.0, 0.0]]), [1]).item(), 4)
    0.6931
    """
    logits, labels = ops.as_float(as_tensor(logits)), as_tensor(targets)
    if logits.ndim == 0 or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"logits of shape {logits.shape}, with classes on the last axis, need targets of "
            f"shape {logits.shape[:-1]}, not {labels.shape}"
        )
    if labels.size and labels.dtype.kind not in "iu":
        raise TypeError(f"targets must be class numbers, not {labels.dtype}; use .astype(int)")
    classes, labels = logits.shape[-1], labels.astype(int)
    counted = labels != ignore_index
    message = f"target {{}} is not a class: expected 0 to {classes - 1}, or {ignore_index=}"
    labels = ops.require(labels, counted & ((labels < 0) | (labels >= classes)), message)
    # Ignored rows are cleared first, because padding may hold NaN.
    logits, labels = ops.where(counted[..., None], logits, 0), ops.where(counted, labels, 0)
    losses = cross_entropy_op(logits, labels, axis=(labels.ndim,))
    return _reduce(ops.where(counted, losses, 0), reduction, counted)


def _reduce(losses: Value, reduction: Reduction, counted: Value = None) -> Value:
    match reduction:
        case "mean" if counted is not None:
            return ops.sum(losses) / ops.maximum(ops.sum(counted), 1).astype(losses.dtype)
        case "mean":
            return ops.mean(losses)
        case "sum":
            return ops.sum(losses)
        case "none":
            return losses
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


def _check_same_shape(name: str, prediction: Value, target: Value) -> None:
    if shape_of(prediction) != shape_of(target):
        raise ValueError(
            f"{name} needs a target of the prediction's shape {shape_of(prediction)}, "
            f"not {shape_of(target)}; reshape one of them"
        )
