"""Long sums, narrow floats, and arrays that are easy to misread."""

import math
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg

pytestmark = pytest.mark.filterwarnings("error")
every_float = pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])

LAYOUTS = {  # from 300,000 rows of two columns, to a tensor and the axes that its rows are along
    "rows": lambda t: (t, 0),
    "transposed": lambda t: (t.T, 1),
    "columns": lambda t: (mg.tensor(t.numpy().T), 1),
    "reversed": lambda t: (t[::-1], 0),
    "broadcast": lambda t: (mg.broadcast_to(t[0], t.shape), 0),
    "short axes": lambda t: (t.reshape(10, 30, 20, 50, 2), (0, 1, 2, 3)),
    "axes apart": lambda t: (mg.tensor(t.numpy().reshape(-1, 3, 2).mT), (0, 2)),
}


def assert_nearly(actual, expected, dtype):
    assert actual.dtype == dtype
    assert_allclose(np.asarray(actual), expected, rtol=4 * np.finfo(dtype).eps)


def test_the_mean_of_a_million_equal_rows_is_the_row():
    row = np.float32([293.15, 1013.25])
    x = mg.tensor(np.tile(row, (10**6, 1)))
    assert_array_equal(x.mean(0).numpy(), row, strict=True)
    assert x.std(0).tolist() == [0, 0]


@every_float
@pytest.mark.parametrize("layout", LAYOUTS)
def test_long_sums_in_any_layout(layout, dtype):
    row = np.array([0.1, 0.07], dtype)
    x, axis = LAYOUTS[layout](mg.tensor(np.tile(row, (300_000, 1))))
    assert_nearly(x.sum(axis), row.astype(float) * 300_000, dtype)
    assert_nearly(x.mean(axis), row, dtype)
    assert x.var(axis).tolist() == x.std(axis).tolist() == [0, 0]
    if type(axis) is int:
        running = np.arange(1, 300_001)[:, None] * row.astype(float)
        assert_nearly(mg.moveaxis(x.cumsum(axis), axis, 0), running, dtype)


@every_float
def test_long_sums_of_varied_numbers(dtype):
    x = np.random.default_rng(0).normal(1000, 300, (100_003, 2)).astype(dtype)
    columns = x.T.astype(float)
    mean = np.array([*map(math.fsum, columns)]) / len(x)
    variance = np.array([*map(math.fsum, (columns - mean[:, None]) ** 2)]) / len(x)
    assert_nearly(mg.mean(x, 0), mean, dtype)
    assert_nearly(mg.std(x, 0), np.sqrt(variance), dtype)


@every_float
def test_long_sums_keep_infinities(dtype):
    x = np.r_[np.ones(100), np.inf, np.ones(100)].astype(dtype)
    assert mg.sum(x) == mg.mean(x) == np.inf
    assert_array_equal(mg.cumsum(x), np.cumsum(x))


@every_float
@pytest.mark.parametrize("shape", [(2,), (1, 2)])
def test_the_gradient_of_a_long_broadcast(shape, dtype):
    bias, g = mg.tensor(np.zeros(shape), True, dtype), np.full((300_000, 2), 0.1, dtype)
    (g + bias).backward(g)
    assert_nearly(bias.grad, float(g[0, 0]) * len(g), dtype)


@every_float
def test_long_losses_and_softmaxes(dtype):
    zeros = np.zeros((100_000, 2), dtype)
    assert_nearly(mg.cross_entropy(zeros, np.ones(len(zeros), int)), math.log(2), dtype)
    assert_nearly(mg.cross_entropy(zeros, zeros + 0.5), math.log(2), dtype)
    assert_nearly(mg.cross_entropy(zeros.T, [0, 1]), math.log(len(zeros)), dtype)
    assert_nearly(mg.binary_cross_entropy_with_logits(zeros, zeros), math.log(2), dtype)
    assert_nearly(mg.mse_loss(zeros, zeros + 3), 9, dtype)
    assert_nearly(mg.logsumexp(zeros, 0), math.log(len(zeros)), dtype)
    assert_nearly(mg.norm(zeros + 3, axis=0), 3 * math.sqrt(len(zeros)), dtype)


@every_float
@pytest.mark.parametrize("values", [[4.0] * 3, [0.1] * 3, [1013.3] * 7, [5.0]])
def test_no_spread_has_no_gradient(values, dtype):
    x = mg.tensor([values, np.arange(len(values))], True, dtype)
    spread = x.std(1)
    spread.sum().backward()
    assert spread[0].item() == 0
    assert not x.grad[0].any() and np.isfinite(x.grad).all()


@every_float
def test_infinite_logits(dtype):
    x = mg.tensor([-np.inf, np.inf, np.inf, -np.inf], True, dtype)
    losses = mg.binary_cross_entropy_with_logits(x, [0, 1, 0, 1], "none", weight=[1, 1, 1, 0])
    losses.backward(np.ones(4))
    assert (losses.tolist(), x.grad.tolist()) == ([0, 0, np.inf, 0], [0, 0, 1, 0])

    x = mg.tensor([-np.inf, 0], True, dtype)
    loss = mg.cross_entropy(x, [0.0, 1.0])
    assert (loss.item(), mg.grad(loss, x).tolist()) == (0, [0, 0])


@pytest.mark.parametrize("optimizer, expected", [("Adam", 0.99), ("AdamW", 0.99), ("RMSprop", 0.9)])
def test_float16_updates(optimizer, expected):
    w = mg.tensor(np.ones(3), True, np.float16)
    w.grad = [0, 1e-3, 1]
    getattr(mg.optim, optimizer)([w], lr=0.01, weight_decay=0).step()
    assert_nearly(w.detach(), [1, expected, expected], np.float16)


def test_centred_rmsprop_on_a_steady_gradient():
    w = mg.tensor(np.zeros(50), True, np.float32)
    optimizer = mg.optim.RMSprop([w], lr=1e-3, centered=True)
    for _ in range(2000):
        w.grad = np.linspace(0.1, 5, 50)
        optimizer.step()
    assert np.isfinite(w.numpy()).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_other_byte_order(dtype):
    ones = np.ones((128, 128), np.dtype(dtype).newbyteorder())
    tensors = [mg.tensor(ones), mg.tensor(1.0, dtype=ones.dtype), mg.tensor(1.0).astype(ones.dtype)]
    assert all(t.dtype.isnative for t in tensors)
    for a in ones, ones.astype(dtype), tensors[0]:
        assert_array_equal(mg.matmul(a, ones), 128)
    assert_allclose(mg.cross_entropy(ones, np.ones(128, ">i8")).item(), math.log(128), 1e-6)


@pytest.mark.parametrize(
    "use",
    [
        *(mg.tensor, mg.Tensor, mg.sum, mg.mean, mg.std, mg.softmax, mg.cumsum),
        lambda masked: mg.tensor([masked, masked]),
        lambda masked: mg.tensor(list(masked)),
        lambda masked: mg.stack([masked, masked]),
        lambda masked: mg.matmul(np.ones(3), masked),
        lambda masked: mg.tensor(np.ones(3)) * masked,
        lambda masked: mg.tensor(np.ones(3)).assign(masked),
        lambda masked: mg.mse_loss(np.ones(3), masked),
    ],
)
def test_a_mask_is_never_dropped(use):
    with pytest.raises(ValueError, match="mask"):
        use(np.ma.masked_equal([1.0, -9999, 3], -9999))
    use(np.ma.masked_equal([1.0, 2, 3], -9999))


@pytest.mark.parametrize("name", ["value", "data"])
def test_writing_into_a_tensor_names_assign(name):
    w = mg.tensor([1.0], requires_grad=True)
    for write in (
        lambda: getattr(w, name),
        lambda: setattr(w, name, np.zeros(1)),
        lambda: operator.imod(w, 2),
        lambda: operator.ifloordiv(w, 2),
    ):
        with pytest.raises((AttributeError, TypeError), match="assign"):
            write()


def test_a_label_is_called_a_name():
    with pytest.raises(AttributeError, match=r"\.named"):
        mg.tensor(1.0).label = "a"


@pytest.mark.parametrize(
    "make",
    [
        *(mg.Tensor, mg.tensor),
        lambda array: mg.Tensor(memoryview(array)),
        lambda array: mg.where(mg.tensor(True), array, 0),
        lambda array: mg.defop("held", lambda x: array, None)(mg.tensor(0.0)),
        lambda array: pickle.loads(pickle.dumps(mg.tensor(array), protocol=5)),
    ],
)
def test_no_array_writes_into_a_tensor(make):
    array = np.ones(2)
    t = make(array)
    array[:] = np.array(t)[:] = 9
    for view in t.numpy(), np.asarray(t), t.detach().numpy(), t[:1].numpy():
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 9
    assert t.tolist() == [1, 1]
