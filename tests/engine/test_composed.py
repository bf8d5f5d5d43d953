"""What the properties cannot see in ops that are made of others: their form, tails and errors."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.tracing.axes import Axes
from minigrad.tracing.program import Spec
from minigrad.tracing.tracer import record

pytestmark = pytest.mark.filterwarnings("error")


def traced(f, *shapes):
    return record(lambda *xs: [f(*xs)], [Spec(shape, np.dtype("f")) for shape in shapes])[0]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "subscripts",
    [
        "bhd,hde->bhe",
        "bhk,bhkv->bhv",
        "bhk,bhv->bhkv",
        "bsd,bd->bs",
        "hde,bhd->bhe",
        "bhid,bhjd->bhij",
        "tbhd,ghde->tbghe",
        "hbde,dek->hbk",
    ],
)
def test_einsum_is_one_product_that_keeps_the_batch_axis(subscripts, batch):
    *names, output = subscripts.replace("->", ",").split(",")
    shapes = [tuple(batch if i == "b" else 3 for i in name) for name in names]
    program = traced(lambda *xs: mg.einsum(subscripts, *xs), *shapes)
    used = [each.op.name for each in program.instructions]
    product = "multiply" if output == "bhkv" else "matmul"
    assert [name for name in used if name not in ("reshape", "transpose")] == [product]
    seeds = [(slot, name.index("b")) for slot, name in enumerate(names) if "b" in name]
    assert Axes(program).follow(seeds)[program.outputs[0]] == output.index("b")


@pytest.mark.parametrize(
    "f",
    [
        lambda x: mg.pad(x, ((0, 0), (1, 2))),
        lambda x: mg.pad(x, ((0, 0), (1, 2)), "edge"),
        lambda x: mg.roll(x, 1, -1),
        lambda x: mg.repeat(x, 2, -1),
        lambda x: mg.cumprod(x, -1),
        lambda x: mg.norm(x, axis=-1),
        lambda x: mg.one_hot(x.argmax(-1), 3),
        lambda x: mg.tril(x[..., None] * x[:, None]).mT,
    ],
)
def test_work_on_each_row_keeps_the_batch_axis(f):
    program = traced(f, (3, 3))
    assert Axes(program).follow([(0, 0)])[program.outputs[0]] == 0


@pytest.mark.parametrize("dtype, error", [("f8", 1e-12), ("f4", 1e-5)])
def test_gelu_is_accurate_far_into_its_tail(dtype, error):
    x = np.linspace(-36 if dtype == "f8" else -12, 12, 4001).astype(dtype)
    exact = [v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()]
    assert_allclose(mg.gelu(x), exact, rtol=error)


@pytest.mark.parametrize(
    "f, values, slopes",
    [
        (mg.silu, [0, 1e4], [0, 1]),
        (mg.gelu, [0, 1e4], [0, 1]),
        (lambda x: mg.gelu(x, "tanh"), [0, 1e4], [0, 1]),
        (mg.elu, [-1, 1e4], [0, 1]),
        (mg.log_sigmoid, [-1e4, 0], [1, 0]),
        (lambda x: mg.logaddexp(x, 0.0), [0, 1e4], [0, 1]),
    ],
)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_activations_far_from_zero(f, values, slopes, dtype):
    x = mg.tensor([-1e4, 1e4], True, dtype)
    f(x).sum().backward()
    assert_array_equal(f(x).numpy(), np.array(values, dtype), strict=True)
    assert x.grad.tolist() == slopes


def test_logaddexp_of_impossible_paths():
    a, b = mg.tensor([-np.inf, -np.inf], True), mg.tensor([-np.inf, 0.0], True)
    y = mg.logaddexp(a, b)
    y.backward(np.ones(2))
    assert y.tolist() == mg.logaddexp.in_ops(a, b).tolist() == [-np.inf, 0]
    assert (a.grad.tolist(), b.grad.tolist()) == ([0.5, 0], [0.5, 1])


def test_gradients_at_zeros():
    assert mg.grad(lambda x: mg.cumprod(x).sum(), [2.0, 0.0, 3.0]).tolist() == [1, 8, 0]
    for order in None, 1, 3:
        assert mg.grad(lambda x: mg.norm(x, order), [0.0, 0.0]).tolist() == [0, 0]  # noqa: B023


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "u1", "?"])
@pytest.mark.parametrize(
    "f",
    [
        np.tril,
        np.triu,
        np.cumprod,
        np.isnan,
        np.isinf,
        np.isfinite,
        np.logical_not,
        lambda x: np.logical_and(x, x.mT),
        lambda x: np.logical_or(0, x),
        lambda x: np.pad(x, 1),
        lambda x: np.roll(x, 1),
        lambda x: np.repeat(x, 2, axis=0),
    ],
)
def test_numpys_functions_keep_numpys_dtypes(f, dtype):
    x = np.array([[0, 1.5], [np.inf, np.nan]] if "f" in dtype else [[0, 100], [3, 2]], dtype)
    with np.errstate(invalid="ignore"):
        assert_array_equal(f(mg.tensor(x)).numpy(), f(x), strict=True)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: mg.einsum("ij,jk->ik", x, x), r"\(2, 3\), \(2, 3\).*sizes of j differ"),
        (lambda x: mg.einsum("ii", x[:1]), "sizes of i differ"),
        (lambda x: mg.einsum("ij,jk", x), "for 2 operands"),
        (lambda x: mg.einsum("ijk", x), "one letter for each axis"),
        (lambda x: mg.einsum("ijk...", x), "one letter for each axis"),
        (lambda x: mg.einsum("ij->k", x), "the result takes"),
        (lambda x: mg.einsum("ij->ii", x), "the result takes"),
        (lambda x: mg.einsum("...j->j", x), "the result takes"),
        (lambda x: mg.einsum("i1", x), "subscripts such as"),
        (lambda x: mg.einsum(x, x), "subscripts such as"),
        (lambda x: mg.max(x, 0.0), "mg.maximum"),
        (lambda x: np.min(x, x), "mg.minimum"),
        (lambda x: mg.gelu(x, "fast"), "'none' or 'tanh'"),
        (lambda x: mg.norm(x, 2), "pass axis="),
        (lambda x: mg.pad(x, -1), "0 or more"),
        (lambda x: mg.pad(x, (1, 1, 0, 0)), "for each axis"),
        (lambda x: mg.pad(x, 1, "mean"), "mode"),
        (lambda x: mg.one_hot(x, 3), "integers"),
        (lambda x: mg.one_hot([0, 3], 3), "index 3 is not a class"),
        (lambda x: mg.moveaxis(x, (0, 1), 0), "a destination for each"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(mg.tensor(np.ones((2, 3))))
