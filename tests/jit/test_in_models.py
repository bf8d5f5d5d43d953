"""Ready models train under jit, and the layers take cells with dict states and several inputs."""

import contextlib
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.compiler.runtime.kernel import Call
from minigrad.loops.jit import Jit
from minigrad.models import (
    Cell,
    LanguageModel,
    Linear,
    Recurrent,
    SequenceClassifier,
    truncated_bptt,
)

TEXT = "the cat sat on the mat. " * 4
QUICK = {"steps": 6, "batch_size": 2, "progress": False, "seed": 0}
LEAK = 0.5


class Leaky(Cell):
    def __init__(self, input_size, hidden_size):
        self.mix = Linear(hidden_size + input_size, hidden_size, dtype=float)

    def initial_state(self, batch):
        return {"h": np.zeros((batch, 3)), "total": np.ones((batch, 3))}

    def step(self, state, x):
        h = mg.tanh(self.mix(mg.concat([state["h"], x], -1))) * self.leak()
        return {"total": state["total"] / 2 + h, "h": h}, h + state["total"]

    def leak(self):
        return LEAK


def language_model(cell=Leaky, **options):
    return LanguageModel(cell, hidden_size=3, embedding_size=2, window=4, **QUICK | options)


def assert_same(a, b):
    for key, array in a.state_dict().items():
        assert_allclose(array, b.state_dict()[key], rtol=1e-8, err_msg=key)


def test_a_later_fit_sees_a_changed_global(monkeypatch):
    models, texts = [], []
    for how in contextlib.nullcontext, mg.eager:
        with how():
            models.append(model := language_model())
            for leak in 0.5, 0.9:
                monkeypatch.setitem(globals(), "LEAK", leak)
                texts.append(model.fit(TEXT).generate("the " * 40, 150, top_k=4))
    assert_same(*models)
    assert texts[:2] == texts[2:]


@pytest.mark.parametrize("habit", ["draws", "counts", "prints", "starts at random"])
def test_an_impure_cell_trains_as_in_plain_python(habit, capsys):
    class Impure(Leaky):
        def initial_state(self, batch):
            noise = rng.random() if habit == "starts at random" else 0
            return {key: x + noise for key, x in super().initial_state(batch).items()}

        def leak(self):
            if habit == "prints":
                print("step")
            if habit == "counts":
                calls.append(None)
            return rng.random() if habit == "draws" else 0.5 if len(calls) < 15 else 0.9

    found = []
    for how in contextlib.nullcontext, mg.eager:
        rng, calls = np.random.default_rng(0), []
        with how(), warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("default")
            model = language_model(Impure).fit(TEXT)
        found.append((model, len(calls), capsys.readouterr().out, rng.random()))
        assert len(heard) == (how is not mg.eager), [str(each.message) for each in heard]
    assert_same(found[0][0], found[1][0])
    assert found[0][1:] == found[1][1:]


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(None) or method(*given))
    return calls


def test_an_update_is_one_native_call(monkeypatch):
    calls = count_calls(monkeypatch, Call, "run")
    language_model(validation=0).fit(TEXT, steps=20)
    assert len(calls) == 21  # the last one checks the final weights


def test_ragged_batches_meet_few_signatures(monkeypatch):
    traces = count_calls(monkeypatch, Jit, "_trace")
    sequences = [np.arange(n) for n in range(1, 33)]
    model = SequenceClassifier("rnn", 2, bidirectional=False, **QUICK)
    model.fit(sequences, [0, 1] * 16, steps=40, validation=0)
    alone = np.concatenate([model.predict_proba([each]) for each in sequences])
    assert len(traces) <= 6
    assert_allclose(model.predict_proba(sequences[:21]), alone[:21], atol=1e-6)


def test_generate_agrees_with_the_probabilities():
    model = language_model(num_layers=2).fit(TEXT, steps=1)
    text = "the" + model.generate("the", 140, temperature=0)
    for t in 3, 4, 128, 129, 130:
        assert text[t] == next(iter(model.probabilities(text[:t])))
    draws = {model.generate("the", 1, temperature=1e9, top_k=3) for _ in range(40)}
    assert draws == {*[*model.probabilities("the")][:3]}
    assert model.generate("the", 0) == model.generate("", 0) == ""


def test_a_dict_state_in_single_steps_and_in_windows():
    layer, x = Recurrent(Leaky, 2, 3), np.random.default_rng(0).normal(size=(4, 2, 2))
    (y, last), state = layer(x), None
    for x_t in x:
        state = layer.cells[0](x_t, state)
    for key in "h", "total":
        assert_allclose(state[key].numpy(), last[key].numpy()[0])
    assert_allclose(mg.concat([y for _, y in truncated_bptt(layer, x, 2)]).numpy(), y.numpy())


class Timed(Cell):
    def __init__(self, input_size, hidden_size):
        self.drive = Linear(input_size, hidden_size, dtype=float)

    def initial_state(self, batch):
        return np.zeros((batch, 3))

    def step(self, h, inputs):
        x, dt = inputs
        h = h * mg.exp(-dt[:, None]) + mg.tanh(self.drive(x))
        return h, h


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_layer_takes_a_tuple_of_inputs(batch_first):
    layer = Recurrent(Timed, 2, 3, num_layers=2, bidirectional=True, batch_first=batch_first)
    rng, lengths = np.random.default_rng(0), [4, 2, 1]
    x, dt = rng.normal(size=(4, 3, 2)), mg.tensor(rng.random((4, 3)), requires_grad=True)
    y, _ = layer((x.swapaxes(0, 1), dt.T) if batch_first else (x, dt), lengths=lengths)
    y, total = y.swapaxes(0, 1) if batch_first else y, 0
    for row, length in enumerate(lengths):
        below = x[:length, row]
        for pair in layer.cells[:2], layer.cells[2:]:
            halves = []
            for cell, order in zip(pair, (1, -1)):
                h, hs = cell.initial_state(1), []
                for t in range(length)[::order]:
                    hs.append(h := cell.step(h, (below[t][None], dt[t, row][None]))[0])
                halves.append(mg.concat(hs[::order]))
            below = mg.concat(halves, -1)
        assert_allclose(y.numpy()[:length, row], below.numpy())
        total += below.sum()
    assert_allclose(mg.grad(y.sum(), dt).numpy(), mg.grad(total, dt).numpy(), atol=1e-12)
    with pytest.raises(ValueError, match="same steps and batch"):
        layer((x, dt[:2]))


def test_a_tuple_of_inputs_in_windows():
    layer, x = Recurrent(Timed, 2, 3), (np.ones((4, 3, 2)), np.arange(12.0).reshape(4, 3))
    windows = [y for _, y in truncated_bptt(layer, x, 2)]
    assert_allclose(mg.concat(windows).numpy(), layer(x)[0].numpy())


@pytest.mark.parametrize("kind", [mg.models.RNNCell, mg.models.LSTMCell, mg.models.GRUCell])
def test_a_loop_over_a_built_in_cell_has_a_gradient_at_every_state(kind):
    cell = kind(3, 4, dtype=float)

    def gradients():
        state, parts = None, []
        for x in np.random.default_rng(0).normal(size=(6, 2, 3)):
            state = cell(x, state)
            parts += state if type(state) is tuple else [state]
        return mg.grad((parts[-2] ** 2).sum() + parts[-1].sum(), parts + cell.parameters())

    for got, expected in zip(gradients(), mg.eager()(gradients)(), strict=True):
        np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-10, atol=1e-15)
