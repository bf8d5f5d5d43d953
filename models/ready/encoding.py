"""Turns what users have, tokens and measurements, into what a network takes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from minigrad.tensors import Array, Tensor, Value


class Vocabulary:
    """Numbers the distinct tokens in sorted order. Any other token gets the number `unknown`.

    >>> Vocabulary("banana").encode("bang")
    array([1, 0, 2, 3], dtype=int32)
    """

    def __init__(self, tokens: Iterable[Hashable]) -> None:
        distinct = {_plain(token) for token in set(tokens)}
        self.tokens: list[Any] = sorted(distinct, key=lambda token: (type(token).__name__, token))
        self.numbers = {token: number for number, token in enumerate(self.tokens)}
        self.unknown = len(self.tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Iterable[Hashable]) -> Array:
        return np.fromiter(map(self.numbers.get, tokens, itertools.repeat(self.unknown)), np.int32)


def _plain(token: Any) -> Any:
    """A token as a Python value that a model file can hold."""
    if isinstance(token, tuple):
        return tuple(map(_plain, token))
    token = token.item() if isinstance(token, np.generic) else token
    if not isinstance(token, str | int | float) or token != token:
        raise ValueError(f"tokens and labels are strings, numbers or tuples of them, not {token!r}")
    return token


class Scale(NamedTuple):
    """Brings each feature to a mean of 0 and a spread of 1, and back."""

    mean: tuple[float, ...]
    spread: tuple[float, ...]

    @classmethod
    def of(cls, rows: Array) -> Self:
        spread = np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0), 1)
        return cls(tuple(rows.mean(axis=0).tolist()), tuple(spread.tolist()))

    def encode(self, rows: Array, what: str) -> Array:
        if rows.shape[-1] != len(self.mean):
            raise ValueError(
                f"{what} has {rows.shape[-1]} features, but the model takes {len(self.mean)}"
            )
        return np.asarray((rows - self.mean) / self.spread)

    def decode(self, rows: Array) -> Array:
        return np.asarray(rows * self.spread + self.mean)


def measurements(data: Value, what: str) -> Array:
    """`data`, of shape (n,) or (n, features), as finite float64 of shape (n, features)."""
    try:
        rows = np.asarray(data.numpy() if isinstance(data, Tensor) else data, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be an array of numbers: {error}") from error
    if rows.ndim not in (1, 2) or rows.size == 0:
        raise ValueError(f"{what} must be (n,) or (n, features) and not empty, but is {rows.shape}")
    rows = rows.reshape(len(rows), -1)
    if (gaps := np.flatnonzero(~np.isfinite(rows).all(axis=1))).size:
        where = ", ".join(map(str, gaps[:8])) + (", ..." if len(gaps) > 8 else "")
        raise ValueError(
            f"{what} holds NaN or infinity in {len(gaps)} of {len(rows)} rows, at index {where}; "
            "fill them first (np.interp, or pandas' interpolate) or drop them"
        )
    return rows


def padded(sequences: list[Array]) -> tuple[Array, Array]:
    """One array (steps, batch, ...) with zeros after each sequence's end, and the lengths."""
    lengths = np.array([len(sequence) for sequence in sequences])
    batch = np.zeros((lengths.max(), len(lengths), *sequences[0].shape[1:]), sequences[0].dtype)
    for row, sequence in enumerate(sequences):
        batch[: len(sequence), row] = sequence
    return batch, lengths
