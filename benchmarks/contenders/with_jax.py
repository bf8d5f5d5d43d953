"""JAX: one jitted function around `lax.scan`, with the input's product taken before the loop."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
from equations import CELLS, Trial, summary

xp = SimpleNamespace(
    sigmoid=jax.nn.sigmoid,
    tanh=jnp.tanh,
    sqrt=jnp.sqrt,
    split=lambda z, parts: jnp.split(z, parts, -1),
    row_mean=lambda z: z.mean(-1, keepdims=True),
)


def _outputs(row, w, x):
    def step(state, xw):
        state = CELLS[row.cell].step(xp, w, state, xw)
        return state, state[0]

    return jax.lax.scan(step, tuple(row.zeros()), x @ w["Wx"] + w["b"])[1]


def own_cell(row):
    w, x = jax.device_put(row.data())
    both = jax.jit(jax.value_and_grad(lambda w, x: (_outputs(row, w, x) ** 2).mean()))
    return Trial(
        lambda: jax.block_until_ready(both(w, x)), lambda out: summary(out[0], *out[1].values())
    )


layer = own_cell


def inference(row):
    w, x = jax.device_put(row.data())
    outputs = jax.jit(lambda w, x: _outputs(row, w, x))
    return Trial(lambda: outputs(w, x).block_until_ready(), lambda y: summary((y**2).mean()))
