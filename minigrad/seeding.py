"""The random numbers behind initial weights and dropout."""

from __future__ import annotations

import functools

import numpy as np


@functools.cache
def generator() -> np.random.Generator:
    """The one generator that minigrad draws from."""
    return np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Make initial weights, dropout and shuffling repeat from run to run."""
    generator().bit_generator.state = np.random.PCG64(seed).state
