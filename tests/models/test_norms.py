"""The two normalising layers, and orthogonal weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import models


@pytest.mark.parametrize(
    "name, options",
    [
        ("LayerNorm", {"bias": False}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {}),
        ("RMSNorm", {"eps": 0.1, "elementwise_affine": False}),
    ],
)
def test_against_pytorch(name, options):
    torch = pytest.importorskip("torch")
    ours = getattr(models, name)(4, **options, dtype=float)
    theirs = getattr(torch.nn, name)(4, **options, dtype=torch.float64)
    x, seed = np.random.default_rng(0).normal(size=(2, 3, 4))
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for w, twin in zip(ours.parameters(), theirs.parameters()):
        w.assign(seed[0])
        twin.data = torch.tensor(seed[0])
    x, twin = mg.tensor(x, requires_grad=True), torch.tensor(x, requires_grad=True)
    y, expected = ours(x), theirs(twin)
    y.backward(seed)
    expected.backward(torch.tensor(seed))
    assert_allclose(y.numpy(), expected.detach().numpy(), 1e-12)
    for w, other in zip([x, *ours.parameters()], [twin, *theirs.parameters()]):
        assert_allclose(w.grad, other.grad.numpy(), 1e-11)


@pytest.mark.parametrize("layer", [models.LayerNorm, models.RMSNorm])
def test_float16_squares_do_not_overflow(layer):
    y = layer(2, dtype=np.float16)([-1000, 1000])
    assert (y.dtype, y.tolist()) == (np.float16, [-1, 1])


@pytest.mark.parametrize("shape", [(4, 4), (2, 5), (5, 2), (3, 2, 5)])
def test_orthogonal(shape):
    mg.manual_seed(0)
    w = models.orthogonal(shape, gain=2)
    assert (w.shape, w.dtype, w.requires_grad) == (shape, np.float32, True)
    assert_allclose(np.linalg.svd(w.numpy(), compute_uv=False), 2, 1e-6)
    mg.manual_seed(0)
    assert models.orthogonal(shape, gain=2).tolist() == w.tolist()


def test_orthogonal_favours_no_sign():
    mg.manual_seed(0)
    assert np.abs(models.orthogonal((2000, 3, 3)).numpy().mean(0)).max() < 0.06
