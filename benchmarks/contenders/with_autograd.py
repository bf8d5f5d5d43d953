"""HIPS autograd, on the hand-written loop."""

from types import SimpleNamespace

import autograd
import autograd.numpy as anp
from equations import CELLS, Trial, summary

xp = SimpleNamespace(
    sigmoid=lambda z: 0.5 * anp.tanh(0.5 * z) + 0.5,
    tanh=anp.tanh,
    sqrt=anp.sqrt,
    split=lambda z, parts: anp.split(z, parts, -1),
    row_mean=lambda z: anp.mean(z, -1, keepdims=True),
)


def loop(row):
    weights, xs = row.data()

    def loss(w):
        w, state, ys = {name: w[name] for name in weights}, row.zeros(), []
        for x in xs:
            state = CELLS[row.cell].step(xp, w, state, x @ w["Wx"] + w["b"])
            ys.append(state[0])
        return anp.mean(anp.stack(ys) ** 2)

    both = autograd.value_and_grad(loss)
    return Trial(lambda: both(weights), lambda out: summary(out[0], *out[1].values()))
