"""What scan means, and what it refuses. Each test runs compiled and as the plain loop."""

import collections
import contextlib
import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad.models import Cell, GRUCell, Linear, LSTMCell, Recurrent


@pytest.fixture(params=[contextlib.nullcontext, mg.eager], ids=["compiled", "plain"])
def either_loop(request):
    with request.param():
        yield


def running_sum(total, x):
    return total + x, total + x


@pytest.mark.usefixtures("either_loop")
class TestMeaning:
    def test_reverse_keeps_the_order_of_time(self):
        total, ys = mg.scan(running_sum, 0.0, [1.0, 2.0, 4.0], reverse=True)
        assert (total.item(), ys.tolist()) == (7, [7, 6, 4])

    def test_steps_with_no_input_and_no_output(self):
        w = mg.tensor(2.0, requires_grad=True)
        power, nothing = mg.scan(lambda s, _: (s * w, None), 1.0, steps=5)
        assert (power.item(), nothing, mg.grad(power, w).item()) == (32, None, 80)

    def test_no_state(self):
        state, ys = mg.scan(lambda _, x: (None, x * x), None, [[1.0, 2.0], [3.0, 4.0]])
        assert (state, ys.tolist()) == (None, [[1, 4], [9, 16]])

    def test_nothing_in_or_out(self):
        assert mg.scan(lambda *_: (None, None), None, steps=2) == (None, None)

    def test_lengths_with_no_state_and_no_input(self):
        _, ys = mg.scan(lambda *_: (None, np.ones(2)), None, steps=2, lengths=[1, 2])
        assert ys.tolist() == [[1, 1], [0, 1]]

    def test_lengths_of_no_rows(self):
        _, ys = mg.scan(running_sum, np.ones((0, 3)), np.ones((2, 0, 3)), lengths=[])
        assert ys.shape == (2, 0, 3)

    def test_tuples_keep_their_arrangement(self):
        Pair = collections.namedtuple("Pair", "low high")

        def step(state, x):
            a, b = x
            return Pair(mg.minimum(state.low, a), mg.maximum(state.high, b)), (a + b, (a < b,))

        state, (sums, (less,)) = mg.scan(step, Pair(9.0, 0.0), ([3.0, 1.0], [2.0, 5.0]))
        assert (state.low.item(), state.high.item()) == (1, 5)
        assert (sums.tolist(), less.tolist(), less.dtype) == ([5, 6], [False, True], bool)

    def test_a_list_of_states_is_told_to_be_a_tuple(self):
        with pytest.raises(TypeError, match="in a tuple"):
            mg.scan(lambda s, _: (s, None), [mg.tensor(1.0, requires_grad=True)] * 2, steps=1)

    def test_a_state_that_numpy_widens_is_told_why(self):
        with pytest.raises(ValueError, match=r"np\.sqrt"):
            mg.scan(lambda s, _: (s / np.sqrt(2), None), np.float32(1), steps=1)

    def test_no_steps_at_all(self):
        state, ys = mg.scan(running_sum, np.ones((2, 3)), np.ones((0, 2, 3)))
        assert (state.tolist(), ys.shape) == ([[1] * 3] * 2, (0, 2, 3))

    @pytest.mark.parametrize("lengths", [[0, 3], [2, 1], [0, 0]])
    @pytest.mark.parametrize("reverse", [False, True])
    def test_padding_reaches_nothing(self, lengths, reverse):
        live = np.arange(3)[:, None] < lengths
        xs = mg.tensor(np.where(live, np.e, np.nan), requires_grad=True)
        w = mg.tensor(1.0, requires_grad=True)
        state, ys = mg.scan(
            lambda s, x: running_sum(s, w * mg.log(x) if any(lengths) else w * x),
            np.ones(2),
            xs,
            lengths=lengths,
            reverse=reverse,
        )
        state.sum().backward()
        np.testing.assert_allclose(state.numpy(), np.add(lengths, 1))
        np.testing.assert_allclose(xs.grad, live / np.e)
        assert w.grad == pytest.approx(sum(lengths))
        assert not ys.numpy()[~live].any()

    def test_a_nan_does_not_reach_an_empty_row(self):
        first = mg.tensor(np.ones(2), requires_grad=True)
        xs = np.full((3, 2), np.nan)
        state, _ = mg.scan(lambda s, x: (s * x, None), first, xs, lengths=[0, 3])
        assert mg.grad(state[0], first)[0].item() == 1

    def test_an_inner_scan_too_short_to_pass_a_gradient_on(self):
        def step(state, _):
            a, b = state
            return (mg.scan(lambda s, x: (s + x, s), 2 * a, mg.sin(b)[None])[1][0], 3 * b), None

        first = mg.tensor(np.ones(2), requires_grad=True)
        (a, _), _ = mg.scan(step, (first, first), steps=3)
        assert mg.grad(a.sum(), first).tolist() == [8, 8]

    def test_padding_need_not_be_a_valid_token(self):
        table = mg.tensor([[1.0], [2.0]], requires_grad=True)
        tokens = np.array([[1, 0], [-100, 1]])
        state, _ = mg.scan(
            lambda s, x: (s + table[x], None), np.zeros((2, 1)), tokens, lengths=[1, 2]
        )
        state.sum().backward()
        assert (state.tolist(), table.grad.tolist()) == ([[2], [3]], [[1], [2]])

    def test_a_token_out_of_range(self):
        table = mg.tensor(np.ones((4, 2)))
        with pytest.raises(IndexError, match="4"):
            mg.scan(lambda s, x: (s + table[x], None), np.zeros(2), np.array([1, 4]))

    def test_one_input_for_all_rows(self):
        xs = mg.tensor([1.0, 2.0], requires_grad=True)
        state, _ = mg.scan(lambda s, x: (s * x, None), np.ones((3, 2)), xs)
        assert mg.grad(state.sum(), xs).tolist() == [12, 6]

    def test_an_unused_nan_does_not_spoil_the_gradient(self):
        def step(state, x):
            h, _ = state
            return (h + x, mg.sqrt(h * 0)), mg.log(h * 0)

        xs = mg.tensor([1.0, 2.0], requires_grad=True)
        with np.errstate(all="ignore"):
            (h, _), _ = mg.scan(step, (1.0, 0.0), xs)
        assert mg.grad(h, xs).tolist() == [1, 1]

    def test_an_unused_last_state_does_not_spoil_the_gradient(self):
        w = mg.tensor(0.5, requires_grad=True)
        _, ys = mg.scan(lambda h, x: (mg.tanh(w * h + x), w * h), 1.0, [1, 2, np.nan])
        assert mg.grad(ys.sum(), w).item() == pytest.approx(2.9953, abs=1e-4)

    @pytest.mark.parametrize("reverse", [False, True])
    def test_a_finished_row_whose_next_step_would_not_be_finite(self, reverse):
        """Row 1 has two steps, which work in one order only, and from no other state."""
        own = [0.0, -1.5][:: -1 if reverse else 1]
        xs, w = np.transpose([[1.0, 1.0, 1.0], [*own, 0.0]]), mg.tensor(1.0, requires_grad=True)
        step = lambda h, x: (w * mg.log(h + x) + 2 * (x == 0), None)  # noqa: E731
        last, _ = mg.scan(step, np.ones(2), xs, lengths=[3, 2], reverse=reverse)
        assert mg.grad(last[1], w).item() == pytest.approx(np.log(0.5))

    def test_a_vector_state_taken_apart(self):
        def pendulum(k):
            def step(s, _):
                angle, speed = s
                return s + 0.1 * mg.stack([speed, -k * mg.sin(angle)]), s[0]

            return mg.scan(step, np.array([1.0, 0.0]), steps=3)[1]

        k = mg.tensor(2.0, requires_grad=True)
        assert pendulum(k).tolist() == pytest.approx([1, 1, 1 - 0.02 * np.sin(1)])
        assert mg.grad(pendulum(k).sum(), k).item() == pytest.approx(-0.01 * np.sin(1))

    def test_empty_parts(self):
        def step(state, x):
            whole, rest = mg.split(state[0], [2])
            return (whole * 2 + x.sum(), state[1] + rest), rest

        s, nothing = (mg.tensor(np.ones(n), requires_grad=True) for n in (2, 0))
        (last, still), ys = mg.scan(step, (s, nothing), np.ones((3, 0)))
        (last.sum() + still.sum()).backward()
        assert (s.grad.tolist(), nothing.grad.shape, ys.shape) == ([8, 8], (0,), (3, 0))

    def test_a_comparison_is_made_in_the_dtype_of_its_tensor(self):
        step = lambda s, x: (s + mg.where(x == -999.9, 0, x), None)  # noqa: E731
        assert mg.scan(step, 0.0, np.float32([1, -999.9, 2]))[0].item() == 3

    def test_dicts_are_matched_by_key(self):
        step = lambda s, x: ({"b": s["b"] * x["k"], "a": s["a"] + 1}, {"y": s["b"]})  # noqa: E731
        state, ys = mg.scan(step, {"a": 0, "b": 1.0}, {"k": [2.0, 3.0]})
        assert (state["a"].item(), state["b"].item(), ys["y"].tolist()) == (2, 6, [1, 2])

    def test_mixed_dtypes(self):
        w = mg.tensor(np.float32([2, 3]), requires_grad=True)
        step = lambda s, x: (s + x * w, x * w)  # noqa: E731
        state, ys = mg.scan(step, np.zeros(2), np.ones((3, 2), np.float32))
        state.sum().backward()
        assert (state.dtype, ys.dtype, w.grad.dtype) == (np.float64, np.float32, np.float32)
        assert w.grad.tolist() == [3, 3]

    def test_closed_over_values_never_go_stale(self):
        w, offset = mg.tensor([[1.0]]), np.zeros(1)
        for scale in 0.5, 1, 2.0:
            w.assign([[scale]])
            offset[:] = scale
            state, _ = mg.scan(
                lambda s, _, k=scale: (s @ w * k + offset, None), np.ones((1, 1)), steps=1
            )
            assert state.item() == scale * scale + scale

    def test_backward_twice_with_another_scan_between(self):
        w = mg.tensor([0.5, 0.7], requires_grad=True)
        step = lambda s, x: (mg.tanh(s * w + x), s)  # noqa: E731
        state, ys = mg.scan(step, np.ones(2), np.ones((4, 2)))
        before = ys.numpy().copy()
        state.sum().backward()
        once = w.grad.copy()
        mg.grad(mg.scan(step, np.zeros(2), -np.ones((4, 2)))[0].sum(), w)
        state.sum().backward()
        np.testing.assert_array_equal(w.grad, 2 * once)
        np.testing.assert_array_equal(ys.numpy(), before)

    def test_an_update_before_backward(self):
        w = mg.tensor(2.0, requires_grad=True, name="w")
        state, _ = mg.scan(lambda s, _: (s * w, None), 1.0, steps=2)
        w.assign(3.0)
        with pytest.raises(RuntimeError, match=r"'w'.*detach"):
            state.backward()

    def test_the_graph_has_no_cycles(self):
        w = mg.tensor([2.0], requires_grad=True)
        mg.scan(lambda s, _: (s * mg.exp(w), s), np.ones(1), steps=2)
        gc.disable()
        try:
            state, ys = mg.scan(lambda s, _: (s * mg.exp(w), s), np.ones(1), steps=2)
            array = weakref.ref(ys.numpy().base)
            del state, ys
            assert array() is None
        finally:
            gc.enable()

    @pytest.mark.parametrize(
        ("step", "options", "error", "message"),
        [
            (lambda s, x: s + x, {}, TypeError, r"must return \(state, y\), not"),
            (lambda s, x: ((s, s), None), {}, TypeError, r"given the state tensor and returned \("),
            (lambda s, x: (s[:1], None), {}, ValueError, r"the state .*\(2, 3\).*\(1, 3\)"),
            (lambda s, x: (s.astype("f4"), None), {}, ValueError, "float64 .* float32"),
            (running_sum, {"steps": 5}, ValueError, r"\[2\] and steps=5"),
            (running_sum, {"lengths": [3, 1]}, ValueError, "length 3, but there are 2 steps"),
            (running_sum, {"lengths": [-1, 1]}, ValueError, "length -1"),
            (running_sum, {"lengths": [1]}, ValueError, "1 lengths need that many rows"),
            (running_sum, {"lengths": [1.5, 1]}, ValueError, "an integer for each row"),
            (lambda s, x: (s, s.sum()), {"lengths": [1, 1]}, ValueError, "each y needs the 2 rows"),
            (lambda s, x: (s @ x, None), {}, ValueError, r"matmul .* \(2, 3\), \(2, 3\)"),
        ],
    )
    def test_misuse(self, step, options, error, message):
        with pytest.raises(error, match=message):
            mg.scan(step, np.zeros((2, 3)), np.ones((2, 2, 3)), **options)


class MinGRU(Cell):
    def __init__(self, input_size, hidden_size):
        self.mix, self.hidden_size = Linear(input_size, 2 * hidden_size), hidden_size

    def initial_state(self, batch):
        return np.zeros((batch, self.hidden_size), np.float32)

    def step(self, h, x):
        z, candidate = mg.split(self.mix(x), 2, -1)
        h = h + mg.sigmoid(z) * (candidate - h)
        return h, h


class PeekingGRU(GRUCell):
    def step(self, h, x):
        h.numpy()
        return super().step(h, x)


@pytest.mark.usefixtures("either_loop")
@pytest.mark.filterwarnings("ignore::minigrad.PlainLoopWarning")
@pytest.mark.parametrize(("cell", "cause"), [(MinGRU, "none with h"), (PeekingGRU, r"numpy\(\)")])
def test_recurrent_dropout_that_cannot_mean_what_it_does_on_a_gru(cell, cause):
    with pytest.raises(ValueError, match=f"recurrent_dropout.*{cause}"):
        Recurrent(cell, 3, 4, recurrent_dropout=0.2)(np.ones((5, 2, 3), np.float32))


def test_detect_anomaly_names_the_step():
    with mg.detect_anomaly(), np.errstate(all="ignore"), pytest.raises(FloatingPointError) as info:
        mg.scan(lambda s, x: (s + mg.log(x), None), 0.0, [1.0, 1.0, -1.0])
    assert "log produced NaN at step 3" in str(info.value)


def test_checkpoint_takes_a_tenth_of_the_memory_for_the_same_gradients():
    cell = LSTMCell(4, 32)
    xs = mg.tensor(np.random.default_rng(0).normal(size=(100_000, 1, 4)), dtype=np.float32)

    def gradients(xs, checkpoint):
        step = lambda state, x: (cell.step(state, x)[0], None)  # noqa: E731
        (h, _), _ = mg.scan(step, cell.initial_state(1), xs, checkpoint=checkpoint)
        return mg.grad(h.sum(), cell.parameters())

    gradients(xs[:2], False)  # compiling is not what is measured
    peaks, results = [], []
    for checkpoint in True, False:
        tracemalloc.start()
        results.append(gradients(xs, checkpoint))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < peaks[1] / 10
    for a, b in zip(*results):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=1e-6)
