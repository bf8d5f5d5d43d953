import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.models import GRU, LSTM, RNN, Cell, GRUCell, Linear, LSTMCell, Recurrent, RNNCell

X = np.random.default_rng(0).normal(size=(5, 2, 3))


class Wide(Cell):
    """A user's cell, whose output is twice as wide as its state."""

    def __init__(self, input_size, hidden_size):
        self.mix = Linear(hidden_size + input_size, hidden_size, dtype=np.float64)
        self.start = mg.tensor(np.ones(hidden_size, np.float32), requires_grad=True)

    def initial_state(self, batch):
        return mg.broadcast_to(self.start, (batch, len(self.start)))

    def step(self, h, x):
        h = mg.tanh(self.mix(mg.concat([h, x], -1)))
        return h, mg.concat([h, -h], -1)


class Mirror(Cell):
    """Outputs the state that it was given, and returns ones."""

    def __init__(self, input_size, hidden_size):
        self.size = hidden_size

    def initial_state(self, batch):
        return np.ones((batch, self.size))

    def step(self, h, x):
        return h * 0 + 1, h @ np.eye(self.size, dtype=h.dtype)


def test_the_lstm_is_its_six_equations():
    lstm = LSTM(3, 4, dtype=np.float64)
    w = {name: p.numpy() for name, p in lstm.cells[0].named_parameters()}
    h = C = np.zeros((2, 4))
    for x, y in zip(X, lstm(X)[0]):
        a = {gate: np.hstack([h, x]) @ w[f"W_{gate}"].T + w[f"b_{gate}"] for gate in "fico"}
        f, i, o = (1 / (1 + np.exp(-a[gate])) for gate in "fio")
        C = f * C + i * np.tanh(a["c"])
        h = o * np.tanh(C)
        assert_allclose(y.numpy(), h, atol=1e-12)


@settings(max_examples=4)
@given(
    kind=st.sampled_from([RNN, LSTM, GRU]),
    sizes=st.tuples(*[st.integers(1, 3)] * 4),
    bidirectional=st.booleans(),
)
def test_gradients_agree_with_finite_differences(kind, sizes, bidirectional):
    steps, batch, inputs, hidden = sizes
    layer = kind(inputs, hidden, bidirectional=bidirectional, dtype=np.float64)
    x = np.random.default_rng(0).normal(size=(steps, batch, inputs))
    assert mg.gradcheck(lambda x: layer(x)[0], [x, layer])


@pytest.mark.parametrize("nonlinearity", ["identity", "tanh"])
def test_the_gradient_is_the_sum_of_products(nonlinearity):
    """∂L/∂W = Σ_t Σ_k (∂L_t/∂O_t)(∂O_t/∂S_t)(Π_j ∂S_j/∂S_{j-1})(∂⁺S_k/∂W)."""
    rng = np.random.default_rng(0)
    xs, ys, S_0 = rng.normal(size=(7, 3)), rng.normal(size=(7, 2)), rng.normal(size=4)
    rnn = RNN(3, 4, nonlinearity=nonlinearity, dtype=np.float64)
    head, cell = Linear(4, 2, dtype=np.float64), rnn.cells[0]
    (((ys - head(rnn(xs, S_0[None])[0])) ** 2).sum() / 2).backward()

    W_x, W_s, b_1, W_o, b_2 = (p.numpy() for p in cell.parameters() + head.parameters())
    S, slopes = [S_0], []
    for x in xs:
        a = W_x @ x + W_s @ S[-1] + b_1
        S.append(np.tanh(a) if nonlinearity == "tanh" else a)
        slopes.append(1 - S[-1] ** 2 if nonlinearity == "tanh" else np.ones(4))
    for W, inputs in [(cell.W_x, xs), (cell.W_s, S)]:
        total = 0
        for t in range(7):
            for k in range(t + 1):
                product = np.eye(4)
                for j in range(t, k, -1):
                    product = product @ np.diag(slopes[j]) @ W_s
                row = (W_o @ S[t + 1] + b_2 - ys[t]) @ W_o @ product
                total = total + np.outer(row * slopes[k], inputs[k])
        assert_allclose(W.grad, total, rtol=0, atol=1e-10)


def test_padding_is_never_read():
    rnn = RNN(1, 1, nonlinearity="relu", batch_first=True, bidirectional=True, dtype=np.float64)
    for parameter in rnn.parameters():
        parameter.assign(np.ones(parameter.shape))
    y, S = rnn(np.array([[4, 5, np.nan], [1, 2, 3]])[..., None], lengths=[2, 3])
    assert y[0].tolist() == [[5, 11], [11, 6], [0, 0]]
    assert S[..., 0].tolist() == [[11, 9], [11, 9]]
    S[:, 0].sum().backward()
    assert rnn.cells[0].W_x.grad.item() == 9


def test_an_empty_sequence_keeps_its_state():
    gru, h_0 = GRU(3, 4, dtype=np.float64), np.full((1, 2, 4), 0.5)
    y, h = gru(X, h_0, lengths=[0, 3])
    assert not y[:, 0].numpy().any() and (h[0, 0].numpy() == 0.5).all()
    y, h = gru(X[:0], h_0)
    assert y.shape == (0, 2, 4) and h.tolist() == h_0.tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda gru: gru(np.ones((2, 1, 2)), lengths=[3]), "length 3.*2 steps"),
        (lambda gru: gru(np.ones((4, 2, 2)), np.ones((2, 2, 3))), r"\(1, 2, 3\).*\(2, 2, 3\)"),
        (lambda gru: gru(np.ones((4, 2, 2)), np.ones((1, 1, 3))), r"\(1, 2, 3\).*\(1, 1, 3\)"),
        (lambda gru: gru(np.ones((4, 2, 5))), r"2 features.*\(4, 2, 5\)"),
        (lambda gru: gru(np.ones(2)), "steps, batch, features"),
        (lambda gru: GRU(2, 0), "hidden_size"),
        (lambda gru: GRU(2, 3, dropout=1.5), "dropout"),
        (lambda gru: RNN(2, 3, nonlinearity="sine"), "tanh"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(GRU(2, 3))


def test_a_users_cell_gets_every_option():
    layer = Recurrent(Wide, 3, 4, num_layers=2, bidirectional=True)
    y, h = layer(X, lengths=[5, 2])
    assert (y.shape, h.shape, y.dtype) == ((5, 2, 16), (4, 2, 4), np.float64)
    alone, alone_h = layer(X[:2, 1])
    assert_allclose(y[:2, 1].numpy(), alone.numpy(), atol=1e-12)
    assert_allclose(h[:, 1].numpy(), alone_h.numpy(), atol=1e-12)
    y[..., 0].sum().backward()
    assert layer.cells[0].start.grad.any()


def test_checkpoint_leaves_the_gradients_alone():
    plain = LSTM(3, 4, dtype=np.float64)
    thrifty = copy.deepcopy(plain)
    thrifty.checkpoint = True
    for layer in plain, thrifty:
        layer(np.tile(X, (60, 1, 1)))[0].sum().backward()
    for a, b in zip(plain.parameters(), thrifty.parameters()):
        assert_allclose(a.grad, b.grad, rtol=1e-10)


def test_recurrent_dropout_has_one_mask_for_each_sequence():
    layer = Recurrent(Mirror, 3, 64, recurrent_dropout=0.5)
    y = layer(X)[0].numpy()
    assert set(y.flat) == {0, 2} and (y == y[0]).all() and (y[0, 0] != y[0, 1]).any()
    assert (layer(X)[0].numpy() != y).any()
    assert (layer.eval()(X)[0].numpy() == 1).all()


def test_recurrent_dropout_does_not_inflate_the_grus_state():
    y, _ = GRU(3, 4, recurrent_dropout=0.8)(np.tile(X, (20, 8, 1)))
    assert np.abs(y.numpy()).max() <= 1


class WithoutAProduct(GRUCell):
    def step(self, h, x):
        z = mg.sigmoid(x @ self.W_nx.T)
        h = (1 - z) * h + z
        return h, h


class ReadsItsState(GRUCell):
    def step(self, h, x):
        h.numpy()
        return super().step(h, x)


@pytest.mark.filterwarnings("ignore::minigrad.PlainLoopWarning")
@pytest.mark.parametrize("cell", [WithoutAProduct, ReadsItsState])
def test_recurrent_dropout_is_refused_where_it_has_no_meaning(cell):
    with pytest.raises(ValueError, match="recurrent_dropout"):
        Recurrent(cell, 3, 4, recurrent_dropout=0.2)(X)


def test_a_weight_cannot_be_written_into():
    weight = LSTM(8, 64).cells[0].W_f
    with pytest.raises(AttributeError, match="assign"):
        weight.value -= 0.1
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0


def test_dropout_acts_between_layers_and_repeats_with_a_seed():
    def run(num_layers, seed):
        mg.manual_seed(seed)
        layer = GRU(3, 3, num_layers, dropout=0.5)
        return layer(X)[0].tolist(), layer.eval()(X)[0].tolist()

    assert run(2, seed=0) == run(2, seed=0) != run(2, seed=1)
    assert run(2, seed=0)[0] != run(2, seed=0)[1]
    assert run(1, seed=0)[0] == run(1, seed=0)[1]


def test_forget_biases():
    assert (LSTMCell(3, 4).b_f.numpy() == 1).all()
    cell = LSTM(3, 200, chrono=100).cells[0]
    assert 0 <= cell.b_f.min() < 2 and 4 < cell.b_f.max() <= np.log(99)
    assert_array_equal(cell.b_i.numpy(), -cell.b_f.numpy())


@pytest.mark.parametrize(
    "change",
    [
        lambda cell, patch: setattr(cell, "W_s", mg.tensor(np.eye(4), requires_grad=True)),
        lambda cell, patch: setattr(cell, "nonlinearity", "identity"),
        lambda cell, patch: cell.W_x.assign(np.ones((4, 3))),
        lambda cell, patch: setattr(cell, "step", lambda S, x: (S + 1, S + 1)),
        lambda cell, patch: patch.setattr(RNNCell, "step", lambda self, S, x: (S + 1, S + 1)),
    ],
)
@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_layer_follows_changes_to_its_cell(change, twin, monkeypatch):
    rnn = RNN(3, 4, dtype=np.float64)
    before = rnn(X)[0].numpy()
    rnn = twin(rnn)
    change(rnn.cells[0], monkeypatch)
    after = rnn(X)[0].numpy()
    with mg.eager():
        assert_allclose(after, rnn(X)[0].numpy(), atol=1e-12)
    assert not np.allclose(before, after)


def test_a_cell_alone_takes_the_layers_steps():
    lstm, state = LSTM(3, 4, dtype=np.float64), None
    for x in X:
        state = lstm.cells[0](x, state)
    assert_allclose(state[1].numpy(), lstm(X)[1][1][0].numpy(), atol=1e-12)


def test_pytorch_weights_that_do_not_fit_change_nothing():
    lstm = LSTM(3, 4)
    before = lstm.state_dict()
    with pytest.raises(ValueError, match="unexpected weight_ih_l1"):
        lstm.load_torch_state(LSTM(3, 4, 2).torch_state())
    with pytest.raises(ValueError, match=r"weight_ih_l0 has shape \(12, 3\).*\(16, 3\)"):
        lstm.load_torch_state(GRU(3, 4).torch_state())
    np.testing.assert_equal(lstm.state_dict(), before)
