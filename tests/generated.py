"""Generated cells: random steps over all that the compiler knows, and a way to compare loops."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import minigrad as mg


class Parts:
    """What a generated step closes over. Each weight is made when it is first asked for."""

    def __init__(self, cell):
        self.cell, self.rng, self.leaves = cell, np.random.default_rng(cell.seed), {}

    def array(self, *shape):
        return (self.rng.normal(size=shape) * 0.6).astype(self.cell.dtype)

    def weight(self, name, *shape, scale=1.0):
        if (name, shape) not in self.leaves:
            trained = name not in self.cell.frozen
            self.leaves[name, shape] = mg.tensor(self.array(*shape) * scale, trained, name=name)
        return self.leaves[name, shape]

    def matrix(self, name, rows, columns):
        return self.weight(name, rows, columns, scale=max(rows, columns) ** -0.5)


def _gates(p, a, b, n):
    z = a @ p.matrix("W", n, 3 * n) + b @ p.matrix("U", n, 3 * n) + p.weight("b", 3 * n)
    return mg.sigmoid(z[..., :n]) * mg.tanh(z[..., n : 2 * n]) + z[..., n:][..., n:] * 0.1


def _heads(p, a, b, n):
    z = (a @ p.matrix("W", n, 2 * n)).reshape(*a.shape[:-1], 2, n)
    first, second = mg.unstack(mg.softmax(z, -2) * mg.stack([a, b], -2), -2)
    return first + second + z[..., 0, :] * 0.1 + z.max(-2) * 0.1


def _memory(p, a, b, n):
    outer = a[..., :, None] * b[..., None, :]
    return ((outer @ p.matrix("W", n, n)).swapaxes(-1, -2) @ a[..., None])[..., 0] / n


def _normalised(p, a, b, n):
    centred = a - a.mean(-1, keepdims=True)
    return centred / mg.sqrt(a.var(-1, keepdims=True) + 0.1) * p.weight("g", n) + p.weight("b", n)


def _held(p, a, b, n):
    with mg.no_grad():
        gate = mg.sigmoid(b)
    return a * gate + b.detach() * 0.5


# Each takes the parts, two values of shape (..., n), and n, and makes another such value.
BY_ROW = {
    "add": lambda p, a, b, n: a + b,
    "mix": lambda p, a, b, n: (1 - mg.sigmoid(a)) * b - a / 3,
    "divide": lambda p, a, b, n: a / (1 + b * b),
    "tanh": lambda p, a, b, n: mg.tanh(a),
    "relu": lambda p, a, b, n: mg.relu(a + p.weight("b", n)) - mg.abs(b) * 0.5,
    "logs": lambda p, a, b, n: mg.log(1 + mg.exp(mg.tanh(a))) - mg.log1p(b**2) + mg.softplus(-a),
    "waves": lambda p, a, b, n: mg.sin(a) * mg.cos(b),
    "powers": lambda p, a, b, n: (1 + a**2) ** -0.5 + mg.tanh(b) ** 3 + (2 + b * b) ** mg.sin(a),
    "extremes": lambda p, a, b, n: mg.maximum(a, b) - mg.minimum(a, 0.1) + mg.clip(b, -0.3, 0.4),
    "choose": lambda p, a, b, n: mg.where((a > 0.05) & ~(b >= 0.3), a, -b) + (a < 0.2) * b,
    "dense": lambda p, a, b, n: a @ p.matrix("W", n, n) + p.weight("b", n),
    "transposed": lambda p, a, b, n: a @ p.matrix("W", n, n).T + b @ p.matrix("U", n, n).T,
    "joined": lambda p, a, b, n: mg.concat([a, b], -1) @ p.matrix("W", n, 2 * n).T,
    "split": lambda p, a, b, n: mg.multiply(*mg.split(a @ p.matrix("U", n, 2 * n), 2, -1)),
    "gates": _gates,
    "heads": _heads,
    "memory": _memory,
    "score": lambda p, a, b, n: mg.tanh(a @ p.weight("g", n))[..., None] * b,
    "normalised": _normalised,
    "softmax": lambda p, a, b, n: mg.softmax(a) * b + mg.log_softmax(b) * 0.1,
    "peaks": lambda p, a, b, n: mg.logsumexp(a, -1, keepdims=True) * b - a.min(-1, keepdims=True),
    "cumsum": lambda p, a, b, n: mg.cumsum(mg.softmax(a), -1) * b,
    "flip": lambda p, a, b, n: mg.flip(a, -1) + b[..., ::-1] * b[..., -1:],
    "strided": lambda p, a, b, n: mg.concat([a, b], -1)[..., 1::2],
    "scalar": lambda p, a, b, n: a * p.weight("s") + p.weight("t", 1),
    "derived": lambda p, a, b, n: a * mg.sigmoid(p.weight("g", n)) + b @ (p.matrix("U", n, n) * 2),
    "non-leaf": lambda p, a, b, n: a * p.non_leaf,
    "mask": lambda p, a, b, n: a * p.mask + mg.where(p.mask, b, p.weight("context", *a.shape)),
    "row vector": lambda p, a, b, n: a + p.weight("b", *(1,) * (a.ndim - 1), n),
    "held": _held,
}
ACROSS_ROWS = {
    "centred": lambda p, a, b, n: a - b.mean(axis=0),
    "attention": lambda p, a, b, n: mg.softmax(a @ b.T) @ a if a.ndim == 2 else mg.tanh(a @ b) * a,
    "columns": lambda p, a, b, n: (p.matrix("W", n, n) @ a.T).T,
    "first row": lambda p, a, b, n: a + b[0],
    "total": lambda p, a, b, n: a / (1 + (b * b).sum()),
}
MOVES = BY_ROW | ACROSS_ROWS


@dataclass(frozen=True)
class GeneratedCell:
    """Each move makes a value from two earlier ones. `batch` is None for single vectors."""

    moves: tuple
    width: int = 5
    batch: int | None = 3
    steps: int = 4
    states: int = 1
    x_width: int = 2
    tokens: bool = False
    frozen: frozenset = frozenset()
    loss_on: str = "both"
    reverse: bool = False
    lengths: tuple | None = None
    checkpoint: bool = False
    dtype: type = np.float64
    seed: int = 0

    def build(self):
        """The step, its first state, its xs, and all the leaves."""
        p, n = Parts(self), self.width
        rows = () if self.batch is None else (self.batch,)
        p.mask, p.non_leaf = p.array(*rows, n) > 0, mg.tanh(p.weight("g", n))
        state = tuple(p.weight(f"state{i}", *rows, n) for i in range(self.states))
        xs = p.weight("xs", self.steps, *rows, self.x_width)
        if self.tokens:
            xs = mg.tensor(p.rng.integers(0, 7, (self.steps, *rows)))

        def step(state, x):
            x = p.weight("E", 7, self.x_width)[x] if self.tokens else x
            values = [*state, x @ p.matrix("V", self.x_width, n)]
            for name, i, j in self.moves:
                a, b = values[-1 - i % len(values)], values[-1 - j % len(values)]
                values.append(MOVES[name](p, a, b, n))
            new = [mg.tanh(values[-1] + values[-2] + state[0]), *state[2:], *state[:1]]
            return tuple(new[: self.states]), (new[0], values[-1])

        step(state, xs[0])  # makes the weights, so that the step is pure from now on
        return step, state, xs, list(p.leaves.values())

    def results(self):
        """The outputs, then each leaf's gradient or None."""
        step, state, xs, leaves = self.build()
        options = {"reverse": self.reverse, "lengths": self.lengths, "checkpoint": self.checkpoint}
        state, ys = mg.scan(step, state, xs, **options)
        scored = {"both": state + ys, "state": state[:1], "y": ys[1:]}[self.loss_on]
        loss = sum((y * np.cos(np.arange(y.size)).reshape(y.shape)).sum() for y in scored)
        if loss.requires_grad:
            loss.backward()
        return [y.numpy() for y in state + ys] + [leaf.grad for leaf in leaves]


@st.composite
def cells(draw, widths=(1, 2, 3, 5, 8, 16, 17, 20, 33, 70), dtypes=(np.float64, np.float32)):
    width, steps = draw(st.sampled_from(widths)), draw(st.integers(1, 6))
    batch = draw(st.sampled_from([3, None, 1, 2, 7, min(width, 20)]))
    ragged = batch is not None and draw(st.booleans())
    names = st.sampled_from(sorted(MOVES if not ragged and draw(st.booleans()) else BY_ROW))
    move = st.tuples(names, st.integers(0, 2), st.integers(0, 4))
    return GeneratedCell(
        moves=tuple(draw(st.lists(move, min_size=1, max_size=4))),
        width=width,
        batch=batch,
        steps=steps,
        states=draw(st.integers(1, 3)),
        x_width=draw(st.sampled_from([2, 1, width, 19])),
        tokens=draw(st.booleans()),
        frozen=draw(st.frozensets(st.sampled_from(["xs", "state0", "W", "U", "V", "b", "g"]))),
        loss_on=draw(st.sampled_from(["both", "state", "y"])),
        reverse=draw(st.booleans()),
        lengths=draw(st.tuples(*[st.integers(0, steps)] * batch)) if ragged else None,
        checkpoint=draw(st.booleans()),
        dtype=draw(st.sampled_from(dtypes)),
        seed=draw(st.integers(0, 999)),
    )


def assert_loops_agree(results, dtype=np.float64):
    """`results()` gives the same list of arrays compiled and as the plain loop."""
    compiled = results()
    with mg.eager():
        assert_close(compiled, results(), dtype)


def assert_close(results, references, dtype=np.float64):
    """Each array is close, relative to its largest element or to the rounding of a sum near 1."""
    tolerance, rounding = (2e-4, 1e-5) if dtype == np.float32 else (1e-10, 1e-14)
    for got, expected in zip(results, references, strict=True):
        if got is None or expected is None:  # no gradient, or one of zeros
            assert not np.any(got) and not np.any(expected)
            continue
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        scale = np.abs(expected[np.isfinite(expected)], dtype=float).max(initial=0)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale + rounding)
