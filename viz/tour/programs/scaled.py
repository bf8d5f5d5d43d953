import numpy as np

import minigrad as mg
from minigrad import viz
from minigrad.models import RNNCell, orthogonal

mg.manual_seed(0)
rotation = orthogonal((64, 64)).numpy()
x, lines = mg.random.normal((50, 1, 4), np.float64), {}
for scale in 0.5, 1.2, 4:
    cell = RNNCell(4, 64, dtype=np.float64)
    cell.W_s.assign(scale * rotation)
    last, _ = mg.scan(cell.step, cell.initial_state(1), x)
    (line,) = mg.timelines(last.sum() / 8)  # 64 slopes of 1/8 have the size 1
    lines[f"scale {scale}"] = line
    print(f"scale {scale}: {line.norms('S')[0]:.2g}")

chart = viz.gradient_flow(lines, "S")
chart.save("scaled.png")
