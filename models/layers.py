"""The layers around a recurrent one. Their names and shapes are PyTorch's."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad.models.module import Module, check_probabilities, check_sizes, uniform
from minigrad.ops import as_float, require, widened
from minigrad.random import generator
from minigrad.tensors import Shape, Tensor, Value, as_tensor


class Linear(Module):
    """y = W x + b, from (..., in_features) to (..., out_features).

    >>> Linear(3, 2)(np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, dtype: DTypeLike = np.float32
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        self.weight = uniform((out_features, in_features), in_features, dtype)
        self.bias = uniform(out_features, in_features, dtype) if bias else None

    def forward(self, x: Value) -> Tensor:
        y = features(self, x, self.weight.shape[1], self.weight.dtype) @ self.weight.T
        return y if self.bias is None else y + self.bias


class Embedding(Module):
    """A learnt vector for each token, from integers (...) to (..., embedding_dim).

    >>> Embedding(10, 4)([[1, 2, 9]]).shape
    (1, 3, 4)
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, *, dtype: DTypeLike = np.float32
    ) -> None:
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        values = generator().standard_normal((num_embeddings, embedding_dim))
        self.weight = mg.tensor(values, requires_grad=True, dtype=dtype)

    def forward(self, tokens: Value) -> Tensor:
        tokens, count = as_tensor(tokens), len(self.weight)
        if tokens.dtype.kind not in "iu":
            raise TypeError(f"tokens must be integers, not {tokens.dtype}; use .astype(int)")
        message = f"token {{}} has no embedding: expected 0 to {count - 1}"
        return self.weight[require(tokens, (tokens < 0) | (tokens >= count), message, IndexError)]


class LayerNorm(Module):
    """y = (x − mean) / √(variance + eps) ⊙ weight + bias, along the last axis.

    >>> LayerNorm(2)([1.0, 3.0]).numpy().round(3)
    array([-1.,  1.], dtype=float32)
    """

    def __init__(
        self,
        size: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(size=size)
        if elementwise_affine not in (True, False):
            raise TypeError(f"elementwise_affine is {elementwise_affine!r}; is dtype= missing?")
        self.size, self.eps = size, float(eps)
        self.weight = mg.tensor(np.ones(size), True, dtype) if elementwise_affine else None
        self.bias = mg.tensor(np.zeros(size), True, dtype) if elementwise_affine and bias else None

    def forward(self, x: Value) -> Tensor:
        y = _normalized(self, x, centred=True)
        return y if self.bias is None else y + self.bias


class RMSNorm(Module):
    """y = x / √(mean(x²) + eps) ⊙ weight, along the last axis. By default eps is the dtype's.

    >>> RMSNorm(2)([1.0, 7.0]).numpy().round(3)
    array([0.2, 1.4], dtype=float32)
    """

    def __init__(
        self,
        size: int,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(size=size)
        self.size, self.eps = size, None if eps is None else float(eps)
        self.weight = mg.tensor(np.ones(size), True, dtype) if elementwise_affine else None

    def forward(self, x: Value) -> Tensor:
        return _normalized(self, x, centred=False)


def _normalized(layer: LayerNorm | RMSNorm, x: Value, centred: bool) -> Tensor:
    x, weight = as_float(as_tensor(x)), layer.weight
    size, dtype = (layer.size, x.dtype) if weight is None else (len(weight), weight.dtype)
    x = widened(features(layer, x, size, dtype))
    if centred:
        x = x - x.mean(-1, keepdims=True)
    eps = float(np.finfo(x.dtype).eps) if layer.eps is None else layer.eps
    y = (x / mg.sqrt((x * x).mean(-1, keepdims=True) + eps)).astype(dtype)
    return y if weight is None else y * weight


class Dropout(Module):
    """In training, zeroes each element with probability p, and scales the rest by 1 / (1 − p).

    >>> Dropout(0.5).eval()([1.0, 2.0])
    tensor([1., 2.])
    """

    def __init__(self, p: float = 0.5) -> None:
        check_probabilities(p=p)
        self.p = p

    def forward(self, x: Value) -> Tensor:
        x = as_tensor(x)
        return x * dropout_mask(x.shape, self.p, x.dtype) if self.training and self.p else x


def dropout_mask(shape: Shape, p: float, dtype: np.dtype[np.generic]) -> Value:
    """0 with probability p, and otherwise 1 / (1 − p), so that its mean is 1."""
    kept = mg.parallel.random_rows(shape) >= float(p)
    return kept.astype(np.result_type(dtype, 1.0)) * (1 / (1 - float(p)) if p < 1 else 0)


def features(layer: Module, x: Value, size: int, dtype: DTypeLike) -> Tensor:
    """x as a tensor of the layer's dtype, which must have `size` features on its last axis."""
    x = as_tensor(x)
    if x.shape[-1:] != (size,):
        raise ValueError(
            f"this {type(layer).__name__} takes {size} features on the last axis, but the input "
            f"has shape {x.shape}" + ("; add that axis with x[..., None]" if size == 1 else "")
        )
    return x if x.dtype == dtype else x.astype(dtype)
