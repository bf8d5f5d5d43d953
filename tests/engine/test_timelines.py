"""Timelines against finite differences, and against loops written out by hand."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.models import GRU, LSTM, RNN

N = 3


@pytest.fixture(params=["compiled", "plain"])
def either_loop(request):
    with mg.eager() if request.param == "plain" else nullcontext():
        yield


def parameter(*shape, seed=0, name=None):
    return mg.tensor(np.random.default_rng(seed).normal(size=shape), True, name=name)


def rnn(W):
    def step(S, x):
        S = mg.tanh(S @ W + x).named("S")
        return S, S

    return step


def gated(W, state, x, touch):
    """A small cell with two states. Each named value goes through `touch`."""
    h, C = state
    forget = touch(mg.sigmoid(h @ W + x), "forget")
    C = touch(forget * C + mg.tanh(x @ W), "C")
    h = touch(0.5 * h + mg.tanh(C), "h")
    return (h, C), h


class Case:
    """One run of `gated`, as a scan and as a NumPy loop in which anything can be nudged."""

    def __init__(self, seed, steps, rows, reverse, padded, plain, checkpoint):
        self.rng = rng = np.random.default_rng(seed)
        self.W = W = parameter(N, N, seed=seed)
        self.xs, self.weights = rng.normal(size=(2, steps, rows, N))
        self.start = tuple(rng.normal(size=(2, rows, N)))
        self.lengths = rng.integers(0, steps + 1, rows) if padded else np.full(rows, steps)
        self.times = range(steps)[:: -1 if reverse else 1]
        with mg.eager() if plain else nullcontext():
            (_, C), ys = mg.scan(
                lambda state, x: gated(W, state, x, lambda value, name: value.named(name)),
                tuple(mg.tensor(part, True) for part in self.start),
                self.xs,
                reverse=reverse,
                lengths=self.lengths if padded else None,
                checkpoint=checkpoint,
            )
        self.loss = (ys * self.weights).sum() + (C * C).sum()
        (self.line,) = mg.timelines(self.loss)

    def by_hand(self, what=None, when=None, nudge=0.0):
        """The loss, the named values by time, and the states after each number of steps."""
        loss, values = 0.0, {}
        states = [
            tuple(s + nudge if (what, when) == (n, -1) else s for n, s in zip("hC", self.start))
        ]
        for t in self.times:
            live = (t < self.lengths)[:, None]

            def touch(value, name, t=t, live=live):
                values[name, t] = value * live
                return value + nudge if (what, when) == (name, t) else value

            W = self.W.numpy() + nudge if (what, when) == ("W", t) else self.W.numpy()
            new, y = gated(W, states[-1], self.xs[t], touch)
            states.append(tuple(np.where(live, *pair) for pair in zip(new, states[-1])))
            loss += (y * live * self.weights[t]).sum()
        return loss + (states[-1][1] ** 2).sum(), values, states

    def slope(self, what, when, direction, read=lambda run: run[0]):
        up, down = (read(self.by_hand(what, when, h * direction)) for h in (1e-6, -1e-6))
        return (up - down) / 2e-6


cases = st.builds(
    Case, st.integers(0, 999), st.integers(1, 5), st.integers(1, 3), *[st.booleans()] * 4
)


@given(cases)
def test_values_and_gradients_match_a_loop_by_hand(case):
    assert list(case.line.values) == list(case.line.gradients)
    assert set(case.line.values) == {"forget", "C", "h"}
    for (name, t), value in case.by_hand()[1].items():
        assert_allclose(case.line.values[name][t], value, atol=1e-12)
        direction = case.rng.normal(size=value.shape)
        found = (case.line.gradients[name][t] * direction).sum()
        assert_allclose(found, case.slope(name, t, direction), atol=1e-6)


@given(cases)
def test_each_term_is_the_slope_at_its_step_and_they_add_up(case):
    terms = case.line.terms(case.W)
    for t, term in enumerate(terms):
        direction = case.rng.normal(size=term.shape)
        assert_allclose((term * direction).sum(), case.slope("W", t, direction), atol=1e-6)
    assert case.W.grad is None
    case.loss.backward()
    assert_allclose(terms.sum(axis=0), case.W.grad, atol=1e-10)


@given(cases, st.sampled_from("hC"), st.data())
def test_jacobians_match_finite_differences(case, name, data):
    t = data.draw(st.integers(0, len(case.times)))
    k = data.draw(st.integers(0, t))
    when = case.times[k - 1] if k else -1
    direction = case.rng.normal(size=case.start[0].shape)
    expected = case.slope(name, when, direction, lambda run: run[2][t]["hC".index(name)])
    found = np.einsum("bij,bj->bi", case.line.jacobian(name, k, t), direction)
    ran = when < case.lengths
    assert_allclose(found[ran], expected[ran], atol=1e-6)


def test_a_row_that_has_ended_keeps_its_state(either_loop):
    W = parameter(N, N)
    final, _ = mg.scan(rnn(W), np.zeros((2, N)), np.ones((4, 2, N)), lengths=[1, 4])
    (line,) = mg.timelines(final)
    assert_array_equal(line.jacobian("S", 2, 4)[0], np.eye(N))
    assert_array_equal(line.values["S"][1:, 0], 0)


def test_jacobian_of_rows_that_are_coupled(either_loop):
    a = mg.tensor(2.0, True)
    final, _ = mg.scan(lambda S, x: (a * S + S.sum(axis=0), None), parameter(3, 2), steps=1)
    assert_allclose(mg.timelines(final)[0].jacobian("state", 0, 1), [3 * np.eye(2)] * 3)


def test_jacobian_of_a_single_vector_is_the_power_of_w(either_loop):
    W = parameter(N, N)
    final, _ = mg.scan(lambda S, x: ((W @ S).named("S"), None), np.ones(N), steps=4)
    assert_allclose(
        mg.timelines(final)[0].jacobian("S", 0, 3), np.linalg.matrix_power(W.numpy(), 3)
    )


def test_a_weight_reached_through_its_transpose_and_used_outside(either_loop):
    W = parameter(N, N)
    _, ys = mg.scan(rnn(W.T), np.ones((2, N)), np.ones((4, 2, N)))
    loss = ys.sum() + (W * W).sum()
    loss.backward()
    assert_allclose(mg.timelines(loss)[0].terms(W).sum(axis=0), W.grad - 2 * W.numpy())


def test_stacked_scans_share_out_tied_weights_and_an_embedding(either_loop):
    W, V, table = parameter(N, N), parameter(N, N, seed=1), parameter(4, N)
    start, xs = np.ones((1, N)), table[np.array([[0], [1], [2]])]
    both = mg.scan(rnn(W), start, xs)[1] + mg.scan(rnn(V), start, xs, reverse=True)[1]
    loss = mg.scan(rnn(W), start, both)[1].sum()
    loss.backward()
    lines = mg.timelines(loss)
    assert [line.reverse for line in lines] == [False, True, False]
    for weight in (W, V, table):
        assert_allclose(sum(line.terms(weight).sum(axis=0) for line in lines), weight.grad)
    assert_array_equal(lines[0].terms(table).any(axis=2), np.eye(3, 4))
    assert not lines[2].terms(V).any()


@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_each_cell_of_a_layer_has_its_own_timeline(either_loop, kind):
    layer = kind(2, N, 2, dropout=0.3, bidirectional=True, dtype=float, recurrent_dropout=0.3)
    loss = (layer(parameter(4, 3, 2), lengths=[4, 0, 2])[0] ** 2).sum()
    loss.backward()
    for cell, line in zip(layer.cells, mg.timelines(loss), strict=True):
        for weight in cell.parameters():
            assert_allclose(line.terms(weight).sum(axis=0), weight.grad, atol=1e-12)


def test_an_update_changes_nothing_and_no_hook_runs(either_loop):
    W = parameter(N, N)
    _, ys = mg.scan(rnn(W.T), np.ones((2, N)), np.ones((4, 2, N)))
    loss = (ys @ W).sum()
    before = mg.timelines(loss)[0].terms(W)
    for x in (W, ys):
        x.register_hook(lambda g: pytest.fail("a hook ran"))
    ys.retain_grad()
    W.assign(np.zeros((N, N)))
    with mg.no_grad():
        assert_array_equal(mg.timelines(loss)[0].terms(W), before)
    assert W.grad is None and ys.grad is None


def test_values_that_need_no_gradient_or_do_not_reach_the_loss(either_loop):
    w = mg.tensor(1.0, True)

    def step(S, x):
        (S * 2).named("unused")
        (x > 1).named("large")
        return (0.5 * S + w * (3 * (x * x).named("square"))).named("S"), None

    (line,) = mg.timelines(mg.scan(step, 1.0, np.array([1.0, 2.0]))[0])
    assert_array_equal([line.values["unused"], line.gradients["unused"]], [[2, 7], [0, 0]])
    assert_array_equal([line.values["square"], line.gradients["square"]], [[1, 4], [1.5, 3]])
    assert_array_equal(line.values["large"], [False, True])
    assert line.jacobian("S", 0, 2) == 0.25


def test_a_state_that_passes_through_unchanged(either_loop):
    def step(state, x):
        S, context = state
        return (S + context.named("context") * x, context), None

    (final, _), _ = mg.scan(step, (0.0, mg.tensor(1.0, True)), np.array([1.0, 2.0, 4.0]))
    (line,) = mg.timelines(final)
    assert line.states == ["state[0]", "context"]
    assert_array_equal(line.gradients["context"], [7, 6, 4])
    assert line.jacobian("context", 1, 3) == 1


def test_a_loss_that_indexes_the_outputs_step_by_step(either_loop):
    _, ys = mg.scan(lambda S, x: (S, (S * x).named("y")), mg.tensor(1.0, True), np.ones(3))
    (line,) = mg.timelines(ys.sum() + sum(t * ys[t] for t in [0, 1, 2, 2]) + ys.sum())
    assert_array_equal(line.gradients["y"], [2, 3, 6])


def test_a_loss_that_also_uses_tensors_that_escaped():
    w, kept = mg.tensor(2.0, True), []

    def step(S, x):
        kept.append(w * S)
        return (S + w).named("S"), None

    with pytest.warns(mg.PlainLoopWarning):
        final, _ = mg.scan(step, 1.0, steps=3)
    (line,) = mg.timelines(final + sum(kept))
    assert_array_equal(line.gradients["S"], [5, 3, 1])
    assert_array_equal(line.terms(w), [5 + 1, 3 + 3, 1 + 5])


def test_a_scan_inside_a_step(either_loop):
    w = mg.tensor(0.9, True)
    final, _ = mg.scan(lambda S, x: mg.scan(lambda u, _: (w * u, None), S, steps=2), 1.0, steps=3)
    assert_allclose(mg.timelines(final)[-1].terms(w), [2 * 0.9**5] * 3)


def test_tiny_gradients_keep_their_size(either_loop):
    w = mg.tensor(1e-25, True)
    final, _ = mg.scan(lambda S, x: (w * S, None), np.ones(2), steps=12)
    assert_allclose(mg.timelines(final, [3.0, 4.0])[0].norms("state")[0], 5e-275)


def test_a_name_given_twice_or_only_at_some_steps():
    w = mg.tensor(2.0, True)

    def step(S, x):
        S = ((w * S).named("S") + 1).named("S")
        return ((S * 1).named("late") if x > 0 else S), None

    with mg.eager():
        (line,) = mg.timelines(mg.scan(step, 1.0, np.array([0.0, 1.0]))[0])
    assert_array_equal([line.values["S"], line.values["S (2)"]], [[2, 6], [3, 7]])
    assert_array_equal(line.values["late"], [np.nan, 7])


@pytest.mark.parametrize("kind", [LSTM, GRU, RNN])
@pytest.mark.parametrize("steps", [3, 7])
@pytest.mark.parametrize("order", [1, -1])
def test_a_loop_by_hand_has_the_timeline_of_its_scan(kind, steps, order):
    cell, xs = kind(2, N, dtype=float).cells[0], mg.tensor(parameter(steps, 2, 2).numpy())
    state, loss = cell.initial_state(2), 0
    _, ys = mg.scan(cell.step, state, xs, reverse=order < 0)
    for x in [*xs][::order]:
        state, y = cell.step(state, x)
        loss = loss + (y * y).sum()
    (line,), (expected,) = mg.timelines(loss), mg.timelines((ys * ys).sum())
    assert (line.steps, line.reverse, line.states) == (steps, order < 0, expected.states)
    for name in expected.values:
        assert_allclose(line.values[name], expected.values[name], atol=1e-12)
        assert_allclose(line.gradients[name], expected.gradients[name], atol=1e-12)
    for weight in cell.parameters():
        assert_allclose(line.terms(weight), expected.terms(weight), atol=1e-12)
    name = expected.states[0]
    assert_allclose(line.jacobian(name, 1, steps), expected.jacobian(name, 1, steps), atol=1e-12)


def test_a_jacobian_from_the_start_of_a_loop_by_hand_needs_that_start_on_record():
    w = mg.tensor(0.5, True)

    def line_from(S):
        for x in [1.0, 2.0, -1.0]:
            S = (w * S + x).named("S")
        return mg.timelines(S)[0]

    assert line_from(mg.tensor(1.0)).jacobian("S", 0, 3) == 0.125
    with pytest.raises(ValueError, match="start from k=1"):
        line_from(1.0).jacobian("S", 0, 3)


def test_steps_by_hand_that_differ_have_no_timeline():
    W, S = parameter(N, N), np.ones(N)
    for t in range(6):
        S = (mg.tanh if t else mg.sigmoid)(S @ W)
    assert mg.timelines(S) == []


def test_a_scan_with_no_weights(either_loop):
    (line,) = mg.timelines(mg.scan(lambda S, x: (S + x, None), 0.0, np.ones(3))[0])
    assert_array_equal(line.values["state"], [1, 2, 3])


def test_a_step_that_takes_a_gradient_keeps_its_names(either_loop):
    w = mg.tensor(0.25, True)

    def step(S, _):
        return (S - mg.grad(lambda S: w * S * S, S).named("slope")).named("S"), None

    (line,) = mg.timelines(mg.scan(step, 8.0, steps=3)[0])
    assert_array_equal([line.values["slope"], line.values["S"]], [[4, 2, 1], [4, 2, 1]])


def test_mistakes_are_explained():
    W = parameter(N, N)
    _, ys = mg.scan(rnn(W), np.ones((2, N)), np.ones((4, 2, N)))
    (line,) = mg.timelines(ys)
    assert mg.timelines(W.sum()) == []
    for error, words, mistake in [
        (KeyError, r"'C'; it has \['S'\]", lambda: line.values["C"]),
        (KeyError, r"the states are \['S'\]", lambda: line.jacobian("C", 0, 1)),
        (ValueError, "k <= t <= 4, got k=0 and t=5", lambda: line.jacobian("S", 0, 5)),
        (ValueError, "from a scalar", lambda: line.gradients),
        (ValueError, "no gradient for 'V'", lambda: line.terms(parameter(2, name="V"))),
        (ValueError, "nothing was recorded", lambda: mg.timelines(ys.detach())),
        (TypeError, "not ndarray", lambda: mg.timelines(ys.numpy())),
    ]:
        with pytest.raises(error, match=words):
            mistake()


def test_the_jacobian_of_a_column_is_that_of_a_vector(either_loop):
    W = mg.tensor([[0.0, 2.0], [3.0, 0.0]], requires_grad=True)
    (line,) = mg.timelines(mg.scan(lambda h, _: (W @ h, None), np.ones((2, 1)), steps=5)[0])
    for k in range(5):
        assert_allclose(line.jacobian("state", k, 4), np.linalg.matrix_power(W.numpy(), 4 - k))
