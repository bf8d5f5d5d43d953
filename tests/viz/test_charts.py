"""Charts show the timeline's own numbers, and the user's own words."""

import io
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import viz
from minigrad.models import LSTM, RNN

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:Glyph.*missing from font", "ignore:'.*' .*deprecated.* use '"
)  # the last is pyparsing's, about older matplotlibs

X = np.random.default_rng(0).normal(size=(6, 2, 3))
AWKWARD = ["$x$", r"$\nope{$", "_first", "<h> & <c>", "遗忘门", "gate\\"]


def svg_of(chart):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        chart.savefig(text := io.StringIO(), format="svg")
    return text.getvalue().replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")


def scaling(factor, steps, name="S"):
    w = mg.tensor(factor, True, name=name)
    with np.errstate(all="ignore"):
        return mg.scan(lambda S, x: ((w * S).named(name), None), 1.0, steps=steps)[0], w


def test_gradient_flow_draws_each_state_of_each_model():
    losses = {"RNN": RNN(3, 4, 2)(X)[0][-1].sum(), "LSTM": LSTM(3, 4)(X)[0][-1].sum()}
    (axes,) = viz.gradient_flow(losses).axes
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels == ["RNN, scan 1", "RNN, scan 2", "LSTM, h", "LSTM, C"]
    assert axes.get_yscale() == "log"
    expected = np.linalg.norm(mg.timelines(losses["LSTM"])[0].gradients["C"], axis=(1, 2))
    assert_allclose(axes.lines[-1].get_xydata(), np.c_[1:7, expected], rtol=1e-6)


@pytest.mark.parametrize("factor", [0.0, 1e-25, 1e25])
def test_gradients_that_underflow_or_overflow_are_marked(factor):
    loss, w = scaling(factor, 20)
    chart = viz.gradient_flow(loss)
    assert len(chart.axes[0].collections) == 1
    assert svg_of(chart) and svg_of(viz.bptt_terms(loss, w))


def test_bptt_terms_draws_each_term_and_their_sum():
    rnn = RNN(3, 4, 2, dtype=np.float64)
    loss, W = rnn(X)[0].sum(), rnn.cells[1].W_s
    (axes,) = viz.bptt_terms(loss, W).axes
    (bars,) = axes.patches
    terms = mg.timelines(loss)[1].terms(W)
    assert_allclose(bars.get_data().values[::2], np.linalg.norm(terms, axis=(1, 2)))
    assert_allclose(axes.lines[0].get_ydata(), np.linalg.norm(mg.grad(loss, W).numpy()))


def test_gates_shows_one_row_without_its_padding():
    mg.manual_seed(0)  # with some weights, C is never negative
    y, _ = LSTM(3, 4)(X, lengths=[6, 4])
    forget, C = viz.gates(y, "a b\n", ["forget", "C"], row=1).axes[:2]
    assert_array_equal(forget.images[0].get_array(), mg.timelines(y)[0].values["forget"][:4, 1].T)
    assert forget.images[0].get_clim() == (0, 1)
    assert C.images[0].get_clim()[0] < 0
    assert [label.get_text() for label in C.get_xticklabels()] == ["a", "␣", "b", "\\n"]


def test_training_curves_take_numbers_tensors_and_pairs():
    runs = {"train": [3, mg.tensor(2.0, True), 1], "validation": [(1, 3.5), (3, 1.5)]}
    train, validation = viz.training_curves(runs).axes[0].lines
    assert_array_equal(train.get_xydata(), [[1, 3], [2, 2], [3, 1]])
    assert_array_equal(validation.get_xydata(), runs["validation"])


def test_names_and_tokens_stay_text():
    for chart in [
        viz.gates(scaling(0.5, len(AWKWARD))[0], AWKWARD),
        viz.training_curves({name: [1, 2] for name in AWKWARD}),
        viz.gradient_flow({name: scaling(0.5, 2)[0] for name in AWKWARD}),
    ]:
        svg = svg_of(chart)
        assert all(f">{name}</text>" in svg for name in AWKWARD)
    loss, w = scaling(0.5, 2, name := AWKWARD[1])
    for chart in [viz.gates(loss), viz.gradient_flow(loss, name), viz.bptt_terms(loss, w)]:
        assert name in svg_of(chart)


def test_charts_need_no_pyplot(tmp_path):
    program = f"""
import sys
from minigrad import viz
chart = viz.training_curves([2, 1])
chart.save({str(tmp_path / "loss.png")!r})
assert chart._repr_png_().startswith(b"\\x89PNG") and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_are_explained():
    y, _ = RNN(3, 4)(X)
    for error, words, mistake in [
        (ValueError, "each of the 6 steps, got 3", lambda: viz.gates(y, "abc")),
        (ValueError, "from 0 to 1, not 2", lambda: viz.gates(y, row=2)),
        (ValueError, "one scan, and there are 2", lambda: viz.gates(RNN(3, 4, 2)(X)[0])),
        (ValueError, "no scan", lambda: viz.gradient_flow(mg.tensor(1.0, True) * 2)),
        (TypeError, "a loss or a timeline, not RNN", lambda: viz.gradient_flow(RNN(3, 4))),
        (ValueError, r"not of shape \(0,\)", lambda: viz.training_curves([])),
    ]:
        with pytest.raises(error, match=words):
            mistake()
