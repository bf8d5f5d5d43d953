"""The layers that the papers use. A module is a pytree, whose JAX arrays are its weights."""

import jax
import jax.numpy as jnp

from .random import bernoulli, generator

GRU = LanguageModel = Recurrent = None  # the gallery imports them only for its demonstrations


class Module:
    def __init_subclass__(cls):
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self):
        fixed = {k: v for k, v in vars(self).items() if isinstance(v, int | float | None)}
        learnt = {k: v for k, v in vars(self).items() if k not in fixed}
        return [*learnt.values()], (tuple(learnt), tuple(fixed.items()))

    @classmethod
    def tree_unflatten(cls, structure, values):
        (names, fixed), module = structure, object.__new__(cls)
        vars(module).update([*zip(names, values), *fixed])
        return module

    def __call__(self, *inputs):
        return self.forward(*inputs)


Cell = Module


def uniform(shape, fan):
    return jnp.asarray(generator.uniform(-(fan**-0.5), fan**-0.5, shape), jnp.float32)


class Linear(Module):
    def __init__(self, inputs, outputs, bias=True):
        self.weight = uniform((outputs, inputs), inputs).T
        self.bias = uniform(outputs, inputs) if bias else None

    def forward(self, x):
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


class Embedding(Module):
    def __init__(self, tokens, size):
        self.weight = jnp.asarray(generator.standard_normal((tokens, size)), jnp.float32)

    def forward(self, tokens):
        return self.weight[tokens]


class RMSNorm(Module):
    def __init__(self, size, eps):
        self.weight, self.eps = jnp.ones(size), eps

    def forward(self, x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.eps) * self.weight


class Dropout(Module):
    def __init__(self, p):
        self.p = p

    def forward(self, x):
        return jnp.where(bernoulli(1.0 - self.p, x.shape), x / (1 - self.p), 0)
