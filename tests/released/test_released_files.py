"""Files that 0.1.0 saved give the same predictions, and their training goes on."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from released.make import OPTIMIZERS, READY, X, descend, layer

import minigrad as mg

FOLDER = Path(__file__).with_name("0.1.0")
EXPECTED = mg.load(FOLDER / "expected.safetensors")


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", READY)
def test_a_ready_model(name, tmp_path):
    kind, _, data, predict = READY[name]
    model = kind.load(FOLDER / f"{name}.safetensors")
    assert_allclose(predict(model), EXPECTED[name], rtol=1e-5)

    model.save(tmp_path / "again")
    again = mg.load(tmp_path / "again")
    for key, array in mg.load(FOLDER / f"{name}.safetensors").items():
        assert_equal(again[key], array, err_msg=key)

    before = model.validation_loss
    model.fit(*data, resume=True, steps=200, lr=0.05, progress=False, path=tmp_path / "again")
    assert set(mg.load(tmp_path / "again")["optimizer.counts"]) == {200}
    assert model.validation_loss < before


def loaded_layer():
    lstm = layer()
    lstm.load_state_dict(mg.load(FOLDER / "layer.safetensors"))
    return lstm


@pytest.mark.parametrize("load", [loaded_layer, lambda: unpickled("layer")])
def test_a_layer(load):
    lstm = load()
    y, _ = lstm(X)
    assert_allclose(y.numpy(), EXPECTED["layer"], rtol=1e-5, atol=1e-7)
    (y * y).sum().backward()
    mg.optim.SGD(lstm.parameters(), lr=0.01).step()
    assert np.square(lstm(X)[0].numpy()).sum() < np.square(y.numpy()).sum()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer(name):
    w = mg.tensor(EXPECTED[f"{name}.saved"], requires_grad=True)
    optimizer = getattr(mg.optim, name)([w])
    optimizer.load_state_dict(mg.load(FOLDER / f"{name}.safetensors"))
    assert_allclose(descend(optimizer, w), EXPECTED[f"{name}.resumed"], rtol=1e-5)


def test_a_pickled_leaf():
    w = unpickled("leaf")
    assert (w.name, w.tolist(), w.grad.tolist()) == ("w", [1, 2], [2, 4])
    w.sum().backward()
    assert w.grad.tolist() == [3, 5]
