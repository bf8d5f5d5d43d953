import numpy as np

import minigrad as mg
from minigrad import viz

mg.manual_seed(0)


def loss_for(W_s):
    def step(S, x):
        return mg.tanh(W_x * x + W_s * S).named("S"), None

    last, _ = mg.scan(step, np.float64(0), np.array([1.0, 2.0, -1.0]))
    return (last - 1) ** 2


W_x = mg.tensor(np.float64(0.5), name="W_x")
W_s = mg.tensor(np.float64(-0.8), requires_grad=True, name="W_s")
loss = loss_for(W_s)
print(viz.equations(loss, gradients=True))

(line,) = mg.timelines(loss)
for t, term in enumerate(line.terms(W_s), 1):
    print(f"term {t}: {term:z.4f}")
print(f"their sum: {line.terms(W_s).sum():.4f}")
print(f"by nudging: {(loss_for(W_s + 1e-6) - loss).item() / 1e-6:.4f}")
