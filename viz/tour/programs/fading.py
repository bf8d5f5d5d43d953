import numpy as np

import minigrad as mg
from minigrad import viz

mg.manual_seed(0)
W = mg.random.normal((8, 8), np.float64).numpy()
W_s = mg.tensor(0.85 * W / abs(np.linalg.eigvals(W)).max(), requires_grad=True)
last, _ = mg.scan(lambda S, _: ((W_s @ S).named("S"), None), np.ones(8), steps=40)
(line,) = mg.timelines(last)
powers = {t: line.jacobian("S", 0, t) for t in (1, 5, 10, 40)}

chart = viz.Chart((6.4, 2.4), layout="constrained")
peak = max(abs(power).max() for power in powers.values())
for axes, (t, power) in zip(chart.subplots(1, 4), powers.items()):
    print(f"largest at step {t}: {abs(power).max():.2g}")
    image = axes.imshow(power, "RdBu_r", vmin=-peak, vmax=peak)
    axes.set(title=f"t = {t}", xticks=[], yticks=[])
chart.colorbar(image, ax=chart.axes, location="bottom", aspect=40)
chart.save("fading.png")
