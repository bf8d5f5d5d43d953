import minigrad as mg
from minigrad import viz

mg.manual_seed(0)
W_x = mg.tensor(0.5, requires_grad=True, name="W_x")
W_s = mg.tensor(-0.8, requires_grad=True, name="W_s")
x = mg.tensor([1.0, 2.0, -1.0], name="x")


def step(S, x):
    S = mg.tanh(W_x * x + W_s * S).named("S")
    return S, None


last, _ = mg.scan(step, 0.0, x)  # runs the step for each x, from S = 0
loss = ((last - 1) ** 2).named("L")
print(viz.equations(loss))
viz.draw(loss, gradients=True, values=True).save("unrolled.svg")

(line,) = mg.timelines(loss)
for t in 1, 2, 3:
    print(f"Forward, step {t}: the state becomes {line.values['S'][t - 1]:.2f}")
print(f"The loss: {loss.item():.2f}")
for t in 3, 2, 1:
    print(f"Backward, step {t}: the state's gradient is {line.gradients['S'][t - 1]:+.2f}")
