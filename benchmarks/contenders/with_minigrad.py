"""minigrad, through its public calls."""

from functools import partial
from types import SimpleNamespace

from equations import (
    CELLS,
    EMBEDDING,
    OUTPUTS,
    RATE,
    Trial,
    language_data,
    learning,
    norms,
    regression_data,
    summary,
)
from papers import PAPERS

import minigrad as mg
from minigrad import models

xp = SimpleNamespace(
    sigmoid=mg.sigmoid,
    tanh=mg.tanh,
    sqrt=mg.sqrt,
    split=lambda z, parts: mg.split(z, parts, -1),
    row_mean=lambda z: z.mean(-1, keepdims=True),
)


def plain(function):
    return function


def _layer(row):
    layer = getattr(models, row.cell.upper())(row.inputs, row.hidden)
    layer.load_torch_state(row.torch_state())
    return layer


def _assign(parameters, arrays):
    for p, array in zip(parameters, arrays, strict=True):
        p.assign(array)


def _renew(parameters):
    """New arrays, as after an update, so that nothing packed can be used again."""
    for p in parameters:
        p.assign(p)
        p.grad = None


def _training(run, parameters):
    """A trial of `run`, which returns a loss and leaves its gradients."""
    return Trial(
        run, lambda loss: summary(loss, *(p.grad for p in parameters)), lambda: _renew(parameters)
    )


def _backward(outputs):
    loss = (outputs**2).mean()
    loss.backward()
    return loss


def layer(row):
    model, x = _layer(row), row.data()[1]
    return _training(lambda: _backward(model(x)[0]), model.parameters())


def _own(row, requires_grad=True):
    """The weights, the first state and the input."""
    weights, x = row.data()
    w = {name: mg.tensor(array, requires_grad=requires_grad) for name, array in weights.items()}
    return w, tuple(map(mg.tensor, row.zeros())), mg.tensor(x)


def _step(row, w):
    equations = CELLS[row.cell].step

    def step(state, x):
        state = equations(xp, w, state, x @ w["Wx"] + w["b"])
        return state, state[0]

    return step


def own_cell(row, decorate=plain):
    w, start, xs = _own(row)
    step = _step(row, w)
    return _training(decorate(lambda: _backward(mg.scan(step, start, xs)[1])), w.values())


def jvp(row, decorate=plain):
    w, start, xs = _own(row, requires_grad=False)

    def outputs(Wh):
        return mg.scan(_step(row, w | {"Wh": Wh}), start, xs)[1]

    return Trial(decorate(lambda: mg.jvp(outputs, w["Wh"], w["Wh"])), lambda y: norms(y.numpy()))


def second(row, decorate=plain):
    w, start, xs = _own(row)
    step = _step(row, w)

    @decorate
    def run():
        loss = (mg.scan(step, start, xs)[1] ** 2).mean()
        penalty = sum((g**2).sum() for g in mg.grad(loss, w.values(), create_graph=True))
        penalty.backward()
        return penalty

    return _training(run, w.values())


def loop(row, decorate=plain):
    w, start, xs = _own(row)
    step = _step(row, w)

    @decorate
    def run(xs):
        state, ys = start, []
        for x in xs:
            state, y = step(state, x)
            ys.append(y)
        return _backward(mg.stack(ys))

    return _training(lambda: run(xs), w.values())


def _trial(job, decorate=plain):
    parameters = job.model.parameters() if job.backward else []
    data = [tuple(map(mg.tensor, x)) if type(x) is tuple else mg.tensor(x) for x in job.data]

    @decorate
    def run(*data):
        if not job.backward:
            with mg.no_grad():
                return job.function(job.model, *data)
        loss = job.function(job.model, *data)
        loss.backward()
        return loss

    return Trial(
        lambda: run(*data),
        lambda y: norms(y.numpy(), *(p.grad for p in parameters)),
        lambda: _renew(parameters),
    )


def paper(row, decorate=plain):
    return PAPERS[row.cell].trial(row, lambda job: _trial(job, decorate))


def inference(row):
    model, x = _layer(row), row.data()[1]

    def run():
        with mg.no_grad():
            return model(x)[0]

    return Trial(run, lambda y: summary((y.numpy() ** 2).mean()))


def stream(row):
    model, xs = _layer(row), [*row.data()[1][:, None]]

    @mg.jit
    def step(x, state):
        with mg.no_grad():
            return model(x, state)

    def run():
        state = None
        for x in xs:
            y, state = step(x, state)
        return y

    return Trial(run, lambda y: summary((y.numpy() ** 2).mean()))


def _updating(loss_of, optimizer, parameters, *batch):
    @mg.jit
    def update(x, y):
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        mg.optim.clip_grad_norm(parameters, 1.0)
        optimizer.step()
        return loss

    return lambda: update(*batch)


def update(row):
    (weights, y), x = regression_data(row), row.data()[1]
    lstm, head = _layer(row), models.Linear(row.hidden, OUTPUTS)
    _assign(head.parameters(), weights)
    parameters = lstm.parameters() + head.parameters()

    def loss(x, y):
        return mg.mse_loss(head(lstm(x)[0]), y)

    return learning(_updating(loss, mg.optim.Adam(parameters, RATE), parameters, x, y))


def bfloat16(row):
    in_float32 = update(row).run

    def run():
        with mg.precision("bfloat16"):
            return in_float32()

    return learning(run)


def language(row):
    inner, weights, tokens = language_data(row)
    embedding, lstm = models.Embedding(row.inputs, EMBEDDING), _layer(inner)
    head = models.Linear(row.hidden, row.inputs)
    _assign(embedding.parameters() + head.parameters(), weights)
    parameters = embedding.parameters() + lstm.parameters() + head.parameters()
    optimizer = mg.optim.AdamW(parameters, RATE)

    def loss(tokens, targets):
        return mg.cross_entropy(head(lstm(embedding(tokens))[0]), targets)

    return learning(_updating(loss, optimizer, parameters, tokens[:-1], tokens[1:]))


def generate(row):
    inner, (table, *head), _ = language_data(row)
    model = models.LanguageModel(hidden_size=row.hidden, embedding_size=EMBEDDING, window=2)
    model.fit([*range(row.inputs)] * 2, steps=1, batch_size=1, validation=0, progress=False)
    model.recurrent.load_torch_state(inner.torch_state())
    model.embedding.weight.assign([*table, 0 * table[0]])  # the last is for unknown tokens
    _assign(model.head.parameters(), head)
    return Trial(
        lambda: model.generate([0], row.steps), lambda _: model.generate([0], 20, temperature=0)
    )


jit_own_cell, jit_jvp, jit_second, jit_loop, jit_paper = (
    partial(kind, decorate=mg.jit) for kind in (own_cell, jvp, second, loop, paper)
)
