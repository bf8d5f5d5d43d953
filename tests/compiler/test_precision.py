"""bfloat16 products. Where the processor lacks their instructions, shifts stand in."""

import contextlib

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.llvm import pairs, product, target
from minigrad.models import GRU, LSTM, Linear


def emulated(a, b, total):
    a, b = (x.convert("bitcast", "u32") for x in (a, b))
    for half in lambda x: x << 16, lambda x: (x >> 16) << 16:
        total = total + half(a).convert("bitcast", "float") * half(b).convert("bitcast", "float")
    return total


def emulated_rounding(low, high):
    x = low.shuffle(high, range(2 * low.lanes))
    bits = x.convert("bitcast", "u32")
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.differs(x).choose(0x7FC0, nearest).cast("u16")


@pytest.fixture
def bfloat16(monkeypatch, fresh_kernels):
    if not target.host().has_bfloat16:
        monkeypatch.setattr(target.Target, "has_bfloat16", True)
        monkeypatch.setattr(pairs, "multiply_add", emulated)
        monkeypatch.setattr(pairs, "rounded", emulated_rounding)


def rounded(x):
    fraction, exponent = np.frexp(np.asarray(x, float))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("sizes", [(70, 129, 67), (200, 1031, 5), (3, 513, 400), (500, 3, 401)])
def test_a_product_is_that_of_its_rounded_factors(bfloat16, sizes, turned):
    rows, depth, width = sizes
    a, b = normal(depth, rows).T if turned else normal(rows, depth), normal(depth, width)
    with mg.precision("bfloat16"):
        y = mg.tensor(a.T).T @ mg.tensor(b) if turned else mg.tensor(a) @ mg.tensor(b)
    assert y.dtype == np.float32
    np.testing.assert_allclose(y.numpy(), rounded(a) @ rounded(b), atol=1e-6 * depth)


def test_nan_stays_in_its_row(bfloat16):
    a = normal(100, 101)
    a.view(np.uint32)[7, 0] = 0x7FFFFFFF
    with mg.precision("bfloat16"):
        y = (mg.tensor(a) @ mg.tensor(normal(101, 100))).numpy()
    assert np.isnan(y[7]).all()
    assert np.isfinite(np.delete(y, 7, 0)).all()


def test_backward_has_the_precision_of_its_forward(bfloat16):
    W, xs, g = mg.tensor(normal(21, 35), True), mg.tensor(normal(9, 5, 21), True), normal(9, 5, 35)
    with mg.precision("bfloat16"):
        _, ys = mg.scan(lambda _, x: (None, x @ W), None, xs)
    ys.backward(g)
    np.testing.assert_allclose(xs.grad, rounded(g) @ rounded(W.numpy()).T, atol=1e-4)
    expected = np.einsum("tbi,tbj->ij", rounded(xs.numpy()), rounded(g))
    np.testing.assert_allclose(W.grad, expected, atol=1e-4)


def gradients(kind, inside, outside="float32", dtype=np.float32):
    mg.manual_seed(0)
    layer, head = kind(7, 37, dtype=dtype), Linear(37, 9, dtype=dtype)

    @mg.jit
    def run(x):
        with mg.precision(inside) if inside else contextlib.nullcontext():
            loss = (head(layer(x)[0]) ** 2).mean()
        loss.backward()

    with mg.precision(outside):
        run(normal(20, 6, 7).astype(dtype))
    return np.concatenate([p.grad.ravel() for p in layer.parameters() + head.parameters()])


@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_it_may_be_asked_for_inside_jit_or_around_it(bfloat16, kind):
    exact, inside = gradients(kind, None), gradients(kind, "bfloat16")
    assert 1e-5 < np.linalg.norm(inside - exact) / np.linalg.norm(exact) < 1e-2
    np.testing.assert_array_equal(gradients(kind, None, "bfloat16"), inside)
    np.testing.assert_array_equal(gradients(kind, "float32", "bfloat16"), exact)


def test_it_may_be_switched_between_calls(bfloat16):
    a, b, times = normal(9, 21), mg.tensor(normal(21, 35)), mg.jit(mg.matmul)
    for name, factor in [("float32", np.asarray), ("bfloat16", rounded)] * 2:
        with mg.precision(name):
            for _ in range(4):
                expected = factor(a) @ factor(b.numpy())
                np.testing.assert_allclose(times(a, b).numpy(), expected, atol=1e-4)


def test_a_product_outside_the_block_stays_exact(bfloat16):
    @mg.jit
    def both(a, b):
        with mg.precision("bfloat16"):
            rough = b.T @ b
        return a @ b, rough

    a, b = normal(9, 21), normal(21, 35)
    np.testing.assert_allclose(both(a, b)[0].numpy(), a @ b, atol=1e-4)


def test_float64_is_left_alone(bfloat16):
    asked, plain = (gradients(LSTM, name, dtype=np.float64) for name in ("bfloat16", None))
    np.testing.assert_array_equal(asked, plain)


def test_without_the_instruction_it_stays_float32(monkeypatch, fresh_kernels):
    monkeypatch.setattr(target.Target, "has_bfloat16", False)
    np.testing.assert_array_equal(gradients(GRU, "bfloat16"), gradients(GRU, None))


def test_the_kernel_uses_the_instruction():
    zen = target.Target("x86_64-unknown-linux-gnu", "znver4", "+avx512f,+avx512bf16")
    code = target.assembly(product.panel_code(target.Vectors(zen, np.dtype("f4"), True), 4))
    assert code.count("vdpbf16ps") >= 24


def test_another_name_is_refused():
    with pytest.raises(ValueError, match="not 'float16'"), mg.precision("float16"):
        pass
