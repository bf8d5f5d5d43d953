"""Draws token after token, with ops alone, so that a whole text is one compiled loop."""

from typing import Any

import numpy as np

import minigrad as mg
from minigrad.loops.nesting import unflatten
from minigrad.models.module import Module
from minigrad.models.recurrent import Recurrent, initial_state_of
from minigrad.tensors import Value


@mg.no_grad()
def continuation(
    embedding: Module,
    recurrent: Recurrent,
    head: Module,
    tokens: Value,
    lengths: Value,
    temperature: Value,
    top_k: int | None,
) -> Value:
    """Read each token, or where it is −1 the last one drawn, and draw the next."""

    def step(state: Any, given: Value) -> tuple[Any, Value]:
        token, *states = state
        y = embedding(mg.where(given < 0, token, given))
        for i, cell in enumerate(recurrent.cells):
            states[i], y = cell.step(states[i], y)
        token = _sample(head(y), temperature, top_k)
        return (token, *states), token

    first = (unflatten(*initial_state_of(cell, 1, recurrent.dtype)) for cell in recurrent.cells)
    return mg.scan(step, (np.zeros(1, int), *first), tokens, lengths=lengths)[1]


def _sample(logits: Value, temperature: Value, top_k: int | None) -> Value:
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
