"""Losses that stay accurate at extreme logits, and refuse targets that do not fit."""

from collections.abc import Callable
from typing import Literal

import numpy as np

import minigrad as mg  # for the compiler, which is built on this module
from minigrad import ops
from minigrad.graph import Op
from minigrad.modes import mode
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
    data = mode.recording is None and not t.requires_grad  # reading a value would stop a compile
    if data and (strays := t.value[(t.value < 0) | (t.value > 1)]).size:
        raise ValueError(f"targets are from 0 to 1, not {strays[0]}; for ±1, pass (t + 1) / 2")
    return _reduce(t * ops.softplus(-x) + (1 - t) * ops.softplus(x), reduction)


def _surprise(logits: Value, labels: Value, classes: Value) -> list[Value]:
    return [-ops.sum(ops.where(labels[..., None] == classes, ops.log_softmax(logits), 0), -1)]


def _surprise_slope(logits: Value, labels: Value, g: Value, classes: Value) -> list[Value]:
    return [g[..., None] * (ops.softmax(logits) - (labels[..., None] == classes))]


surprise = Op(
    "cross_entropy",
    lambda logits, labels, classes: _by_rows(_surprise, logits, labels, shared=classes),
    lambda g, y, logits, labels, classes: _by_rows(
        _surprise_slope, logits, labels, g, shared=classes
    ),
)


def _by_rows(function: Callable[..., list[Value]], *arrays: Value, shared: Value) -> Value:
    return mg.compiler.large.by_rows(function, arrays, [shared])[0]


def cross_entropy(
    logits: Value, targets: Value, reduction: Reduction = "mean", ignore_index: int = -100
) -> Value:
    """−log softmax(logits)[target], in nats. Logits are (..., classes), and targets integers (...).

    Targets equal to `ignore_index` add nothing, and the mean does not count them.

    >>> round(mg.cross_entropy(mg.tensor([[0.0, 0.0]]), [1]).item(), 4)
    0.6931
    """
    logits, labels = ops.as_float(as_tensor(logits)), as_tensor(targets).numpy()
    if logits.ndim == 0 or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"logits of shape {logits.shape}, with classes on the last axis, need targets of "
            f"shape {logits.shape[:-1]}, not {labels.shape}"
        )
    if labels.size and labels.dtype.kind not in "iu":
        raise TypeError(f"targets must be class numbers, not {labels.dtype}; use .astype(int)")
    classes = np.arange(logits.shape[-1])
    counted = labels != ignore_index
    if (strays := labels[counted & ((labels < 0) | (labels >= len(classes)))]).size:
        raise ValueError(
            f"target {strays[0]} is not a class: expected 0 to {len(classes) - 1}, "
            f"or ignore_index={ignore_index}"
        )
    if counted.size and counted.all():
        return _reduce(surprise(logits, labels, classes), reduction)
    # Ignored rows are cleared first, because padding may hold NaN.
    losses = surprise(ops.where(counted[..., None], logits, 0), labels, classes)
    return _reduce(ops.where(counted, losses, 0), reduction, int(counted.sum()))


def _reduce(losses: Value, reduction: Reduction, count: int | None = None) -> Value:
    match reduction:
        case "mean":
            return ops.mean(losses) if count is None else ops.sum(losses) / max(count, 1)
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
