"""Large products, losses and updates take native code, and give what NumPy gives."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad.compiler import large
from minigrad.compiler.runtime.kernel import Call

sizes = st.sampled_from([1, 3, 8, 13, 16, 65, 200, 530])


@pytest.fixture
def native_calls(monkeypatch):
    calls, real_call = [], Call._run
    monkeypatch.setattr(Call, "_run", lambda *given: calls.append(1) or real_call(*given))
    return calls


def native_matmul(a, b):
    return large.run(operator.matmul, a, b, size=large.LARGE)


def test_only_a_large_product_is_native(native_calls):
    assert (mg.tensor(np.ones((8, 8))) @ np.ones((8, 8))).numpy().min() == 8
    assert not native_calls
    assert (mg.tensor(np.ones((128, 128))) @ np.ones((128, 128))).numpy().min() == 128
    assert native_matmul(np.ones((1, 1)), np.ones((1, 1))) == 1
    assert len(native_calls) == 2


@given(sizes, sizes, sizes, st.sampled_from("CFS"), st.sampled_from("CFS"), st.sampled_from("fd"))
def test_matmul_in_any_layout(rows, depth, columns, a_order, b_order, dtype):
    def matrix(shape, order):
        values = np.random.default_rng(shape).normal(size=shape).astype(dtype)
        return np.repeat(values, 2, 1)[::-1, ::2] if order == "S" else values.copy(order)

    a, b = matrix((rows, depth), a_order), matrix((depth, columns), b_order)
    product = native_matmul(a, b)
    assert product.dtype == dtype
    exact = a.astype(float) @ b.astype(float)
    np.testing.assert_allclose(product, exact, atol=8 * depth * np.finfo(dtype).eps)


@pytest.mark.parametrize(("depth", "columns"), [(0, 5), (5, 0)])
def test_matmul_of_nothing(depth, columns):
    product = native_matmul(np.ones((8, depth)), np.ones((depth, columns)))
    assert np.array_equal(product, np.zeros((8, columns)))


def test_matmul_of_shapes_that_do_not_fit_is_an_error():
    with pytest.raises(ValueError, match=r"\(200, 100\), \(101, 200\)"):
        mg.tensor(np.ones((200, 100))) @ np.ones((101, 200))


@pytest.mark.parametrize("shape", [(7, 3000), (20, 30, 65)])
def test_cross_entropy_is_the_same_small_and_large(shape, monkeypatch, native_calls):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=shape) * 30, rng.integers(0, shape[-1], shape[:-1])
    logits[..., 1], labels[labels == 1] = -np.inf, 0

    def results():
        x = mg.tensor(logits, requires_grad=True)
        losses = mg.cross_entropy(x, labels, reduction="none")
        (losses * losses).sum().backward()
        return losses.numpy(), x.grad

    native = results()
    monkeypatch.setattr(large, "LARGE", np.inf)
    for got, expected in zip(native, results()):
        np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-12)
    assert len(native_calls) == 2


@pytest.mark.parametrize(
    "activation",
    [mg.softplus, mg.log_sigmoid, mg.silu, mg.elu, mg.gelu, lambda x: mg.gelu(x, "tanh")],
)
def test_an_activation_is_the_same_small_and_large(activation, monkeypatch, native_calls):
    def results():
        x = mg.tensor(np.linspace(-30, 30, size), requires_grad=True)
        (y := activation(x)).sum().backward()
        return y.numpy(), x.grad

    size = large.LARGE
    native = results()
    monkeypatch.setattr(large, "LARGE", np.inf)
    for got, expected in zip(native, results()):
        np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-300)
    assert len(native_calls) == 2


@pytest.mark.parametrize("optimizer", [mg.optim.SGD, mg.optim.AdamW, mg.optim.RMSprop])
def test_updates_have_the_same_bits_native_and_plain(optimizer, native_calls):
    def trained():
        w = mg.tensor(np.random.default_rng(0).normal(size=(130, 150)), True, np.float32)
        updater = optimizer([w], lr=0.1)
        for _ in range(3):
            updater.zero_grad()
            mg.sin(w).sum().backward()
            updater.step()
        return w.numpy()

    native = trained()
    assert (count := len(native_calls)) >= 2
    with mg.eager():
        np.testing.assert_array_equal(native, trained())
    assert len(native_calls) == count
