"""Leaky integrate-and-fire neurons with a surrogate gradient (Neftci, Mostafa and Zenke, 2019).

A spike is a step function, whose slope is 0 wherever it has one. The backward pass uses a fast
sigmoid's slope in its place, as in SuperSpike (Zenke and Ganguli, 2018).
"""

import numpy as np

import minigrad as mg
from minigrad.models import Cell, Linear, Recurrent

spike = mg.defop(
    "spike",
    lambda u: (u > 0).astype(u.dtype),
    lambda g, y, u: g / (1 + 10 * abs(u)) ** 2,
)


class LIF(Cell):
    def __init__(self, input_size, hidden_size, alpha=0.8, beta=0.9):
        self.hidden_size, self.alpha, self.beta = hidden_size, alpha, beta
        self.W = Linear(input_size, hidden_size, bias=False)
        self.V = Linear(hidden_size, hidden_size, bias=False)

    def initial_state(self, batch):
        zeros = np.zeros((batch, self.hidden_size), np.float32)
        return zeros, zeros

    def step(self, state, x):
        current, potential = state
        S = spike(potential - 1).named("spikes")
        potential = (self.beta * potential + current - S).named("potential")
        current = (self.alpha * current + self.W(x) + self.V(S)).named("current")
        return (current, potential), S


if __name__ == "__main__":
    mg.manual_seed(0)
    layer, x = Recurrent(LIF, 10, 16), mg.random.bernoulli(0.2, (40, 8, 10))
    optimizer = mg.optim.Adam(layer.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        rates = layer(x)[0].mean((0, 1))
        ((rates - 0.25) ** 2).sum().backward()
        optimizer.step()
    print("each neuron learns to fire on a quarter of the steps:", rates.numpy().round(2))
