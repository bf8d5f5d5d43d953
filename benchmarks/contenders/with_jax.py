"""JAX: one jitted function around `lax.scan`, with the input's product taken before the loop."""

import functools
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from contenders import jax_as_minigrad
from equations import CELLS, RATE, Trial, language_data, learning, norms, regression_data, summary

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


def _training(row, loss):
    w, x = jax.device_put(row.data())
    both = jax.jit(jax.value_and_grad(loss))
    return Trial(
        lambda: jax.block_until_ready(both(w, x)), lambda out: summary(out[0], *out[1].values())
    )


def _loss(row, w, x):
    return (_outputs(row, w, x) ** 2).mean()


def _squares(tree):
    return sum((leaf**2).sum() for leaf in jax.tree.leaves(tree))


def own_cell(row):
    return _training(row, functools.partial(_loss, row))


layer = own_cell


def inference(row):
    w, x = jax.device_put(row.data())
    outputs = jax.jit(lambda w, x: _outputs(row, w, x))
    return Trial(lambda: outputs(w, x).block_until_ready(), lambda y: summary((y**2).mean()))


def jvp(row):
    @jax.jit
    def tangent(w, x, v):
        return jax.jvp(lambda Wh: _outputs(row, w | {"Wh": Wh}, x), [w["Wh"]], [v])[1]

    w, x = jax.device_put(row.data())
    return Trial(lambda: tangent(w, x, w["Wh"]).block_until_ready(), norms)


def second(row):
    return _training(row, lambda w, x: _squares(jax.grad(_loss, 1)(row, w, x)))


def _trial(job):
    def function(model, key, *data):
        with jax_as_minigrad.random.using(key):
            return job.function(model, *data)

    timed = jax.value_and_grad(function) if job.backward else function
    # A module's own flattening is Python, so it is done here, and not in each call.
    weights, structure = jax.tree.flatten(job.model)
    flat = jax.jit(lambda w, *rest: jax.tree.leaves(timed(structure.unflatten(w), *rest)))
    arguments = weights, jax.random.key(0), *jax.device_put(job.data)
    return Trial(lambda: jax.block_until_ready(flat(*arguments)), lambda out: norms(*out))


def paper(row):
    papers = jax_as_minigrad.load(str(Path(__file__).parents[1] / "papers.py"))["PAPERS"]
    return papers[row.cell].trial(row, _trial)


def update(row):
    """Clipping and Adam are written out, and compile to what Optax's do."""

    def loss_of(w, x, y):
        return ((_outputs(row, w, x) @ w["head"] + w["bias"] - y) ** 2).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x, y):
        w, m, v, t = state
        loss, g = jax.value_and_grad(loss_of)(w, x, y)
        scale, t = jnp.minimum(1, 1 / jnp.sqrt(_squares(g))), t + 1
        m = {k: 0.9 * m[k] + 0.1 * scale * g[k] for k in w}
        v = {k: 0.999 * v[k] + 0.001 * (scale * g[k]) ** 2 for k in w}
        spread = {k: jnp.sqrt(v[k] / (1 - 0.999**t)) + 1e-8 for k in w}
        w = {k: w[k] - RATE * m[k] / (1 - 0.9**t) / spread[k] for k in w}
        return (w, m, v, t), loss

    (w, x), ((head, bias), y) = row.data(), regression_data(row)
    w, x, y = jax.tree.map(jnp.array, (w | {"head": head.T, "bias": bias}, x, y))
    state = w, *(jax.tree.map(jnp.zeros_like, w) for _ in "mv"), jnp.float32(0)

    def run():
        nonlocal state
        state, loss = step(state, x, y)
        return loss.block_until_ready()

    return learning(run)


def generate(row):
    inner, (table, head, bias), _ = language_data(row)
    weights = jax.device_put(inner.data()[0] | {"table": table, "head": head.T, "bias": bias})

    @jax.jit
    def sample(w, key, temperature):
        def step(carried, noise):
            state, token = carried
            state = CELLS[row.cell].step(xp, w, state, w["table"][token] @ w["Wx"] + w["b"])
            token = jnp.argmax(state[0] @ w["head"] + w["bias"] + noise, -1)
            return (state, token), token[0]

        noise = temperature * jax.random.gumbel(key, (row.steps, row.inputs))
        return jax.lax.scan(step, (tuple(row.zeros()), jnp.zeros(1, int)), noise)[1]

    key = jax.random.key(0)
    return Trial(
        lambda: sample(weights, key, 1.0).tolist(),
        lambda _: sample(weights, key, 0.0).tolist()[:20],
    )
