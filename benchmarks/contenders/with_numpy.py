"""NumPy by hand, with as few calls as a careful user would make."""

import numpy as np
from equations import Trial, summary


def stream(row):
    (w, xs), n = row.data(), row.hidden
    W, b, xs = np.concatenate([w["Wx"], w["Wh"]]), w["b"], [*xs[:, 0]]

    def step(x, h, c):
        z = np.concatenate([x, h]) @ W + b
        gates = 1 / (1 + np.exp(-z))
        c = gates[n : 2 * n] * c + gates[:n] * np.tanh(z[2 * n : 3 * n])
        return gates[3 * n :] * np.tanh(c), c

    def run():
        h = c = np.zeros(n, np.float32)
        for x in xs:
            h, c = step(x, h, c)
        return h

    return Trial(run, lambda y: summary((y**2).mean()))


def sgemm(row):
    a = np.ones((row.hidden, row.hidden), np.float32)
    return Trial(lambda: a @ a, lambda c: [])
