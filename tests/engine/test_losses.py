"""The losses' options, against PyTorch's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.tracing.program import Spec
from minigrad.tracing.tracer import record

pytestmark = pytest.mark.filterwarnings("error")
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])

random = np.random.default_rng(0)
LOGITS, WEIGHT = random.normal(size=(2, 3, 4)), random.uniform(0.5, 2, 4)
LABELS, PROBABILITIES = np.array([[0, 3, 1], [2, 1, 1]]), random.dirichlet(np.ones(4), (2, 3))


def agree(name, targets, classes_first=False, **options):
    """In values and gradients, as traced, and in keeping float32."""
    torch = pytest.importorskip("torch")
    loss, inputs = getattr(mg, name), (LOGITS, targets)
    ours = [mg.tensor(x, x.dtype.kind == "f") for x in inputs]
    theirs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    expected = getattr(torch.nn.functional, name)(
        *(x.movedim(-1, 1) if classes_first and x.ndim == 3 else x for x in theirs),
        **{k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()},
    )
    program, constants = record(lambda *x: [loss(*x, **options)], [*map(Spec.of, ours)])
    (actual,) = program(*ours, *constants)
    seed = np.random.default_rng(1).normal(size=actual.shape)
    actual.backward(seed)
    expected.backward(torch.tensor(seed))
    assert_allclose(actual.numpy(), expected.detach().numpy(), 1e-12, strict=True)
    for x, twin in zip(ours, theirs):
        if x.requires_grad:
            assert_allclose(x.grad, twin.grad.numpy(), 1e-11)
    assert loss(LOGITS.astype("f"), targets, **options).dtype == np.float32


@every_reduction
@pytest.mark.parametrize("label_smoothing", [0.0, 0.2, 1.0])
@pytest.mark.parametrize("weight", [None, WEIGHT])
@pytest.mark.parametrize(
    "targets, ignore_index",
    [(LABELS, -100), (LABELS, 1), (LABELS - 1, -1), (PROBABILITIES, -100)],
)
def test_cross_entropy(targets, ignore_index, weight, label_smoothing, reduction):
    options = {"ignore_index": ignore_index, "weight": weight, "label_smoothing": label_smoothing}
    agree("cross_entropy", targets, classes_first=True, reduction=reduction, **options)


@every_reduction
@pytest.mark.parametrize("weight", [None, WEIGHT, PROBABILITIES[..., :1]])
@pytest.mark.parametrize("pos_weight", [None, WEIGHT])
@pytest.mark.parametrize("targets", [PROBABILITIES, PROBABILITIES.round()])
def test_binary_cross_entropy(targets, pos_weight, weight, reduction):
    options = {"weight": weight, "pos_weight": pos_weight, "reduction": reduction}
    agree("binary_cross_entropy_with_logits", targets, **options)


@pytest.mark.parametrize("options", [{}, {"weight": [1, 2]}, {"label_smoothing": 0.1}])
def test_ignored_rows_may_hold_anything(options):
    logits = [[1, 2], [np.nan, np.inf], [-np.inf, -np.inf]]

    def loss(x):
        return mg.cross_entropy(x, [1, -100, -100][: len(x)], **options)

    assert loss(logits).item() == loss(logits[:1]).item()
    assert not mg.grad(loss, logits)[1:].any()
    assert np.isfinite(mg.hessian(loss, logits).numpy()).all()
    assert mg.cross_entropy(logits, [-100] * 3, **options).item() == 0


@pytest.mark.parametrize(
    "loss, targets, options, message",
    [
        (mg.cross_entropy, LABELS, {"weight": [1, 2]}, r"weight needs shape \(4,\)"),
        (mg.cross_entropy, LABELS, {"label_smoothing": 2}, "from 0 to 1, not 2"),
        (mg.cross_entropy, LABELS + 1, {"label_smoothing": 0.1}, "target 4 is not a class"),
        (mg.cross_entropy, LABELS + 1, {"weight": WEIGHT}, "target 4 is not a class"),
        (mg.cross_entropy, PROBABILITIES, {"ignore_index": 0}, "needs class numbers"),
        (mg.cross_entropy, LOGITS, {}, "probabilities as targets are from 0 to 1"),
        (mg.cross_entropy, PROBABILITIES.astype(int), {}, "probabilities, as floats"),
        (mg.binary_cross_entropy_with_logits, PROBABILITIES, {"weight": [1, 2]}, "broadcast"),
        (mg.binary_cross_entropy_with_logits, PROBABILITIES, {"pos_weight": LOGITS[None]}, "pos_"),
    ],
)
def test_bad_options(loss, targets, options, message):
    with pytest.raises(ValueError, match=message):
        loss(LOGITS, targets, **options)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_a_large_loss_equals_its_rows(label_smoothing):
    logits, labels = np.tile([*LOGITS[0], [np.nan] * 4], (2000, 1)), [0, 3, 1, -100] * 2000

    def results(rows):
        x = mg.tensor(logits[:rows], requires_grad=True)
        losses = mg.cross_entropy(x, labels[:rows], "none", label_smoothing=label_smoothing)
        return np.c_[losses.numpy(), mg.grad(losses.sum(), x).numpy()][-4:]

    assert_allclose(results(8000), results(4), 1e-12, equal_nan=False)
