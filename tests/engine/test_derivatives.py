"""Higher derivatives, users' ops, and the recurrent layers against finite differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.models import LSTM, RNN, GRUCell, LSTMCell, RNNCell
from minigrad.testing import arrays, check_cell, check_op, shapes

sinh = mg.defop("sinh", np.sinh, lambda g, y, x: g * mg.sqrt(1 + y * y))
hypot = mg.defop("hypot", np.hypot, lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y)
FEWER = settings(max_examples=settings().max_examples // 3)  # each new size compiles


def leaf(values):
    return mg.tensor(values, requires_grad=True, dtype=float)


def test_each_order_of_a_polynomial_and_then_zeros():
    x = leaf(2)
    y, found = x**3 + x, []
    for _ in range(5):
        y = mg.grad(y, x, create_graph=True)
        found.append(y.item())
    assert found == [13, 12, 6, 0, 0]
    assert x.grad is None


def test_grad_of_middle_unused_and_repeated_inputs():
    x, unused = leaf(3), leaf([1, 1])
    u = x * x
    found = mg.grad(u * x, [u, x, unused, x])
    assert [g.tolist() for g in found] == [3, 27, [0, 0], 27]


def test_a_penalty_on_the_gradient_trains_the_weights():
    w, x = leaf([1, 2]), leaf([3, 4])
    (mg.grad(w @ x**2, x, create_graph=True) ** 2).sum().backward()
    assert_array_equal(w.grad, 8 * w.numpy() * x.numpy() ** 2)


@given(arrays(shapes(max_dims=2)), st.data())
def test_jacobian_hessian_and_jvp_against_their_formulas(x, data):
    v, eye = data.draw(arrays(x.shape)), np.eye(x.size).reshape(x.shape * 2)
    assert_allclose(mg.jacobian(mg.sin, x).numpy(), eye * np.cos(x), strict=True)
    assert_allclose(mg.hessian(lambda x: (x**3).sum(), x).numpy(), eye * 6 * x, strict=True)
    assert_allclose(mg.jvp(mg.sin, x, v).numpy(), np.cos(x) * v, strict=True)


def test_a_jacobian_has_the_outputs_axes_first():
    A = np.arange(6.0).reshape(2, 3)
    with mg.no_grad():
        assert_array_equal(mg.jacobian(lambda x: A @ x, [1, 2, 3]).numpy(), A)
        assert_array_equal(mg.jvp(lambda x: A @ x, [1, 2, 3], [0, 1, 0]).numpy(), A[:, 1])
        assert not mg.hessian(lambda x: (A @ x).sum(), [1, 2, 3]).numpy().any()


def test_an_inner_derivative_does_not_confuse_its_variable_with_the_outer_one():
    def outer(x):
        return x * mg.jacobian(lambda y: x + y, x, create_graph=True)

    assert mg.jacobian(outer, 1.0).item() == 1


@pytest.mark.parametrize(
    "options", [{}, {"reverse": True}, {"lengths": [3, 1]}, {"checkpoint": True}], ids=str
)
def test_higher_derivatives_through_scan(options):
    random = np.random.default_rng(0)
    W, v, S, xs = (random.normal(size=s) for s in [(2, 2), (2, 2), (2, 2), (3, 2, 2)])

    def run(W, S, xs):
        return mg.scan(lambda S, x: (mg.tanh(S @ W + x), S * x), S, xs, **options)

    def loss(W):
        return (run(W, S, xs)[1] ** 2).sum()

    assert mg.gradcheck(run, [W, S, xs], order=2)
    with mg.eager():
        hessian, jacobian = mg.hessian(loss, W).numpy(), mg.jacobian(loss, W).numpy()
    assert_allclose(mg.hessian(loss, W).numpy(), hessian, rtol=1e-10)
    assert_allclose(mg.jvp(loss, W, v).item(), (jacobian * v).sum(), rtol=1e-10)


def test_a_third_derivative_through_scan():
    def cube(w):
        return mg.scan(lambda s, _: (s * w, None), 1.0, steps=3)[0]

    assert mg.gradcheck(cube, 1.5, order=3)
    assert mg.jacobian(lambda w: mg.hessian(cube, w, create_graph=True), 1.5).item() == 6


# Recurrent layers


@FEWER
@given(st.data())
@pytest.mark.parametrize(
    "layer, options",
    [(RNN, {"nonlinearity": "tanh"}), (RNN, {"nonlinearity": "identity"}), (LSTM, {})],
)
def test_layers_over_generated_sizes(layer, options, data):
    inputs, hidden, batch, steps = (data.draw(st.integers(1, most)) for most in (2, 3, 3, 5))
    mg.manual_seed(data.draw(st.integers(0, 99)))
    model = layer(inputs, hidden, **options)
    lengths = data.draw(st.none() | st.lists(st.integers(0, steps), min_size=batch, max_size=batch))
    x = data.draw(arrays((steps, batch, inputs)))
    state = [data.draw(arrays((1, batch, hidden))) for _ in range(2 if layer is LSTM else 1)]

    def run(x, *state):
        return model(x, state if layer is LSTM else state[0], lengths)

    assert mg.gradcheck(run, [x, *state, model])


def test_a_stacked_bidirectional_float32_lstm_to_second_order():
    model = LSTM(2, 1, num_layers=2, bidirectional=True)
    assert mg.gradcheck(model, np.random.default_rng(0).normal(size=(2, 1, 2)), order=2)
    assert all(weight.dtype == np.float32 for weight in model.parameters())


@pytest.mark.parametrize("cell", [RNNCell, LSTMCell, GRUCell])
def test_cells(cell, monkeypatch):
    monkeypatch.setattr(
        "minigrad.testing.properties.settings", lambda **changes: settings(FEWER, **changes)
    )
    check_cell(cell)


# Users' ops


def test_own_ops_broadcast_and_have_higher_derivatives():
    check_op(sinh, reference=np.sinh)
    check_op(hypot, reference=np.hypot)


def test_an_own_op_takes_settings_and_inputs_with_no_gradient():
    shift = mg.defop("shift", lambda x, by, k=1: k * x + by, lambda g, y, x, by, k=1: k * g, None)
    check_op(shift)
    x = leaf(1)
    assert mg.grad(shift(x, 2, k=3), x).item() == 3


def test_an_own_op_runs_inside_scan():
    def run(xs):
        return mg.scan(lambda s, x: (sinh(s * x), s), np.ones(2), xs)

    with pytest.warns(mg.PlainLoopWarning, match="sinh"):
        assert mg.gradcheck(run, np.full((3, 2), 0.7), order=2)


def test_a_rule_may_close_over_a_tensor():
    k, x = leaf([2, 3]), leaf([1, 1])
    mg.defop("scale", lambda x: x * k.numpy(), lambda g, y, x: g * k)(x).sum().backward()
    assert_array_equal(x.grad, np.array([2.0, 3]), strict=True)


def test_an_own_op_cannot_alias_or_change_values():
    buffer, x = np.ones(2), leaf([1, 2])
    y = mg.defop("held", lambda x: buffer, lambda g, y, x: buffer)(x)
    y.sum().backward()
    buffer[:] = 9
    assert y.tolist() == x.grad.tolist() == [1, 1]
    with pytest.raises(ValueError, match="read-only"):
        mg.defop("in place", lambda x: np.exp(x, out=x), lambda g, y, x: g * y)(x)


@pytest.mark.parametrize(
    "rules, message",
    [
        ([], "0 rules but was given 1 inputs"),
        ([lambda g, y, x: None], "rule 0 of own returned None"),
        ([lambda g, y, x: g.sum()], r"shape \(\) for an input of shape \(2,\)"),
        ([lambda g, y, x: g[:, None]], r"shape \(2, 1\) for an input of shape \(2,\)"),
        ([lambda g, y, x: g * np.cosh(x)], r"np\.cosh.*would cut the gradient"),
    ],
)
def test_a_malformed_rule_is_named(rules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mg.hessian(mg.defop("own", np.sinh, *rules), [1, 2])
