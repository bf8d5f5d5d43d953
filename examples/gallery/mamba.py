"""A Mamba block (Gu and Dao, 2023): a state space model whose Δ, B and C depend on the input.

Each channel has a state of its own, which a large Δ replaces and a small one keeps.
"""

import math

import numpy as np

import minigrad as mg
from minigrad.models import Linear, Module, uniform


def parameter(values):
    return mg.tensor(values, requires_grad=True, dtype=np.float32)


class Mamba(Module):
    """From (steps, batch, size) to the same shape."""

    def __init__(self, size, state_size=16, expand=2, window=4):
        channels, rank = expand * size, math.ceil(size / 16)
        self.W_in = Linear(size, 2 * channels, bias=False)
        self.kernel = uniform((window, channels), fan=window)
        self.kernel_bias = uniform(channels, fan=window)
        self.W_B = Linear(channels, state_size, bias=False)
        self.W_C = Linear(channels, state_size, bias=False)
        self.W_down = Linear(channels, rank, bias=False)
        self.W_up = Linear(rank, channels, bias=False)
        self.delta_bias = parameter(np.log(np.expm1(np.geomspace(0.001, 0.1, channels))))
        self.log_A = parameter(np.log(np.tile(np.arange(1, state_size + 1), (channels, 1))))
        self.D = parameter(np.ones(channels))
        self.W_out = Linear(channels, size, bias=False)

    def forward(self, u):
        x, z = mg.split(self.W_in(u), 2, -1)
        x = mg.silu(self.convolve(x))
        return self.W_out(self.selective_scan(x) * mg.silu(z))

    def convolve(self, x):
        """Each channel by itself, over this step and the few before it."""
        padded = mg.pad(x, ((len(self.kernel) - 1, 0), (0, 0), (0, 0)))
        return sum(w * padded[i : i + len(x)] for i, w in enumerate(self.kernel)) + self.kernel_bias

    def selective_scan(self, xs):
        A = -mg.exp(self.log_A)

        def step(h, x):
            B, C = self.W_B(x).named("B"), self.W_C(x).named("C")
            delta = mg.softplus(self.W_up(self.W_down(x)) + self.delta_bias).named("Δ")
            A_bar = mg.exp(delta[:, :, None] * A)
            B_bar = delta[:, :, None] * B[:, None, :]
            h = (A_bar * h + B_bar * x[:, :, None]).named("h")
            return h, (mg.einsum("bdn,bn->bd", h, C) + self.D * x).named("y")

        return mg.scan(step, np.zeros((xs.shape[1], *A.shape), xs.dtype), xs)[1]


if __name__ == "__main__":
    mg.manual_seed(0)
    block, u = Mamba(8), mg.random.normal((30, 1, 8))
    reach = abs(mg.grad(lambda u: block(u)[20].sum(), u)).sum((1, 2)).numpy()
    print("step 20 depends on steps", np.flatnonzero(reach))
