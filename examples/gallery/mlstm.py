"""mLSTM (Beck et al., 2024, "xLSTM"): an LSTM whose memory is a matrix of values by keys.

Each head stores v kᵀ in C, and reads it with a query. As in the sLSTM, the input gate is
exponential, and C and the normaliser n are kept divided by exp(m).
"""

import numpy as np

import minigrad as mg
from minigrad.models import Cell, Linear, Recurrent


class MLSTM(Cell):
    def __init__(self, input_size, hidden_size, heads=1):
        self.heads, self.size = heads, hidden_size // heads
        self.W_q, self.W_k, self.W_v, self.W_o = (Linear(input_size, hidden_size) for _ in range(4))
        self.w_i, self.w_f = Linear(input_size, heads), Linear(input_size, heads)

    def initial_state(self, batch):
        C = np.zeros((batch, self.heads, self.size, self.size), np.float32)
        n = np.zeros((batch, self.heads, self.size), np.float32)
        m = np.zeros((batch, self.heads, 1), np.float32)
        return C, n, m

    def step(self, state, x):
        C, n, m_before = state
        by_head = len(x), self.heads, -1
        q = self.W_q(x).reshape(by_head).named("query")
        k = (self.W_k(x).reshape(by_head) / self.size**0.5).named("key")
        v = self.W_v(x).reshape(by_head).named("value")

        log_i = self.w_i(x).reshape(by_head)
        log_f = mg.log_sigmoid(self.w_f(x)).reshape(by_head)
        m = mg.maximum(log_f + m_before, log_i).named("stabiliser")
        i = mg.exp(log_i - m).named("input")
        f = mg.exp(log_f + m_before - m).named("forget")
        o = mg.sigmoid(self.W_o(x)).named("output")

        C = (f[..., None] * C + i[..., None] * mg.einsum("bhv,bhk->bhvk", v, k)).named("C")
        n = (f * n + i * k).named("normaliser")
        scale = mg.maximum(abs((n * q).sum(-1, keepdims=True)), mg.exp(-m))
        read = mg.einsum("bhvk,bhk->bhv", C, q) / scale
        h = (o * read.reshape(len(x), -1)).named("h")
        return (C, n, m), h


if __name__ == "__main__":
    mg.manual_seed(0)
    layer = Recurrent(MLSTM, 3, 8, heads=2)
    y, (C, n, m) = layer(mg.random.normal((50, 5, 3)))
    print("outputs", y.shape, "from a memory of (layers, batch, heads, values, keys) =", C.shape)
