"""jit among threads, interrupts, the collector, and the tools that read a graph."""

import contextlib
import gc
import itertools
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import compiler, viz
from minigrad.loops.scan import can_compile
from minigrad.models import RNN
from minigrad.modes import mode
from minigrad.tensors import Watched

X = np.random.default_rng(0).normal(size=(3, 2, 2))


def make():
    layer = RNN(2, 3, dtype=float)
    return layer, mg.optim.SGD(layer.parameters(), lr=0.1)


def loss_of(layer, x):
    return (layer(x)[0] ** 2).mean()


def update(layer, optimizer, x):
    optimizer.zero_grad()
    loss_of(layer, x).backward()
    mg.optim.clip_grad_norm(optimizer.parameters, 1.0)
    optimizer.step()


def test_timelines_and_figures_see_through_it():
    layer, jitted = make()[0], mg.jit(loss_of)
    with mg.eager():
        (expected,) = mg.timelines(plain := loss_of(layer, X))
    for _ in range(3):
        (line,) = mg.timelines(loss := jitted(layer, X))
        assert_allclose(line.values["S"], expected.values["S"])
        assert_allclose(line.gradients["S"], expected.gradients["S"])
    assert viz.equations(loss).latex == viz.equations(plain).latex
    assert viz.draw(loss).source == viz.draw(plain).source


def test_threads_share_a_function():
    def train(function, pair):
        for steps in 3, 3, 3, 2, 3:
            function(*pair, X[:steps])
        return pair[0].cells[0].W_s.numpy()

    found, jitted = [], mg.jit(update)
    for function in jitted, mg.eager()(update):
        mg.manual_seed(0)
        with ThreadPoolExecutor(4) as pool:
            found.append([*pool.map(train, [function] * 4, [make() for _ in range(4)])])
    assert_allclose(*found)
    assert "__getattribute__" not in vars(Watched)


@pytest.mark.parametrize("decorator", [mg.jit, lambda f: f])
def test_a_dropped_model_is_freed(decorator):
    function, (layer, optimizer) = decorator(update), make()
    layer.optimizer, optimizer.layer = optimizer, layer
    for _ in range(4):
        function(layer, optimizer, x := mg.tensor(X))
    references = [*map(weakref.ref, [layer, optimizer, x, *layer.parameters()])]
    del layer, optimizer, x
    gc.collect()
    gc.collect()
    assert [each() for each in references] == [None] * len(references)


def test_memory_is_flat_in_training_and_in_streaming():
    (layer, optimizer), jitted = make(), mg.jit(update)
    stream, state = mg.jit(mg.no_grad()(layer)), None

    def run(calls):
        nonlocal state
        for i in range(calls):
            jitted(layer, optimizer, X[: 2 + i % 2])
            _, state = stream(X[:1], state)
        gc.collect()  # which also empties Python's lists of free tuples
        return tracemalloc.get_traced_memory()[0]

    run(10)
    tracemalloc.start()
    try:
        early, late = run(100), run(500)
    finally:
        tracemalloc.stop()
    assert late - early < 10_000


def interrupted(function, at):
    """Whether Ctrl-C came, as it would at the start of the function's `at`th call of another."""
    count = 0

    def watch(frame, event, _):
        nonlocal count
        if "minigrad" in frame.f_code.co_filename and (count := count + 1) == at:
            raise KeyboardInterrupt

    try:
        sys.settrace(watch)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_during_tracing_changes_nothing(monkeypatch):
    class Traced(BaseException):
        pass

    def stop(*_):
        raise Traced

    (layer, optimizer), rng = make(), np.random.default_rng(0)
    before, stops = layer.state_dict(), 0
    with monkeypatch.context() as patch:
        patch.setattr("minigrad.loops.replay.Replay.run", stop)
        for at in rng.integers(1, 6000, 25):
            jitted = mg.jit(update)
            with contextlib.suppress(Traced):
                stops += interrupted(lambda f=jitted: f(layer, optimizer, X), at)
            assert_equal(layer.state_dict(), before)
            assert all(p.grad is None for p in layer.parameters())
            assert mode.trace is None and mode.grad and gc.isenabled()
            assert "__getattribute__" not in vars(Watched)
    jitted(layer, optimizer, X)
    assert stops > 15 and optimizer.counts.tolist() == [1, 1, 1]


def test_without_a_compiler_it_warns_once(monkeypatch, request):
    monkeypatch.setattr(compiler, "obstacle", lambda: "llvmlite is missing")
    can_compile.cache_clear()
    request.addfinalizer(can_compile.cache_clear)
    double = mg.jit(lambda x: x * 2)
    with pytest.warns(mg.PlainLoopWarning, match="llvmlite is missing") as heard:
        assert [double(mg.tensor(i)).item() for i in range(3)] == [0, 2, 4]
    assert len(heard) == 1


def test_what_only_an_array_can_do_is_explained():
    with pytest.raises(AttributeError, match=r"np.array\(x\) gives an array"):
        mg.jit(lambda x: (x * float(x.max())).round())(X)


def test_a_gradient_may_be_clipped_in_place():
    w = mg.tensor([1.0, -4.0], requires_grad=True)

    @mg.jit
    def update(x):
        w.grad = None
        (w * w * x).sum().backward()
        np.clip(w.grad, -5, 5, out=w.grad)
        np.negative(w.grad, out=w.grad)

    for scale in 1.0, 2.0, 3.0, 0.5:
        update(np.array(scale))
        assert w.grad.tolist() == [-min(2 * scale, 5), min(8 * scale, 5)]


def test_a_weight_that_a_derivative_does_not_depend_on_gets_no_gradient():
    w, shift, unused = (mg.tensor([1.0, 2.0], requires_grad=True) for _ in range(3))

    @mg.jit
    def penalize(x):
        w.grad = None
        slope, zero = mg.grad((w**3 * x + shift).sum(), [w, unused], create_graph=True)
        (slope + zero).sum().backward()

    for _ in range(4):
        penalize(np.ones(2))
        assert (w.grad.tolist(), shift.grad, unused.grad) == ([6, 12], None, None)


def test_a_name_for_a_gradient_outlives_a_fallback():
    w = mg.tensor([1.0, 2.0], requires_grad=True)

    @mg.jit
    def halve():
        (w * w).sum().backward()
        g = w.grad
        if g.sum() > 1:
            w.grad *= 0.5
        return g.tolist()

    with pytest.warns(mg.PlainLoopWarning):
        assert halve() == [1, 2]


def test_a_result_has_the_gradient_from_another_result():
    layer = make()[0]

    def forward(x):
        ys, state = layer(x)
        gate = mg.tanh(ys) * mg.random.uniform(ys.shape, float)
        return (gate * ys).sum() + state.sum(), ys, gate, ys, ys.argmax(-1)

    def gradients(function):
        mg.manual_seed(0)
        layer.zero_grad()
        loss, ys, gate, again, _ = function(X)
        found = mg.grad(loss, [ys, gate, again], create_graph=True)
        gate.register_hook(lambda g: 3 * g)
        (loss + (found[0] ** 2).sum()).backward()
        return [*(g.numpy() for g in found), *(p.grad for p in layer.parameters())]

    jitted = mg.jit(forward)
    for _ in range(4):
        for got, expected in zip(gradients(jitted), gradients(forward), strict=True):
            assert_allclose(got, expected, rtol=1e-10)
    (line,) = mg.timelines(jitted(X)[0])
    assert len(line.values["S"]) == len(X)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_result_may_lie_on_the_way_of_a_derivative(create_graph):
    def penalized(w, x):
        loss = (w * x) ** 2
        return loss + w * mg.grad(loss, x, create_graph=create_graph) ** 2, loss

    def gradients(function):
        w, x = mg.tensor(2.0, True), mg.tensor(3.0, True)
        total, loss = function(w, x)
        return [g.item() for g in mg.grad(total, [w, x, loss])]

    assert_allclose(gradients(mg.jit(penalized)), gradients(penalized))


def test_each_state_in_a_long_list_has_its_gradient():
    w = mg.tensor(0.5, True)

    @mg.jit
    def halved(xs):
        return [*itertools.accumulate(xs, lambda h, x: w * h + x, initial=w * 1)]

    with pytest.warns(mg.PlainLoopWarning, match="mg.stack them"):
        states = halved(np.ones(20))
    assert [g.item() for g in mg.grad(states[-1], states)] == [0.5**n for n in range(21)][::-1]


def test_a_loop_whose_results_nothing_reads():
    @mg.jit
    def first(xs):
        return [mg.tanh(x) * 2 for x in xs] and xs[0]

    assert first(mg.tensor(np.ones(40))).item() == 1


def test_a_tensor_that_is_returned_twice_or_as_it_came_is_one_tensor():
    x = mg.tensor([0.5, 1.0], True)
    given, h, again = mg.jit(lambda x: (x, *[mg.tanh(x)] * 2))(x)
    assert given is x and again is h
    slope = mg.grad(h.sum(), x, create_graph=True)
    assert_allclose(mg.grad(slope.sum(), h).numpy(), -2 * h.numpy())


def test_an_early_result_outlives_an_update_of_a_later_ones_weight():
    x, critic = mg.tensor([0.5, 1.0], True), mg.tensor([1.0, 1.0], True)
    fake, _ = mg.jit(lambda x: (h := mg.tanh(x), h @ critic))(x)
    critic.assign(np.zeros(2))
    fake.sum().backward()
    assert_allclose(x.grad, 1 - fake.numpy() ** 2)


def test_a_model_that_has_generated_is_freed():
    model = mg.models.LanguageModel(hidden_size=4, window=4).fit("ab" * 50, steps=2, progress=False)
    assert len(model.generate("a", 5, top_k=np.int64(2))) == 5
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    gc.collect()  # the first drops the trace, which held the weight
    assert weight() is None
