"""The tour's experiments. The page prints their source, so they are written to be read there."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

import minigrad as mg
from minigrad import viz
from minigrad.loops.timelines import Timeline
from minigrad.models import LSTM, RNN, Cell, Embedding, Linear, LSTMCell, Module, RNNCell
from minigrad.tensors import Array, Tensor, Value

Curve = list[float]

TASTES = {"chilli": "spicy", "sugar": "sweet", "lemon": "sour", "coffee": "bitter"}
NOUNS = ["cat", "cook", "guest", "child", "dog", "waiter"]
VERBS = ["sleeps", "sings", "waits", "leaves", "returns", "yawns"]
WORDS = [*TASTES, *TASTES.values(), *NOUNS, *VERBS, "the", "dish", "tastes", ","]
CLAUSES = {"near": 0, "far": 10}


class TinyRNN(Module):
    def __init__(self, rng: Generator) -> None:
        self.W_x, self.W_s, self.W_o, self.b_1, self.b_2 = (
            mg.tensor(rng.uniform(-1, 1, shape), requires_grad=True)
            for shape in [(2, 2), (2, 2), (1, 2), (2,), (1,)]
        )
        self.S_0 = mg.tensor(rng.uniform(-1, 1, (1, 2)))
        self.X = mg.tensor(rng.normal(size=(3, 1, 2)))
        self.Y = mg.tensor(rng.normal(size=(3, 1, 1)))

    def step(self, S: Value, X: Value) -> tuple[Value, Value]:
        S = mg.tanh(X @ self.W_x.T + S @ self.W_s.T + self.b_1).named("S")
        return S, S

    def loss(self) -> Value:
        _, S = mg.scan(self.step, self.S_0, self.X)
        outputs = (S @ self.W_o.T + self.b_2).named("O")
        return (0.5 * (self.Y - outputs) ** 2).named("L").sum().named("loss")


def unrolled(rng: Generator) -> tuple[TinyRNN, viz.Figure]:
    rnn = TinyRNN(rng)
    figure = viz.draw(rnn.loss(), gradients=True)
    return rnn, figure


def three_ways(rnn: TinyRNN) -> tuple[Array, Value, Curve, viz.Chart]:
    loss = rnn.loss()
    (line,) = mg.timelines(loss)
    terms = line.terms(rnn.W_s)  # a matrix for each step
    gradient = mg.grad(loss, rnn.W_s)
    chart = viz.bptt_terms(line, rnn.W_s)

    W, differences = rnn.W_s.numpy(), []
    for nudge in 1e-6 * np.eye(4).reshape(4, 2, 2):
        rnn.W_s.assign(W + nudge)
        above = rnn.loss().item()
        rnn.W_s.assign(W - nudge)
        differences.append((above - rnn.loss().item()) / 2e-6)
    return terms, gradient, differences, chart


def tanh_and_slope() -> tuple[Tensor, Tensor, Tensor]:
    a = mg.tensor(np.linspace(-4, 4, 161), requires_grad=True)
    y = mg.tanh(a)
    slope = mg.grad(y.sum(), a)
    return a, y, slope


def scaled(rng: Generator) -> tuple[dict[str, Timeline], viz.Chart]:
    rotation, _ = np.linalg.qr(rng.normal(size=(64, 64)))  # its singular values are all 1
    inputs, lines = rng.normal(size=(50, 1, 4)), {}
    for scale in (0.5, 1.2, 4):
        cell = RNNCell(4, 64, dtype=np.float64)
        cell.W_s.assign(scale * rotation)
        last, _ = mg.scan(cell.step, cell.initial_state(1), inputs)
        (lines[f"scale {scale}"],) = mg.timelines(last.sum())
    chart = viz.gradient_flow(lines, "S")
    return lines, chart


@np.errstate(all="ignore")
def learn_to_add(seed: int, clip: bool) -> Curve:
    mg.manual_seed(seed)  # both runs get the same weights and data
    rng, curve = np.random.default_rng(seed), []
    rnn = RNN(1, 8, nonlinearity="identity", bias=False)
    head = Linear(8, 1, bias=False)
    weights = rnn.parameters() + head.parameters()
    optimizer = mg.optim.SGD(weights, lr=0.02)
    for _ in range(500):
        x = rng.normal(size=(10, 32, 1))
        loss = mg.mse_loss(head(rnn(x)[0][-1]), x.sum(axis=0))
        curve.append(loss.item())
        if not np.isfinite(curve[-1]):
            break
        optimizer.zero_grad()
        loss.backward()
        if clip:
            mg.optim.clip_grad_norm(weights, 1.0)
        optimizer.step()
    return curve


def powers(rng: Generator) -> dict[int, Array]:
    W = rng.normal(size=(8, 8))
    radius = abs(np.linalg.eigvals(W)).max()
    W_s = mg.tensor(0.85 * W / radius, requires_grad=True)

    final, _ = mg.scan(lambda S, _: ((W_s @ S).named("S"), None), np.ones(8), steps=40)
    (line,) = mg.timelines(final)
    return {t: line.jacobian("S", 0, t) for t in (1, 2, 5, 10, 20, 40)}


def sentence(rng: Generator, clauses: int) -> list[str]:
    clue = list(TASTES)[rng.integers(4)]
    words = [clue, ","]
    for noun, verb in rng.integers(6, size=(clauses, 2)).tolist():
        words += ["the", NOUNS[noun], VERBS[verb], ","]
    return [*words, "the", "dish", "tastes", TASTES[clue]]


def encode(sentences: list[list[str]]) -> Array:
    return np.array([[WORDS.index(word) for word in words] for words in sentences]).T


class Reader(Module):
    def __init__(self, cell: Cell) -> None:
        self.embed = Embedding(len(WORDS), 16)
        self.cell = cell
        self.head = Linear(32, len(WORDS))

    def forward(self, tokens: Array) -> Value:
        start = self.cell.initial_state(tokens.shape[1])
        _, outputs = mg.scan(self.cell.step, start, self.embed(tokens))
        return self.head(outputs[-1])


def readers() -> dict[str, Reader]:
    lstm = LSTMCell(16, 32, forget_bias=5)
    lstm.b_i.assign(np.full(32, -5))
    cells = {"RNN": RNNCell(16, 32), "LSTM": lstm, "usual LSTM": LSTMCell(16, 32)}
    return {name: Reader(cell) for name, cell in cells.items()}


def train(reader: Reader, rng: Generator, clauses: int) -> tuple[Curve, float]:
    weights = reader.parameters()
    optimizer, curve = mg.optim.Adam(weights, lr=0.01), []
    for _ in range(600):
        tokens = encode([sentence(rng, clauses) for _ in range(32)])
        loss = mg.cross_entropy(reader(tokens[:-1]), tokens[-1])
        optimizer.zero_grad()
        loss.backward()
        mg.optim.clip_grad_norm(weights, 1.0)
        optimizer.step()
        curve.append(loss.item())

    tokens = encode([sentence(rng, clauses) for _ in range(500)])
    accuracy = np.mean(reader(tokens[:-1]).numpy().argmax(-1) == tokens[-1])
    return curve, accuracy


def one_step(rng: Generator) -> viz.Figure:
    y, _ = LSTM(2, 2)(rng.normal(size=(1, 1, 2)), tuple(rng.normal(size=(2, 1, 1, 2))))
    return viz.draw(y)


def holding(reader: Reader, rng: Generator) -> tuple[list[str], Tensor, Timeline, Array, viz.Chart]:
    passage = sentence(rng, clauses=10)[1:-1]
    scores = reader(encode([[clue, *passage] for clue in TASTES]))

    (line,) = mg.timelines(scores)
    C, forget = line.values["C"][:, 0], line.values["forget"][:, 0]
    kept = abs(C[0]) * forget[1:].prod(axis=0)  # what is left of the first word, at the end
    units = np.argsort(-kept)[:4]
    chart = viz.gates(line, ["chilli", *passage], ["input", "forget", "C"], units=units)
    return passage, scores, line, units, chart
