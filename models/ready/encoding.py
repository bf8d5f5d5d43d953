"""Turns what users have, tokens and measurements, into what a network takes."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from minigrad.tensors import Array, Value

UNBOUNDED = sys.float_info.max  # JSON has no infinity


class Vocabulary:
    """Numbers the distinct tokens in sorted order. Any other token gets the number `unknown`.

    >>> Vocabulary("banana").encode("bang")
    array([1, 0, 2, 3], dtype=int32)
    """

    def __init__(self, tokens: Iterable[Hashable]) -> None:
        try:
            distinct = {_plain(token) for token in set(tokens)}
        except TypeError as error:
            raise ValueError(f"tokens are strings, numbers or tuples of them: {error}") from error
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
    """Brings each feature to a mean of 0 and a spread of 1, and back.

    A feature that hardly varied in training has bounds, beyond which it reads as its mean: the
    network knows nothing of such values, and once scaled they would drown the other features.
    """

    mean: tuple[float, ...]
    spread: tuple[float, ...]
    low: tuple[float, ...] = (-UNBOUNDED,)
    high: tuple[float, ...] = (UNBOUNDED,)

    @classmethod
    def of(cls, rows: Array, values: Array | None = None) -> Self:
        """If `rows` are differences, `values` are the numbers that they were taken from."""
        values = rows if values is None else values
        span, steady = np.ptp(rows, axis=0), _varies_by_rounding_alone(values)
        quiet = (span <= 0.01 * np.abs(values).max(axis=0)) & (len(span) > 1)
        margin = np.where(steady | quiet, span, UNBOUNDED)
        spread = np.where(steady, 1, rows.std(axis=0))
        parts = rows.mean(axis=0), spread, rows.min(axis=0) - margin, rows.max(axis=0) + margin
        return cls(*(tuple(part.tolist()) for part in parts))

    def widened(self, other: Scale) -> Self:
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return self._replace(low=tuple(low.tolist()), high=tuple(high.tolist()))

    def encode(self, rows: Value) -> Value:
        stray = (rows < self.low) | (rows > self.high)
        return np.where(stray, 0, (rows - self.mean) / self.spread)

    def decode(self, rows: Value) -> Value:
        return np.clip(rows * self.spread + self.mean, self.low, self.high)


@np.errstate(over="ignore")
def _varies_by_rounding_alone(rows: Array) -> Array:
    was_float32 = (rows == rows.astype(np.float32)).all(axis=0) & (rows % 1).any(axis=0)
    rounding = np.where(was_float32, 5e-7, 1e-12) * np.abs(rows).max(axis=0)
    return np.asarray(np.ptp(rows, axis=0) <= rounding)


def restored(name: str, fact: Any) -> Any:
    """A fact about the data, from its JSON in a model file."""
    fact = _as_tuples(fact)
    if name.endswith("scale"):
        fact = Scale(*fact)
        mean, spread, low, high = np.broadcast_arrays(*fact)
        sound = bool(np.all(np.isfinite(mean + spread) & (spread > 0) & (low <= high)))
    elif name in ("tokens", "classes"):
        sound = len(fact) > 0 and fact == tuple(Vocabulary(fact).tokens)
    elif name.endswith("names"):
        sound = fact is None or fact == tuple(map(str, fact))
    else:
        sound = isinstance(fact, bool)
    if not sound:
        raise ValueError(f"its description of the data is damaged, at {name!r}")
    return fact


def _as_tuples(value: Any) -> Any:
    """JSON gives tuples back as lists, which cannot be tokens."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def rounded_up(size: int) -> int:
    """To a power of two. Each new shape is traced again, so batches keep to a few."""
    return 1 << (int(size) - 1).bit_length()


def padded(sequences: list[Array], longest: int) -> tuple[Array, Array]:
    """One array (steps, batch, ...) with zeros after each end, and the lengths."""
    shape = rounded_up(max(longest, 16)), len(sequences), *sequences[0].shape[1:]
    batch = np.zeros(shape, sequences[0].dtype)
    for row, sequence in enumerate(sequences):
        batch[: len(sequence), row] = sequence
    return batch, np.array([*map(len, sequences)])
