"""minigrad, through its public calls."""

from types import SimpleNamespace

import numpy as np
from equations import CELLS, EMBEDDING, Trial, language_data, summary

import minigrad as mg
from minigrad import models

xp = SimpleNamespace(
    sigmoid=mg.sigmoid,
    tanh=mg.tanh,
    sqrt=mg.sqrt,
    split=lambda z, parts: mg.split(z, parts, -1),
    row_mean=lambda z: z.mean(-1, keepdims=True),
)


def _layer(row):
    layer = getattr(models, row.cell.upper())(row.inputs, row.hidden)
    layer.load_torch_state(row.torch_state())
    return layer


def _training(outputs, parameters):
    def run():
        loss = (outputs() ** 2).mean()
        loss.backward()
        return loss

    def between():  # new arrays, as after an update, so that nothing packed can be used again
        for p in parameters:
            p.assign(p)
            p.grad = None

    return Trial(run, lambda loss: summary(loss, *(p.grad for p in parameters)), between)


def layer(row):
    model, x = _layer(row), row.data()[1]
    return _training(lambda: model(x)[0], model.parameters())


def _own(row):
    weights, x = row.data()
    w = {name: mg.tensor(array, requires_grad=True) for name, array in weights.items()}
    equations = CELLS[row.cell].step

    def step(state, x):
        state = equations(xp, w, state, x @ w["Wx"] + w["b"])
        return state, state[0]

    return step, tuple(map(mg.tensor, row.zeros())), mg.tensor(x), list(w.values())


def own_cell(row):
    step, start, xs, parameters = _own(row)
    return _training(lambda: mg.scan(step, start, xs)[1], parameters)


def loop(row):
    step, start, xs, parameters = _own(row)

    def outputs():
        state, ys = start, []
        for x in xs:
            state, y = step(state, x)
            ys.append(y)
        return mg.stack(ys)

    return _training(outputs, parameters)


def inference(row):
    model, x = _layer(row), row.data()[1]

    def run():
        with mg.no_grad():
            return model(x)[0]

    return Trial(run, lambda y: summary((y.numpy() ** 2).mean()))


def stream(row):
    model, xs = _layer(row), row.data()[1]

    def run():
        state = None
        with mg.no_grad():
            for x in xs[:, None]:
                y, state = model(x, state)
        return y

    return Trial(run, lambda y: summary((y.numpy() ** 2).mean()))


def language(row):
    inner, weights, tokens = language_data(row)
    embedding, lstm = models.Embedding(row.inputs, EMBEDDING), _layer(inner)
    head = models.Linear(row.hidden, row.inputs)
    for p, array in zip(embedding.parameters() + head.parameters(), weights):
        p.assign(array)
    parameters = embedding.parameters() + lstm.parameters() + head.parameters()
    optimizer = mg.optim.AdamW(parameters, 1e-4)

    def run():
        optimizer.zero_grad()
        loss = mg.cross_entropy(head(lstm(embedding(tokens[:-1]))[0]), tokens[1:])
        loss.backward()
        mg.optim.clip_grad_norm(parameters, 1.0)
        optimizer.step()
        return loss

    return Trial(run, lambda loss: summary(loss, *(p.grad for p in parameters)))


def sgemm(row):
    """NumPy's own large product, as the measure of the machine."""
    a = np.ones((row.hidden, row.hidden), np.float32)
    return Trial(lambda: a @ a, lambda c: [])
