"""Inputs on which autograd engines are known to go wrong, and others of their kinds."""

import gc
import math
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg

inf, nan = math.inf, math.nan
pytestmark = pytest.mark.filterwarnings("error")


def leaf(values, dtype=float):
    return mg.tensor(values, requires_grad=True, dtype=dtype)


def gradient(f, values, dtype=float):
    x = leaf(values, dtype)
    f(x).sum().backward()
    assert x.grad.dtype == dtype
    return x.grad


GRADIENTS = {
    "repeated index": (lambda x: x[[2, 0, 2, -1]] * [1, 2, 3, 4], [1, 2, 3], [2, 0, 8]),
    "repeated pair": (lambda x: x[[0, 0, -1], [1, -1, 0]], [[1, 2]], [[1, 2]]),
    "repeated along an axis": (lambda x: mg.take_along_axis(x, [1, 1, -1]), [1, 2], [0, 3]),
    "no index": (lambda x: x[[]], [1, 2], [0, 0]),
    "tensor as index": (lambda x: x[mg.tensor([1, 1])] + x[x > 1], [1, 2], [0, 4]),
    "maximum with itself": (lambda x: mg.maximum(x, x), 3, 1),
    "minimum with itself": (lambda x: mg.minimum(x, x), inf, 1),
    "tie with a number": (lambda x: mg.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "tied max": (mg.max, [4, 1, 4], [0.5, 0, 0.5]),
    "tied min by rows": (lambda x: x.min(1), [[1, 1], [3, 2]], [[0.5, 0.5], [0, 1]]),
    "max of −∞": (mg.max, [-inf, -inf], [0.5, 0.5]),
    "max of NaN": (mg.max, [1, nan], [0, 1]),
    "on a bound": (lambda x: mg.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "on the only bound": (lambda x: mg.clip(x, max=1), [0, 1, 2], [1, 1, 0]),
    "kinks": (lambda x: mg.relu(x) + abs(x), 0, 0),
    "reused value": (lambda x: ((u := x * x) + u) * u, 2, 64),
    "joined to itself": (lambda x: mg.concat([x, x, mg.stack([x, x])[1]]), [1], [3]),
    "times itself": (lambda x: x @ x, [1, 2], [2, 4]),
    "array times": (lambda x: np.array([2.0, 3]) * x, [1, 1], [2, 3]),
    "array matmul": (lambda x: np.array([[2.0, 3]]) @ x, [1, 1], [2, 3]),
    "list matmul": (lambda x: [[2, 3]] @ x, [1, 1], [2, 3]),
    "NumPy scalars": (lambda x: np.float32(2) - np.int64(6) / x, [1, 2], [6, 1.5]),
    "zeroth power": (lambda x: x**0, [0, 2], [0, 0]),
    "zeroth power, as an array": (lambda x: x ** np.array([0.0, 0, 1]), [0, 2, 0], [0, 0, 1]),
    "unsigned zeroth power": (lambda x: x ** np.uint8([0, 2]), [100, 3], [0, 6]),
    "first power": (lambda x: x**1, [0, -2], [1, 1]),
    "power of zero": (lambda x: 0.0**x, [0, 2], [0, 0]),
    "odd power of a negative": (lambda x: x**3 + x ** np.array(3.0), -2, 24),
    "masked logit": (lambda x: mg.softmax(x)[1], [-inf, 0, 0], [0, 0.25, -0.25]),
    "masked log-probability": (lambda x: mg.log_softmax(x)[1], [-inf, 0, 0], [0, 0.5, -0.5]),
    "masked class": (lambda x: mg.cross_entropy(x, 1), [-inf, 0, 0], [0, -0.5, 0.5]),
    "unchosen NaN": (lambda x: mg.where([True, False], x, 0) ** 2, [1, nan], [2, 0]),
    "boolean factor": (lambda x: x * np.array([True, False]) - (x > 0), [1, 1], [1, 0]),
    "unsigned divisor": (lambda x: np.uint8(8) / x - x / np.uint8(2), 2, -2.5),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient(name):
    f, values, expected = GRADIENTS[name]
    assert_allclose(gradient(f, values), expected, rtol=1e-15)


def test_an_infinite_slope_does_not_leak_through_a_closed_relu():
    with np.errstate(divide="ignore"):
        assert_array_equal(gradient(lambda x: mg.sqrt(mg.relu(x)), [-1, 4]), [0, 0.25])


def test_backward_twice_accumulates():
    x = leaf(1)
    y = (x * 3) * 5
    y.backward()
    first = x.grad
    y.backward()
    assert (first, x.grad) == (15, 30)


@pytest.mark.parametrize(
    "use, buffer",
    [
        (lambda w, buffer: w * buffer, np.array([1.0, 2])),
        (lambda w, buffer: buffer * w, np.array([1.0, 2])),
        (lambda w, buffer: w * buffer, [1.0, 2]),
        (lambda w, buffer: w * mg.tensor(buffer), np.array([1.0, 2])),
        (lambda w, buffer: w[buffer], np.array([0, 1, 1])),
        (lambda w, buffer: w[buffer], [0, 1, 1]),
        (lambda w, buffer: mg.where(buffer, w, 2 * w), np.array([True, False])),
        (lambda w, buffer: mg.cross_entropy(w[None], buffer) * -1 + w * 1.5, np.array([1])),
        (
            lambda w, buffer: mg.defop("by", lambda x, k: x * k, lambda g, y, x, k: g * k)(
                w, k=buffer
            ),
            np.array([1.0, 2]),
        ),
    ],
)
def test_a_buffer_may_change_after_the_forward_pass(use, buffer):
    w, before = leaf([0, 0]), buffer.copy()
    y = use(w, buffer).sum()
    buffer[:] = [0] * len(buffer)
    y.backward()
    assert_array_equal(w.grad, gradient(lambda w: use(w, before), [0, 0]))


@pytest.mark.parametrize("use", [lambda w: w * w, lambda w: w + 1, lambda w: w.T[0]])
def test_an_update_before_backward_is_an_error(use):
    w = leaf([1.0]).named("w")
    y = use(w).sum()
    y.backward()
    mg.optim.SGD([w], lr=0.1).step()
    before = w.grad.copy()
    with pytest.raises(RuntimeError, match=r"'w'.*updated.*\.detach\(\)"):
        y.backward()
    assert_array_equal(w.grad, before)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("far", [200, 60_000, inf])
def test_saturation(dtype, far):
    x = [-far, 0, far]
    assert_allclose(gradient(mg.sigmoid, x, dtype), [0, 0.25, 0], atol=1e-80)
    assert_allclose(gradient(mg.tanh, x, dtype), [0, 1, 0])
    assert_allclose(gradient(mg.softplus, x, dtype), [0, 0.5, 1], atol=1e-80)
    assert_allclose(mg.softplus(leaf(x, dtype)).numpy(), [0, math.log(2), far], 1e-3, 1e-80)


def test_huge_logits():
    x = leaf([[3e8, 3e8, 3e8]], np.float32)
    loss = mg.cross_entropy(x, [1])
    assert_allclose(loss.item(), math.log(3), rtol=1e-6)
    assert_allclose(mg.grad(loss, x).numpy(), [[1 / 3, -2 / 3, 1 / 3]], rtol=1e-6)
    assert_allclose(mg.log_softmax(x).numpy(), -math.log(3), rtol=1e-6)
    assert_allclose(mg.softmax(-x).numpy(), 1 / 3, rtol=1e-6)
    assert_allclose(mg.grad(mg.logsumexp(x), x).numpy(), 1 / 3, rtol=1e-6)

    x = leaf([3e8, -3e8, 3e8], np.float32)
    losses = mg.binary_cross_entropy_with_logits(x, [1, 0, 0], reduction="none")
    assert_array_equal(losses.numpy(), [0, 0, 3e8])
    assert_array_equal(mg.grad(losses.sum(), x).numpy(), [0, 0, 1])


def test_variance_far_from_zero():
    assert leaf([1e4, 1e4 + 1], np.float32).var().item() == 0.25


def test_a_row_of_minus_infinity():
    x = leaf([[-inf, -inf], [0, 0]])
    rows = mg.logsumexp(x, axis=1)
    assert_allclose(rows.numpy(), [-inf, math.log(2)])
    assert_allclose(mg.logsumexp(rows).item(), math.log(2))
    assert_array_equal(mg.grad(mg.logsumexp(rows), x).numpy(), [[0, 0], [0.5, 0.5]])
    assert np.isfinite(mg.hessian(lambda x: mg.logsumexp(mg.logsumexp(x, 1)), x).numpy()).all()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("logits", [[[1, 2], [3, 4]], [[nan, inf], [-inf, -inf]], np.ones((0, 2))])
def test_every_target_ignored(logits, reduction):
    x = leaf(logits)
    loss = mg.cross_entropy(x, [-100] * len(x), reduction).sum()
    assert loss.item() == 0
    assert not mg.grad(loss, x).numpy().any()


@pytest.mark.parametrize(
    "loss, targets, message",
    [
        (mg.mse_loss, [0, 1], r"\(2, 1\), not \(2,\)"),
        (mg.binary_cross_entropy_with_logits, [0, 1], r"\(2, 1\), not \(2,\)"),
        (mg.binary_cross_entropy_with_logits, [[-1], [1]], "from 0 to 1, not -1"),
        (mg.cross_entropy, [0, -2], "target -2 is not a class"),
        (mg.cross_entropy, [0, 1], "target 1 is not a class: expected 0 to 0"),
        (mg.cross_entropy, [[0], [0]], r"shape \(2,\), not \(2, 1\)"),
        (mg.cross_entropy, [0.0, 0.0], "class numbers, not float64"),
    ],
)
def test_malformed_targets(loss, targets, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loss(leaf([[1], [2]]), targets)


def test_a_chain_of_100_000_runs_backward_and_is_freed_without_the_collector():
    gc.disable()
    try:
        x = leaf(0)
        y = x + 1
        first = weakref.ref(y)
        for _ in range(99_999):
            y = y + x
        y.backward()
        assert x.grad == 100_000
        assert first() is not None
        del y
        assert first() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("steps", [lambda xs: xs, lambda xs: (xs[t] for t in range(len(xs)))])
def test_a_loop_makes_one_whole_gradient_and_not_one_for_each_step(steps, monkeypatch):
    whole = []
    for op in (mg.ops.scatter_op, mg.ops.stack_op):

        def counted(*args, forward=op.forward, **options):
            whole.append(forward(*args, **options))
            return whole[-1]

        monkeypatch.setattr(op, "forward", counted)
    found = gradient(lambda xs: sum(t * x for t, x in enumerate(steps(xs))), np.ones(50))
    assert_array_equal(found, np.arange(50))
    assert len(whole) == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: mg.max(x * 0.5),
        lambda x: (x**2).mean(),
        lambda x: 2.0**x + x**0.3 + 1 / x - 1,
        lambda x: mg.where(x > 1, x, 0.5) + mg.clip(x, 0.1, 1.5) + mg.maximum(x, 0.1),
        lambda x: x.var(ddof=np.int64(1)) + x.std(),
        lambda x: mg.mse_loss(x[0], 1.0),
        lambda x: mg.binary_cross_entropy_with_logits(x, np.array([0.0, 1])),
        lambda x: mg.cross_entropy(mg.stack([x, x]), [0, -100]),
    ],
)
def test_python_numbers_do_not_widen(f, dtype):
    assert f(leaf([1, 2], dtype)).dtype == dtype
    assert np.isfinite(gradient(f, [1, 2], dtype)).all()


def test_a_gradient_has_its_tensors_dtype():
    narrow, wide = leaf([1, 2], np.float32), leaf([3, 4])
    (narrow @ wide).backward()
    assert (narrow.grad.dtype, wide.grad.dtype) == (np.float32, np.float64)


def test_float16_counts_past_2048():
    batch = np.ones((3000, 2), np.float16)
    assert_array_equal(gradient(lambda b: batch + b, [0, 0], np.float16), [3000, 3000])
    assert gradient(mg.mean, np.ones(2**17), np.float16)[0] == 2.0**-17


@pytest.mark.parametrize("values", [np.uint8([0, 3, 200]), np.int8([-128, 3, 127]), [True, False]])
@pytest.mark.parametrize(
    "f",
    [
        *(mg.sigmoid, mg.softplus, mg.softmax, mg.log_softmax, mg.logsumexp, mg.relu),
        *(mg.mean, mg.var, mg.sum, lambda x: mg.power(x, 2.0), lambda x: mg.cross_entropy(x, 0)),
        lambda x: mg.mse_loss(x, mg.flip(x)),
    ],
)
def test_integers_and_booleans_do_not_wrap_around(f, values):
    expected = f(mg.tensor(values, dtype=float)).numpy()
    assert_allclose(f(mg.tensor(values)).numpy(), expected)
    assert_allclose(np.asarray(f(values)), expected)


@pytest.mark.parametrize(
    "f",
    [
        *(mg.relu, mg.sigmoid, mg.softplus, mg.max, mg.min, mg.softmax, mg.logsumexp),
        lambda x: mg.maximum(0, x),
        lambda x: mg.clip(x, 0, 1),
        lambda x: mg.clip(0.5, x),
        lambda x: x[:1] @ np.zeros((1, 3)),
        lambda x: x[:, None] @ np.zeros((1, 1)),
        lambda x: x[:, None] @ np.zeros((1, 2)),
    ],
)
def test_nan_propagates(f):
    assert np.isnan(f(leaf([nan, 1])).numpy().flat[0])
