"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2025): a memory that corrects what it recalls.

    S ← α S (I − β k kᵀ) + β v kᵀ

α fades everything, and β moves the value under the key k towards v. The paper's block also has
short convolutions before q, k and v, like the one in mamba.py.
"""

import numpy as np

import minigrad as mg
from minigrad.models import Cell, Linear, Recurrent, RMSNorm, uniform


def unit(x):
    return x / (mg.norm(x, axis=-1, keepdims=True) + 1e-6)


class GatedDeltaNet(Cell):
    def __init__(self, input_size, hidden_size, heads=1):
        self.heads, self.size = heads, hidden_size // heads
        self.W_q, self.W_k, self.W_v, self.W_g = (Linear(input_size, hidden_size) for _ in range(4))
        self.w_alpha, self.w_beta = Linear(input_size, heads), Linear(input_size, heads)
        self.log_rate = uniform(heads, fan=1)
        self.norm = RMSNorm(self.size, eps=1e-5)
        self.W_o = Linear(hidden_size, hidden_size, bias=False)

    def initial_state(self, batch):
        return np.zeros((batch, self.heads, self.size, self.size), np.float32)

    def step(self, S, x):
        by_head = len(x), self.heads, -1
        q = unit(mg.silu(self.W_q(x)).reshape(by_head)).named("query")
        k = unit(mg.silu(self.W_k(x)).reshape(by_head)).named("key")
        v = mg.silu(self.W_v(x)).reshape(by_head).named("value")
        alpha = mg.exp(-mg.exp(self.log_rate) * mg.softplus(self.w_alpha(x))).named("α")
        beta = mg.sigmoid(self.w_beta(x)).named("β")

        S = alpha[..., None, None] * S
        error = (v - mg.einsum("bhvk,bhk->bhv", S, k)).named("error")
        S = (S + mg.einsum("bhv,bhk->bhvk", beta[..., None] * error, k)).named("S")
        o = self.norm(mg.einsum("bhvk,bhk->bhv", S, q)).reshape(len(x), -1)
        return S, self.W_o(o * mg.silu(self.W_g(x))).named("y")


if __name__ == "__main__":
    mg.manual_seed(0)
    layer = Recurrent(GatedDeltaNet, 3, 8, heads=2)
    y, S = layer(mg.random.normal((50, 5, 3)))
    print("outputs", y.shape, "from a memory of (layers, batch, heads, values, keys) =", S.shape)
