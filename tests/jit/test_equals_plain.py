"""Adding the decorator changes only speed and rounding.

A story takes a decorator, and yields what a user could see. It is told with `mg.jit` and without.
"""

import collections
import dataclasses
import functools
import io
import math
import time
import types
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.loops.arguments import leaves
from minigrad.loops.jit import Jit
from minigrad.models import Dropout, Embedding, Linear, Module

XS = np.random.default_rng(0).normal(size=(7, 3))
STORIES = {}
SCALE = 1.0


def story(falls_back=None, traces=3):
    """Add a story, with the warning that it earns or else the most traces that it may take."""
    return lambda tell: STORIES.setdefault(tell.__name__, (tell, falls_back, traces))


def seen(tell, jit):
    mg.manual_seed(0)
    return [
        np.array(x.numpy() if isinstance(x, mg.Tensor) else x)
        for each in tell(jit)
        for x in leaves(each)
    ]


def weight():
    return mg.tensor([0.5, -1.0, 2.0], requires_grad=True)


def error_of(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return repr(caught.value)


# What stays live


@story(traces=12)
def arguments(jit):
    f = jit(lambda x, more, scale=1: {"y": [x * more["a"][0] * scale], "n": more["n"]})
    for scale in 1, 1.0, 2, 1:
        for x in XS[:3]:
            yield f(x, {"a": (mg.tensor(x),), "n": None}, scale=scale)


@story(traces=4)
def numpy_scalars_and_strided_arrays(jit):
    f = jit(lambda x, i, row: mg.tensor(XS)[i] * x + row)
    for i, x in zip(np.arange(7), XS[:, 0]):
        yield f(x, i, np.asfortranarray(XS)[i, ::-1])


def near_repeat(name, usual, other):
    """A story in which calls have settled on a trace, and then one is only just unlike them."""

    def f(x, more=0):
        y = mg.tensor(2) * mg.stack([*x.values()] if type(x) is dict else [x])
        return y + more, y.requires_grad, repr(more)

    def tell(jit):
        jitted = jit(f)
        return (call(jitted) for call in ([usual] * 4 + [other] * 4) * 2)

    STORIES[f"a call with another {name}"] = tell, None, 4


near_repeat("keyword", lambda f: f(XS), lambda f: f(XS, more=1))
near_repeat("dtype", lambda f: f(XS), lambda f: f(XS.astype(int)))
near_repeat("shape", lambda f: f(XS), lambda f: f(XS.T))
near_repeat("requires_grad", lambda f: f(weight().detach()), lambda f: f(weight()))
near_repeat("order of keys", lambda f: f({0: XS, 1: -XS}), lambda f: f({1: -XS, 0: XS}))
near_repeat("type of number", lambda f: f(XS, 1), lambda f: f(XS, 1.0))
near_repeat("sign of zero", lambda f: f(XS, 0.0), lambda f: f(XS, -0.0))


@story()
def an_array_among_the_results_is_the_callers_own(jit):
    f = jit(lambda x: (x * 2, np.zeros(3)))
    for x in XS:
        _, zeros = f(x)
        zeros += x
        yield zeros


@story(traces=8)
def values_and_requires_grad(jit):
    w, v = weight(), weight()
    f = jit(lambda x: (w * v * x).sum().backward())
    for i, x in enumerate([*XS, *XS]):
        w.assign(x)
        v.requires_grad = not 4 < i < 9
        f(x)
        yield w.grad, v.grad


def scaled(x):
    return x * SCALE


class Scaled(Module):
    def forward(self, x):
        return x * SCALE


def with_a_global(f):
    for value in 1.0, 2.0, 1.0:
        globals()["SCALE"] = value
        yield [f(x) for x in XS[:3]]


@story(traces=4)
def a_global(jit):
    return with_a_global(jit(scaled))


@story(traces=4)
def a_global_of_an_inner_jit(jit):
    inner = jit(scaled)
    return with_a_global(jit(lambda x: inner(x) + 1))


@story(traces=4)
def a_global_of_an_inner_function(jit):
    return with_a_global(jit(lambda x: sum(part * SCALE for part in x)))


@story(traces=4)
def a_global_of_a_module(jit):
    return with_a_global(jit(Scaled()))


@story(traces=4)
def a_global_behind_a_partial_and_decorators(jit):
    def bare(f):
        return lambda *given: f(*given)

    return with_a_global(jit(functools.partial(mg.no_grad()(bare(scaled)))))


@story(traces=8)
def closure_variables(jit):
    w, settings = weight(), {"shift": [0.0]}
    f = jit(lambda x: w * x + settings["shift"][0])
    for i in range(12):
        yield f(XS[0])
        if i == 3:
            w = weight() * 2
        if i == 7:
            settings["shift"][0] = 1.0


@story(traces=10)
def methods_and_attributes(jit):
    class Net(Module):
        def __init__(self):
            self.layers, self.gain = [Linear(3, 3, dtype=float), Dropout(0.5)], 1.0

        @jit
        def forward(self, x):
            return self.layers[1](self.layers[0](x)) * self.gain

    net = Net()
    for change in (
        lambda: None,
        net.eval,
        lambda: net.layers.__setitem__(0, Linear(3, 3, dtype=float)),
        lambda: setattr(net, "gain", 3.0),
        lambda: net.load_state_dict(Net().state_dict()),
        net.train,
    ):
        change()
        yield [net(x) for x in XS[:3]]
    yield Net()(XS[0])


@story(traces=4)
def a_module_gains_a_parameter(jit):
    net = Linear(3, 3, dtype=float)
    penalty = jit(lambda: sum((p * p).sum() for p in net.parameters()))
    yield [penalty() for _ in range(3)]
    net.gain = weight()
    yield [penalty() for _ in range(3)]


@story(traces=8)
def modes(jit):
    w, dropout = weight(), Dropout(0.5)

    @jit
    def f(x):
        dropout.train()
        return dropout(w * x)

    for x in XS:
        with mg.no_grad():
            yield f(x).requires_grad
        dropout.eval()
        yield f(x), f(x).requires_grad, dropout.training, mg.random.uniform()


@story(traces=6)
def a_record_and_a_small_array_that_change(jit):
    record, mask = dataclasses.make_dataclass("Batch", ["x"])(XS[0]), np.ones(3)
    f = jit(lambda batch: mg.tensor(batch.x) * mask)
    for i in range(12):
        yield f(record)
        if i == 3:
            record.x = XS[1]
        if i == 7:
            mask[0] = 0


# Gradients and updates


@story()
def results_carry_gradients(jit):
    w = weight()
    f = jit(lambda x: (mg.tanh(w * x).sum(), x.detach() * 2))
    for row in XS:
        y, cut = f(x := mg.tensor(row, requires_grad=True))
        first = mg.grad(y, x, create_graph=True)
        (first * first).sum().backward()
        yield y, cut.requires_grad, x.grad, w.grad


@story(traces=4)
def an_array_changes_before_backward(jit):
    w, buffer = weight(), np.zeros(3)
    f = jit(lambda x: (w * x).sum())
    for x in XS:
        buffer[:] = x
        y = f(buffer)
        buffer[:] = 0
        y.backward()
        yield w.grad


@story(traces=4)
def gradients_accumulate(jit):
    w = weight()
    f = jit(lambda x: (w * w * x).sum().backward())
    for i, x in enumerate([*XS, *XS]):
        f(x)
        yield w.grad
        w.grad *= 0.5
        if i % 3 == 2:
            w.grad = None


@story(traces=4)
def gradients_are_cleared_last(jit):
    optimizer = mg.optim.SGD([w := weight()], lr=0.1)
    finish = jit(lambda: (optimizer.step(), optimizer.zero_grad()))
    for x in XS:
        (w * x).sum().backward()
        yield finish(), w, w.grad


@story(traces=4)
def one_function_sees_the_update_of_another(jit):
    w = mg.tensor(XS[0])
    update, predict = jit(lambda x: w.assign(w + x)), jit(lambda x: w * x)
    return ((update(x), predict(x)) for x in XS)


@story()
def a_derivative_carries_no_gradient_unless_asked(jit):
    w = weight()
    f = jit(lambda x: (mg.grad((w**3 * x).sum(), w) * w).sum())
    return (mg.grad(f(x), w) for x in XS)


@story()
def two_updates(jit):
    optimizer = mg.optim.Adam([w := weight()], lr=0.1)

    @jit
    def update(x):
        for _ in range(2):
            optimizer.zero_grad()
            (loss := mg.mse_loss(w, x)).backward()
            norm = mg.optim.clip_grad_norm([w], 0.5)
            optimizer.step()
        return loss, norm

    for x in XS:
        optimizer.lr *= 0.9
        yield update(x), w, w.grad, optimizer.state_dict()


@story(traces=5)
def a_state_that_is_detached_inside(jit):
    w, h = weight(), mg.tensor(np.zeros(3))

    @jit
    def update(h, x):
        h = mg.tanh(w * h.detach() + x)
        w.grad = None
        h.sum().backward()
        w.assign(w - 0.1 * w.grad)
        return h

    for x in [*XS, *XS]:
        yield (h := update(h, x)), len(mg.graph.history([h])) < 9


def scaling_in_place(jit, factor):
    w = weight()

    @jit
    def f(x):
        w.grad = None
        (w * x).sum().backward()
        gradients = [w.grad]
        by = factor(x)
        for g in gradients:
            g *= by
        w.grad += gradients[0]

    return ((f(x), w.grad) for x in XS)


@story()
def gradients_change_in_place(jit):
    return scaling_in_place(jit, lambda x: x[0])


@story(r"by float\(\).*test_equals_plain.py, line")
def gradients_change_in_place_after_a_reading(jit):
    return scaling_in_place(jit, lambda x: float(x[0]))


@story()
def a_gradient_under_two_names(jit):
    w = weight()

    @jit
    def f(x):
        w.grad = None
        (w * x).sum().backward()
        g = w.grad
        w.grad *= 0.5
        w.grad += 1
        w.assign(w - g)
        g *= 3

    return ((f(x), w.numpy(), w.grad) for x in XS)


@story()
def a_jacobian_and_a_hessian(jit):
    w = weight()

    def last(w, xs):
        return mg.scan(lambda h, x: (mg.tanh(h * w + x), None), xs[0], xs, lengths=[2, 1])[0]

    @jit
    def f(xs):
        return mg.jacobian(mg.sin, w), mg.hessian(lambda w: last(w, xs).sum(), w)

    return (f(np.outer(XS[:4, 0], x).reshape(2, 2, 3)) for x in XS)


@story()
def a_burn_in_without_gradients(jit):
    w = weight()

    @jit
    def f(xs):
        h = xs[0]
        with mg.no_grad():
            for x in xs:
                h = mg.tanh(h * w + x)
        for x in xs:
            h = mg.tanh(h * w + x)
        return h.sum()

    return (mg.grad(f(XS * scale), w) for scale in (1, 2, 3))


@story("has a hook")
def hooks(jit):
    w = weight()
    f = jit(lambda x: (w * x).sum().backward())
    for i, x in enumerate([*XS, *XS]):
        if i == 5:
            handle = w.register_hook(lambda g: g * 10)
        if i == 9:
            handle.remove()
        yield f(x), w.grad


@story("computed outside it")
def a_gradient_goes_on_outside(jit):
    w = weight()
    f = jit(lambda x: (x * x).sum().backward())
    return ((f(w if i < 4 else w * x), w.grad) for i, x in enumerate(XS))


@story(traces=14)
def aliased_arguments(jit):
    a, b = weight(), weight()
    f = jit(lambda x, y: (x * y * y * a).sum().backward())
    for pair in (a, a), (a, b), (b, b), (b, a), (a, a):
        yield [(f(*pair), a.grad * 1, b.grad is None or b.grad * 1) for _ in range(3)]


@story(traces=6)
def an_argument_that_it_also_finds_itself(jit):
    holder = types.SimpleNamespace(origin=mg.tensor(XS[0]))
    f = jit(lambda x: x - holder.origin)
    return map(f, [holder.origin] * 4 + [*map(mg.tensor, XS), holder.origin])


# Errors


@story(traces=6)
def a_bad_index_or_target(jit):
    table = Embedding(4, 3, dtype=float)
    optimizer = mg.optim.SGD(table.parameters(), lr=0.1)

    @jit
    def update(token, target):
        optimizer.zero_grad()
        mg.cross_entropy(Dropout(0.5)(table(token)), target).backward()
        optimizer.step()

    for i in range(4):
        yield error_of(update, np.array([4]), np.array([0])), table.weight, table.weight.grad
        yield error_of(update, np.array([1]), np.array([3])), table.weight
        yield update(np.array([i]), np.array([1])), table.weight


@story(traces=4)
def a_draw_before_a_bad_index(jit):
    w = weight()
    f = jit(lambda i: mg.random.uniform() * w[i])
    return ((f(np.array(1)), error_of(f, np.array(3))) for _ in XS)


@story(traces=4)
def backward_after_an_update(jit):
    w = weight()

    @jit
    def f(x):
        loss = (w * w * x).sum()
        w.assign(w * 2)
        loss.backward()

    return ((error_of(f, x), w, w.grad) for x in XS[:3])


@story(traces=7)
def effects_before_an_exception(jit):
    w, calls = weight(), []

    @jit
    def f(x):
        calls.append(None)
        (w * x * mg.random.uniform()).sum().backward()
        w.assign(w * 2)
        raise TypeError("no")

    return ((error_of(f, x), w, w.grad, len(calls)) for x in XS)


@story(traces=4)
def an_error_that_it_catches(jit):
    w = weight()

    @jit
    def f(i):
        try:
            return w[i]
        except IndexError:
            return -1

    return (f(np.array(i)) for i in (0, 1, 2, 3, 0, [5], 7))


# What falls back


@story(r"the function f .* an `if`.*test_equals_plain.py, line")
def reads_a_value(jit):
    w = weight()

    @jit
    def f(x):
        (y := (w * x).sum()).backward()
        return y if y > 0 else -y

    return ((f(x), w.grad) for x in XS)


@story("random numbers that are not mg.random's")
def draws_from_numpy(jit):
    rng = np.random.default_rng(0)
    f = jit(lambda x: x * 2 if rng.random() < 0.1 else x + 1)
    return map(f, [*XS] * 3)


@story("changes from one run to the next")
def reads_the_clock(jit):
    f = jit(lambda x: x + time.perf_counter_ns())
    yield len({int(f(np.array(0))) for _ in range(5)})


@story("computed from updated weights")
def returns_a_loss_after_the_update(jit):
    w = weight()
    f = jit(lambda x: (w.assign(w + x), (w * w).sum())[1])
    return (mg.grad(f(x), w) for x in XS)


@story(r"manual_seed\(\)")
def seeds_itself(jit):
    f = jit(lambda x: (mg.manual_seed(1), x + mg.random.normal(3)))
    return map(f, XS)


@story("it changes calls")
def counts_its_calls(jit):
    calls = 0

    @jit
    def f(x):
        nonlocal calls
        calls += 1
        return x * (calls > 4)

    return ((f(x), calls) for x in XS)


@story("it prints")
def prints_on_some_steps(jit):
    out = io.StringIO()
    f = jit(lambda x, step: (step or print("a new epoch", file=out), x + 1)[1])
    return ((f(XS[0], i % 3), out.getvalue()) for i in range(1, 14))


@story("a tensor escapes")
def keeps_its_state(jit):
    class Running(Module):
        h = previous = 0.0

        @jit
        def forward(self, x):
            self.h, self.previous = self.h / 2 + x - self.previous, x
            return self.h

    return map(Running(), XS)


@story("a list or a dict that it is given")
def fills_its_arguments(jit):
    log, state = [], {"h": np.zeros(3), "kept": (kept := [XS[0]])}

    @jit
    def f(x, state, log):
        state["h"] = state["h"] + x
        log.append(1)

    return ((f(x, state, log), state, log, state["kept"] is kept) for x in XS)


@story("writes into an array")
def writes_into_its_argument(jit):
    @jit
    def f(x):
        x -= x.mean()
        x[0] = 5
        return x * 2

    return ((f(x), x) for x in XS.copy())


@story("reads the value")
def uses_arrays_as_arrays(jit):
    @jit
    def f(x, rows):
        y, size = x * 2, x.nbytes
        y[y < 0] = 0
        return y.copy(), y.round(1), XS[rows], np.sort(x), math.exp(x[0]), size

    return (f(x, np.array([i, 0])) for i, x in enumerate(XS))


@story("assigns to a tensor that is new")
def sums_in_a_tensor_of_its_own(jit):
    @jit
    def f(x):
        total = mg.tensor(np.zeros(3))
        total.assign(total + x)
        return total

    return map(f, [np.zeros(3)] * 3 + [*XS])


@story("detect_anomaly")
def looks_for_anomalies(jit):
    f = jit(mg.detect_anomaly()(lambda x: mg.log(mg.tensor(x))))
    yield [f(abs(x)) for x in XS], error_of(f, XS[0])


@story("given a deque")
def is_given_another_container(jit):
    window = collections.deque([0.0], 2)
    f = jit(lambda x, window: x * window[0])
    return ((f(x, window), i > 3 and window.append(x[0])) for i, x in enumerate(XS))


@story("returns a generator")
def returns_a_generator(jit):
    f = jit(lambda: (i for i in range(3)))
    return ([*f()] for _ in XS)


@story("returns a Result")
def returns_an_object(jit):
    Result = dataclasses.make_dataclass("Result", ["y"])
    f = jit(lambda x: Result(mg.tanh(x)))
    return (f(x).y for x in XS)


@story(r"new on every call.*np.array\(number\)")
def a_float_that_always_changes(jit):
    f = jit(lambda x, scale: x * scale)
    return (f(XS[0], i / 7) for i in range(40))


@pytest.mark.parametrize("name", STORIES)
def test_story(name, monkeypatch):
    tell, falls_back, most = STORIES[name]
    with mg.eager():
        expected = seen(tell, lambda f: f)
    traces, trace = [], Jit._trace
    monkeypatch.setattr(Jit, "_trace", lambda *a: traces.append(not a[0].trusted) or trace(*a))
    if falls_back:
        with warnings.catch_warnings(action="always"), pytest.warns(match=falls_back) as heard:
            found = seen(tell, mg.jit)
        assert {each.filename for each in heard} == {__file__}
    else:
        found = seen(tell, mg.jit)
        assert 0 < sum(traces) <= most
    assert len(found) == len(expected)
    for a, b in zip(found, expected):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype.kind == "f":
            assert_allclose(a, b, rtol=1e-9, atol=1e-14)
        else:
            assert np.array_equal(a, b)
