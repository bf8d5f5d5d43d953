"""The printed equations read as a textbook's do, and are true."""

import itertools
import re
import runpy
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from generated import ACROSS_ROWS, ALL_MOVES, MOVES, GeneratedCell, Parts, swish
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.mathtext import MathTextParser
from printed import Sheet, from_latex

import minigrad as mg
from minigrad import viz
from minigrad.cli import main
from minigrad.models import GRU, LSTM, RNN, Cell, GRUCell, LSTMCell

ROOT = Path(__file__).parents[2]
X = np.random.default_rng(0).normal(size=(4, 2, 3))

LSTM_FORWARD = """\
f_t = σ(W_f [h_{t−1}, x_t] + b_f)
i_t = σ(W_i [h_{t−1}, x_t] + b_i)
C̃_t = tanh(W_c [h_{t−1}, x_t] + b_c)
C_t = f_t ⊙ C_{t−1} + i_t ⊙ C̃_t
o_t = σ(W_o [h_{t−1}, x_t] + b_o)
h_t = o_t ⊙ tanh(C_t)"""

LSTM_BACKWARD = """\
δh_t = ∂L_t/∂h_t + W_ohᵀ (δo_{t+1} ⊙ o_{t+1} ⊙ (1 − o_{t+1})) \
+ W_chᵀ (δC̃_{t+1} ⊙ (1 − C̃_{t+1}²)) + W_ihᵀ (δi_{t+1} ⊙ i_{t+1} ⊙ (1 − i_{t+1})) \
+ W_fhᵀ (δf_{t+1} ⊙ f_{t+1} ⊙ (1 − f_{t+1}))
δo_t = δh_t ⊙ tanh(C_t)
δC_t = δC_{t+1} ⊙ f_{t+1} + δh_t ⊙ o_t ⊙ (1 − tanh²(C_t))
δC̃_t = δC_t ⊙ i_t
δi_t = δC_t ⊙ C̃_t
δf_t = δC_t ⊙ C_{t−1}
∂L/∂W_f = Σ_t (δf_t ⊙ f_t ⊙ (1 − f_t)) [h_{t−1}, x_t]ᵀ
∂L/∂b_f = Σ_t δf_t ⊙ f_t ⊙ (1 − f_t)
∂L/∂W_i = Σ_t (δi_t ⊙ i_t ⊙ (1 − i_t)) [h_{t−1}, x_t]ᵀ
∂L/∂b_i = Σ_t δi_t ⊙ i_t ⊙ (1 − i_t)
∂L/∂W_c = Σ_t (δC̃_t ⊙ (1 − C̃_t²)) [h_{t−1}, x_t]ᵀ
∂L/∂b_c = Σ_t δC̃_t ⊙ (1 − C̃_t²)
∂L/∂W_o = Σ_t (δo_t ⊙ o_t ⊙ (1 − o_t)) [h_{t−1}, x_t]ᵀ
∂L/∂b_o = Σ_t δo_t ⊙ o_t ⊙ (1 − o_t)"""


def paragraphs(output, gradients=False):
    return str(viz.equations(output, gradients)).split("\n\n")


def weight(name, *shape):
    return mg.tensor(np.random.default_rng(1).normal(size=shape), True, name=name)


@pytest.mark.parametrize("x", [X, X[:, :1], X[:, 0]], ids=["batch", "one row", "no rows"])
def test_the_lstm_reads_as_a_derivation_by_hand(x):
    forward, backward, key = paragraphs(LSTM(3, 4)(x), gradients=True)
    assert (forward, backward) == (LSTM_FORWARD, LSTM_BACKWARD)
    assert key.startswith("f: forget\ni: input\nC̃: candidate\no: output\nW_fh = W_f[:, :4]")


def test_the_gru_however_it_ran():
    expected = """\
r_t = σ(W_r [h_{t−1}, x_t] + b_r)
z_t = σ(W_z [h_{t−1}, x_t] + b_z)
n_t = tanh(W_nx x_t + b_nx + r_t ⊙ (W_nh h_{t−1} + b_nh))
h_t = (1 − z_t) ⊙ n_t + z_t ⊙ h_{t−1}"""
    with mg.eager():
        plain = GRU(3, 4)(X)
    ragged, stacked = GRU(3, 4)(X, lengths=[4, 2]), GRU(3, 4, num_layers=2)(X)
    for output in plain, ragged, stacked, GRU(3, 4, checkpoint=True)(X), GRUCell(3, 4):
        assert paragraphs(output)[0] == expected


def test_a_loop_by_hand_that_adds_up_its_loss():
    W, h, loss = weight("W", 3, 3), mg.tensor(np.zeros((2, 3))), 0
    for x in X:
        h = viz.box(mg.tanh)(h @ W.T + x).named("h")
        loss = loss + 0.5 * (h**2).mean()
    forward, backward, _ = paragraphs(loss, gradients=True)
    assert forward == "h_t = tanh(W h_{t−1} + x_t)\no_t = h_t²"
    assert backward.splitlines() == [
        "δo_t = ∂L_t/∂o_t",
        "δh_t = Wᵀ (δh_{t+1} ⊙ (1 − h_{t+1}²)) + 2 δo_t ⊙ h_t",
        "∂L/∂W = Σ_t (δh_t ⊙ (1 − h_t²)) h_{t−1}ᵀ",
    ]


def test_an_input_by_hand_that_needs_a_gradient_has_its_line():
    W, h = weight("W", 3, 3), mg.tensor(np.zeros((2, 3)))
    for x in [f(weight(None, 2, 3)) for f in (mg.sin, mg.cos, mg.exp)]:
        h = (h @ W.T + x).named("h")
    assert "δx_t = δh_t" in paragraphs(h, gradients=True)[1]


def test_a_clip_with_one_bound_has_one_condition():
    output = mg.scan(lambda s, x: (s + mg.clip(x, 0, None), None), X[0], X)
    assert paragraphs(output) == ["s_t = s_{t−1} + where(x_t < 0, 0, x_t)"]


def test_long_names_get_short_symbols():
    names = ["W_down.weight", "w_alpha.bias", "gate.weight", "C.weight", "W_gate", "beta", "rate"]
    weights = [weight(name, 3) for name in names]
    line = paragraphs(mg.scan(lambda s, x: (sum(weights, s), None), X[0], X))[0]
    assert line == "s_t = s_{t−1} + W_d + b_a + W_g + C + W_ga + β + r"


def test_a_loop_from_the_end_counts_the_other_way():
    text = str(viz.equations(RNN(3, 4, bias=False, bidirectional=True)(X), gradients=True))
    assert "Loop 1\nS_t = tanh(W_x x_t + W_s S_{t−1})\n" in text
    assert "Loop 2\nS_t = tanh(W_x x_t + W_s S_{t+1})\n\nδS_t = ∂L_t/∂S_t + W_sᵀ (δS_{t−1}" in text


def test_a_matrix_state_has_no_reshapes_and_a_value_used_twice_has_a_letter():
    K, V = weight("K", 5, 3), weight("V", 4, 3)

    def step(S, x):
        k, v = x @ K.T, (x @ V.T).named("value")
        S = (0.9 * S + v[..., None] * k[:, None]).named("S")
        return S, (S * k[:, None]).sum(-1).astype(np.float32)

    assert paragraphs(mg.scan(step, np.zeros((2, 4, 5)), X)) == [
        "a_t = K x_t\nv_t = V x_t\nS_t = 0.9 S_{t−1} + v_t a_tᵀ\no_t = S_t a_t",
        "v: value",
    ]


def test_a_draw_is_one_symbol_forward_and_backward():
    w = weight("w", 3)
    output = mg.scan(lambda s, x: (w * s * (mg.random.uniform(s.shape) < 0.5), None), X[0], X)
    forward, backward, _ = paragraphs(output, gradients=True)
    assert forward == "ε_t = uniform(0, 1)\ns_t = w ⊙ s_{t−1} ⊙ (ε_t < 0.5)"
    assert "δs_t ⊙ (ε_t < 0.5)" in backward


@pytest.mark.parametrize(
    "name", [r"\input{x} 50% $a_b^c$ #&~", "汉字", "two\nlines", "L", "t", "δ"]
)
def test_a_name_stays_text_and_takes_no_other_symbol(name):
    W = weight(name, 3, 3)
    found = viz.equations(mg.scan(lambda s, x: ((s @ W.T + x).named(name), None), X[0], X))
    line, _, *key = str(found).splitlines()
    state, matrix = (entry.partition(": ")[0] for entry in key)
    assert line == f"{state}_t = {matrix} {state}_{{t−1}} + x_t" and state not in (matrix, name)
    assert key[0] == f"{state}: {name}".replace("\n", r"\n")
    assert r"\input" not in found.latex
    assert not any(sign in found.latex.replace("\\" + sign, "") for sign in "%$#~")


def test_the_latex_typesets():
    found = viz.equations(LSTM(3, 4)(X), gradients=True)
    first, *rows, last = found.latex.replace("[1em]", "").splitlines()
    assert (first, last) == (r"\begin{aligned}", r"\end{aligned}")
    assert rows[2] == r"\tilde{C}_t &= \operatorname{tanh}(W_c [h_{t-1}, x_t] + b_c) \\"
    assert rows[-1].isascii() and found.latex.isascii()
    for row in " ".join(rows).replace("&", "").split(r"\\"):
        MathTextParser("path").parse(f"${row}$")
    assert found._repr_latex_() == f"$${found.latex}$$"


def test_a_cell_shows_its_own_and_uses_no_random_numbers():
    class Noisy(GRUCell):
        def step(self, h, x):
            return super().step(h + mg.random.normal(h.shape), x)

    assert LSTMCell(3, 4)._repr_latex_() == viz.equations(LSTM(3, 4)(X))._repr_latex_()
    assert Cell()._repr_latex_() is None
    draws = []
    for show in Noisy(3, 4)._repr_latex_, lambda: "uniform":
        mg.manual_seed(0)
        assert "uniform" in show()
        draws.append(mg.random.uniform().item())
    assert draws[0] == draws[1]


def test_what_has_no_equations_is_refused():
    with pytest.raises(ValueError, match="no loop behind"):
        viz.equations(weight("w", 2).sum())
    with pytest.raises(TypeError, match="not LSTM; run the model"):
        viz.equations(LSTM(3, 4))
    turns, w = iter([mg.tanh, mg.sin, mg.tanh, mg.cos]), weight("w", 3)
    with mg.eager(), pytest.raises(ValueError, match="steps of its loop differ"):
        viz.equations(mg.scan(lambda s, x: (next(turns)(w * s + x), None), X[0], X))


def test_the_command(capsys):
    assert main(["equations", "lstm", "--gradients"]) == 0
    forward, backward, _ = capsys.readouterr().out.split("\n\n")
    assert forward == LSTM_FORWARD and set(backward.split("\n")) > set(LSTM_BACKWARD.split("\n"))
    assert main(["equations", "rnn", "--latex"]) == 0
    assert capsys.readouterr().out == viz.equations(RNN(3, 4)(X)).latex + "\n"
    assert main(["equations", "lsmt"]) == 1
    assert "expected rnn, lstm, gru" in capsys.readouterr().err


def assert_true(step, first, xs, leaves, reverse=False, by_row=()):
    """Evaluate the equations of a step whose states and one output are named S_0, S_1... and Y.

    With `by_row`, they are for one row, of the states, of xs and of these leaves.
    """
    last, ys = mg.scan(step, first, xs, reverse=reverse)
    seeds = [np.cos(np.arange(y.size)).reshape(y.shape) for y in (ys, *last)]
    sum((y * seed).sum() for y, seed in zip((ys, *last), seeds)).backward()
    found = viz.equations((last, ys), gradients=True)
    for text in found.text, from_latex(found.latex):
        assert_sheet_is_true(text, first, xs, leaves, last, ys, seeds, reverse, by_row)


def assert_sheet_is_true(text, first, xs, leaves, last, ys, seeds, reverse, by_row):
    times = range(len(xs))
    before, end = (len(xs), 0) if reverse else (-1, len(xs) - 1)
    totals = {leaf: np.zeros(leaf.shape) for leaf in leaves if leaf.grad is not None}
    for row in range(xs.shape[1]) if by_row else [...]:
        given = {x.name: x.numpy()[row if x.name in by_row else ...] for x in leaves}
        given |= {("x", t): xs.numpy()[t, row] for t in times}
        given |= {("∂L_t/∂Y", t): seeds[0][t, row] for t in times}
        given |= {(f"S_{i}", before): s.numpy()[row] for i, s in enumerate(first)}
        final = {f"δS_{i}": seed[row] for i, seed in enumerate(seeds[1:])}
        sheet = Sheet(text, given, times[::-1] if reverse else times, final)
        pairs = [(sheet.value("Y", t), ys.numpy()[t, row]) for t in times]
        pairs += [(sheet.value(f"S_{i}", end), s.numpy()[row]) for i, s in enumerate(last)]
        if xs.grad is not None:
            pairs += [(sheet.value("δx", t), xs.grad[t, row]) for t in times]
        for got, expected in pairs:
            np.testing.assert_allclose(
                got, expected.squeeze(), 1e-4, 1e-6, err_msg=text, strict=True
            )
        for leaf, total in totals.items():
            share = total[row if leaf.name in by_row else ...]
            gradient = sheet.value(f"∂L/∂{leaf.name}")
            assert np.shape(gradient) == share.squeeze().shape
            share += np.reshape(gradient, share.shape)
    for leaf, total in totals.items():
        np.testing.assert_allclose(total, leaf.grad, 1e-4, 1e-6, err_msg=text)


def check_generated(moves, n, batch, states, tokens=False, reverse=False):
    p, rows = Parts(GeneratedCell(moves)), () if batch is None else (batch,)
    p.mask, p.non_leaf = mg.tensor(p.array(*rows, n) > 0, name="P_m"), p.weight("n", n)
    mixed = any(name in ACROSS_ROWS for name, _, _ in moves) and batch == 3

    def step(state, x):
        values = [*state, p.weight("E", 7, n)[x] if tokens else x @ p.matrix("V", 2, n)]
        for name, i, j in moves:
            a, b = values[-1 - i % len(values)], values[-1 - j % len(values)]
            values.append(ALL_MOVES[name](p, a, b, n))
        y = (sum(values) - (state[0].mean(0) if mixed else 0)).named("Y")
        new = [mg.tanh(y), *(s * 1 for s in state)][:states]
        return tuple(s.named(f"S_{i}") for i, s in enumerate(new)), y

    first = tuple(mg.tensor(p.array(*rows, n)) for _ in range(states))
    xs = mg.tensor(p.rng.integers(0, 7, (3, *rows)) if tokens else p.array(3, *rows, 2), not tokens)
    step(first, xs[0])  # makes the weights
    leaves = {leaf.named(f"P_{i}"): name for i, ((name, _), leaf) in enumerate(p.leaves.items())}
    by_row = ["P_m", *(leaf.name for leaf, name in leaves.items() if name == "context")]
    # Only a traced step has on record what it did under no_grad. The others need no compiling.
    with nullcontext() if any(name == "held" for name, _, _ in moves) else mg.eager():
        assert_true(
            step, first, xs, [p.mask, *leaves], reverse, by_row * (batch == 3 and not mixed)
        )


FURTHER_MOVES = ["scalars", "integers", "booleans", "per head", "small", "moved", "cumprod"]


@pytest.mark.parametrize("name", [*MOVES, *FURTHER_MOVES])
def test_the_equations_of_each_move_are_true(name):
    check_generated([(name, 0, 1)], 4, 3, 1)


@given(
    st.lists(st.tuples(st.sampled_from(sorted(MOVES)), *[st.integers(0, 3)] * 2), max_size=3),
    st.sampled_from([4, 3, 2, 1]),
    st.sampled_from([3, 1, None]),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)
def test_the_equations_of_generated_cells_are_true(moves, n, batch, states, tokens, reverse):
    check_generated(moves, n, batch, states, tokens, reverse)


FORMS = {  # each takes two vectors, and a source of new weights
    "sum": lambda a, b, new: a + b,
    "difference": lambda a, b, new: a - b,
    "negative": lambda a, b, new: -a,
    "product": lambda a, b, new: a * b,
    "quotient": lambda a, b, new: a / b,
    "multiple": lambda a, b, new: 2.5e-7 * a * 3e6,
    "power": lambda a, b, new: a**3,
    "matrix": lambda a, b, new: new(2, 2) @ a,
    "inner": lambda a, b, new: (a @ b) * new(2),
    "slices": lambda a, b, new: mg.concat([a[1:], b[:1]]),
    "tied": lambda a, b, new: (w := new(2)) * a + w * b,
    "root": lambda a, b, new: mg.sqrt(abs(a)),
    "choice": lambda a, b, new: mg.where((a <= a) & ((a < b) | (b != b)), a, b),
}


@pytest.mark.parametrize("outer", FORMS)
def test_each_form_inside_each_other_is_true(outer):
    """Each operand is a weight of its own, so that none is used twice and hides behind a letter."""
    rng, weights = np.random.default_rng(0), []

    def step(state, x):
        places = itertools.count()

        def new(*shape):
            if (i := next(places)) == len(weights):
                weights.append(mg.tensor(rng.uniform(0.5, 1.5, shape), True, name=f"P_{i}"))
            return weights[i]

        y = state[0] * x
        for inner in FORMS.values():
            y = y + FORMS[outer](inner(new(2), new(2), new), inner(new(2), new(2), new), new)
        return (mg.tanh(y.named("Y")).named("S_0"),), y

    with mg.eager():
        assert_true(step, (mg.tensor(np.ones(2)),), mg.tensor(X[:2, 0, :2], True), weights)


@pytest.mark.parametrize("how", [nullcontext, mg.eager])
def test_an_op_of_ones_own_shows_its_operands_and_nothing_else(how):
    def step(state, x):
        y = swish(state[0] * x, 2.0 if how is mg.eager else k).named("Y")
        return (mg.sin(y).named("S_0"),), y

    k = weight("k", 3)
    with how():
        assert_true(step, (mg.tensor(X[0], True),), mg.tensor(X, True), [k])


def test_an_op_that_cannot_be_traced_is_a_function():
    def output(rule):
        sinh = mg.defop("sinh", np.sinh, rule)
        with mg.eager():
            return mg.scan(lambda s, x: (sinh(w * s + x), None), X[0] / 9, X[:2])

    w = weight("w", 3)
    forward, backward, _ = paragraphs(output(lambda g, y, x: g * mg.sqrt(1 + y * y)), True)
    assert forward == "s_t = sinh(w ⊙ s_{t−1} + x_t)" and "δs_t ⊙ √(1 + s_t²)" in backward
    in_numpy = output(lambda g, y, x: g * np.cosh(x))
    assert paragraphs(in_numpy) == [forward]
    with pytest.raises(ValueError, match=r"np\.cosh.*leave out the gradients"):
        viz.equations(in_numpy, gradients=True)


def test_a_smoothed_loss_is_not_taken_for_the_plain_one():
    def step(s, k):
        plain, smooth = (
            mg.cross_entropy(s, k, reduction="none", label_smoothing=p) for p in (0, 0.1)
        )
        return s * w, smooth - plain

    w = weight("w", 3)
    line = paragraphs(mg.scan(step, X[0], np.ones((3, 2), int)))[0].splitlines()[-1]
    assert line == "o_t = cross_entropy(s_{t−1}, x_t, 0.1) − cross_entropy(s_{t−1}, x_t)"


@pytest.mark.parametrize("page", ["README.md", "docs/equations.md"])
def test_the_equations_on_a_page_are_what_its_code_prints(page, capsys, tmp_path, monkeypatch):
    text = (ROOT / page).read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], {})
    assert f"```text\n{capsys.readouterr().out}```" in text


def test_the_gallery_has_todays_equations():
    making = runpy.run_path(str(ROOT / "docs/make_pictures.py"))
    with mg.eager():
        page = making["gallery_page"](making["gallery"]())
    assert (ROOT / "docs/gallery.md").read_text("utf-8") == page, "run docs/make_pictures.py"


@pytest.mark.parametrize(
    ("loss_of", "output"),
    [(mg.cross_entropy, "V h_t"), (lambda z, y: -mg.log(mg.softmax(z)[y]), "softmax(V h_t)")],
)
def test_a_character_rnn_by_hand(loss_of, output):
    U, W, V = (mg.tensor(np.eye(5) / (i + 1), True, name=name) for i, name in enumerate("UWV"))
    h, loss = np.zeros(5), 0
    for x, y in itertools.pairwise([0, 3, 1, 4, 2, 2]):
        h = mg.tanh(U @ mg.one_hot(x, 5) + W @ h).named("h")
        loss += loss_of(V @ h, y)
    assert str(viz.equations(loss)) == f"h_t = tanh(U x_t + W h_{{t−1}})\no_t = {output}"
    (line,) = mg.timelines(loss)
    np.testing.assert_allclose(line.terms(V).sum(0), mg.grad(loss, V).numpy())
