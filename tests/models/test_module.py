import numpy as np
import pytest

import minigrad as mg
from minigrad.models import (
    Cell,
    Dropout,
    Embedding,
    LanguageModel,
    Linear,
    LSTMCell,
    Module,
    Recurrent,
)


class Net(Module):
    def __init__(self, tied=False):
        self.embedding = Embedding(5, 3)
        self.head = Linear(3, 5)
        self.extras = {"noise": [Dropout()], "frozen": mg.tensor([1.0])}
        self.head.owner = self
        if tied:
            self.head.weight = self.embedding.weight


def test_parameters_are_found_once_and_named():
    net = Net(tied=True)
    assert [path for path, _ in net.named_parameters()] == ["embedding.weight", "head.bias"]
    assert list(net.state_dict())[1:] == ["head.weight", "head.bias", "extras.frozen"]
    assert net.head.bias.name == "bias"


def test_tied_weights_save_load_and_stay_tied(tmp_path):
    first, second = Net(tied=True), Net(tied=True)
    mg.save(tmp_path / "net", first.state_dict())
    second.load_state_dict(mg.load(tmp_path / "net"))
    assert second.head.weight is second.embedding.weight
    assert second.head.weight.tolist() == first.embedding.weight.tolist()
    with pytest.raises(ValueError, match="tied"):
        second.load_state_dict(Net().state_dict())


def test_a_load_that_fails_names_the_path_and_changes_nothing():
    net = Net()
    before = net.state_dict()
    with pytest.raises(ValueError, match=r"head.bias has shape \(2,\).*\(5,\)"):
        net.load_state_dict(Net().state_dict() | {"head.bias": np.ones(2)})
    with pytest.raises(ValueError, match=r"missing embedding.weight.*unexpected other"):
        net.load_state_dict({"other": np.ones(2)})
    np.testing.assert_equal(net.state_dict(), before)


def test_a_part_loads_from_under_its_prefix():
    net, head = Net(), Linear(3, 5)
    head.load_state_dict(net.state_dict(), prefix="head.")
    np.testing.assert_equal(head.weight.numpy(), net.head.weight.numpy())


def test_dropout_keeps_the_mean_and_eval_reaches_it():
    mg.manual_seed(0)
    y = Dropout(0.75)(np.ones(10_000, np.float32)).numpy()
    assert set(y) == {0, 4} and y.dtype == np.float32 and y.mean() == pytest.approx(1, abs=0.05)
    assert Dropout(1)([1.0]).item() == 0
    assert Net().eval().extras["noise"][0]([1.0]).item() == 1


@pytest.mark.parametrize("token", [-1, 5])
def test_an_embedding_refuses_a_token_out_of_range(token):
    with pytest.raises(IndexError, match=f"token {token}.*0 to 4"):
        Embedding(5, 3)([0, token])


class Reservoir(Cell):
    def __init__(self, input_size, hidden_size):
        rng = np.random.default_rng()
        self.W = rng.normal(0, 0.3, (hidden_size, hidden_size)).astype(np.float32)
        self.W.flags.writeable = False
        self.fixed = ({"same": self.W}, (rng.random((hidden_size, hidden_size)) < 0.5,))
        self.read = Linear(input_size, hidden_size)

    def initial_state(self, batch):
        return mg.tensor(np.zeros((batch, len(self.W)), np.float32))

    def step(self, h, x):
        h = mg.tanh(self.read(x) + h @ (self.W * self.fixed[1][0]))
        return h, h


def test_fixed_arrays_survive_a_file(tmp_path):
    first, second = Recurrent(Reservoir, 2, 6), Recurrent(Reservoir, 2, 6)
    x, cell = np.ones((4, 1, 2)), second.cells[0]
    assert second(x)[0].tolist() != first(x)[0].tolist()
    mg.save(tmp_path / "layer", first.state_dict())
    second.load_state_dict(mg.load(tmp_path / "layer"))
    assert second(x)[0].tolist() == first(x)[0].tolist()
    assert cell.fixed[0]["same"] is cell.W and cell.fixed[1][0].dtype == bool


def test_fixed_arrays_survive_a_ready_models_file(tmp_path):
    model = LanguageModel(Reservoir, 6, window=4)
    model.fit("abc" * 20, steps=2, progress=False, path=tmp_path / "model")
    assert LanguageModel.load(tmp_path / "model", Reservoir).loss("abca") == model.loss("abca")


class Oscillator(Cell):
    def __init__(self, input_size, hidden_size, dt=0.5):
        self.size, self.dt, self.damping = hidden_size, dt, dt
        self.drive = Linear(input_size, hidden_size)

    def initial_state(self, batch):
        return np.zeros((batch, self.size))

    def step(self, h, x):
        h = h + self.dt * (self.drive(x) - self.damping * h)
        return h, h


def test_a_cells_floats_survive_a_file(tmp_path):
    model = LanguageModel(Oscillator, 4, window=4).fit("abc" * 20, steps=2, progress=False)
    model.recurrent.cells[0].dt = 0.1
    model.save(tmp_path / "model")
    loaded = LanguageModel.load(tmp_path / "model", Oscillator)
    cell = loaded.recurrent.cells[0]
    assert loaded.loss("abca") == model.loss("abca")
    assert (cell.dt, cell.damping) == (0.1, 0.5) and type(cell.dt) is float


def test_a_cells_weights_load_without_its_floats():
    cell = Oscillator(2, 3, dt=0.25)
    cell.load_state_dict(dict(Oscillator(2, 3).named_parameters()))
    assert cell.dt == 0.25


def test_a_cell_names_its_layers_weights_and_casts_its_state():
    cell = Oscillator(2, 3)
    assert [weight.name for weight in cell.parameters()] == ["drive.weight", "drive.bias"]
    assert cell(np.ones((1, 2))).dtype == np.float32
    lstm, x = LSTMCell(2, 3), np.ones((1, 2))
    assert lstm(x, list(lstm(x)))[1].tolist() == lstm(x, lstm(x))[1].tolist()


def test_a_load_suggests_the_prefix_that_fits():
    for prefix in "", "head":
        with pytest.raises(ValueError, match=r"prefix='head\.'"):
            Linear(3, 5).load_state_dict(Net().state_dict(), prefix)


def test_a_module_is_not_its_parameters_nor_a_nest_a_state_dict(tmp_path):
    with pytest.raises(TypeError, match=r"not a Net; pass \.parameters"):
        mg.optim.Adam(Net())
    with pytest.raises(TypeError, match="'model' is a dict inside"):
        mg.save(tmp_path / "file", {"model": Net().state_dict()})


def test_an_embedding_in_a_compiled_step_refuses_a_negative_token():
    embedding = Embedding(5, 2)

    def total(tokens):
        return mg.scan(lambda s, x: (s + embedding(x), None), np.zeros(2, np.float32), tokens)[0]

    np.testing.assert_array_equal(total([4, 1]).numpy(), embedding([4, 1]).sum(0).numpy())
    with pytest.raises(IndexError):
        total([4, -1])


def test_a_frozen_cell_casts_as_one_that_learns():
    cell, x = LSTMCell(2, 3), np.ones((1, 2))
    expected = cell(x)[0].numpy()
    for weight in cell.parameters():
        weight.requires_grad = False
    np.testing.assert_array_equal(cell(x)[0].numpy(), expected, strict=True)
