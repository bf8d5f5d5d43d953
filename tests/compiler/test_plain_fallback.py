"""A step that cannot be compiled says why, and behaves exactly as under `mg.eager()`."""

import gc
import io
import itertools
import os
import queue
import random
import subprocess
import sys
import time
import types
from random import gauss

import numpy as np
import pytest
from generated import assert_loops_agree

import minigrad as mg
from minigrad.models import Dropout

calls = 0


def reads_a_value(log):
    return lambda h: h * 2 if h.sum() > 1 else h


def reads_an_array(log):
    return lambda h: h * float(h.numpy().max())


def lets_a_tensor_escape(log):
    return lambda h: log.append(h * 2) or h


def lets_its_state_escape(log):
    return lambda h: log.append(h) or h


def appends_a_number(log):
    return lambda h: log.append(1) or h * len(log)


def counts_in_a_closure(log):
    count = 0

    def part(h):
        nonlocal count
        count += 1
        return h / count

    return part


def counts_late(log):
    """Its first recordings all match."""
    count = {"steps": 0}

    def part(h):
        count["steps"] += 1
        return h if count["steps"] < 4 else -h

    return part


def counts_in_a_global(log):
    global calls
    calls = 0

    def part(h):
        global calls
        calls += 1
        return h / calls

    return part


def counts_in_an_array(log):
    count = np.zeros(1)
    return lambda h: h / np.add(count, 1, out=count)


def counts_in_an_attribute(log):
    class Counter:
        n = 0

        def tick(self):
            self.n += 1
            return self.n

    holder = types.SimpleNamespace(counter=Counter())
    return lambda h: h / holder.counter.tick()


def counts_in_a_class(log):
    class Counter:
        n = 0

        def __call__(self, h):
            Counter.n += 1
            return h / Counter.n

    return Counter()


def takes_from_an_iterator(log):
    numbers = itertools.count(1)
    return lambda h: h / next(numbers)


def draws_from_numpy(log):
    np.random.seed(0)
    np.random.randn()  # leaves a second number waiting, which the next call just picks up
    return lambda h: h + np.random.randn()


def draws_from_a_generator(log):
    rng = np.random.default_rng(0)
    return lambda h: h + rng.normal(size=h.shape)


def draws_from_python(log):
    random.seed(0)
    return lambda h: h + random.random()


def draws_by_another_name(log):
    random.seed(0)
    return lambda h: h + gauss(0, 1)


def counts_by_string(log):
    class Counter:
        def __call__(self, h):
            vars(self)["n"] += 1
            return h / vars(self)["n"]

    counter = Counter()
    counter.n = 0
    return counter


def fills_a_queue(log):
    jobs = queue.Queue()
    return lambda h: jobs.put(1) or h / jobs.qsize()


def writes_a_file(log):
    file = io.StringIO()
    return lambda h: h / (file.write("x") + file.tell())


def sets_a_hook(log):
    def part(h):
        h.register_hook(lambda g: g.clip(-0.1, 0.1))
        return h

    return part


def uses_an_op_of_its_own(log):
    return mg.defop("sinh", np.sinh, lambda g, y, x: g * mg.sqrt(1 + y * y))


CAUSES = {
    "reads the value": [reads_a_value, reads_an_array],
    "escapes": [lets_a_tensor_escape, lets_its_state_escape],
    "changes log": [appends_a_number],
    "changes count": [counts_in_a_closure, counts_late, counts_in_an_array],
    "changes calls": [counts_in_a_global],
    "changes n,": [counts_in_a_class, counts_in_an_attribute],
    "changes numbers": [takes_from_an_iterator],
    "random": [draws_from_numpy, draws_from_a_generator, draws_from_python, draws_by_another_name],
    "changes n, which": [counts_by_string],
    "changes jobs": [fills_a_queue],
    "uses a file": [writes_a_file],
    "hook": [sets_a_hook],
    "sinh cannot be traced": [uses_an_op_of_its_own],
}


def results_with(make, options):
    log, w = [], mg.tensor([0.3, -0.5, 0.8], requires_grad=True)
    part = make(log)

    def step(h, x):
        h = mg.tanh(part(h * w + x)) + h
        return h, h

    mg.manual_seed(0)
    _, ys = mg.scan(step, np.ones((2, 3)), np.linspace(0, 1, 30).reshape(5, 2, 3), **options)
    (ys.sum() + sum(mg.sum(mg.sin(item)) for item in log)).backward()
    return ys.numpy(), w.grad, np.array(len(log))


either_way = pytest.mark.parametrize("options", [{}, {"reverse": True, "lengths": [5, 2]}])


@either_way
@pytest.mark.parametrize(
    ("cause", "make"), [(cause, make) for cause, makers in CAUSES.items() for make in makers]
)
def test_each_side_effect_happens_once_a_step(cause, make, options):
    with pytest.warns(mg.PlainLoopWarning, match=cause) as warned:
        by_default = results_with(make, options)
    assert warned[0].filename == __file__
    with mg.eager():
        np.testing.assert_equal(by_default, results_with(make, options))


NO_OBSTACLES = {
    "dropout": Dropout(0.5),
    "an index array": lambda h: h[:, [2, 0, 1]],
    "a scan": lambda h: mg.scan(lambda s, _: (mg.sin(s), None), h, steps=2)[0],
    "half precision": lambda h: h.astype(np.float16).astype(float),
}


@either_way
@pytest.mark.parametrize("name", NO_OBSTACLES)
def test_what_is_no_obstacle(name, options):
    assert_loops_agree(lambda: results_with(lambda _: NO_OBSTACLES[name], options))


def test_a_step_that_reads_the_clock_sees_it_move():
    with pytest.warns(mg.PlainLoopWarning, match="changes from one run to the next"):
        _, ys = mg.scan(lambda s, _: (s, s + time.perf_counter_ns()), 0, steps=3)
    assert len(set(ys.tolist())) == 3


def test_an_unseeded_generator_gives_new_noise_at_each_step():
    with pytest.warns(mg.PlainLoopWarning, match="random"):
        _, ys = mg.scan(lambda s, _: (s, s + np.random.default_rng().normal()), 0.0, steps=3)
    assert len(set(ys.tolist())) == 3


def test_random_numbers_that_only_made_the_weights_are_no_obstacle():
    class Scaler:
        def __init__(self):
            self.rng = np.random.default_rng(0)
            self.w = mg.tensor(self.rng.uniform(1, 2))

        def step(self, s, _):
            return s * self.w, None

    scaler = Scaler()
    assert mg.scan(scaler.step, 1.0, steps=2)[0].item() == scaler.w.item() ** 2


def test_a_step_that_prints_does_so_at_each_step(capsys):
    with pytest.warns(mg.PlainLoopWarning, match="prints"):
        mg.scan(lambda s, _: (s, print("step")), 0.0, steps=3)
    assert capsys.readouterr().out == "step\n" * 3
    assert sys.getprofile() is None


def test_the_garbage_collector_is_no_part_of_the_step():
    def callback(phase, info):
        time.time()

    def step(s, _):
        litter = [[] for _ in range(5000)]
        return s + len(litter) * len(os.sep), None

    gc.callbacks.append(callback)
    try:
        assert mg.scan(step, 0.0, steps=2)[0].item() == 10_000
    finally:
        gc.callbacks.remove(callback)
    assert gc.isenabled()


def test_a_recursive_inner_function_lets_nothing_escape():
    def step(s, _):
        def power(n):
            return s * power(n - 1) if n else 1

        return power(2), None

    assert mg.scan(step, 2.0, steps=2)[0].item() == 16


@pytest.mark.parametrize(
    ("step", "start", "expected"),
    [
        (lambda n: n + 1, 2**60, 2**60 + 40),
        (lambda n: n + 2**48, 1, 1 + 40 * 2**48),
        (lambda n: n * 2 + 1, 2**20, 2**60 + 2**40 - 1),
        (lambda n: n + 1, np.int8(100), -116),
    ],
)
def test_integers_that_may_grow_large_stay_exact(step, start, expected):
    assert mg.scan(lambda n, _: (step(n), None), start, steps=40)[0].item() == expected


def test_large_integers_among_the_xs_stay_exact():
    last, _ = mg.scan(lambda _, x: (x, None), 0, np.array([1, 2**60 + 1]))
    assert last.item() == 2**60 + 1


NO_COMPILER = {
    "llvmlite is not installed": 'sys.modules["llvmlite"] = None',
    "llvmlite is 0.44.0": 'import llvmlite; llvmlite.__version__ = "0.44.0"',
    "does not let llvmlite run code": (
        "import llvmlite.binding as llvm; llvm.check_jit_execution = lambda: os.close(-1)"
    ),
}


@pytest.mark.parametrize("cause", NO_COMPILER)
def test_without_a_compiler_everything_takes_the_plain_loop(cause):
    program = f"""
import os, sys; {NO_COMPILER[cause]}
import numpy as np, minigrad as mg
from minigrad.models import LSTM
mg.compiler.llvm.target.Loaded = mg.compiler.llvm.target._load_for_good = None
lstm = LSTM(3, 128)
y, _ = lstm(np.ones((4, 64, 3)))
mg.cross_entropy(y, np.zeros((4, 64), int)).backward()
mg.optim.Adam(lstm.parameters()).step()
print(mg.jit(lambda x: lstm(x)[0])(np.ones((4, 64, 3))).shape)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "(4, 64, 128)\n", done.stderr
    assert cause in done.stderr
    assert done.stderr.count("Warning:") == 1
