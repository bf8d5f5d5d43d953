"""sLSTM (Beck et al., 2024, "xLSTM"): an LSTM with an exponential input gate.

The normaliser n sums the gates, and h reads c / n. Both are kept divided by exp(m), which changes
no output and lets nothing overflow. The recurrent weights R mix units only within a head.
"""

import numpy as np

import minigrad as mg
from minigrad.models import Cell, Linear, Recurrent, uniform


class SLSTM(Cell):
    def __init__(self, input_size, hidden_size, heads=1):
        self.hidden_size, self.heads = hidden_size, heads
        size = hidden_size // heads
        self.W = Linear(input_size, 4 * hidden_size)
        self.R = uniform((heads, size, 4 * size), fan=size)

    def initial_state(self, batch):
        zeros = np.zeros((batch, self.hidden_size), np.float32)
        return {"h": zeros, "c": zeros, "n": zeros, "m": zeros - np.inf}

    def step(self, state, x):
        by_head = len(x), self.heads, -1
        Rh = mg.einsum("bhd,hde->bhe", state["h"].reshape(by_head), self.R)
        gates = mg.split(self.W(x).reshape(by_head) + Rh, 4, -1)
        a_z, a_i, a_f, a_o = (a.reshape(len(x), -1) for a in gates)

        log_f = mg.log_sigmoid(a_f)
        m = mg.maximum(log_f + state["m"], a_i).named("stabiliser")
        i = mg.exp(a_i - m).named("input")
        f = mg.exp(log_f + state["m"] - m).named("forget")
        o = mg.sigmoid(a_o).named("output")
        c = (f * state["c"] + i * mg.tanh(a_z)).named("c")
        n = (f * state["n"] + i).named("normaliser")
        h = (o * c / n).named("h")
        return {"h": h, "c": c, "n": n, "m": m}, h


if __name__ == "__main__":
    mg.manual_seed(0)
    layer = Recurrent(SLSTM, 3, 8, heads=2)
    y, state = layer(1000 * mg.random.normal((50, 2, 3)))
    largest = abs(y).max().item()
    print(f"the gates reach exp({state['m'].max().item():.0f}), and |h| only {largest:.2f}")
