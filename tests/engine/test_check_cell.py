"""`check_cell` finds each planted slip and says where, and passes unusual cells that are right."""

from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import settings

import minigrad as mg
from minigrad.models import Cell, GRUCell, LSTMCell, RNNCell, uniform
from minigrad.testing import check_cell

pytestmark = pytest.mark.usefixtures("few_plain_examples")


@pytest.fixture
def few_plain_examples(monkeypatch):
    def few(**changes):
        return settings(max_examples=2, **changes)

    monkeypatch.setattr("minigrad.testing.properties.settings", few)
    with mg.eager():
        yield


def lstm(slip=None):
    class Mine(LSTMCell):
        def step(self, state, x):
            h, C = state
            h, C = h.detach() if slip == "cut h" else h, C.detach() if slip == "cut C" else C
            hx = mg.concat([h, x], -1)
            f = mg.sigmoid(hx @ self.W_f.T + self.b_f)
            i = mg.sigmoid(hx @ self.W_i.T + self.b_i)
            c = mg.tanh(hx @ self.W_c.T + self.b_c)
            o = hx @ (self.W_i if slip == "W_i for W_o" else self.W_o).T + self.b_o
            o = mg.softmax(o, 0) if slip == "softmax" else mg.sigmoid(o)
            C = (f * C + i * c).named("C")
            h = (i if slip == "i for o" else o) * (C if slip == "no tanh" else mg.tanh(C))
            h = h / len(x) if slip == "by the batch" else h
            return (h.named("h"), C), h

    return Mine


@pytest.mark.parametrize(
    ("slip", "message", "allowance"),
    [
        ("softmax", r"rest of its batch, in state\[0\] \(h\), y\.", {"mixes_rows": True}),
        ("by the batch", "mixes_rows=True", {"mixes_rows": True}),
        ("W_i for W_o", r"^W_o never affected.*unused=\['W_o'\]", {"unused": ["W_o"]}),
        ("i for o", "^W_o and b_o never affected", {"unused": ["W_o", "b_o"]}),
        ("no tanh", None, {}),
    ],
)
def test_a_slip_is_named_and_can_be_allowed(slip, message, allowance):
    if message:
        with pytest.raises(AssertionError, match=message):
            check_cell(lstm(slip))
    with pytest.raises(AssertionError, match=r"from the reference in state\[0\] \(h\), y\n"):
        check_cell(lstm(slip), reference=LSTMCell, **allowance)
    check_cell(lstm(slip), **allowance)


@pytest.mark.parametrize(("slip", "part"), [("cut h", r"\[0\] \(h\)"), ("cut C", r"\[1\] \(C\)")])
def test_a_cut_names_its_state_at_the_first_example(slip, part, monkeypatch):
    monkeypatch.setattr("minigrad.testing.cells.given", None)
    with pytest.raises(mg.GradcheckError, match=f"with respect to the initial state{part}"):
        check_cell(lstm(slip))


def test_a_reference_is_a_cell_or_a_numpy_function():
    def rnn(cell, S, x):
        S = np.tanh(x @ cell.W_x.numpy().T + S @ cell.W_s.numpy().T + cell.b_1.numpy())
        return S, S

    check_cell(lstm(), reference=LSTMCell)
    check_cell(RNNCell, reference=rnn)
    with pytest.raises(AssertionError, match="differs from the reference"):
        check_cell(RNNCell, reference=rnn, nonlinearity="identity")
    with pytest.raises(AssertionError, match=r"and the reference \['state"):
        check_cell(RNNCell, reference=lambda cell, S, x: ((S, S), S))


class Fused(Cell):
    def __init__(self, input_size, hidden_size, gates):
        self.W, self.gates = uniform((input_size, 3 * hidden_size), 1), gates

    def initial_state(self, batch):
        return np.zeros((batch, self.W.shape[1] // 3))

    def step(self, h, x):
        parts = mg.split(x @ self.W, 3, -1)
        f, i, c = (mg.tanh(parts[k]) for k in self.gates)
        return f * h + i * c, h


def test_a_forgotten_gate_of_a_fused_weight_is_found():
    check_cell(Fused, gates=[0, 1, 2])
    with pytest.raises(AssertionError, match="part of W never"):
        check_cell(Fused, gates=[0, 0, 2])


class State(NamedTuple):
    h: Any
    clock: Any


class Unusual(Cell):
    """A learnt start, a masked weight, a clipped one, a ReLU, and a clock that the rows share."""

    def __init__(self, input_size, hidden_size, cut=False):
        self.U, self.W = uniform((input_size, hidden_size), 1), uniform((hidden_size,) * 2, 1)
        self.start, self.tau = uniform(hidden_size, 1), mg.tensor(3.0, requires_grad=True)
        self.mask, self.cut = np.triu(np.ones(self.W.shape), 1), cut

    def initial_state(self, batch):
        return State(self.start * np.ones((batch, 1)), np.array(0))

    def step(self, state, x):
        h = state.h.detach() if self.cut else state.h
        h = mg.relu(x @ self.U + h @ (self.W * self.mask)) / mg.clip(self.tau, 2, 9)
        return State(h, state.clock + 1), None


def test_an_unusual_cell_passes_and_its_fields_are_named():
    check_cell(Unusual)
    with pytest.raises(mg.GradcheckError, match=r"the initial state\.h"):
        check_cell(Unusual, cut=True)


@pytest.mark.parametrize("slope", [np.cosh, lambda x: mg.sqrt(1 + mg.ops.detach(sinh(x)) ** 2)])
def test_a_rule_that_is_right_at_first_order_only_says_so(slope):
    own_sinh = mg.defop("sinh", np.sinh, lambda g, y, x: g * slope(x))

    class Mine(GRUCell):
        def step(self, h, x):
            return super().step(own_sinh(h), x)

    check_cell(Mine)
    with pytest.raises(mg.GradcheckError, match="right up to order 1"):
        check_cell(Mine, order=2)


def sinh(x):
    return (mg.exp(x) - mg.exp(-x)) / 2
