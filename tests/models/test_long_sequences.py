"""What a long sequence needs from training: bounded memory, and a cure for exploding gradients."""

import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad.models import LSTM
from minigrad.optim import clip_grad_norm


def test_a_layer_with_checkpoint_keeps_little_but_its_output():
    layer, x = LSTM(2, 32, checkpoint=True), np.ones((20_000, 1, 2), np.float32)
    layer(x[:2])  # compiling is not what is measured
    tracemalloc.start()
    try:
        y, _ = layer(x)
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 2 * y.numpy().nbytes


def test_clipping_by_a_factor_too_small_for_float32():
    w = mg.tensor(np.zeros(2, np.float32), requires_grad=True)
    w.grad = np.float32([3e37, -4e37])
    assert clip_grad_norm([w], 5e-9) == pytest.approx(5e37)
    np.testing.assert_allclose(w.grad, [3e-9, -4e-9], rtol=1e-6)
