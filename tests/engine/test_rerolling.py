"""A rolled program gives exactly what the unrolled one does, and what people write gets rolled."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.tracing.program import Spec
from minigrad.tracing.requests import differentiate, with_counter
from minigrad.tracing.rerolling import reroll
from minigrad.tracing.tracer import record

T = 20
rng = np.random.default_rng(0)
W, U, H, XS = (
    mg.tensor(rng.normal(size=shape) / 2, True, np.float32)
    for shape in [(3, 3), (3, 3), (2, 3), (T, 2, 3)]
)


def rolled(function, merge=True):
    """The rolled program of function(H, XS), checked against the unrolled one."""
    program, constants = record(function, [Spec.of(H), Spec.of(XS)])
    inputs, firsts = [H, XS, *constants], {}
    numbers = [(slot, x) for slot, x in zip(program.inputs, inputs) if type(x) in (int, float)]
    same = {slot: firsts.setdefault(repr(x), slot) for slot, x in numbers if merge}
    result = reroll(program, same)
    assert result.specs_of(result.inputs) == program.specs_of(program.inputs)

    def run(program):
        mg.manual_seed(0)
        ys = [mg.tensors.as_tensor(y) for y in differentiate(program)(*inputs)]
        total = sum(y.sum() for y in ys) + sum((0 * x).sum() for x in (W, U, H, XS))
        return ys, mg.grad(total, [W, U, H, XS])

    (ys, gradients), (expected, expected_gradients) = run(result), run(program)
    for y, other in zip(ys, expected, strict=True):
        assert_array_equal(y.numpy(), other.numpy(), strict=True)
    for g, other in zip(gradients, expected_gradients):
        size = np.abs(other.numpy()).max()
        assert_allclose(g.numpy(), other.numpy(), atol=1e-4 * size)  # summed in another order
    return result


def names(program):
    return [each.op.name for each in program.instructions]


def cell(h, x, W=W):
    return mg.tanh(h @ W.T + x)


def states(h, xs, step=cell):
    return [h := step(h, x) for x in xs]


def running_loss(h, xs):
    loss = 0
    for x in xs:
        h = cell(h, x)
        loss = loss + (h * h).sum()
    return [loss]


def two_cells(h, xs):
    low, ys = h, []
    for x in xs:
        low = cell(low, x)
        ys.append(h := cell(h, low, U))
    return [mg.stack(ys)]


def by_column(h, xs):
    xs = xs.swapaxes(0, 1)
    return [mg.stack(states(h, (xs[:, t] for t in range(T))), 1)]


def odd_first(h, xs):
    first = mg.tanh(xs[0])
    return [mg.stack([first, *states(first, (xs[t] for t in range(1, T)))])]


def with_draws(h, xs):
    return states(h, xs, lambda h, x: cell(h, x) * mg.random.uniform((2, 3)))[-1:]


WRITTEN = {
    "for x in xs": (lambda h, xs: [mg.stack(states(h, xs))], "scan"),
    "xs[t]": (lambda h, xs: states(h, (xs[t] for t in range(T)))[-1:], "scan"),
    "xs[:, t]": (by_column, "transpose transpose scan transpose"),
    "reversed": (lambda h, xs: [mg.stack(states(h, [*xs][::-1])[::-1])], "scan"),
    "reversed ys": (lambda h, xs: [mg.stack(states(h, [*xs][::-1]))], "scan flip"),
    "concat": (lambda h, xs: [mg.concat(states(h, xs), 1)], "scan transpose reshape"),
    "one y": (lambda h, xs: states(h, xs)[3:4], "scan index"),
    "numbers": (lambda h, xs: states(h, (0.1 * t for t in range(T)))[-1:], "stack astype scan"),
    "arrays": (lambda h, xs: states(h, XS.numpy())[-1:], "stack scan"),
    "one number": (lambda h, xs: states(h, xs, lambda h, x: 0.9 * h + x)[-1:], "scan"),
    "two loops": (lambda h, xs: [mg.stack(states(h, states(h, xs), mg.maximum))], "scan scan"),
    "two alike": (
        lambda h, xs: states(h, states(h, xs), lambda h, x: cell(h, x, U))[-1:],
        "scan scan",
    ),
    "a head": (lambda h, xs: [mg.stack([y @ U for y in states(h, xs)])], "scan scan"),
    "inner loop": (lambda h, xs: states(h, xs, lambda h, x: states(h, [x] * 6)[-1])[-1:], "scan"),
    "two cells": (two_cells, "scan"),
    "odd first": (odd_first, "index tanh index scan stack concat"),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_what_people_write_is_rolled(name):
    function, expected = WRITTEN[name]
    program = rolled(function)
    assert names(program) == expected.split()
    assert all(each.get("steps") in (None, T, T - 1) for each in program.instructions)


def test_a_running_loss_that_starts_as_a_number():
    program = rolled(running_loss)
    assert program.instructions[-1].get("steps") == T - 1 and len(program.instructions) < 12


def test_a_counter_and_its_literals_roll_too():
    program, constants = record(with_draws, [Spec.of(H), Spec.of(XS)])
    program, _ = with_counter(program, 0)
    result, inputs = reroll(program), [np.array(7), H, XS, *constants]
    assert names(result).count("scan") == 1 and "uniform" not in names(result)
    assert_array_equal(result(*inputs)[0].numpy(), program(*inputs)[0].numpy())


def test_draws_keep_their_order_and_stay_out_of_the_loop():
    program = rolled(with_draws)
    assert names(program).count("reserve") == T
    assert "reserve" not in names(program.instructions[-1].get("scan").step)


def test_a_request_for_gradients_stays_where_it_is():
    def update(h, xs):
        return [mg.grad(lambda h: states(h, xs, lambda h, x: h * 0.5 + x)[-1].sum(), h)]

    assert names(rolled(update))[:4] == ["watch", "scan", "sum", "gradients"]


def test_what_does_not_repeat_is_left_alone():
    program, _ = record(lambda h: [mg.tanh(h @ W) * mg.sigmoid(h @ U)], [Spec.of(H)])
    assert reroll(program) is program


MOVES = [
    lambda a, b, t, xs: mg.tanh(a),
    lambda a, b, t, xs: a + b,
    lambda a, b, t, xs: a * mg.sin(b),
    lambda a, b, t, xs: a @ W,
    lambda a, b, t, xs: a @ (W if t % 2 else U),
    lambda a, b, t, xs: a * 0.3,
    lambda a, b, t, xs: a / (t + 1.1),
    lambda a, b, t, xs: a + xs[t],
    lambda a, b, t, xs: a + xs[-1 - t],
    lambda a, b, t, xs: a + xs[t // 2],
    lambda a, b, t, xs: a + xs[t : t + 1][0],
    lambda a, b, t, xs: a + b[t % 2],
    lambda a, b, t, xs: a + np.float32(t),
    lambda a, b, t, xs: mg.where(a < 0.1 * t, b, 0.1 * t),
    lambda a, b, t, xs: mg.softmax(a, t % 2),
    lambda a, b, t, xs: mg.split(mg.concat([a, b]), 2)[t % 3 == 2],
    lambda a, b, t, xs: mg.stack([*a][::-1]),
    lambda a, b, t, xs: a * mg.random.uniform((2, 3)),
    lambda a, b, t, xs: mg.tanh(a) if t == 3 else a,
]
moves = st.tuples(st.sampled_from(MOVES), st.integers(1, 3), st.integers(1, 7))
loops = st.tuples(st.integers(1, 9), st.lists(moves, min_size=1, max_size=4))


@settings(max_examples=150)
@given(st.lists(loops, min_size=1, max_size=3), st.lists(st.slices(40), max_size=2), st.booleans())
def test_any_program_keeps_its_results(loops, gathered, merge):
    def function(h, xs):
        values = [h * k for k in (1, 0.5)] * 4
        for steps, step in loops:
            for t in range(steps):
                for move, a, b in step:
                    values.append(move(values[-a], values[-b], t, xs))
        joins = zip((mg.stack, mg.concat), gathered)
        return [values[-1], *(join(values[part] or [h], 1) for join, part in joins)]

    rolled(function, merge)
