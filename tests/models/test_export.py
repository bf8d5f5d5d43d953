"""ONNX Runtime, given an exported file, computes what minigrad does."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from generated import MOVES, GeneratedCell, Parts
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
from minigrad.loops.nesting import flatten
from minigrad.models import (
    GRU,
    LSTM,
    RNN,
    Cell,
    Dropout,
    Embedding,
    GRUCell,
    LanguageModel,
    LayerNorm,
    Linear,
    LSTMCell,
    Module,
    Recurrent,
    SequenceClassifier,
    SequenceRegressor,
    export_onnx,
    uniform,
)

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

# (steps, batch). A batch of 4 equals the widths below, and no layer is traced at a batch of 4 or 6.
SIZES = [(5, 4), (1, 1), (9, 6), (0, 2)]
QUICKLY = {"steps": 3, "progress": False}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    def session(model, **options):
        path = tmp_path_factory.mktemp("export") / "model.onnx"
        export_onnx(model, path, **options)
        onnx.checker.check_model(path, full_check=True)
        alone = onnxruntime.SessionOptions()
        alone.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(path, alone)

    return session


@pytest.fixture(autouse=True)
def seeded():
    mg.manual_seed(0)


@pytest.fixture
def few_sizes(monkeypatch):
    """Where nothing branches on a size, the extremes only take time."""
    monkeypatch.setattr("minigrad.models.export.sampling.SIZES", (5,))


def assert_close(got, expected):
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


def assert_agrees(exported, layer, state=False, lengths=False):
    session, rng = exported(layer, state=state, lengths=lengths), np.random.default_rng(0)
    for steps, batch in SIZES:
        x, feed, start = rng.normal(size=(steps, batch, layer.input_size)), {}, None
        if lengths:
            feed["lengths"] = rng.integers(0, steps + 1, batch)
            x[np.arange(steps)[:, None] >= feed["lengths"]] = np.nan
        x = feed["input"] = (x.swapaxes(0, 1) if layer.batch_first else x).astype(layer.dtype)
        with mg.eager(), mg.no_grad():
            if state:
                parts = flatten(layer(x, lengths=feed.get("lengths"))[1])[0]
                start = tuple(rng.normal(size=part.shape).astype(part.dtype) for part in parts)
                feed |= {f"state_{i}": part for i, part in enumerate(start)}
            expected = flatten(layer.eval()(x, start, feed.get("lengths")))[0]
        for got, wanted in zip(session.run(None, feed), expected, strict=True):
            assert got.dtype == wanted.dtype
            assert_close(got, wanted.numpy())


def layer_of(function, start=lambda cell, batch: np.zeros((batch, 4)), **options):
    """A layer whose step is h = tanh(function(cell, h + x W))."""

    class Custom(Cell):
        def __init__(self, input_size, hidden_size):
            self.W, self.table = uniform((input_size, 4), 1), uniform((5, 4), 1)
            self.h_0, self.dropout, self.seen = uniform(4, 1), Dropout(0.5), []

        initial_state = start

        def step(self, h, x):
            h = mg.tanh(function(self, h + x @ self.W)).astype(h.dtype)
            return h, h

    return Recurrent(Custom, 3, 4, **options)


@pytest.mark.usefixtures("few_sizes")
@pytest.mark.parametrize(
    ("kind", "own"),
    [(RNN, {}), (RNN, {"nonlinearity": "relu"}), (GRU, {}), (LSTM, {}), (LSTM, {"proj_size": 2})],
)
@given(
    options=st.fixed_dictionaries(
        {
            "num_layers": st.integers(1, 3),
            "dtype": st.sampled_from([np.float32, np.float64]),
            "dropout": st.sampled_from([0, 0.5]),
            "recurrent_dropout": st.sampled_from([0, 0.5]),
        }
        | dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
    ),
    state=st.booleans(),
    lengths=st.booleans(),
)
def test_layers(exported, kind, own, options, state, lengths):
    assert_agrees(exported, kind(3, 4, **own, **options), state, lengths)


class Generated(Cell):
    def __init__(self, input_size, hidden_size, recipe):
        self.recipe, self.parts, self.input_size = recipe, Parts(recipe), input_size
        self.parts.non_leaf = mg.tanh(self.parts.weight("g", 4))
        self.step(self.initial_state(2), mg.tensor(np.ones((2, input_size), recipe.dtype)))
        self.weights = list(self.parts.leaves.values())

    def initial_state(self, batch):
        return tuple(mg.broadcast_to(self.parts.weight(name, 4), (batch, 4)) for name in "hc")

    def step(self, state, x):
        values = [*state, x @ self.parts.matrix("V", self.input_size, 4)]
        for name, i, j in self.recipe.moves:
            a, b = values[-1 - i % len(values)], values[-1 - j % len(values)]
            values.append(MOVES[name](self.parts, a, b, 4))
        return (mg.tanh(values[-1] + values[-2]), state[0]), mg.tanh(values[-1])


NAMES = sorted(MOVES.keys() - {"mask"})  # a mask is made for one batch size


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.usefixtures("few_sizes")
def test_each_move(exported, name, dtype):
    recipe = GeneratedCell(((name, 0, 2),), dtype=dtype)
    assert_agrees(exported, Recurrent(Generated, 3, 4, recipe=recipe))


@pytest.mark.usefixtures("few_sizes")
@given(
    moves=st.lists(
        st.tuples(st.sampled_from(NAMES), st.integers(0, 2), st.integers(0, 4)),
        min_size=2,
        max_size=4,
    ),
    dtype=st.sampled_from([np.float32, np.float64]),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_generated_cells(exported, moves, dtype, flags):
    recipe = GeneratedCell(tuple(moves), dtype=dtype)
    layer = Recurrent(Generated, 3, 4, bidirectional=flags[0], recipe=recipe)
    assert_agrees(exported, layer, *flags[1:])


def ids(a):
    return (a > 0).sum(-1)


def cube(a):
    return a[:, :, None, None] * a[:, None, :3, None] + a[:, None, None, :2]


sinh = mg.defop("sinh", np.sinh, lambda g, y, x: g * mg.sqrt(1 + y * y))

STEPS = {
    "batch in a shape": lambda c, a: a.reshape(2 * len(a), 2)[:, ::-1].reshape(len(a), -1),
    "batch on axis 1": lambda c, a: mg.stack([a, a * a]).mean(0),
    "batch in a cut": lambda c, a: mg.multiply(*mg.split(mg.concat([a, a + 1]), 2)),
    "batch in a key": lambda c, a: mg.concat([a, -a])[len(a) :] + a[len(a) - 1],
    "batch as a number": lambda c, a: a - a.sum(0) / len(a) + a.var(0),
    "rows made in the step": lambda c, a: mg.concat([a[:, 1:], np.ones((len(a), 1))], 1),
    "lookup": lambda c, a: c.table[ids(a)] + a,
    "take_along_axis": lambda c, a: mg.take_along_axis(a, ids(a)[:, None] - 1) + a,
    "permutation": lambda c, a: a[:, [2, 0, -1, 1]],
    "picks side by side": lambda c, a: cube(a)[:, [0, 3, 1, 2], [2, 1, 0, 0]][..., 1],
    "picks apart": lambda c, a: cube(a)[:, [0, 3, 1, 2], :, 1].sum(-1).T,
    "new axes": lambda c, a: a[None, ..., None, 3:0:-2][0, :, 0, :1] + a,
    "slice from before the start": lambda c, a: a + a[:, -9::-1].sum(1, keepdims=True),
    "booleans": lambda c, a: a * ((a > 0) + (a < -1)) + mg.where(a != 0, a > 1, a <= 0).max(),
    "integers": lambda c, a: (~(a * 3).astype(np.int8) & 5 | 2) / 7 - mg.relu(ids(a) - 2)[:, None],
    "tiny softplus": lambda c, a: mg.log(mg.softplus(a - 30)) + 30,
    "tiny sigmoid": lambda c, a: mg.log(mg.sigmoid(a - 20)) + 20,
    "swish": lambda c, a: a * mg.sigmoid(a),
    "masked softmax": lambda c, a: mg.softmax(mg.where(np.arange(4) > 0, a, -np.inf)),
    "dropout": lambda c, a: c.dropout(a),
    "own op on weights": lambda c, a: a * sinh(c.h_0),
    "constant": lambda c, a: np.ones((len(a), 4)) * c.h_0,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", STEPS)
def test_steps(exported, name, dtype):
    assert_agrees(exported, layer_of(STEPS[name], dtype=dtype), lengths=dtype is np.float32)


def test_learnt_initial_state(exported):
    def start(cell, batch):
        return mg.tanh(np.ones((batch, 1)) * cell.h_0)

    layer = layer_of(lambda c, a: a, start, num_layers=2, bidirectional=True)
    assert_agrees(exported, layer, lengths=True)


def test_states_and_outputs_of_any_kind(exported):
    class Counting(Cell):
        def __init__(self, input_size, hidden_size):
            self.W = uniform((input_size, hidden_size), 1)

        def initial_state(self, batch):
            return np.ones((batch, 3, 4)), (np.zeros(batch, np.int32), np.zeros(batch, bool))

        def step(self, state, x):
            M, (count, odd) = state
            return (M / 2 + x[..., None] * self.W, (count + 1, ~odd)), (M.sum(1), count)

    assert_agrees(exported, Recurrent(Counting, 3, 4), lengths=True)


def test_an_empty_batch(exported):
    feed = {"input": np.zeros((5, 0, 3), "f"), "lengths": np.zeros(0, np.int64)}
    y, h = exported(GRU(3, 4), lengths=True).run(None, feed)
    assert (y.shape, h.shape) == ((5, 0, 4), (1, 0, 4))


def test_names_and_free_axes(exported):
    session = exported(LSTM(3, 4, 2, batch_first=True, proj_size=2), state=True, lengths=True)
    assert [(x.name, x.shape) for x in session.get_inputs() + session.get_outputs()] == [
        ("input", ["batch", "steps", 3]),
        ("state_0", [2, "batch", 2]),
        ("state_1", [2, "batch", 4]),
        ("lengths", ["batch"]),
        ("output", ["batch", "steps", 2]),
        ("final_state_0", [2, "batch", 2]),
        ("final_state_1", [2, "batch", 4]),
    ]


def test_training_modes_are_left_as_they_were(exported):
    layer = layer_of(STEPS["dropout"], bidirectional=True)
    layer.cells[1].eval()
    exported(layer)
    assert [cell.dropout.training for cell in layer.cells] == [True, False]


# The ready models. A few updates are quicker in plain Python than compiling them is.


def test_language_model_generates_the_same_greedy_text(exported):
    model = LanguageModel(hidden_size=24, num_layers=2, window=8, dropout=0.1)
    model.fit("the cät sat on the mat. " * 20, steps=80, progress=False)
    session = exported(model, state=True)
    tokens = json.loads(session.get_modelmeta().custom_metadata_map["tokens"])
    text, read, h = "", [tokens.index(token) for token in "the c"], np.zeros((2, 1, 24), "f")
    c = h
    for _ in range(60):
        feed = {"input": np.array(read)[:, None], "state_0": h, "state_1": c}
        logits, h, c = session.run(None, feed)
        read = [logits[-1, 0].argmax()]
        text += tokens[read[0]]
    assert text == model.generate("the c", 60, temperature=0)
    assert len(set(text)) > 3


@pytest.mark.parametrize("bidirectional", [False, True])
@mg.eager()
def test_classifier_of_measurements(exported, bidirectional):
    x = np.random.default_rng(0).normal(50, 9, (6, 5, 2)).astype("f")
    model = SequenceClassifier("gru", 4, bidirectional=bidirectional).fit(x, [*"abcabc"], **QUICKLY)
    assert_close(*exported(model).run(None, {"input": x}), model.predict_proba(x))

    session, lengths = exported(model, lengths=True), np.array([5, 1, 3, 2, 5, 4])
    expected = model.predict_proba([row[:n] for row, n in zip(x, lengths)])
    x[np.arange(5) >= lengths[:, None]] = np.nan
    assert_close(*session.run(None, {"input": x, "lengths": lengths}), expected)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [*"abc"]


@mg.eager()
def test_classifier_of_tokens(exported):
    model = SequenceClassifier(hidden_size=4).fit(["ab", "bca"], [0, 1], **QUICKLY)
    (got,) = exported(model).run(None, {"input": np.array([[2, 0, 3], [1, 1, 0]])})
    assert_close(got, model.predict_proba(["ca?", "bba"]))


@pytest.mark.parametrize("outputs", [(), (3,)])
@mg.eager()
def test_regressor_of_sequences_streams(exported, outputs):
    rng = np.random.default_rng(0)
    x, targets = rng.normal(50, 9, (6, 5, 2)).astype("f"), rng.normal(9, 3, (6, *outputs))
    model = SequenceRegressor("gru", 4).fit(x, targets, **QUICKLY)
    session = exported(model, state=True)
    _, h = session.run(None, {"input": x[:, :2], "state_0": np.zeros((1, 6, 4), "f")})
    assert_close(session.run(None, {"input": x[:, 2:], "state_0": h})[0], model.predict(x))


@pytest.mark.parametrize("features", [(), (2,)])
@mg.eager()
def test_regressor_of_a_series(exported, features):
    series = np.random.default_rng(0).normal(50, 9, (30, *features)).astype("f")
    model = SequenceRegressor(hidden_size=4, window=4).fit(series, **QUICKLY)
    histories = series.reshape(3, 10, -1)
    assert_close(*exported(model).run(None, {"input": histories}), model.predict(histories))
    with pytest.raises(ValueError, match="no state or lengths"):
        exported(model, lengths=True)


# Any module


class Network(Module):
    """`function(self, x)`, with some layers to use. x is (steps, batch, 4)."""

    def __init__(self, function):
        self.function, self.positions = function, uniform((32, 4), 1)
        self.embedding, self.linear, self.norm = Embedding(7, 4), Linear(4, 4), LayerNorm(4)
        self.lstm, self.gru, self.cell = LSTM(4, 2, bidirectional=True), GRU(4, 4), GRUCell(4, 4)

    def forward(self, x, **options):
        return self.function(self, x, **options)


def sequences(steps, batch):
    return np.random.default_rng(steps).normal(size=(steps, batch, 4)).astype("f")


def assert_same(exported, module, make=sequences, sizes=((1, 1), (4, 4), (11, 2), (2, 9), (30, 1))):
    session = exported(module, example=make(6, 1))
    for size in sizes:
        with mg.eager(), mg.no_grad():
            expected = flatten(module(mg.tensor(make(*size))))[0]
        for got, wanted in zip(session.run(None, {"input": make(*size)}), expected, strict=True):
            assert got.dtype == wanted.dtype
            assert_close(got, wanted.numpy())
    return session


def attention(m, x):
    x = x.swapaxes(0, 1)
    scores = mg.where(np.tri(x.shape[1], dtype=bool), m.linear(x) @ x.mT, -np.inf)
    return (mg.softmax(scores) @ x).swapaxes(0, 1)


def nested(m, x):
    def step(h, x):
        h, _ = mg.scan(lambda h, _: (mg.tanh(m.linear(h) + x), None), h, steps=2)
        return h, h

    return mg.scan(step, x[0], x, reverse=True)[1]


def times(x):
    return mg.tensor(np.arange(len(x), dtype="f"))[:, None, None]


BLOCKS = {
    "linear": lambda m, x: mg.silu(m.linear(x)),
    "norm": lambda m, x: m.norm(x) + mg.elu(x),
    "lstm": lambda m, x: m.lstm(x)[0],
    "gru from a state": lambda m, x: x + m.gru(x, mg.tanh(x[:1]))[0],
    "a cell's scan": lambda m, x: mg.scan(m.cell.step, x[-1], x)[1],
    "nested scans": nested,
    "generated": lambda m, x: mg.scan(lambda h, _: (mg.sin(h), h), x[0], steps=len(x))[1],
    "attention": attention,
    "positions": lambda m, x: x + m.positions[: len(x), None],
    "waves": lambda m, x: x + mg.sin(times(x) / len(x)),
    "ramps": lambda m, x: (
        x * (1 + np.arange(len(x))[:, None, None] * np.arange(4)).astype("f") / 99
    ),
    "flattened": lambda m, x: m.linear(x.reshape(len(x) * x.shape[1], 4)).reshape(x.shape),
    "pooled": lambda m, x: x - x.mean(0) + x.max((0, 1)) + mg.cumsum(x, 0) / (1 + times(x)),
    "every other": lambda m, x: m.gru(x[::2])[0],
    "the end": lambda m, x: (y := x[-5:]) / len(y),
    "delayed": lambda m, x: mg.pad(x, ((1, 0), (0, 0), (0, 0)))[:-1] + mg.flip(x, 0),
    "looked up": lambda m, x: x + m.embedding((x > 0).sum(-1)),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(exported, name):
    assert_same(exported, Network(BLOCKS[name]))


@settings(max_examples=settings().max_examples // 2)
@given(names=st.lists(st.sampled_from(sorted(BLOCKS)), min_size=2, max_size=4))
def test_generated_modules(exported, names):
    def forward(m, x):
        for name in names:
            x = mg.tanh(BLOCKS[name](m, x))
        return x, x[-1].sum(-1)

    assert_same(exported, Network(forward))


def integers(x):
    return (x * 50).astype(np.int32)


OPS = {
    "expm1": lambda x: (mg.expm1(x * 1e-9) * 1e9, mg.expm1(x), mg.expm1(x - 200)),
    "floats divided": lambda x: (x % 0.3, x % -2, x // 0.3, mg.ops.floor(x), mg.ops.rint(x * 4)),
    "integers divided": lambda x: (integers(x) % -7, integers(x) // 7, integers(x) // -7),
    "bits": lambda x: (mg.ops.bitwise_xor(integers(x), 9), mg.ops.right_shift(integers(x), 2)),
    "places": lambda x: (x.argmax(0), x.argmin(-1), mg.take_along_axis(x, x.argmax(0)[None], 0)),
    "composed": lambda x: (
        mg.einsum("tbi,sbi->bts", x, x),
        mg.gelu(x),
        mg.tril(x[:, 0] @ x[:, 0].T),
    ),
    "traced own op": lambda x: mg.defop("cube", lambda x: x * x * x, lambda g, y, x: g)(x),
    "gradient in a step": lambda x: mg.scan(
        lambda h, x: (h + mg.grad(lambda h: (mg.sin(h[:, [0, 0, 3]]) * x[:, 1:]).sum(), h), h),
        x[0],
        x,
    ),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", OPS)
def test_ops(exported, name, dtype):
    assert_same(
        exported, Network(lambda m, x: OPS[name](x)), lambda *n: sequences(*n).astype(dtype)
    )


def test_tokens_with_a_state_and_lengths(exported):
    def forward(m, ids, state=None, lengths=None):
        y, state = m.gru(m.embedding(ids), state, lengths)
        return m.linear(y), state

    model, ids = Network(forward), np.arange(20).reshape(4, 5) % 7
    session = exported(model, example=ids[:2, :1], state=True, lengths=True)
    assert [(x.name, x.shape) for x in session.get_inputs() + session.get_outputs()] == [
        ("input", ["steps", "batch"]),
        ("state_0", [1, "batch", 4]),
        ("lengths", ["batch"]),
        ("output", ["steps", "batch", 4]),
        ("final_state_0", [1, "batch", 4]),
    ]
    feed = {"input": ids, "state_0": sequences(1, 5), "lengths": np.array([4, 0, 2, 1, 3])}
    expected = model(ids, state=feed["state_0"], lengths=feed["lengths"])
    for got, wanted in zip(session.run(None, feed), expected, strict=True):
        assert_close(got, wanted.numpy())


def test_the_features_of_a_table_stay_fixed(exported):
    session = assert_same(exported, GRUCell(4, 3), lambda steps, _: sequences(steps, 1)[:, 0])
    assert session.get_inputs()[0].shape[1] == 4


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x if len(x) < 1000 else -x, "other ops for an input of .2053"),
        (lambda m, x: x if x.shape[1] > 1 else -x, "other ops"),
        (lambda m, x: mg.stack([m.linear(each) for each in x]), "loop over rows or steps"),
        (lambda m, x: x * (2 if len(x) == 1 else 3), "has a number"),
        (lambda m, x: x / min(len(x), 500), "has a number"),
        (lambda m, x: x[len(x) // 2], "computed from a size|has a number"),
        (lambda m, x: x * np.sin(np.arange(len(x)))[:, None, None], "computed from a size"),
        (lambda m, x: x.reshape(6, -1, 4).sum(0) + x[5] + x.reshape(6, *x.shape[1:]), "on 3 steps"),
        (lambda m, x: x + mg.random.normal(4), "random numbers"),
        (lambda m, x: x / x.max().item(), r"reads the value.*item.*test_export.py"),
        (lambda m, x: setattr(m, "last", x * 2) or x, "escapes"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, function, message):
    with pytest.raises(ValueError, match=f"Network.* cannot be exported: .*({message})"):
        export_onnx(Network(function), tmp_path / "model.onnx", example=sequences(6, 2))


class LearntStart(LSTMCell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.start, self.b_o = uniform(hidden_size, 1), 2

    def initial_state(self, batch):
        return (mg.broadcast_to(self.start, (batch, len(self.start))),) * 2


class Leaky(GRUCell):
    def step(self, h, x):
        return super().step(0.5 * h, x)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: LSTM(3, 4, 2, bidirectional=True), "LSTM"),
        (lambda: GRU(3, 4, bias=False), "GRU"),
        (lambda: RNN(3, 4, nonlinearity="identity"), "RNN"),
        (lambda: Recurrent(LearntStart, 3, 4), "LSTM"),
        (lambda: Recurrent(Leaky, 3, 4), "Loop"),
        (lambda: LSTM(3, 4, proj_size=2), "Loop"),
        (lambda: GRU(3, 4, dtype=np.float64), "Loop"),
    ],
)
def test_built_in_steps_become_onnx_ops(exported, tmp_path, make, kind):
    def kinds(graph):
        inner = (kinds(each.g) for node in graph.node for each in node.attribute)
        return {node.op_type for node in graph.node}.union(*inner)

    export_onnx(layer := make(), tmp_path / "model.onnx", lengths=True)
    found = kinds(onnx.load(tmp_path / "model.onnx").graph)
    assert found & {"LSTM", "GRU", "RNN", "Loop"} == {kind}
    assert_agrees(exported, layer, lengths=True)


@pytest.mark.parametrize(
    ("file", "name"),
    {
        "mingru": "MinGRU",
        "slstm": "SLSTM",
        "mlstm": "MLSTM",
        "gated_deltanet": "GatedDeltaNet",
        "spiking": "LIF",
        "mamba": "Mamba",
    }.items(),
)
def test_the_gallery(exported, file, name):
    kind = runpy.run_path(str(Path(__file__).parents[2] / f"examples/gallery/{file}.py"))[name]
    if name == "Mamba":
        assert_same(exported, kind(4))
    else:
        assert_agrees(exported, Recurrent(kind, 3, 4), state=True, lengths=True)


# Refusals


class Doubled(GRU):
    def forward(self, x):
        return super().forward(2 * x)


def noise(cell, batch):
    return np.random.default_rng().normal(size=(batch, 4))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: layer_of(lambda c, a: sinh(a)), ValueError, "Custom.*op sinh has no translation"),
        (lambda: layer_of(lambda c, a: a if a.sum() > 0 else -a), ValueError, "reads the value"),
        (lambda: layer_of(lambda c, a: c.seen.append(a) or a), ValueError, "escapes"),
        (lambda: layer_of(lambda c, a: c.seen.append(1) or a), ValueError, "changes"),
        (lambda: layer_of(lambda c, a: a + np.random.rand()), ValueError, "random numbers"),
        (lambda: layer_of(lambda c, a: a + a[a > 0].sum()), ValueError, "index"),
        (lambda: layer_of(lambda c, a: mg.stack(list(a))), ValueError, "loop over rows"),
        (lambda: layer_of(lambda c, a: a * (1 / len(a))), ValueError, "at batch sizes"),
        (lambda: layer_of(lambda c, a: a + np.ones((2, 4))), ValueError, "fails on a batch of 3"),
        (lambda: layer_of(lambda c, a: a, noise), ValueError, "initial state is random"),
        (lambda: GRUCell(3, 4), TypeError, "GRUCell is neither"),
        (lambda: Doubled(3, 4), TypeError, "forward unchanged"),
        (LanguageModel, RuntimeError, "no weights yet"),
        (SequenceClassifier, RuntimeError, "no weights yet"),
        (SequenceRegressor, RuntimeError, "no weights yet"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(tmp_path, make, error, message):
    (tmp_path / "old.onnx").write_text("old")
    for name in "old.onnx", "new.onnx":
        with pytest.raises(error, match=message):
            export_onnx(make(), tmp_path / name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.onnx", "old")]


def test_options_are_switches(tmp_path):
    with pytest.raises(TypeError, match="True or False"):
        export_onnx(GRU(3, 4), tmp_path / "gru.onnx", lengths=[3, 2])


def test_onnx_is_optional():
    script = (
        "import sys; sys.modules['onnx'] = None\n"
        "from minigrad.models import GRU, export_onnx\n"
        "export_onnx(GRU(3, 4), 'gru.onnx')"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stderr.endswith("pip install onnx\n")
