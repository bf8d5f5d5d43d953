"""A figure shows exactly what was recorded, and steps that differ are not tiled."""

import contextlib

import numpy as np
import pytest
from drawn import Drawn, gradient_norm, is_tiled, texts, tooltip
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad import viz
from minigrad.graph import history
from minigrad.models import GRU, LSTM

rng = np.random.default_rng(0)


def weight(*shape, name=None):
    return mg.tensor(rng.normal(size=shape) / 2, requires_grad=True, name=name)


W, WIDE, BIAS = weight(3, 3, name="W"), weight(6, 3, name="U"), weight(3, name="b")
MOVES = [
    lambda a, b, c: mg.sigmoid(a @ W + BIAS),
    lambda a, b, c: mg.tanh(a @ W + b @ W + c),
    lambda a, b, c: mg.concat([a, b], -1) @ WIDE,
    lambda a, b, c: mg.tanh(a),
    lambda a, b, c: a * b,
    lambda a, b, c: a + b,
    lambda a, b, c: a - b,
    lambda a, b, c: 1 - a,
    lambda a, b, c: a * BIAS,
    lambda a, b, c: a - b.mean(-1, keepdims=True),
    lambda a, b, c: mg.maximum(a, b) ** 2,
]
picks = st.integers(0, 30)
cells = st.tuples(
    st.integers(1, 3), st.lists(st.tuples(st.sampled_from(MOVES), picks, picks, picks), max_size=7)
)


def step_of(cell):
    """A step in which every value is used, and each new state depends on the last value."""
    count, moves = cell

    def step(state, x):
        values = [*state, sum(state, x @ W)]
        for move, *chosen in moves:
            operands = [values[i % len(values)] for i in chosen]
            values.append(move(values[-1], *operands[:2]))
        new = tuple(mg.tanh(values[-1] * values[i]) for i in range(count))
        return new, new[0] + 1

    return step


def by_hand(step, state, xs):
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, mg.stack(ys)


def plain(step, state, xs):
    with mg.eager():
        return mg.scan(step, state, xs)


def run(cell, loop):
    return loop(step_of(cell), tuple(weight(2, 3) for _ in range(cell[0])), weight(3, 2, 3))


class Shapes(dict):
    """Numbers each distinct expression, so that equal numbers mean equal graphs behind them."""

    def of(self, op, sources):
        return self.setdefault((op, frozenset(sources)), len(self))


def recorded_ops(state, ys, shapes):
    """The expression of each op that a hand-written loop left, without weights and numbers."""
    found = {}
    for node in history([*state, ys])[:-1]:
        sources = []
        for x in node.inputs:
            if isinstance(x, mg.Tensor) and not x.name:
                made = x.node and x.node.op.name != "unstack"
                sources.append(found[x.node] if made else shapes.of("x" if x.node else "S", []))
        if node.op.name != "unstack":
            found[node] = shapes.of(node.op.name, sources)
    return sorted(found.values())


def drawn_ops(drawn, shapes):
    found = {}

    def expression(node):
        kind, sources = node.attr["kind"], drawn.sources(node)
        if kind == "state" and sources:
            return expression(*sources)
        if node not in found:
            op = {"input": "x", "state": "S"}.get(kind, node.attr["ops"])
            found[node] = shapes.of(op, map(expression, sources))
        return found[node]

    return sorted(map(expression, drawn.of_kind("op", "join")))


@pytest.mark.parametrize("loop", [mg.scan, plain, by_hand])
@given(cells)
def test_the_dot_holds_exactly_the_recorded_ops_and_edges(loop, cell):
    figure, shapes = viz.draw(run(cell, loop), detail="ops"), Shapes()
    assert is_tiled(figure)
    drawn = Drawn(figure)
    assert drawn_ops(drawn, shapes) == recorded_ops(*run(cell, by_hand), shapes)
    assert not [*drawn.loose_ends(), *drawn.faults()]


@given(cells)
def test_folding_gates_loses_no_op_and_adds_none(cell):
    def ops(drawn):
        return sorted(op for node in drawn.graph.nodes() for op in (node.attr["ops"] or "").split())

    output = run(cell, plain)
    gates = Drawn(viz.draw(output, gradients=True))
    assert ops(gates) == ops(Drawn(viz.draw(output, detail="ops")))
    assert not [*gates.loose_ends(), *gates.faults()]


OTHER = weight(3, 3)
DIFFERENCES = {
    "op": lambda t, h, old: (mg.relu if t == 2 else mg.tanh)(h @ W),
    "extra op": lambda t, h, old: mg.tanh(h @ W) * 2 if t == 1 else mg.tanh(h @ W),
    "first op": lambda t, h, old: (mg.tanh if t else mg.sigmoid)(h @ W),
    "no first product": lambda t, h, old: mg.tanh(h @ W if t else h),
    "number": lambda t, h, old: h @ W * (t + 1),
    "setting": lambda t, h, old: mg.softmax(h @ W, axis=t % 2),
    "weight": lambda t, h, old: h @ (OTHER if t == 2 else W),
    "transposed": lambda t, h, old: h @ (W.T if t == 2 else W),
    "operand order": lambda t, h, old: h @ W - h if t == 2 else h - h @ W,
    "wiring": lambda t, h, old: h @ W + (old[1] if t == 3 else h),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
@pytest.mark.parametrize("loop", [plain, by_hand])
def test_steps_that_differ_are_not_tiled(loop, difference):
    old = []

    def step(h, x):
        old.append(h)
        h = mg.tanh(DIFFERENCES[difference](len(old) - 1, h, old) + x @ OTHER.T + BIAS)
        return h, h

    figure = viz.draw(loop(step, mg.tensor(np.ones((2, 3))), mg.tensor(np.ones((5, 2, 3)))))
    assert not is_tiled(figure)
    assert any("not unrolled" in text for text in texts(figure))


@pytest.mark.parametrize("mix", [mg.cumsum, mg.softmax, mg.flip])
def test_an_op_across_time_is_drawn_once_and_one_within_a_step_at_each(mix):
    y, _ = GRU(3, 3)(np.ones((3, 3, 3)))
    for axis, count in [(0, 1), (1, 3), (2, 3)]:
        drawn = Drawn(viz.draw(mix(y, axis=axis)))
        assert [node.attr["ops"] for node in drawn.of_kind("op")].count(mix.__name__) == count


@pytest.mark.parametrize("head", [lambda y: y @ W + mg.sin(y), lambda y: BIAS * mg.sin(y)])
def test_a_gate_hides_no_op_but_its_products_and_sums(head):
    y, _ = GRU(3, 3, dtype=np.float64)(np.ones((3, 1, 3)))
    assert any("sin" in text for text in texts(viz.draw(mg.sigmoid(head(y)))))


@pytest.mark.parametrize("how", [contextlib.nullcontext, mg.eager])
@pytest.mark.parametrize("options", [{}, {"lengths": [12, 5]}, {"reverse": True}])
def test_values_and_gradients_are_those_of_the_timeline(how, options):
    cell = LSTM(2, 3, dtype=np.float64).cells[0]
    with how():
        _, ys = mg.scan(cell.step, cell.initial_state(2), rng.normal(size=(12, 2, 2)), **options)
    loss = (ys**2).sum()
    figure, (line,) = viz.draw(loss, gradients=True), mg.timelines(loss)
    for name in ("C", "h", "input"):
        for time in (0, 10, 11):
            norm = gradient_norm(figure, f"{name} at step {time + 1}")
            assert norm == pytest.approx(line.norms(name)[time], rel=5e-3)  # three digits are shown
    assert f"{line.values['forget'][0, 0, 0]:.4g}" in tooltip(figure, "forget at step 1")
    assert all(weight.grad is None for weight in cell.parameters())


def test_a_gradient_too_small_to_square_is_shown():
    w = mg.tensor(0.5, requires_grad=True)
    final, _ = mg.scan(lambda s, x: ((w * s + x).named("S"), None), 0.0, np.ones(900))
    norm = gradient_norm(viz.draw(final, gradients=True), "S at step 1")
    assert norm / 0.5**899 == pytest.approx(1, rel=5e-3)


@pytest.mark.parametrize("make", [lambda x: GRU(3, 3)(x)[0], mg.tanh])
def test_drawing_gradients_runs_no_hook(make):
    x, calls = weight(9, 2, 3), []
    y = make(x)
    x.register_hook(calls.append), y.register_hook(calls.append)
    assert "backward" in viz.draw(y.sum(), gradients=True).source
    assert not calls


def test_a_gradient_reaches_the_first_layer_and_the_input_of_a_long_run():
    x = weight(12, 2, 3, name="x")
    loss = (LSTM(3, 3, 2, bidirectional=True, dtype=np.float64)(x)[0] ** 2).sum()
    figure, gradient = viz.draw(loss, gradients=True), mg.grad(loss, x).numpy()
    for time in (0, 10, 11):
        norm = gradient_norm(figure, f"x at step {time + 1}")
        assert norm == pytest.approx(np.linalg.norm(gradient[time]), rel=5e-3)


def test_a_figure_keeps_the_recorded_weights_after_an_update():
    layer = GRU(2, 3)
    loss = layer(np.ones((9, 1, 2)))[0].sum()
    before = viz.draw(loss, gradients=True).source
    loss.backward()
    mg.optim.SGD(layer.parameters(), lr=1).step()
    assert viz.draw(loss, gradients=True).source == before
