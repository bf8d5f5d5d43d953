"""Initial weights come from NumPy, as minigrad's do. Other draws split the current key."""

import contextlib

import jax
import numpy as np

generator = np.random.default_rng()
_keys = []


def manual_seed(seed):
    generator.bit_generator.state = np.random.PCG64(seed).state


@contextlib.contextmanager
def using(key):
    _keys.append(key)
    try:
        yield
    finally:
        _keys.pop()


def next_key():
    _keys[-1], key = jax.random.split(_keys[-1])
    return key


def bernoulli(p, shape):
    return jax.random.bernoulli(next_key(), p, shape)
