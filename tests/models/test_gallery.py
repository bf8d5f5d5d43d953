"""The gallery's models equal other forms of their equations, and compile."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad.models import Recurrent

GALLERY = Path(__file__).parents[2] / "examples" / "gallery"
STEPS, BATCH, INPUTS, HIDDEN, HEADS = 5, 2, 3, 4, 2
X = np.random.default_rng(0).normal(size=(STEPS, BATCH, INPUTS))
TOKENS = np.array([[1, 2], [1, 1], [2, 0], [0, 2], [1, 1]])


@functools.cache
def example(file):
    return runpy.run_path(str(GALLERY / f"{file}.py"))


def layer(file, name, **options):
    mg.manual_seed(0)
    return Recurrent(example(file)[name], INPUTS, HIDDEN, dtype=np.float64, **options)


def build(file):
    """A function of X, and its weights."""
    mg.manual_seed(0)
    if file == "ctc":
        return lambda x: example(file)["ctc_loss"](x, TOKENS[:2].T, [5, 4], [2, 1]), []
    if file == "mamba":
        block = example(file)["Mamba"](INPUTS, state_size=2)
        return block, block.parameters()
    if file == "attention":
        decoder = example(file)["AttentionDecoder"](3, INPUTS, 2)
        return lambda x: decoder(x.swapaxes(0, 1), TOKENS)[0], decoder.parameters()
    name, options = CELLS[file]
    model = layer(file, name, **options)
    gain = 8 if file == "spiking" else 1  # enough to fire
    return lambda x: model(gain * x)[0], model.parameters()


CELLS = {
    "mingru": ("MinGRU", {}),
    "slstm": ("SLSTM", {"heads": HEADS}),
    "mlstm": ("MLSTM", {"heads": HEADS}),
    "gated_deltanet": ("GatedDeltaNet", {"heads": HEADS}),
    "spiking": ("LIF", {}),
}
CLAIMS = {
    "mingru": lambda v: v["text"] == " sat on the mat. ",
    "slstm": lambda v: v["state"]["m"].max() > 500 and v["largest"] <= 1,
    "mlstm": lambda v: v["C"].shape == (1, 5, 2, 4, 4),
    "gated_deltanet": lambda v: v["S"].shape == (1, 5, 2, 4, 4),
    "mamba": lambda v: np.flatnonzero(v["reach"]).tolist() == [*range(21)],
    "spiking": lambda v: abs(v["rates"] - 0.25).max() < 0.05,
    "attention": lambda v: v["accuracy"] > 0.95,
    "ctc": lambda v: v["paths"] == pytest.approx(6),
}


@pytest.mark.parametrize("file", sorted(path.stem for path in GALLERY.glob("*.py")))
def test_a_file_does_what_it_says(file):
    assert CLAIMS[file](runpy.run_path(str(GALLERY / f"{file}.py"), run_name="__main__"))


@pytest.mark.parametrize("file", CLAIMS)
def test_compiled_equals_plain_and_every_weight_learns(file):
    f, weights = build(file)
    x = mg.tensor(X, requires_grad=True)

    def results():
        y = f(x)
        return [each.numpy() for each in (y, *mg.grad((y * y).sum(), [x, *weights]))]

    with mg.eager():
        plain = results()
    for actual, expected in zip(results(), plain, strict=True):
        assert expected.any()
        tolerance = 100 * np.finfo(plain[0].dtype).eps * abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("file", [file for file in CLAIMS if file != "spiking"])
def test_gradients_equal_finite_differences(file):
    f, weights = build(file)
    x = mg.tensor(X, requires_grad=True)
    with mg.eager():
        assert mg.gradcheck(lambda: f(x).sum(), [x, *weights])


def test_a_spike_is_a_step_with_a_fast_sigmoids_slope():
    spike, u = example("spiking")["spike"], mg.tensor([-0.3, 0.0, 0.1])
    assert spike(u).numpy().tolist() == [0, 0, 1]
    slope = mg.grad(lambda u: (u / (1 + 10 * abs(u))).sum(), u)
    np.testing.assert_allclose(mg.grad(lambda u: spike(u).sum(), u).numpy(), slope.numpy(), 1e-6)


def sigmoid(a):
    return 1 / (1 + np.exp(-a))


def by_head(linear):
    return linear(X).numpy().reshape(STEPS, BATCH, HEADS, -1)


def test_the_slstms_stabiliser_changes_no_output():
    model = layer("slstm", "SLSTM", heads=HEADS)
    (cell,), h, c, n = model.cells, np.zeros((BATCH, HEADS, HIDDEN // HEADS)), 0, 0
    for Wx, y in zip(by_head(cell.W), model(X)[0].numpy()):
        z, i, f, o = np.split(Wx + (h[:, :, None] @ cell.R.numpy())[:, :, 0], 4, -1)
        c, n = sigmoid(f) * c + np.exp(i) * np.tanh(z), sigmoid(f) * n + np.exp(i)
        h = sigmoid(o) * c / n
        np.testing.assert_allclose(y, h.reshape(BATCH, HIDDEN))


def test_the_mlstm_equals_its_parallel_form():
    model = layer("mlstm", "MLSTM", heads=HEADS)
    (cell,) = model.cells
    q, k, v, o, i, f = map(by_head, [cell.W_q, cell.W_k, cell.W_v, cell.W_o, cell.w_i, cell.w_f])
    kept = np.cumprod(sigmoid(f), 0)
    decay = np.einsum("ts,tbhx,sbhx->tsbh", np.tri(STEPS), kept, np.exp(i) / kept)
    scores = decay * np.einsum("tbhd,sbhd->tsbh", q, k) / np.sqrt(cell.size)
    scores /= np.maximum(abs(scores.sum(1, keepdims=True)), 1)
    h = sigmoid(o) * np.einsum("tsbh,sbhd->tbhd", scores, v)
    np.testing.assert_allclose(model(X)[0].numpy(), h.reshape(STEPS, BATCH, HIDDEN))


def test_the_gated_delta_rule_equals_its_matrix_form():
    model = layer("gated_deltanet", "GatedDeltaNet", heads=HEADS)
    (cell,), S = model.cells, np.zeros((BATCH, HEADS, 2, 2))
    inputs = (by_head(W)[..., None] for W in [cell.W_k, cell.W_v, cell.w_alpha, cell.w_beta])
    for k, v, a, b in zip(*inputs):
        k, v, beta = k * sigmoid(k), v * sigmoid(v), sigmoid(b)
        k /= np.linalg.norm(k, axis=2, keepdims=True) + 1e-6
        alpha = sigmoid(-a) ** np.exp(cell.log_rate.numpy())[:, None, None]
        S = alpha * S @ (np.eye(2) - beta * k @ k.mT) + beta * v @ k.mT
    np.testing.assert_allclose(model(X)[1].numpy()[0], S)


def test_ctc_equals_pytorchs():
    torch = pytest.importorskip("torch")
    logits = np.random.default_rng(0).normal(size=(9, 4, 5))
    labels = np.array([[1, 1, 2, 2], [3, 4, 3, 0], [2, 0, 0, 0], [0, 0, 0, 0]])
    lengths = [9, 7, 1, 4], [4, 3, 1, 0]
    ours, theirs = mg.tensor(logits, requires_grad=True), torch.tensor(logits, requires_grad=True)
    losses = example("ctc")["ctc_loss"](mg.log_softmax(ours), labels, *lengths)
    expected = torch.nn.functional.ctc_loss(
        theirs.log_softmax(-1), torch.tensor(labels), *lengths, reduction="none"
    )
    losses.sum().backward()
    expected.sum().backward()
    np.testing.assert_allclose(losses.numpy(), expected.detach())
    np.testing.assert_allclose(ours.grad, theirs.grad, atol=1e-12)
