"""What users draw: layers, heads, odd cells, other graphs, odd names, files and the command."""

import collections
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from drawn import Drawn, gradient_norm, is_tiled, texts, tooltip

import minigrad as mg
from minigrad import viz
from minigrad.cli import main
from minigrad.models import (
    GRU,
    LSTM,
    RNN,
    Embedding,
    LanguageModel,
    LayerNorm,
    Linear,
    LSTMCell,
    Recurrent,
    SequenceClassifier,
)

X = np.random.default_rng(0).normal(size=(3, 2, 3))
ZEROS, TOKENS = np.zeros((2, 3)), np.ones((3, 2), int)


def weight(*shape, name=None):
    return mg.tensor(np.full(shape, 0.1), requires_grad=True, name=name)


def peephole():
    W, p = weight(6, 3, name="W"), weight(3, name="p")

    def step(state, x):
        hx, C = mg.concat([state[0], x], -1), state[1]
        C = mg.sigmoid(hx @ W + p * C) * C + mg.sigmoid(hx @ W + p * C) * mg.tanh(hx @ W)
        h = mg.sigmoid(hx @ W + p * C) * mg.tanh(C)
        return (h, C), h

    return mg.scan(step, (ZEROS, ZEROS), X)


def fused_with_norm():
    W, U, norm = weight(3, 12), weight(3, 12), LayerNorm(3, dtype=float)

    def step(state, x):
        i, f, g, o = mg.split(x @ W + state[0] @ U, 4, -1)
        C = mg.sigmoid(f) * state[1] + mg.sigmoid(i) * mg.tanh(norm(g))
        h = mg.sigmoid(o) * mg.tanh(norm(C))
        return (h, C), h

    return mg.scan(step, (ZEROS, ZEROS), X)


def by_hand_with_a_running_loss():
    cell, loss = LSTMCell(3, 3, dtype=float), 0
    state = cell.initial_state(2)
    for x in mg.tensor(X):
        state, h = cell.step(state, x)
        loss = loss + mg.mse_loss(h, x)
    return loss


def by_hand_on_arrays():
    W, U, W_o, S, outputs = weight(3, 3), weight(3, 3), weight(2, 3), np.zeros(3), []
    for t in range(3):
        S = mg.tanh(W @ S + U @ X[t, 0])
        outputs.append(S)
    return [W_o @ S for S in outputs]


def by_hand_with_a_head_after():
    W, V, states = weight(3, 3), weight(3, 3), [ZEROS]
    for x in mg.tensor(np.ones((30, 2, 3))):
        states.append(mg.tanh(states[-1] @ W + x))
    return sum((h @ V).sum() for h in states[1:]) + (W * W).sum()


def with_a_gradient_in_its_step():
    W = weight(3, 3)
    return mg.scan(lambda h, x: (h - mg.grad(lambda h: (h @ W * x).sum(), h), None), ZEROS, X)


def by_hand_both_ways():
    def run(xs):
        W, U, states = weight(3, 3), weight(3, 3), [ZEROS]
        for x in xs:
            states.append(mg.tanh(states[-1] @ W + x @ U))
        return states[1:]

    xs = list(mg.tensor(X))
    return mg.concat([mg.stack(run(xs)), mg.stack(run(xs[::-1])[::-1])], -1)


def by_hand_from_a_learnt_state():
    h, (A, B, C) = weight(2, 3), (weight(3, 3) for _ in range(3))
    for x in mg.tensor(X):
        h = mg.sigmoid(h @ A) * mg.tanh(h @ B + x) + h @ C
    return h


def by_hand_with_scalars():
    w, h, xs = weight(name="w"), mg.tensor(0.0), mg.tensor(X[:, 0, 0])
    for t in range(3):
        h = mg.tanh(w * h + xs[t])
    return h


def language_model():
    y, _ = GRU(3, 4, batch_first=True)(Embedding(5, 3)(TOKENS.T))
    return mg.cross_entropy(Linear(4, 5)(y).reshape(-1, 5), TOKENS.ravel())


def encoder_and_decoder():
    y, _ = RNN(3, 4)(X, RNN(3, 4)(X)[1])
    return mg.cross_entropy(Linear(4, 3)(y[-1]), [0, 1])


def after_a_loop_with_no_weights():
    total, _ = mg.scan(lambda s, x: (s + x, None), ZEROS, np.ones((5, 2, 3)))
    return RNN(3, 3, dtype=float)(X, total[None])


def two_states_apart():
    W = weight(3, 3)

    def step(state, x):
        keep = mg.sigmoid(x @ W)
        C, n = keep * state[0] + x, keep * state[1] + 1
        return (C, n), C / n

    return mg.scan(step, (ZEROS, ZEROS), X)


def lookup_and_two_inputs():
    table = weight(5, 3, name="E")
    return mg.scan(lambda s, x: (mg.where(x[1] > 0, table[x[0]], s), None), ZEROS, (TOKENS, X))


def one_plain_step():
    with mg.eager():
        return GRU(3, 4)(X[:1])


def no_inputs():
    W = weight(3, 3)
    return mg.scan(lambda s, _: (mg.tanh(s @ W), None), ZEROS, steps=2, reverse=True)


MODELS = {
    "rnn": (lambda: RNN(3, 4)(X), "S", "tanh"),
    "lstm": (lambda: LSTM(3, 4)(X), "forget", "candidate", "■ concatenation"),
    "gru": (lambda: GRU(3, 4)(X), "reset", "update", "1 −"),
    "one step": (lambda: LSTM(3, 4)(X[:1]), "forget"),
    "one plain step": (one_plain_step, "reset"),
    "two layers": (lambda: LSTM(3, 4, 2, dropout=0.5)(X), "(2)", "mask"),
    "both ways": (lambda: GRU(3, 4, 2, bidirectional=True)(X, lengths=[3, 1]), "(2)←"),
    "long": (lambda: LSTM(3, 4)(np.ones((1000, 3))), "997 more", "1000"),
    "peephole": (peephole, "+", "p"),
    "fused": (fused_with_norm, "part 2 of 4", "norm", "of norm"),
    "running loss": (by_hand_with_a_running_loss, "forget", "total"),
    "arrays": (by_hand_on_arrays, "tanh", "linear"),
    "scalars": (by_hand_with_scalars, "tanh", "w"),
    "recurrent dropout": (lambda: LSTM(3, 4, recurrent_dropout=0.5)(X), "× mask"),
    "language model": (language_model, "lookup", "cross-entropy", "mean", "L"),
    "encoder": (encoder_and_decoder, "A"),
    "top state": (lambda: Linear(4, 2)(GRU(3, 4, 2)(X)[1][-1]), "result"),
    "head by hand": (by_hand_with_a_head_after, "27 more", "total"),
    "gradient": (with_a_gradient_in_its_step, "W"),
    "two by hand": (by_hand_both_ways, "■ concatenation"),
    "learnt state": (by_hand_from_a_learnt_state, "σ"),
    "lookup": (lookup_and_two_inputs, "lookup", "E"),
    "after another": (after_a_loop_with_no_weights, "tanh"),
    "states apart": (two_states_apart, "σ"),
    "no inputs": (no_inputs, "tanh"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_tiled_cleanly(name):
    make, *words = MODELS[name]
    output = make()
    assert {*words} <= {*texts(viz.draw(output))}
    for figure in viz.draw(output, gradients=True), viz.draw(output, detail="ops"):
        assert is_tiled(figure)
        drawn = Drawn(figure)
        assert not [*drawn.faults(), *drawn.loose_ends()]


def test_the_lstm_has_the_textbook_order_whatever_order_it_is_written_in():
    W = weight(6, 3)

    def step(state, x):
        hx = mg.concat([state[1], x], -1)
        o, i, f = (mg.sigmoid(hx @ W).named(name) for name in "oif")
        C = mg.tanh(hx @ W).named("g") * i + state[0] * f
        return (C, mg.tanh(C) * o), None

    drawn = Drawn(viz.draw(mg.scan(step, (ZEROS, ZEROS), X[:1])))
    gates = drawn.of_kind("gate")
    gates.sort(key=lambda node: float(node.attr["pos"].split(",")[0]))
    assert [node.attr["tooltip"][0] for node in gates] == [*"figo"]


def test_states_share_a_box_unless_they_are_layers():
    assert viz.draw(two_states_apart()).source.count("subgraph") == 3
    assert viz.draw(GRU(3, 4, 2)(X)).source.count("subgraph") == 6


def test_a_long_scan_is_drawn_from_its_ends_alone():
    w, xs = weight(name="w"), np.linspace(0, 1, 600).reshape(300, 2)

    def step(S, x):
        S = mg.tanh(9 * w * S + x).named("S")
        return S, S

    for reverse in (False, True):
        loss = mg.scan(step, np.ones(2), xs, reverse=reverse, lengths=[300, 299])[1].sum()
        figure, (line,) = viz.draw(loss, gradients=True), mg.timelines(loss)
        for time in (0, 298, 299):
            shown = gradient_norm(figure, f"S at step {time + 1}")
            assert shown == pytest.approx(line.norms("S")[time], rel=5e-3)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_worked_example_tells_values_from_gradients(by_hand):
    w, u = mg.tensor(0.5, True, name="w"), mg.tensor(-0.8, True, name="u")

    def step(S, x):
        return mg.tanh(w * x + u * S).named("S"), None

    S, xs = 0.0, [1.0, 2.0, -1.0]
    for x in xs * by_hand:
        S, _ = step(S, x)
    loss = ((S if by_hand else mg.scan(step, S, xs)[0]) - 1) ** 2
    words = "".join(texts(viz.draw(loss, gradients=True, values=True)))
    for fact in ["S3 = −0.74", "L = 3.02", "∂L/∂S1 = −0.70", "∂L/∂S2 = +1.27", "∂L/∂S3 = −3.48"]:
        assert fact in words
    assert "∂L/∂w = −0.55 (step 1) + 1.74 (step 2) + 1.58 (step 3) = +2.78" in words
    assert mg.grad(loss, w).item() == pytest.approx(2.78, abs=5e-3)
    words = "".join(texts(viz.draw(loss + w * w, gradients=True, values=True)))
    assert "+ 1 (the rest) = +3.78" in words
    assert "∇ −3.48" in texts(viz.draw(loss, gradients=True))


def test_the_general_step_goes_from_t_minus_1_to_t():
    figure = viz.draw(LSTM(3, 4)(X)[0].mean(), most_steps=1)
    assert figure.source.count("subgraph") == 1
    assert all(word in "".join(texts(figure)) for word in ("Ct−1", "ht−1", "xt"))


def test_a_box_hides_its_inside_and_changes_no_number():
    W = weight(3, 3, name="W")

    def solver(h, x):
        return mg.sin(h @ W + x), mg.cos(h)

    def run(f):
        return mg.scan(lambda h, x: (mg.multiply(*f(h, x=x)), None), ZEROS, X)[0].sum()

    boxed = run(viz.box(solver))
    shown = texts(viz.draw(boxed, most_steps=1))
    assert shown.count("solver") == 1 and "W" in shown and not {"sin", "cos"} & {*shown}
    assert {"sin", "cos"} <= {*texts(viz.draw(boxed, detail="ops"))}
    assert mg.grad(boxed, W).tolist() == mg.grad(run(solver), W).tolist()


def test_a_state_may_be_a_dict_and_a_box_may_take_a_named_tuple():
    W, Pair = weight(3, 3), collections.namedtuple("Pair", "h x")
    turn = viz.box(lambda pair: Pair(mg.sin(pair.h @ W + pair.x), None), "turn")
    output = mg.scan(lambda s, x: ({"h": turn(Pair(s["h"], x)).h}, None), {"h": ZEROS}, X)
    shown = texts(viz.draw(output, most_steps=1))
    assert "turn" in shown and "sin" not in shown


def test_a_draw_is_one_box_and_an_old_state_as_y_is_not_called_the_new_one():
    W = weight(3, 3)

    def step(h, x):
        return (mg.tanh(h @ W + x) + mg.random.normal((2, 3))).named("h"), h

    figure = viz.draw(mg.scan(step, ZEROS, X), most_steps=1)
    assert texts(figure).count("random") == 1 and "cos" not in texts(figure)
    assert [len(Drawn(figure).of_kind("input")), texts(figure).count("h")] == [1, 2]


def test_an_array_that_is_used_twice_is_one_input():
    A, B = weight(3, 3), weight(3, 3)
    output = mg.scan(lambda h, x: (x[0] * h + x[1], None), ZEROS, (mg.sigmoid(X @ A), X @ B))
    assert len(Drawn(viz.draw(output, most_steps=1)).of_kind("input")) == 1


def test_a_letter_for_an_operand_is_none_of_the_users_names():
    a, b = weight(3, name="a"), weight(3, name="b")
    output = mg.scan(lambda h, x: (mg.sin(h * a) - mg.cos(x * b), None), ZEROS, X)
    shown = texts(viz.draw(output, most_steps=1))
    assert [shown.count(letter) for letter in "abcd"] == [1, 1, 2, 2]  # at the arrow, and in c − d


def gallery(file, name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gallery" / file))[name]


def layer_of(file, name):
    return lambda: Recurrent(gallery(file, name), 3, 4, heads=2)(X)[0]


def attending():
    decoder = gallery("attention.py", "AttentionDecoder")(5, 3, 4)
    return decoder(X.swapaxes(0, 1).astype(np.float32), TOKENS)


PAPERS = {
    "mlstm": (layer_of("mlstm.py", "MLSTM"), 1, "⊗", "log σ"),
    "slstm": (layer_of("slstm.py", "SLSTM"), 1, "part 2 of 4"),
    "deltanet": (layer_of("gated_deltanet.py", "GatedDeltaNet"), 1, "unit length", "RMS norm"),
    "mamba": (lambda: gallery("mamba.py", "Mamba")(3)(X), 1, "silu", "kernel"),
    "attention": (attending, 2, "M", "softmax"),
}


@pytest.mark.parametrize("name", PAPERS)
def test_a_cell_from_a_paper_has_no_plumbing_and_no_false_inputs(name):
    make, inputs, *words = PAPERS[name]
    figure = viz.draw(make(), most_steps=1)
    shown = texts(figure)
    assert {*words} <= {*shown} and not re.search("reshape|None|astype|not drawn", "".join(shown))
    for font in ("Arial", "DejaVu Sans"):
        drawn = Drawn(viz.Figure(figure.source.replace("Arial", font)))
        assert len(drawn.of_kind("input")) == inputs
        assert not [*drawn.faults(), *drawn.loose_ends()]


def test_the_svg_tells_the_steps_and_the_backward_flow_apart():
    svg = viz.draw(RNN(3, 4)(X)[0].sum(), gradients=True)._repr_svg_()
    assert svg.startswith("<svg") and " id=" not in svg and "<a " not in svg
    for classes in ("node step-1", "cluster step-2", "edge step-3 backward", "node tail"):
        assert f'class="{classes}"' in svg.replace("&#45;", "-")


def test_a_graph_with_no_time_shows_names_shapes_values_and_gradients():
    x = mg.tensor([1.0, 2.0], requires_grad=True, name="input")
    figure = viz.draw((x * x * x - 1).sum(), gradients=True)
    assert not is_tiled(figure)
    assert {"input", "(2,)", "[1, 2]", "gradient [3, 12]", "multiply", "7"} <= {*texts(figure)}
    assert x.grad is None


def test_a_very_deep_or_wide_graph_is_folded():
    x = y = mg.tensor(1.0, requires_grad=True)
    for _ in range(100_000):
        y = y + x
    assert "99,980 earlier ops, folded" in texts(viz.draw(y))
    assert "4,996 earlier ops, folded" in texts(viz.draw(mg.stack([x * i for i in range(5000)])))


NAMES = [
    "gate\\",
    "<h> <c>",
    "w\\N",
    'say "hi"',
    "enc:h",
    "$x$",
    "a&amp;b",
    "遗忘门",
    "<b>",
    "a\\nb",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_shown_as_typed(name):
    W = weight(3, 3, name=name)

    def step(s, x):
        return (s * mg.sigmoid(x @ W).named(name)).named(name), None

    x = mg.tensor(X[:1], name=name)
    tiled, general = viz.draw(mg.scan(step, ZEROS, x)), viz.draw(W.sum())
    assert texts(tiled).count(name) == 5  # the input, the gate, its weight, and the state twice
    assert tooltip(tiled, f"{name} at step 1")
    assert name in texts(general) and tooltip(general, name)


@pytest.mark.parametrize(
    ("suffix", "start"), [("svg", b"<svg"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digr")]
)
def test_each_format_is_saved(tmp_path, suffix, start):
    viz.draw(RNN(3, 4)(X)).save(tmp_path / f"rnn.{suffix}")
    assert (tmp_path / f"rnn.{suffix}").read_bytes().startswith(start)


def test_with_no_graphviz_dot_is_saved_and_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    figure = viz.draw(RNN(3, 4)(X))
    figure.save(tmp_path / "rnn.dot")
    with pytest.raises(ImportError, match="apt install graphviz"):
        figure.save(tmp_path / "rnn.svg")
    assert [path.name for path in tmp_path.iterdir()] == ["rnn.dot"]


@pytest.mark.parametrize("shape", [(2, 1, 2), (2, 2, 2), (2, 1, 2, 2), (2, 0, 2)])
@pytest.mark.parametrize("name", ["w", "", " ", "\n"])
def test_a_value_of_many_axes_keeps_its_labels(shape, name):
    shown = texts(viz.draw(mg.tanh(weight(*shape, name=name)).sum(), gradients=True))
    assert "tanh" in shown and shown.count(str(shape)) == 2
    assert any("0.09967" in text for text in shown) == (0 not in shape)


@pytest.mark.parametrize("suffix", ["svg", "png", "pdf"])
def test_an_error_of_graphviz_raises_and_leaves_no_file(suffix, tmp_path):
    with pytest.raises(OSError, match=r"(?s)Graphviz failed.*in label of node a"):
        viz.Figure("digraph { a [label=<<b></i>>] }").save(tmp_path / f"figure.{suffix}")
    assert not any(tmp_path.iterdir())


def test_drawing_prints_nothing_and_needs_no_matplotlib():
    program = (
        "import sys, minigrad as mg; from minigrad import viz\n"
        "viz.draw(mg.tensor(1.0)).svg(); print('matplotlib' in sys.modules, file=sys.stderr)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stderr.split() == [
        b"False"
    ]


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="run the model"):
        viz.draw(RNN(3, 4))
    with pytest.raises(ValueError, match="'gates' or 'ops'"):
        viz.draw(weight(1), detail="all")
    with pytest.raises(ValueError, match=r"\.svg, \.png"):
        viz.draw(weight(1)).save("figure.gif")
    assert any("requires_grad=True" in text for text in texts(viz.draw(mg.tensor(1.0) + 1)))


OWN_CELL = """
import minigrad as mg
from minigrad.models import RNNCell

class Leaky(RNNCell):
    def step(self, S, x):
        S = 0.9 * S + mg.tanh(x @ self.W_x.T).named("news")
        return S, S
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cells.py").write_text(OWN_CELL)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "file", "word"),
    [
        ("lstm --steps 3 -o out.svg", "out.svg", "forget"),
        ("gru --steps 50 --gradients --layers 2", "gru.svg", "47 more"),
        ("rnn --loss --detail ops -o out.dot", "out.dot", "matmul"),
        ("cells.py:Leaky --bidirectional", "Leaky.svg", "news"),
        ("rnn --values --gradients --hidden-size 1", "rnn.svg", "(step 2)"),
    ],
)
def test_the_command_draws_a_cell(folder, command, file, word):
    assert main(["draw", *command.split()]) == 0
    assert word in (folder / file).read_text(encoding="utf-8")


def test_the_command_draws_a_saved_model(folder):
    once = {"steps": 1, "progress": False}
    LanguageModel("gru", 4, window=4).fit("abc" * 20, **once).save("text.model")
    SequenceClassifier(hidden_size=4).fit([[1, 2], [2, 1]], [0, 1], **once).save("kind.model")
    for name, word in ("text", "logits"), ("kind", "forget"):
        assert main(["draw", f"{name}.model", "--gradients"]) == 0
        assert word in (folder / f"{name}.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("transformer", "expected rnn, lstm, gru"),
        ("cells.py:Tight", "Leaky"),
        ("missing.py:Cell", "missing.py"),
        ("lstm --steps 0", "--steps is from 1"),
        ("lstm -o out.gif", ".svg"),
        ("lstm -o nowhere/out.svg", "nowhere"),
    ],
)
def test_the_command_explains_a_mistake(folder, capsys, command, message):
    assert main(["draw", *command.split()]) == 1
    assert message in capsys.readouterr().err
