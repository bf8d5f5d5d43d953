import numpy as np

import minigrad as mg
from minigrad import viz
from minigrad.models import LSTM, RNN

mg.manual_seed(0)
y, _ = LSTM(1, 1, forget_bias=3)(mg.tensor([[[1.0]], [[2.0]], [[-1.0]]], name="x"))
loss = ((y[-1] - 1) ** 2).sum().named("L")
viz.draw(loss, gradients=True, values=True).save("survival.svg")

(line,) = mg.timelines(loss)
f, C, gradient = (a.ravel() for a in (line.values["forget"], line.values["C"], line.gradients["C"]))
for t in range(3):
    print(f"Forward, step {t + 1}: the forget gate is {f[t]:.2f}, and C becomes {C[t]:.2f}")
print(f"The loss: {loss.item():.2f}")
for t in reversed(range(3)):
    print(f"Backward, step {t + 1}: the gradient of C is {gradient[t]:+.2f}")

x = mg.random.normal((50, 1, 4))
layers = {"RNN": RNN(4, 32, dtype=np.float64), "LSTM": LSTM(4, 32, forget_bias=5)}
lines = {name: mg.timelines(layer(x)[0][-1].sum())[0] for name, layer in layers.items()}
for name, state in ("RNN", "S"), ("LSTM", "C"):
    sizes = lines[name].norms(state)
    print(f"{name} at step 50: {sizes[-1]:.2g}\n{name} at step 1: {sizes[0]:.2g}")
print(viz.equations(layers["LSTM"](x), gradients=True))

chart = viz.gradient_flow(lines)
chart.save("survival.png")
