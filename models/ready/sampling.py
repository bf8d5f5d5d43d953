"""Draws a token from logits, with ops alone, so that a whole text is one compiled loop."""

import numpy as np

import minigrad as mg
from minigrad.tensors import Value


def sample(logits: Value, temperature: Value, top_k: int | None) -> Value:
    """A token for each row, from softmax(logits / temperature), or with None the likeliest."""
    if temperature is None:
        return mg.argmax(logits, -1)
    if top_k is not None:
        least = _kth_largest(logits.astype(float), min(top_k, logits.shape[-1]))
        logits = mg.where(logits < least, -np.inf, logits)
    return mg.random.categorical((logits - logits.max(-1, keepdims=True)) * (1 / temperature))


def _kth_largest(x: Value, k: int) -> Value:
    """Of each row, or a hair less. Bisection needs no sort, and takes as long for any k."""

    def halve(bounds: tuple[Value, Value], _: None) -> tuple[tuple[Value, Value], None]:
        low, high = bounds
        middle = (low + high) / 2
        enough = (x >= middle).sum(-1, keepdims=True) >= k
        return (mg.where(enough, middle, low), mg.where(enough, high, middle)), None

    return mg.scan(halve, (x.min(-1, keepdims=True), x.max(-1, keepdims=True)), steps=32)[0][0]
