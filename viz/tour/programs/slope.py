import numpy as np

import minigrad as mg
from minigrad.viz.charts import line_chart

mg.manual_seed(0)
a = np.linspace(-4, 4, 161)
slope = mg.grad(lambda a: mg.tanh(a).sum(), a).numpy()
print(f"slope at 2: {np.interp(2, a, slope):.2f}")

curves = {"tanh(a)": np.c_[a, np.tanh(a)], "its slope": np.c_[a, slope]}
chart = line_chart(curves.items(), "a", "")
chart.save("slope.png")
