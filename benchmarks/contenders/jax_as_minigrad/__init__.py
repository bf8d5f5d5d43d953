"""JAX under minigrad's names, so that one source runs on both libraries."""

import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp

from . import models, random
from .loop import scan


def defop(name, forward, rule):
    op = jax.custom_vjp(forward)
    op.defvjp(lambda x: (y := forward(x), (y, x)), lambda saved, g: (rule(g, *saved),))
    return op


def cross_entropy(logits, targets):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1).mean()


FROM_NUMPY = "argmax broadcast_to cos einsum exp logaddexp maximum pad roll sin split sqrt stack"
FROM_NUMPY += " take_along_axis tanh tril where"
FROM_NN = "elu log_sigmoid log_softmax logsumexp sigmoid silu softmax softplus"

mg = SimpleNamespace(
    **{name: getattr(jnp, name) for name in FROM_NUMPY.split()},
    **{name: getattr(jax.nn, name) for name in FROM_NN.split()},
    concat=jnp.concatenate,
    norm=jnp.linalg.norm,
    tensor=lambda values, requires_grad, dtype: jnp.asarray(values, dtype),
    grad=lambda f, x: jax.grad(f)(x),
    jacobian=lambda f, x: jax.jacrev(f)(x),
    cross_entropy=cross_entropy,
    defop=defop,
    scan=scan,
    random=random,
    manual_seed=random.manual_seed,
)


def load(path):
    """The globals of a file, for which `import minigrad` has given JAX."""
    jax.core.Tracer.named = lambda self, name: self
    with mock.patch.dict(sys.modules, {"minigrad": mg, "minigrad.models": models}):
        return runpy.run_path(path)
