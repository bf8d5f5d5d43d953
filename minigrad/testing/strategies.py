"""Hypothesis strategies for shapes, arrays, axes and keys."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from hypothesis.strategies import DrawFn, SearchStrategy

from minigrad.tensors import Array, Axes, Shape


def shapes(min_dims: int = 0, max_dims: int = 3, min_side: int = 0) -> SearchStrategy[Shape]:
    """Small shapes. By default some are 0-d, and a few are empty."""
    sides = st.sampled_from([n for n in (2, 3, 1, 2, 3, 1, 4, 0) if n >= min_side] or [min_side])
    return st.lists(sides, min_size=min_dims, max_size=max_dims).map(tuple)


@st.composite
def broadcastable_shapes(draw: DrawFn, count: int = 2) -> list[Shape]:
    """Shapes that broadcast together: each is a common one with axes dropped or set to 1."""
    common = draw(shapes())
    tails = [common[draw(st.integers(0, len(common))) :] for _ in range(count)]
    return [tuple(draw(st.sampled_from([n, n, 1])) for n in tail) for tail in tails]


@st.composite
def arrays(
    draw: DrawFn,
    shape: Shape | SearchStrategy[Shape] | None = None,
    low: float = -2,
    high: float = 2,
) -> Array:
    """float64 arrays with values in general position: no ties, and none on a kink such as 0.

    Finite differences mean nothing at a kink, and that is just where Hypothesis's own floats go.
    """
    if not isinstance(shape, tuple):
        shape = draw(shapes() if shape is None else shape)
    # The count keeps the arrays of one example apart, though their seeds all shrink to 0.
    count = next(draw(st.shared(st.builds(itertools.count), key="minigrad.testing.arrays")))
    return np.random.default_rng([draw(st.integers(0, 2**16)), count]).uniform(low, high, shape)


@st.composite
def broadcastable_arrays(
    draw: DrawFn, count: int = 2, low: float = -2, high: float = 2
) -> list[Array]:
    """Arrays that broadcast together."""
    return [draw(arrays(shape, low, high)) for shape in draw(broadcastable_shapes(count))]


def axes(ndim: int) -> SearchStrategy[Axes]:
    """Whatever `axis=` takes: None, an axis or a tuple of axes, counted from either end."""
    single = st.integers(-ndim, ndim - 1) if ndim else st.nothing()
    return st.one_of(single, st.none(), npst.valid_tuple_axes(ndim))


@st.composite
def keys(draw: DrawFn, shape: Shape) -> Any:
    """Keys for `x[key]`: basic ones, masks, and integer arrays with repeats, among slices."""
    kind = draw(st.sampled_from(["arrays", "basic", "mask"] if shape else ["basic"]))
    if kind == "basic":
        return draw(npst.basic_indices(shape, allow_newaxis=True))
    if kind == "mask":
        first = draw(st.integers(0, len(shape) - 1))
        last = draw(st.integers(first + 1, len(shape)))
        return (*[slice(None)] * first, draw(arrays(shape[first:last])) > 0)
    key: list[Any] = []
    for n, picked in zip(shape, draw(broadcastable_shapes(len(shape)))):
        if n and draw(st.sampled_from([True, True, False])):
            key.append(draw(npst.arrays(np.intp, picked, elements=st.integers(-n, n - 1))))
        else:
            key.append(draw(st.slices(n)))
    return tuple(key)
