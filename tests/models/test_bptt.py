import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.models import LSTM, online_bptt, truncated_bptt


@pytest.fixture(params=[False, True], ids=["time first", "batch first"])
def setting(request):
    """A layer, its input, and a function that puts time first."""
    lstm = LSTM(3, 4, batch_first=request.param, dtype=np.float64)
    in_time = (lambda a: a.swapaxes(0, 1)) if request.param else (lambda a: a)
    x = in_time(np.random.default_rng(0).normal(size=(7, 2, 3)))
    return lstm, mg.tensor(x, requires_grad=True), in_time


def reached(y, x, in_time):
    return np.flatnonzero(in_time(mg.grad(y.sum(), x).numpy()).any(axis=(1, 2))).tolist()


def test_truncation_carries_the_state_but_not_the_gradient(setting):
    lstm, x, in_time = setting
    whole, runs = in_time(lstm(x)[0].numpy()), list(truncated_bptt(lstm, x, 3))
    for steps, y in runs:
        assert_allclose(in_time(y.numpy()), whole[steps], atol=1e-12)
    assert [reached(y, x, in_time) for _, y in runs] == [[0, 1, 2], [3, 4, 5], [6]]


@pytest.mark.parametrize("window", [1, 3, None])
def test_each_step_keeps_the_terms_of_its_window(setting, window):
    lstm, x, in_time = setting
    whole = in_time(lstm(x)[0].numpy())
    for t, y in online_bptt(lstm, x, window):
        assert_allclose(y.numpy(), whole[t], atol=1e-12)
        assert reached(y, x, in_time) == list(range(t + 1))[-(window or 7) :]


def test_each_step_sees_the_latest_weights(setting):
    lstm, x, in_time = setting
    optimizer = mg.optim.SGD(lstm.parameters(), lr=0.5)
    for t, y in online_bptt(lstm, x):
        assert_allclose(y.numpy(), in_time(lstm(x)[0].numpy())[t], atol=1e-12)
        y.sum().backward()
        optimizer.step()


def test_both_directions_cannot_be_cut():
    with pytest.raises(ValueError, match="bidirectional"):
        next(truncated_bptt(LSTM(3, 4, bidirectional=True), np.ones((7, 3)), 3))
