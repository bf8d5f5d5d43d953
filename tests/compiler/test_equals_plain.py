"""Compiling changes nothing but rounding."""

import numpy as np
import pytest
from generated import ALL_MOVES, GeneratedCell, assert_close, assert_loops_agree, cells
from hypothesis import given

import minigrad as mg
from minigrad.loops.nesting import flatten


@given(cells())
def test_generated_cells(cell):
    cell.check()


@pytest.mark.parametrize("names", [[*ALL_MOVES][i::24] for i in range(24)], ids=", ".join)
def test_each_move_with_batch_equal_to_width(names):
    GeneratedCell(tuple((name, 1, 0) for name in names), width=11, batch=11).check()


def test_draws_are_the_same_compiled_plain_checkpointed_and_on_three_threads(three_threads):
    def draws(checkpoint=False):
        def step(h, _):
            noise = mg.random.uniform(h.shape, float)
            kept, word = mg.random.bernoulli(0.5, 20), mg.random.categorical(h * 0)
            return h + w * noise * kept, (noise, kept, word)

        mg.manual_seed(1)
        w = mg.tensor(np.ones((7, 20)), requires_grad=True)
        last, ys = mg.scan(step, np.ones((7, 20)), steps=9, reverse=True, checkpoint=checkpoint)
        return [y.numpy() for y in (*ys, mg.grad(last.sum(), w), mg.random.uniform())]

    with mg.eager():
        plain = draws()
    for count, checkpoint in (1, False), (3, False), (3, True):
        mg.set_num_threads(count)
        np.testing.assert_equal(draws(checkpoint), plain)  # these sums of 31 bits are exact


def test_a_list_of_tensors_as_an_operand_takes_the_plain_loop():
    def results():
        step = lambda s, x: (s * w + [mg.cos(x), mg.sin(x)], None)  # noqa: E731
        w = mg.tensor(0.5, requires_grad=True)
        last, _ = mg.scan(step, np.ones(2), np.arange(3.0))
        return last.numpy(), mg.grad(last.sum(), w).numpy()

    with pytest.warns(mg.PlainLoopWarning, match="mg.stack"):
        assert_loops_agree(results)


@pytest.mark.parametrize(("dtype", "steps"), [(np.float32, 50), (np.float64, 400)])
def test_gradients_that_vanish_keep_their_digits(dtype, steps):
    """Each step's gradient is compared relative to its own size."""

    def gradients():
        rng = np.random.default_rng(0)
        W, U = (rng.normal(size=(2, 5, 5)) / 8).astype(dtype)
        xs = mg.tensor(rng.normal(size=(steps, 3, 5)), True, dtype)
        step = lambda h, x: (mg.sigmoid(x @ U) * h + mg.tanh(h @ W + x) / 4, None)  # noqa: E731
        return mg.grad(mg.scan(step, np.ones((3, 5), dtype), xs)[0].sum(), xs).numpy()

    with mg.eager():
        plain = gradients()
    sizes = abs(plain).max((1, 2), keepdims=True)
    assert 0 < sizes[0] < 1e-13
    assert_close([gradients() / sizes], [plain / sizes], dtype)


# From a table (3, 3, 3), integers (3, 2) and floats (3, 3), to something that adds to h (3, 3).
LOOKUPS = {
    "columns": lambda E, ids, x: E[0][:, ids[:, 0]].T,
    "shifted": lambda E, ids, x: E[1][ids[:, 1] - 1],
    "apart": lambda E, ids, x: E[ids[:, 0], :, ids[:, 1]],
    "with a fixed index": lambda E, ids, x: E[np.arange(3), ids[:, 0]],
    "bag": lambda E, ids, x: E[2][ids].sum(1),
    "unstacked": lambda E, ids, x: E[tuple(ids.T)],
    "by a float": lambda E, ids, x: E[0][(x[:, 0] ** 2).clip(0, 2).astype(int)],
    "of x": lambda E, ids, x: x[:, [2, 0, 0]],
    "mask": lambda E, ids, x: (1 - ids[:, :1]) * x,
}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_lookups_with_padding_that_is_no_index(lookup):
    def results():
        rng, lengths = np.random.default_rng(0), [3, 1, 2]
        live = (np.arange(3)[:, None] < lengths)[..., None]
        E = mg.tensor(rng.normal(size=(3, 3, 3)), requires_grad=True)
        xs = mg.tensor(np.where(live, rng.normal(size=(3, 3, 3)), np.nan), requires_grad=True)
        ids = np.where(live, rng.integers(0, 3, (3, 3, 2)), 99)

        def step(h, x):
            return mg.tanh(h + LOOKUPS[lookup](E, *x)), h

        last, ys = mg.scan(step, np.ones((3, 3)), (ids, xs), lengths=lengths)
        (last.sum() + ys.sum()).backward()
        return last.numpy(), ys.numpy(), E.grad, xs.grad

    assert_loops_agree(results)


def test_a_spiking_cell_that_counts_in_integers():
    def results():
        xs = mg.tensor(np.random.default_rng(0).uniform(size=(9, 2, 3)), requires_grad=True)

        def step(state, x):
            v, spikes, t = state
            fired = v > 1
            return ((1 - fired) * v + x / (t + 1) + 0.4, spikes + fired, t + 1), fired.sum(-1)

        outputs, _ = flatten(mg.scan(step, (np.zeros((2, 3)), np.zeros((2, 3), int), 0), xs))
        return [y.numpy() for y in [*outputs, mg.grad(outputs[0].sum(), xs)]]

    assert_loops_agree(results)


def test_a_chain_of_ops_longer_than_the_recursion_limit():
    def step(h, x):
        for _ in range(1100):
            h = -h
        return mg.sin(h * x), None

    xs = mg.tensor([0.5, 2.0], requires_grad=True)
    assert_loops_agree(lambda: [mg.grad(mg.scan(step, 1.0, xs)[0], xs).numpy()])
