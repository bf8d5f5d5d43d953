import numpy as np

import minigrad as mg
from minigrad import viz
from minigrad.models import RNN, Linear

np.seterr(all="ignore")  # one run is meant to overflow
curves = {"clipped": [], "not clipped": []}
for name, curve in curves.items():
    mg.manual_seed(0)  # both runs get the same weights and data
    rnn, head = RNN(1, 8, nonlinearity="identity", bias=False), Linear(8, 1, bias=False)
    weights = rnn.parameters() + head.parameters()
    optimizer = mg.optim.SGD(weights, lr=0.02)
    for x in mg.random.normal((500, 10, 32, 1)):
        loss = mg.mse_loss(head(rnn(x)[0][-1]), x.sum(axis=0))
        curve.append(loss.item())
        if not np.isfinite(curve[-1]):
            print(f"{name}: overflowed at update {len(curve)}")
            break
        optimizer.zero_grad()
        loss.backward()
        if name == "clipped":
            mg.optim.clip_grad_norm(weights, 1.0)
        optimizer.step()
    else:
        print(f"{name}: went from {curve[0]:.2g} to {curve[-1]:.2g}")

chart = viz.training_curves(curves, log=True)
chart.axes[0].set_ylim(min(curves["clipped"]) / 3, 1000 * max(curves["clipped"]))
chart.save("clipping.png")
