"""Generated cells: random steps over all that the compiler knows, and a way to compare loops."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import minigrad as mg
from minigrad.models import GRU, Dropout


class Parts:
    """What a generated step closes over. Each weight is made when it is first asked for."""

    layer = None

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
MOVES = BY_ROW | ACROSS_ROWS  # these can be exported too


def _scalars(p, a, b, n):
    first, *rest = mg.unstack(a, -1)
    return mg.stack([*rest[:3], -mg.sin(first) * b[..., 0], *rest[3:]], -1)


def _empty(p, a, b, n):
    whole, nothing = mg.split(a, [n], -1)
    zeros = nothing @ p.matrix("W", n, n)[:0] + nothing.sum(-1, keepdims=True)
    return mg.concat([b[..., :0], whole, mg.tanh(nothing)], -1) + zeros


def _integers(p, a, b, n):
    k = (a * 2.7 + 0.13).clip(-9, 9).astype(np.int8)
    mixed = (k % 3 + k // 2 - abs(k).astype(np.uint8) * (k > 0) + (k**2).max(-1)[..., None]) & 3
    return (b * mixed / 3).astype(a.dtype)


def _per_head(p, a, b, n):
    heads = mg.stack([a, b], -2)
    return mg.einsum("...hd,hde->...he", heads, p.weight("R", 2, n, n, scale=n**-0.5)).mean(-2)


def _state_by_state(p, a, b, n):
    keys = mg.stack([a, b, a * b, mg.tanh(a), -b], -2)
    memory = keys.mT @ mg.tanh(keys) / 5
    return (keys @ memory).sum(-2) / n + mg.einsum("...ij,...j->...i", memory, b) / n


def _likeliest(a):
    return mg.argmax(a + np.linspace(0, 0.1, a.shape[-1], dtype=a.dtype), -1)  # no near ties


def _cross_entropy(p, a, b, n):
    losses = mg.cross_entropy(a, _likeliest(b), reduction="none")
    smooth = mg.cross_entropy(b, _likeliest(a), reduction="none", label_smoothing=0.1)
    return b * mg.tanh(losses + smooth)[..., None]


def _energy(p, a, b, n):
    return a - 0.3 * mg.grad(lambda z: (mg.tanh(z @ p.matrix("W", n, n)) * b).sum(), a)


def _inner(p, a, b, n, **options):
    def step(h, x):
        h = mg.tanh(h @ p.matrix("U", n, n) + x * p.weight("g", n) + b)
        return h, h * x

    last, ys = mg.scan(step, a, mg.stack([a, b, a * b]), **options)
    return last + ys.mean(0)


def _layer(p, a, b, n, **options):
    if p.layer is None:
        p.layer = GRU(n, n, dtype=p.cell.dtype)
        p.leaves.update(enumerate(p.layer.parameters()))
    return p.layer(mg.stack([a, b]).reshape(2, -1, n), **options)[0].sum(0).reshape(a.shape)


def _some_lengths(a, steps):
    return _likeliest(a) % (steps + 1)


swish = mg.defop(
    "swish",
    lambda x, k: x * mg.sigmoid(k * x),
    lambda g, y, x, k: g * (k * y + mg.sigmoid(k * x) * (1 - k * y)),
    lambda g, y, x, k: g * y * (x - y),
)

FURTHER_BY_ROW = {
    "scalars": _scalars,
    "empty": _empty,
    "integers": _integers,
    "booleans": lambda p, a, b, n: b * ((a > 0.1) + (b < 0.2)) * ((a < 0.3) | p.mask),
    "float16": lambda p, a, b, n: (mg.tanh(a.astype("f2")) * b.astype("f2")).astype(a.dtype),
    "float32": lambda p, a, b, n: (a.astype("f4") @ p.matrix("W", n, n).astype("f4") + b).astype(
        a.dtype
    ),
    "float64": lambda p, a, b, n: (a * np.linspace(0.5, 1, n) + b).astype(a.dtype),
    "masked": lambda p, a, b, n: mg.softmax(mg.where(p.mask | (np.arange(n) == 0), a, -np.inf)) * b,
    "unused": lambda p, a, b, n: mg.split(
        mg.concat([a, b], -1) @ p.matrix("U", 2 * n, 3 * n), 3, -1
    )[1],
    "per head": _per_head,
    "state by state": _state_by_state,
    "lookup": lambda p, a, b, n: p.matrix("E", n, n)[_likeliest(a)] + b * 0.5,
    "taken": lambda p, a, b, n: a * mg.take_along_axis(b, _likeliest(a)[..., None], -1),
    "picked": lambda p, a, b, n: a[..., np.arange(n) // 2] + b[..., [-1]],
    "one hot": lambda p, a, b, n: mg.one_hot(_likeliest(a), n, a.dtype) * b + a,
    "cross entropy": _cross_entropy,
    "noise": lambda p, a, b, n: a + b * mg.random.normal(a.shape, a.dtype) * 0.3,
    "one draw": lambda p, a, b, n: (
        a * mg.random.uniform((), a.dtype) + b * mg.random.bernoulli(0.5, n)
    ),
    "sampled": lambda p, a, b, n: p.matrix("E", n, n)[mg.random.categorical(a > 0)] + b,
    "dropout": lambda p, a, b, n: Dropout(0.3)(a) + b,
    "defop": lambda p, a, b, n: swish(a, p.weight("g", n)) + swish(b, 2.0),
    "energy": _energy,
    "inner": _inner,
    "through a scan": lambda p, a, b, n: mg.grad(lambda z: _inner(p, z, b, n).sum(), a) / 2,
    "of weights": lambda p, a, b, n: a + _inner(p, p.non_leaf, p.weight("b", n), n),
    "inner reversed": lambda p, a, b, n: _inner(p, a, b, n, reverse=True, checkpoint=True),
    "inner ragged": lambda p, a, b, n: _inner(
        p, a.reshape(-1, n), b.reshape(-1, n), n, lengths=_some_lengths(a.reshape(-1, n), 3)
    ).reshape(a.shape),
    "layer": _layer,
    "ragged layer": lambda p, a, b, n: _layer(p, a, b, n, lengths=_some_lengths(b, 2).reshape(-1)),
    "activations": lambda p, a, b, n: mg.silu(a) - mg.gelu(b) + mg.elu(a) * mg.log_sigmoid(b) / 2,
    "small": lambda p, a, b, n: (
        mg.logaddexp(a, b) * mg.expm1(mg.tanh(b)) / (1 + mg.norm(a, axis=-1, keepdims=True))
    ),
    "moved": lambda p, a, b, n: (
        mg.roll(a, 1, -1)
        + mg.repeat(b, 2, -1)[..., :n] * mg.pad(a, [(0, 0)] * (a.ndim - 1) + [(1, 0)])[..., :n]
    ),
    "triangle": lambda p, a, b, n: mg.tril(a[..., None] * b[..., None, :]).mean(-1),
    "cumprod": lambda p, a, b, n: a + mg.cumprod(mg.tanh(b[..., :4]), -1).sum(-1, keepdims=True),
}
FURTHER_ACROSS_ROWS = {
    "0-d": lambda p, a, b, n: a * mg.tanh(b.reshape(-1)[0] * p.weight("s") + a.mean()),
    "other rows": lambda p, a, b, n: (
        a + mg.roll(b, 1, 0) * b[_likeliest(a.reshape(len(a), -1).T)[0]]
    ),
    "jacobian": lambda p, a, b, n: (
        a + mg.jacobian(lambda z: mg.tanh(z * b).sum(-1), p.weight("g", n), create_graph=True)
    ),
}
ALL_MOVES = MOVES | FURTHER_BY_ROW | FURTHER_ACROSS_ROWS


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
    in_a_dict: bool = False  # the state, along with a count of the steps
    spoilt: float | None = None  # what one element of the xs is replaced by
    derivative: str = "first"
    dtype: type = np.float64
    seed: int = 0

    @property
    def coarsest(self):
        """The dtype whose rounding shows in the results."""
        named = [np.dtype(name) for name, _, _ in self.moves if name.startswith("float")]
        return min([np.dtype(self.dtype), *named])

    def build(self):
        """The step, its first state, its xs, and all the leaves."""
        mg.manual_seed(self.seed)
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
                values.append(ALL_MOVES[name](p, a, b, n))
            new = [mg.tanh(values[-1] + values[-2] + state[0]), *state[2:], *state[:1]]
            return tuple(new[: self.states]), (new[0], values[-1])

        with mg.eager():
            step(state, xs[0])  # makes the weights, so that the step is pure from now on
        # The plain loop shows a row of length 0 the data of another, and so its NaN.
        if self.spoilt is not None and not self.tokens and 0 not in (self.lengths or ()):
            place = np.arange(xs.size).reshape(xs.shape) == p.rng.integers(xs.size)
            xs.assign(np.where(place, self.spoilt, xs.numpy()))
        return step, state, xs, list(p.leaves.values())

    def outputs(self, step, state, xs):
        options = {"reverse": self.reverse, "lengths": self.lengths, "checkpoint": self.checkpoint}
        if not self.in_a_dict:
            return mg.scan(step, state, xs, **options)

        def counting(state, x):
            new, (h, y) = step(state["parts"], x["x"])
            return {"count": state["count"] + 1, "parts": new}, (h, y * (state["count"] != 1))

        state = {"parts": state, "count": np.zeros((*state[0].shape[:-1], 1), np.int32)}
        state, ys = mg.scan(counting, state, {"x": xs}, **options)
        return state["parts"], ys

    @np.errstate(all="ignore")
    def results(self):
        """The outputs, then each leaf's derivative or None."""
        step, state, xs, leaves = self.build()
        if self.derivative == "jvp":
            moved = lambda h: self.outputs(step, (h, *state[1:]), xs)[1][0]  # noqa: E731
            return [mg.jvp(moved, state[0], _pattern(state[0])).numpy()]
        state, ys = self.outputs(step, state, xs)
        loss = scored({"both": state + ys, "state": state[:1], "y": ys[1:]}[self.loss_on])
        if self.derivative == "second" and loss.requires_grad:
            trained = [leaf for leaf in leaves if leaf.requires_grad]
            loss = scored(mg.grad(loss, trained, create_graph=True))
        if loss.requires_grad:
            loss.backward()
        return [y.numpy() for y in state + ys] + [leaf.grad for leaf in leaves]

    def check(self):
        assert_loops_agree(self.results, self.coarsest)


def _pattern(y):
    return np.cos(np.arange(y.size)).reshape(y.shape)


def scored(ys):
    """A loss in which each element has a weight of its own."""
    return sum((y * _pattern(y)).sum() for y in ys)


@st.composite
def cells(draw, widths=(1, 2, 3, 5, 8, 16, 17, 20, 33, 70), dtypes=(np.float64, np.float32)):
    width, steps = draw(st.sampled_from(widths)), draw(st.integers(1, 6))
    batch = draw(st.sampled_from([3, None, 1, 2, 7, min(width, 20)]))
    ragged = batch is not None and draw(st.booleans())
    names = st.sampled_from(sorted(ALL_MOVES if draw(st.booleans()) else BY_ROW | FURTHER_BY_ROW))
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
        in_a_dict=draw(st.booleans()),
        spoilt=draw(st.sampled_from([None] * 6 + [np.nan, np.inf])),
        derivative=draw(st.sampled_from(["first"] * 4 + ["second", "jvp"])),
        dtype=draw(st.sampled_from(dtypes)),
        seed=draw(st.integers(0, 999)),
    )


TOLERANCES = {"float16": (2e-2, 5e-3), "float32": (2e-4, 1e-5), "float64": (1e-10, 1e-14)}


def assert_loops_agree(results, dtype=np.float64):
    """`results()` gives the same list of arrays compiled and as the plain loop."""
    compiled = results()
    with mg.eager():
        assert_close(compiled, results(), dtype)


def assert_close(results, references, dtype=np.float64):
    """Each array is close, relative to its largest element or to the rounding of a sum near 1."""
    tolerance, rounding = TOLERANCES[np.dtype(dtype).name]
    for got, expected in zip(results, references, strict=True):
        if got is None or expected is None:  # no gradient, or one of zeros
            assert not np.any(got) and not np.any(expected)
            continue
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        scale = np.abs(expected[np.isfinite(expected)], dtype=float).max(initial=0)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale + rounding)
