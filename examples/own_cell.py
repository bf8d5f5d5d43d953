"""A cell that the library has never seen gets every option of a layer, and runs compiled."""

import numpy as np

import minigrad as mg
from minigrad.models import Cell, LanguageModel, Linear, Recurrent, uniform


class PeepholeLSTM(Cell):
    """An LSTM whose gates also look at the cell state (Gers and Schmidhuber, 2000)."""

    def __init__(self, input_size, hidden_size):
        self.hidden_size = hidden_size
        self.gates = Linear(hidden_size + input_size, 4 * hidden_size)
        self.p_f = uniform(hidden_size, fan=hidden_size)
        self.p_i = uniform(hidden_size, fan=hidden_size)
        self.p_o = uniform(hidden_size, fan=hidden_size)

    def initial_state(self, batch):
        return np.zeros((batch, self.hidden_size)), np.zeros((batch, self.hidden_size))

    def step(self, state, x):
        h, C = state
        a_f, a_i, a_c, a_o = mg.split(self.gates(mg.concat([h, x], -1)), 4, -1)
        f = mg.sigmoid(a_f + self.p_f * C).named("forget")
        i = mg.sigmoid(a_i + self.p_i * C).named("input")
        C = (f * C + i * mg.tanh(a_c)).named("C")
        o = mg.sigmoid(a_o + self.p_o * C).named("output")
        h = (o * mg.tanh(C)).named("h")
        return (h, C), h


mg.manual_seed(0)

layer = Recurrent(PeepholeLSTM, 3, 8, bidirectional=True, recurrent_dropout=0.2)
y, (h, C) = layer(np.ones((10, 2, 3)), lengths=[10, 4])
print("outputs", y.shape, "and states", h.shape)

model = LanguageModel(PeepholeLSTM, hidden_size=32, window=16)
model.fit("the cat sat on the mat. " * 40, steps=120, progress=False)
text = model.generate("the cat", 17, temperature=0)
print("the cat" + text)
