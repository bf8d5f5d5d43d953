"""Random numbers that are the same compiled or not, and on any number of threads.

Each draw takes the next number from a counter, and each of its elements is a hash of that number
and of the element's place. So a draw is an ordinary op, and can be done again or in any order.

>>> mg.manual_seed(0)
>>> mg.random.bernoulli(0.5, (2, 3)).shape
(2, 3)
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from minigrad import ops
from minigrad.graph import Kind, Op, operand
from minigrad.modes import Backend, traced
from minigrad.tensors import Array, Tensor, Value, as_tensor, wrap

__all__ = ["bernoulli", "categorical", "normal", "uniform"]

Size = int | Iterable[int]

_counter = [int(np.random.default_rng().integers(2**62))]


@functools.cache
def generator() -> np.random.Generator:
    """NumPy's generator, for what is drawn once and never compiled: initial weights, shuffling."""
    return np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Make initial weights, dropout, shuffling and `mg.random` repeat from run to run."""
    traced("manual_seed")
    state = generator().bit_generator.state = np.random.PCG64(seed).state
    _counter[0] = state["state"]["state"] % 2**62


def advance(count: int) -> Array:
    """Take the next `count` numbers from the counter, and return the first."""
    _counter[0] += count
    return np.array(_counter[0] - count, np.int64)


# The one op with a side effect. Its input is only there to make it an op on tensors.
reserve_op = Op("reserve", None, lambda _, count: advance(count))
_ANYTHING = wrap(np.zeros((), bool))


def reserve(count: int) -> Value:
    return reserve_op(_ANYTHING, count=count)


def _mix(h: Value) -> Value:
    """Each of 32 bits comes to depend on all the others. These are MurmurHash3's constants."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        h = ops.multiply(ops.bitwise_xor(h, ops.right_shift(h, shift)), factor)
    return ops.bitwise_xor(h, ops.right_shift(h, 16))


def _uniform(counter: Value, *places: Value, dtype: np.dtype[np.floating]) -> Value:
    low, high = (ops.astype(half, np.uint32) for half in (counter, ops.right_shift(counter, 32)))
    first = _mix(ops.bitwise_xor(low, _mix(high)))
    second = _mix(ops.add(ops.invert(first), high))
    bits = _mix(ops.bitwise_xor(_mix(functools.reduce(ops.add, places, first)), second))
    # The middle of one of 2ⁿ equal parts, which is exact, and so neither 0 nor 1.
    n = min(np.finfo(dtype).nmant, 31)
    part = ops.astype(ops.astype(ops.right_shift(bits, 32 - n), np.int32), dtype)
    return (part + 0.5) * 2.0**-n


uniform_op = Op(
    "uniform",
    Kind.ELEMENTWISE,
    lambda *x, dtype: Backend.run(_uniform, *x, size=np.broadcast(*x).size, dtype=dtype),
    in_ops=_uniform,
)


def uniform(shape: Size = (), dtype: DTypeLike = np.float32) -> Tensor:
    """Numbers between 0 and 1."""
    if np.dtype(dtype).kind != "f":
        raise TypeError(f"dtype must be a float, not {np.dtype(dtype)}; use .astype on the result")
    sizes = [*map(operator.index, shape if isinstance(shape, Iterable) else [shape])]
    if min(sizes, default=0) < 0 or math.prod(sizes) > 2**32:
        raise ValueError(f"a draw has from 0 to 2³² elements, so it cannot have shape {shape}")
    axes = enumerate(np.indices(sizes, np.uint32, sparse=True))
    places = [index * math.prod(sizes[axis + 1 :]) for axis, index in axes]
    return as_tensor(uniform_op(reserve(1), *places, dtype=np.dtype(dtype)))


def normal(shape: Size = (), dtype: DTypeLike = np.float32) -> Tensor:
    """Numbers from the standard normal distribution, by Box and Muller's transform."""
    radius = ops.sqrt(-2 * ops.log(uniform(shape, dtype)))
    return as_tensor(radius * ops.cos(2 * math.pi * uniform(shape, dtype)))


def bernoulli(p: Value = 0.5, shape: Size | None = None) -> Tensor:
    """True with probability p. The shape is by default that of p."""
    p = operand(p)
    outside = ops.less(p, 0) | ops.less(1, p) | ops.not_equal(p, p)
    p = ops.require(p, outside, "p is a probability, from 0 to 1, not {}")
    return as_tensor(uniform(np.shape(p) if shape is None else shape) < p)


def categorical(logits: Value) -> Tensor:
    """A class for each row of logits, (..., classes), with the probabilities softmax(logits)."""
    logits = ops.as_float(as_tensor(logits))
    logits = ops.require(logits, logits != logits, "logits must be numbers, not {}")
    gumbel = -ops.log(-ops.log(uniform(logits.shape, np.promote_types(logits.dtype, np.float32))))
    return as_tensor(ops.argmax(logits + gumbel, -1))
