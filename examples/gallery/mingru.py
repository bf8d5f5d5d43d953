"""minGRU (Feng et al., 2024, "Were RNNs All We Needed?"): a GRU whose gate sees only the input."""

import numpy as np

import minigrad as mg
from minigrad.models import Cell, LanguageModel, Linear


class MinGRU(Cell):
    def __init__(self, input_size, hidden_size):
        self.hidden_size = hidden_size
        self.W_z = Linear(input_size, hidden_size)
        self.W_h = Linear(input_size, hidden_size)

    def initial_state(self, batch):
        return np.zeros((batch, self.hidden_size), np.float32)

    def step(self, h, x):
        z = mg.sigmoid(self.W_z(x)).named("update")
        candidate = self.W_h(x).named("candidate")
        h = ((1 - z) * h + z * candidate).named("h")
        return h, h


if __name__ == "__main__":
    mg.manual_seed(0)
    model = LanguageModel(MinGRU, hidden_size=32, window=16)
    model.fit("the cat sat on the mat. " * 40, steps=200, progress=False)
    text = model.generate("the cat", 17, temperature=0)
    print("the cat" + text)
