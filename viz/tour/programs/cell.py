import minigrad as mg
from minigrad import viz
from minigrad.models import LSTMCell


class MyLSTM(LSTMCell):  # which makes the weights
    def step(self, state, x):
        h, C = state
        hx = mg.concat([h, x], -1)
        f = mg.sigmoid(hx @ self.W_f.T + self.b_f).named("forget")
        i = mg.sigmoid(hx @ self.W_i.T + self.b_i).named("input")
        c = mg.tanh(hx @ self.W_c.T + self.b_c).named("candidate")
        C = (f * C + i * c).named("C")
        o = mg.sigmoid(hx @ self.W_o.T + self.b_o).named("output")
        h = (o * mg.tanh(C)).named("h")
        return (h, C), h


mg.manual_seed(0)
h, C, x = (mg.random.normal(shape) for shape in [(1, 2), (1, 2), (1, 1, 2)])
_, y = mg.scan(MyLSTM(2, 2).step, (h, C), x)
print(viz.equations(y))
viz.draw(y).save("cell.svg")
