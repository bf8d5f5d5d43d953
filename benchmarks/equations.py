"""The cells that are timed, written once for every library.

A cell is `step(xp, w, state, xw)`, where xw = x @ w["Wx"] + w["b"] and `xp` holds one library's
functions. The peers compute xw for all steps before their loop, as their best users would.
minigrad computes it in the step, as a newcomer would.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Equations(NamedTuple):
    step: Callable
    gates: int  # xw and h @ Wh are this many times as wide as the state
    states: int = 1
    vectors: tuple[tuple[str, int], ...] = ()  # other weights, and their widths in states


def rnn(xp, w, state, xw):
    return (xp.tanh(xw + state[0] @ w["Wh"]),)


def lstm(xp, w, state, xw):
    h, c = state
    i, f, g, o = xp.split(xw + h @ w["Wh"], 4)
    c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
    return xp.sigmoid(o) * xp.tanh(c), c


def gru(xp, w, state, xw):
    (h,) = state
    (rx, zx, nx), (rh, zh, nh) = xp.split(xw, 3), xp.split(h @ w["Wh"], 3)
    r, z = xp.sigmoid(rx + rh), xp.sigmoid(zx + zh)
    return ((1 - z) * xp.tanh(nx + r * (nh + w["bn"])) + z * h,)


def peephole(xp, w, state, xw):
    h, c = state
    i, f, g, o = xp.split(xw + h @ w["Wh"], 4)
    c = xp.sigmoid(f + w["pf"] * c) * c + xp.sigmoid(i + w["pi"] * c) * xp.tanh(g)
    return xp.sigmoid(o + w["po"] * c) * xp.tanh(c), c


def layer_norm(xp, w, state, xw):
    def normalised(z, gain):
        centred = z - xp.row_mean(z)
        return centred / xp.sqrt(xp.row_mean(centred * centred) + 1e-2) * gain

    h, c = state
    i, f, g, o = xp.split(normalised(xw + h @ w["Wh"], w["gain"]) + w["shift"], 4)
    c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
    return xp.sigmoid(o) * xp.tanh(normalised(c, w["c_gain"])), c


def multiplicative(xp, w, state, xw):
    """A minimal gated unit whose two products meet by multiplication."""
    (h,) = state
    hw = h @ w["Wh"]
    f, n = xp.split(w["alpha"] * xw * hw + xw + hw, 2)
    return (h + xp.sigmoid(f) * (xp.tanh(n) - h),)


CELLS = {
    "rnn": Equations(rnn, 1),
    "lstm": Equations(lstm, 4, 2),
    "gru": Equations(gru, 3, 1, (("bn", 1),)),
    "peephole": Equations(peephole, 4, 2, (("pf", 1), ("pi", 1), ("po", 1))),
    "layer-norm": Equations(layer_norm, 4, 2, (("gain", 4), ("shift", 4), ("c_gain", 1))),
    "multiplicative": Equations(multiplicative, 2, 1, (("alpha", 2),)),
}


class Row(NamedTuple):
    cell: str
    steps: int
    batch: int
    inputs: int
    hidden: int

    def data(self):
        """The weights and the input, the same in every process."""
        cell, n, rng = CELLS[self.cell], self.hidden, np.random.default_rng(0)
        shapes = {"Wx": (self.inputs, cell.gates * n), "Wh": (n, cell.gates * n)}
        shapes |= {"b": (cell.gates * n,)} | {name: (k * n,) for name, k in cell.vectors}
        weights = {name: rng.uniform(-1, 1, shape) / n**0.5 for name, shape in shapes.items()}
        x = rng.standard_normal((self.steps, self.batch, self.inputs), np.float32)
        return {name: w.astype(np.float32) for name, w in weights.items()}, x

    def torch_state(self):
        """The weights of a built-in cell, under PyTorch's keys."""
        w, _ = self.data()
        hidden_bias = np.zeros_like(w["b"])
        if self.cell == "gru":
            hidden_bias[-self.hidden :] = w["bn"]
        arrays = {"weight_ih": w["Wx"].T, "weight_hh": w["Wh"].T}
        arrays |= {"bias_ih": w["b"], "bias_hh": hidden_bias}
        return {f"{name}_l0": np.ascontiguousarray(array) for name, array in arrays.items()}

    def flops(self, backward):
        """Of the products alone. Backward needs the weights' gradients, and the state's."""
        depth = 2 * self.inputs + 3 * self.hidden if backward else self.inputs + self.hidden
        return 2 * self.steps * self.batch * depth * CELLS[self.cell].gates * self.hidden

    def zeros(self):
        return [np.zeros((self.batch, self.hidden), np.float32)] * CELLS[self.cell].states


class Trial(NamedTuple):
    """`run` is timed. `between` is not, and `check` gives numbers that all libraries agree on."""

    run: Callable
    check: Callable
    between: Callable = lambda: None


def summary(loss, *gradients):
    """The loss and the norm of the weight matrices' gradients, which no layout changes."""
    squares = sum((np.asarray(g, float) ** 2).sum() for g in gradients if np.ndim(g) == 2)
    return [float(loss), float(squares) ** 0.5]


def norms(result, *gradients):
    """One for each array. A gradient that should be 0 is only rounding, so they have a floor."""
    first, *rest = (float(np.linalg.norm(np.asarray(a, float))) for a in (result, *gradients))
    return [first, *(norm + 1e-3 * max(rest) for norm in rest)]


def learning(run):
    """A trial of an update that returns its loss. How fast that falls checks the optimizer too."""

    def check(first):
        later = [float(run()) for _ in range(4)]
        return [float(first), float(first) - later[-1]]

    return Trial(run, check)


OUTPUTS, RATE = 10, 1e-3


def regression_data(row):
    """For an update: the head's weight and bias, and the targets."""
    rng = np.random.default_rng(1)
    shapes = (OUTPUTS, row.hidden), (OUTPUTS,)
    head = [(rng.normal(size=shape) * 0.1).astype(np.float32) for shape in shapes]
    return head, 1 + rng.standard_normal((row.steps, row.batch, OUTPUTS), np.float32)


EMBEDDING = 32


def language_data(row):
    """For a row whose `inputs` is the vocabulary: the LSTM's row, the other weights, the tokens."""
    rng = np.random.default_rng(1)
    shapes = (row.inputs, EMBEDDING), (row.inputs, row.hidden), (row.inputs,)
    scales = 1, 0.1, 0.01  # so that the likeliest token depends on those before it
    weights = [rng.normal(0, *pair).astype(np.float32) for pair in zip(scales, shapes)]
    tokens = rng.integers(0, row.inputs, (row.steps + 1, row.batch))
    return row._replace(inputs=EMBEDDING), weights, tokens
