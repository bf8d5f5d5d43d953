"""Steps that sit on the edge of a pass's rule, where generated cells seldom go."""

import numpy as np
import pytest
from generated import GeneratedCell, assert_loops_agree, scored

import minigrad as mg
from minigrad.compiler.llvm import jobs
from minigrad.compiler.statements import Product

N = 4  # the batch and the width alike, so that shapes cannot tell rows from columns


def inner(h, W, **options):
    return mg.scan(lambda s, _: (mg.tanh(s @ W + h), s), h, steps=3, **options)[1]


@mg.no_grad()
def halves(x):
    return mg.split(x, 2, -1)


def nested_gradient(h):
    """Both derivatives are taken at h, and each must tell its own argument from the other's."""
    return mg.grad(
        lambda a: (a * mg.grad(lambda b: (a * b * b).sum(), h, create_graph=True)).sum(), h
    )


leaky = mg.defop("leaky", lambda a, b: 3 * a + 5 * b, lambda g, *_: g * 0.5, lambda g, *_: g * 7.0)


def by_heads(h, W):
    """The heads come after other axes, so that moving them first is not its own inverse."""
    return mg.stack([h, -h, h * h], 1).reshape(N, 3, 2, 2, 1, 1) @ W[:2, None]


# Each makes a y from the state, the input and a square weight.
OUTPUTS = {
    "a mean over another axis than the last": lambda h, x, W: mg.stack([h, x], 1).mean(1),
    "a mean over two axes": lambda h, x, W: mg.stack([h, x], 1).mean((1, 2)),
    "a cumulative sum of two": lambda h, x, W: mg.cumsum(mg.stack([h, x], -1), -1),
    "numbers as truths": lambda h, x, W: mg.relu(x).astype(bool) * h,
    "either, when both hold": lambda h, x, W: ((x > 0) | (h > 0)) * h,
    "a flipped part of a join": lambda h, x, W: mg.concat([mg.flip(mg.tanh(h), -1), x], -1),
    "a transposed part of a join": lambda h, x, W: mg.concat([mg.tanh(h).T, x]),
    "a join read backwards": lambda h, x, W: mg.concat([h * x, h + x], -1)[:, ::-1] * 2,
    "a product of joined rows": lambda h, x, W: mg.concat([h, x]) @ W,
    "a weight that is also a mask": lambda h, x, W: h * W + x @ W,
    "products that the state does not need": lambda h, x, W: mg.tanh(x @ W) @ W,
    "a gradient through a scan": lambda h, x, W: mg.grad(lambda w: inner(h, w).sum(), W),
    "a scan of weights alone": lambda h, x, W: h * inner(W, W, lengths=[3, 0, 2, 1]),
    "a gradient of a gradient at one point": lambda h, x, W: nested_gradient(h),
    "a split under no_grad": lambda h, x, W: mg.concat(halves(h), -1) * x,
    "an op whose rules have numbers of their own": lambda h, x, W: leaky(h, x),
    "slices that overlap": lambda h, x, W: h[:, :3] * h[:, 1:],
    "a slice with a stride": lambda h, x, W: h[:, :3:2] * h[:, 3:],
    "heads on a later axis": lambda h, x, W: by_heads(h, W),
    "a high power of integers": lambda h, x, W: h * (mg.where(x > 0, 1, 2) ** 35 > 8),
    "a Hessian": lambda h, x, W: mg.hessian(lambda z: mg.tanh(z * x).sum(), h[0], True),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_step_equals_the_plain_loop(name):
    def results():
        rng = np.random.default_rng(0)
        shapes = (N, N), (3, N, N), (N, N)
        h, xs, W = leaves = [mg.tensor(rng.normal(size=s), requires_grad=True) for s in shapes]
        output = OUTPUTS[name]
        h, ys = mg.scan(lambda h, x: (mg.tanh(h + x), output(h, x, W)), h, xs)
        (h.sum() + (ys * rng.normal(size=ys.shape)).sum()).backward()
        return [h.numpy(), ys.numpy(), *(leaf.grad for leaf in leaves)]

    assert_loops_agree(results)


# Each makes the next (a, b) from the last, the input and a square weight.
STATES = {
    "a delay line": lambda a, b, x, W: (mg.sin(b), mg.tanh(x @ W)),
    "a state that is set to a weight": lambda a, b, x, W: (mg.tanh(a * b + x), W),
    "rows that are mixed": lambda a, b, x, W: (mg.tanh(a + b @ W - x.mean(0)), a),
}


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [None, [9, 1, 8, 4]])
@pytest.mark.parametrize("name", STATES)
def test_a_loss_on_one_final_state_equals_the_plain_loop(name, lengths, reverse, checkpoint):
    def results():
        rng = np.random.default_rng(0)
        shapes = (N, N), (N, N), (9, N, N), (N, N)
        *state, xs, W = leaves = [mg.tensor(rng.normal(size=s), True) for s in shapes]
        options = {"lengths": lengths, "reverse": reverse, "checkpoint": checkpoint}
        (a, _), _ = mg.scan(lambda s, x: (STATES[name](*s, x, W), None), (*state,), xs, **options)
        scored([a]).backward()
        return [a.numpy(), *(leaf.grad for leaf in leaves)]

    assert_loops_agree(results)


def test_a_transposed_weight_as_the_result_of_a_ragged_batch():
    W, xs = mg.tensor(np.arange(4.0).reshape(2, 2)), np.ones((2, 2, 2))
    _, ys = mg.scan(lambda h, x: (h + x, W.T), xs[0], xs, lengths=[2, 1])
    assert ys.numpy().tolist() == [[[0, 2], [1, 3]], [[0, 2], [0, 0]]]


def test_a_product_that_could_come_before_or_after_the_steps_is_done_once(steps_run):
    W, xs = mg.tensor(np.eye(N), requires_grad=True), np.ones((3, N, N))
    mg.scan(lambda h, x: (h + x, x @ W), xs[0], xs)
    stages = steps_run[0].stages
    assert sum(isinstance(work, Product) for stage in stages for work in stage) == 1


def test_a_matrix_in_each_row_adds_to_its_weights_gradient_over_a_long_run():
    assert_loops_agree(GeneratedCell((("memory", 0, 1),), batch=7, steps=60).results)


@pytest.mark.parametrize("order", "CF")
def test_a_product_too_long_for_one_call(order, monkeypatch, fresh_kernels):
    monkeypatch.setattr(jobs, "BETWEEN_POLLS", 1000)
    rng = np.random.default_rng(0)
    a, b = np.asarray(rng.normal(size=(700, 40)), order=order), rng.normal(size=(40, 30))
    np.testing.assert_allclose((mg.tensor(a) @ b).numpy(), a @ b, atol=1e-12)


@pytest.mark.parametrize("changed", [0, 1])
def test_an_update_to_one_weight_alone_is_seen(changed):
    """Packed weights are kept between calls, and a new array may lie where a freed one did."""
    rng = np.random.default_rng(0)
    W, U = weights = [mg.tensor(rng.normal(size=(200, 200)) / 20) for _ in range(2)]
    h, xs = rng.normal(size=(1, 200)), rng.normal(size=(1, 1, 200))
    for _ in range(20):
        weights[changed].assign(rng.normal(size=(200, 200)) / 20)
        got = mg.scan(lambda h, x: (h @ W + x @ U, None), h, xs)[0].numpy()
        np.testing.assert_allclose(got, h @ W.numpy() + xs[0] @ U.numpy(), atol=1e-12)


def test_jvp_through_a_rule_that_takes_a_gradient_through_a_scan():
    def cube(x):
        return mg.scan(lambda y, _: (y * x, None), x, steps=2)[0]

    def rule(g, y, x):
        return g * mg.grad(lambda x: cube(x).sum(), x, create_graph=True)

    cubed = mg.defop("cubed", lambda x: x**3, rule)
    assert mg.jvp(cubed, np.array([1.0, 2.0]), np.ones(2)).tolist() == [3, 12]


def test_a_matrix_from_the_state_times_a_stack():
    def run():
        rng = np.random.default_rng(0)
        P, Js = (mg.tensor(rng.normal(size=s), True) for s in [(9, 5, 13), (4, 9, 9)])
        last, _ = mg.scan(lambda P, J: (mg.tanh(mg.einsum("ij,jkl->ikl", J, P)), None), P, Js)
        return [x.numpy() for x in (last, *mg.grad((last**2).sum(), [P, Js]))]

    for got, expected in zip(run(), mg.eager()(run)()):
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-12)


def test_rows_that_mix_under_no_grad_see_what_a_finished_row_keeps():
    def step(h, x):
        with mg.no_grad():
            mean = h.mean(0)
        return h + x + mean, None

    def run():
        return mg.scan(step, np.zeros(2), np.ones((3, 2)), lengths=[3, 1])[0].tolist()

    assert run() == mg.eager()(run)() == [6, 1]
