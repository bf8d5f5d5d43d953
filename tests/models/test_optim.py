import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.optim import SGD, Adam, AdamW, RMSprop, clip_grad_norm, clip_grad_value, warmup_cosine


def with_gradient(gradient, dtype=np.float64):
    w = mg.tensor(np.ones(np.shape(gradient)), requires_grad=True, dtype=dtype, name="w")
    w.grad = np.array(gradient, dtype)
    return w


def test_a_tied_weight_is_updated_once():
    w = with_gradient(1.0)
    SGD([w, w], lr=0.25).step()
    assert w.item() == 0.75


def test_backward_after_an_update_is_an_error():
    w = with_gradient(1.0)
    loss = w * w
    SGD([w], lr=0.25).step()
    with pytest.raises(RuntimeError, match="'w'"):
        loss.backward()


@pytest.mark.parametrize("kind", [SGD, Adam, AdamW, RMSprop])
def test_a_saved_optimizer_carries_on_exactly(kind, tmp_path):
    w, twin = with_gradient([1, -2], np.float32), with_gradient([3, 1], np.float32)
    first = kind([w], lr=np.float64(0.1), **({"momentum": 0.9} if kind is SGD else {}))
    first.step()
    mg.save(tmp_path / "optimizer", first.state_dict())
    second = kind([twin])
    second.load_state_dict(mg.load(tmp_path / "optimizer"))
    twin.assign(w)
    w.grad = twin.grad
    first.step()
    second.step()
    assert w.tolist() == twin.tolist() and w.dtype == np.float32
    with pytest.raises(ValueError, match="shape"):
        kind([with_gradient([1, 2, 3])]).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda w: SGD([]),
        lambda w: SGD([w * 2]),
        lambda w: SGD([w], lr=-1),
        lambda w: SGD([w], lr=np.nan),
        lambda w: SGD([w], nesterov=True),
        lambda w: Adam([w], betas=(0.9, 1)),
    ],
)
def test_optimizers_refuse_nonsense(make):
    with pytest.raises(ValueError):
        make(with_gradient(1.0))


@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e20, np.float32), (1e-30, np.float32), (1e200, np.float64)]
)
def test_the_norm_survives_squares_out_of_range(scale, dtype):
    w, limit = with_gradient([3 * scale, 4 * scale], dtype), min(scale, 1)
    assert_allclose(clip_grad_norm([w], limit), 5 * scale, rtol=1e-6)
    assert_allclose(w.grad, [0.6 * limit, 0.8 * limit], rtol=1e-6)
    assert w.grad.dtype == dtype


def test_the_norm_is_taken_over_all_and_a_small_one_is_left():
    a, b = with_gradient(3.0), with_gradient([4.0])
    assert clip_grad_norm([a, b, a], 10) == 5 and a.grad == 3


@pytest.mark.parametrize("clip", [clip_grad_norm, clip_grad_value])
@pytest.mark.parametrize(("value", "limit"), [(np.nan, 1), (np.inf, 1), (2, -1), (2, np.nan)])
def test_misused_clipping_leaves_the_gradients(clip, value, limit):
    fine, other = with_gradient([30, 40]), with_gradient([value, 5])
    with pytest.raises((ValueError, FloatingPointError), match=r"'w'|limit"):
        clip([fine, other], limit)
    assert_array_equal([fine.grad, other.grad], [[30, 40], [value, 5]])
    with pytest.raises(ValueError, match="no parameters"):
        clip([], 1)


def test_the_schedule_climbs_then_falls_to_its_floor():
    shares = [warmup_cosine(step, 14, warmup=4, floor=0.2) for step in (0, 3, 4, 9, 14, 99)]
    assert_allclose(shares, [0.25, 1, 1, 0.6, 0.2, 0.2])
