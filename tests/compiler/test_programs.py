"""Whole programs, outside any loop, give compiled what they give op by op."""

import math

import numpy as np
import pytest
from generated import assert_close, scored
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import minigrad as mg
from minigrad import ops
from minigrad.compiler.llvm.functions import NATIVE
from minigrad.loops.compiled import call
from minigrad.tracing.program import Spec
from minigrad.tracing.tracer import record

SIZES = 1, 2, 3, 4, 5, 7, 16, 17, 33, 70


def compiled_call(function, *inputs):
    """The results of native code. It is an error if that hands the work back to NumPy."""
    program, constants = record(function, [*map(Spec.of, inputs)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("minigrad.compiler.Fault", ())
        return call(program, [*inputs, *constants])


class Choices:
    """Seeded choices for a move, and the leaves that it makes along the way."""

    def __init__(self, seed, dtype, leaves):
        self.rng, self.dtype, self.leaves = np.random.default_rng(seed), dtype, leaves

    def one_of(self, *options):
        return options[self.rng.integers(len(options))]

    def axis(self, x):
        return self.one_of(*range(x.ndim))

    def axes(self, x):
        return tuple(axis for axis in range(x.ndim) if self.one_of(True, False))

    def leaf(self, *shape):
        key = self.rng.integers(2**62)
        if key not in self.leaves:
            self.leaves[key] = mg.tensor(
                np.random.default_rng(key).normal(size=shape), key % 4 > 0, self.dtype
            )
        return self.leaves[key]

    def thinned(self, shape):
        """A shape that broadcasts to this one."""
        return [self.one_of(n, n, 1) for n in shape][self.one_of(0, 0, 1) :]

    def key(self, x):
        def item(n):
            start, index = self.rng.integers(n), self.rng.integers(-n, n, self.one_of(3, 1, (2, 1)))
            parts = (
                slice(start, None),
                slice(None, start + 1),
                slice(None, None, self.one_of(2, -1)),
            )
            return self.one_of(slice(None), slice(None), int(start), index, *parts)

        return tuple(map(item, x.shape))


def _product(c, x):
    stack = c.one_of((), c.thinned(x.shape[:-2]))
    depth, width = x.shape[-1], c.one_of(*SIZES)
    right = c.one_of(c.leaf(*stack, depth, width), c.leaf(*stack, width, depth).mT, c.leaf(depth))
    return x @ right / math.sqrt(depth)


def _joined(c, x):
    axis = c.axis(x)
    other = c.leaf(*x.shape[:axis], c.one_of(0, 1, 5, 16), *x.shape[axis + 1 :])
    return mg.concat([c.one_of(x, mg.tanh(x), other) for _ in range(3)] + [x], axis)


def _cut(c, x):
    axis = c.axis(x)
    return mg.concat(mg.split(x, [c.rng.integers(x.shape[axis] + 1)], axis)[::-1], axis)


def _taken(c, x):
    axis = c.axis(x)
    return mg.take_along_axis(x, mg.argmax(c.leaf(*x.shape), axis, keepdims=True), axis)


def _reshaped(c, x):
    axis = c.axis(x)
    return x.reshape(c.one_of(-1, (*x.shape[:axis], -1), (-1, *x.shape[axis:]), x.shape[::-1]))


def _scanned(c, x):
    w, reverse = c.leaf(*c.thinned(x.shape[1:])), c.one_of(False, True)
    return mg.scan(lambda h, x: (mg.tanh(h * w + x), h), x[0], x, reverse=reverse)[1]


MOVES = {
    "arithmetic": lambda c, x: mg.tanh(x) * c.leaf(*c.thinned(x.shape)) + 0.5,
    "where": lambda c, x: mg.where(c.leaf(*c.thinned(x.shape)) > 0, x, c.one_of(0, -x)),
    "transpose": lambda c, x: mg.transpose(x, tuple(c.rng.permutation(x.ndim).tolist())),
    "flip": lambda c, x: mg.flip(x, c.axes(x)),
    "broadcast": lambda c, x: mg.broadcast_to(x, (c.one_of(1, 2, 5), *x.shape)),
    "reshape": _reshaped,
    "index": lambda c, x: x[c.key(x)],
    "take": _taken,
    "concat": _joined,
    "cut": _cut,
    "stack": lambda c, x: mg.stack([x, c.one_of(x, mg.sin(x))], c.one_of(-1, c.axis(x))),
    "sum": lambda c, x: c.one_of(mg.sum, mg.mean, mg.var)(x, c.axes(x), c.one_of(False, True)),
    "extreme": lambda c, x: c.one_of(mg.max, mg.min, mg.logsumexp)(x + c.leaf(*x.shape), c.axes(x)),
    "softmax": lambda c, x: mg.softmax(x, c.axis(x)) + x,
    "cumsum": lambda c, x: mg.cumsum(x, c.axis(x)) / 4,
    "product": _product,
    "from the left": lambda c, x: c.leaf(c.one_of(*SIZES), x.shape[max(x.ndim - 2, 0)]) @ x / 4,
    "by itself": lambda c, x: x @ mg.tanh(x).mT / x.shape[-1] if x.ndim > 1 else x @ x / len(x),
    "scan": _scanned,
}


def check_program(shape, moves, dtype, seed):
    leaves = {}

    def function():
        c = Choices(seed, dtype, leaves)
        values = [c.leaf(*shape)]
        for name in moves:
            small = [x for x in values if x.size <= 50_000 and max(x.shape, default=0) < 600]
            x = c.one_of(small[-1], small[-1], c.one_of(*small))
            values.append(MOVES[name](c, x if x.ndim else x[None]))
        return [values[-1], c.one_of(*values)]

    def results(run):
        for leaf in leaves.values():
            leaf.grad = None
        if (loss := scored(ys := run(function))).requires_grad:
            loss.backward()
        return [y.numpy() for y in ys] + [leaf.grad for leaf in leaves.values()]

    with mg.eager():
        expected = results(lambda f: f())
    assert_close(results(compiled_call), expected, dtype)


shapes = st.lists(st.sampled_from(SIZES), min_size=1, max_size=4).filter(
    lambda s: math.prod(s) < 50_000
)


@settings(suppress_health_check=list(HealthCheck))
@given(
    shape=shapes,
    moves=st.lists(st.sampled_from(sorted(MOVES)), min_size=1, max_size=6),
    dtype=st.sampled_from([np.float64, np.float32]),
    seed=st.integers(0, 999),
    count=st.sampled_from([1, 3]),
)
def test_generated_programs(three_threads, shape, moves, dtype, seed, count):
    mg.set_num_threads(count)
    check_program(shape, moves, dtype, seed)


def test_long_float32_sums_along_any_axis(three_threads):
    row = np.float32([293.15, 1013.25])
    x = mg.tensor(np.tile(row, (1_000_000, 1)))
    *means, spread = compiled_call(
        lambda x, y: [x.mean(0), y.sum(1) / 1e6, mg.cumsum(x, 0)[-1] / 1e6, x.std(0)],
        x,
        mg.tensor(x.numpy().T),
    )
    np.testing.assert_allclose([mean.numpy() for mean in means], [row] * 3, rtol=3e-7)
    assert spread.tolist() == [0, 0]


def test_small_integers_are_compared_with_a_number_that_they_cannot_hold():
    x = mg.tensor(np.int8([-128, 127]))
    below, equal = compiled_call(lambda x: [x < 200, x == 128], x)
    assert (below.tolist(), equal.tolist()) == ([True, True], [False, False])


def edges(dtype):
    if dtype.kind == "f":
        return np.array([0, 1, -1, 0.1, -2.5, 3, 7, 100.3, np.inf, -np.inf, np.nan], dtype)
    ends = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    return np.concatenate(
        [np.array(ends, dtype), np.array([0, 1, -1, 2, -3, 7, 100]).astype(dtype)]
    )


EXACT = [
    *(
        op
        for op in NATIVE
        if op.name not in ["exp", "expm1", "log", "log1p", "sigmoid", "tanh", "sin", "cos", "power"]
    ),
    lambda x: mg.sum(ops.floor(x), 1),
    lambda x: mg.max(x, 0),
    lambda x: mg.argmin(x, 1),
    lambda x: mg.cumsum(ops.floor(x), 0),
]


@pytest.mark.parametrize(
    "dtypes", ["??", "bb", "BB", "Bb", "iq", "QQ", "qQ", "ee", "eB", "fi", "d?"]
)
@np.errstate(all="ignore")
def test_each_op_rounds_to_its_own_dtype(dtypes):
    a, b = np.meshgrid(*(edges(np.dtype(char)) for char in dtypes))

    def results(a, b):
        for op in EXACT:
            count = {ops.where: 3, ops.clip_op: 3}.get(op) or getattr(
                getattr(op, "forward", 0), "nin", 1
            )
            for operands in dict.fromkeys([(0, 1, 0)[:count], (0, 2, 1)[:count]]):
                try:
                    yield (op, operands), op(*[(a, b, 3)[i] for i in operands])
                except TypeError:  # NumPy has no such op on these dtypes
                    continue

    expected = dict(results(a, b))
    got = compiled_call(lambda a, b: [y for _, y in results(a, b)], mg.tensor(a), mg.tensor(b))
    for y, (case, reference) in zip(got, expected.items(), strict=True):
        np.testing.assert_array_equal(y.numpy(), reference, str(case), strict=True)
