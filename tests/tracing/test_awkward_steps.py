"""Whatever a step hides, `scan` gives the plain loop's results and has its side effects.

Each case returns a function for the step to call, and may return a second that shows its effects.
"""

import array
import collections
import contextvars
import ctypes
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import io
import itertools
import logging
import os
import random
import sqlite3
import sys
import tempfile
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from minigrad.loops import audit
from minigrad.models import Module

CASES = {}
TICKS, LOGGING = [], False


def case(make):
    CASES[make.__name__] = make


# Draws


@case
def scipy_distribution(world):
    noise = pytest.importorskip("scipy.stats").norm()
    noise.random_state = np.random.default_rng(0)
    return lambda: float(noise.rvs())


@case
def scipy_on_the_global_generator(world):
    stats = pytest.importorskip("scipy.stats")
    np.random.seed(0)
    return lambda: float(stats.uniform.rvs() < 1e-9), np.random.rand


@case
def torch_draws(world):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return lambda: torch.normal(0.0, 1.0, (1,)).item()


@case
def torch_coin_that_never_falls(world):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return lambda: float(torch.rand(1) < 1e-9), lambda: torch.rand(1).item()


@case
def cached_generator(world):
    rng = functools.cache(lambda: np.random.default_rng(0))
    return lambda: rng().normal()


@case
def cached_coin_that_never_falls(world):
    rng = functools.cache(lambda: np.random.default_rng(0))
    return lambda: float(rng().random() < 1e-9), lambda: rng().random()


@case
def numpy_coin_that_never_falls(world):
    np.random.seed(0)
    return lambda: float(np.random.rand() < 1e-9), np.random.rand


@case
def python_coin_that_never_falls(world):
    random.seed(0)
    return lambda: float(random.random() < 1e-9), random.random


@case
def coin_of_a_module_imported_in_the_step(world):
    def coin():
        import random as source

        return float(source.random() < 1e-9)

    random.seed(0)
    return coin, random.random


@case
def coin_that_seldom_falls(world):
    flip = functools.partial(random.Random(3).choices, [0.0, 1.0], [30, 1])
    return lambda: flip()[0]


@case
def coin_of_a_bound_method(world):
    flip = np.random.default_rng(0).random
    return lambda: float(flip() < 1e-9), flip


@case
def draws_made_in_advance(world):
    noise = iter(np.random.default_rng(0).normal(size=9999) > 9)
    return lambda: float(next(noise)), lambda: len([*noise])


@case
def a_seed_in_the_step(world):
    return (
        lambda: mg.manual_seed(0) or mg.random.normal((), float),
        lambda: mg.random.normal().item(),
    )


# Counters, which leave no mark until after the audit has ended


def late(count):
    return float(count > 35)


@case
def a_date(world):
    now = datetime.datetime(2000, 1, 30, 12)

    def tick():
        nonlocal now
        now += datetime.timedelta(hours=1)
        return float(now.month)

    return tick, lambda: now


@case
def the_middle_of_a_list(world):
    counts = [0] * 100

    def tick():
        counts[50] += 1
        return late(counts[50])

    return tick


@case
def the_middle_of_a_large_array(world):
    counts = np.zeros(1_000_000)
    return lambda: np.add.at(counts, 500_000, 1) or late(counts[500_000])


def counter(name, make, advance):
    """A case in which `advance` counts in an object, and returns the count."""

    def counting(world):
        thing = make()
        return lambda: late(advance(thing)), lambda: advance(thing)

    CASES[name] = counting


def bumped(thing, name="n"):
    setattr(thing, name, getattr(thing, name, 0) + 1)
    return getattr(thing, name)


def bumped_item(thing, key=0):
    thing[key] += 1
    return int(thing[key])


def ticking():
    n = 0
    while True:
        yield (n := n + 1)


class Counting(Module):
    n = 0


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table log (n)")
    return connection


def lines():
    file = tempfile.TemporaryFile("w+")  # noqa: SIM115
    file.writelines(f"{n}\n" for n in range(99))
    file.seek(0)
    return file


counter("slots", dataclasses.make_dataclass("Slots", [("n", int, 0)], slots=True), bumped)
counter("a module's attribute", Counting, bumped)
counter("a function's attribute", lambda: lambda: None, bumped)
counter("a thread's own", threading.local, bumped)
counter("a Python module", lambda: types.ModuleType("counting"), lambda m: bumped(m, "n"))
counter("an exception", Exception, bumped)
counter("a Counter", collections.Counter, bumped_item)
counter("a typed array", lambda: array.array("q", [0]), bumped_item)
counter("a memory view", lambda: memoryview(bytearray(8)).cast("q"), bumped_item)
counter("an array of objects", lambda: np.array([0, None]), bumped_item)
counter("a Decimal", lambda: [decimal.Decimal(0)], bumped_item)
counter("a Fraction", lambda: [fractions.Fraction(0)], bumped_item)
counter("a NumPy scalar", lambda: [np.int32(0)], bumped_item)
counter("a Series", lambda: pytest.importorskip("pandas").Series([0]), bumped_item)
counter("a torch tensor", lambda: pytest.importorskip("torch").zeros(1), bumped_item)
counter("a C integer", ctypes.c_int, lambda n: bumped(n, "value"))
counter("a generator", ticking, next)
counter("a range's iterator", lambda: iter(range(10**6)), next)
counter("an enumeration", lambda: enumerate(itertools.repeat(0)), lambda pairs: next(pairs)[0])
counter("a cycle", lambda: itertools.cycle(range(1000)), next)
counter("a set", set, lambda seen: seen.add(len(seen)) or len(seen))
counter("a deque", lambda: collections.deque(range(1000)), lambda d: d.rotate(-1) or d[0])
counter("a string", lambda: [""], lambda s: s.append(s.pop() + "x") or len(s[0]))
counter("a file's lines", lines, lambda file: int(file.readline()))
counter("bytes in memory", lambda: io.BytesIO(bytes(5000)), lambda f: len(f.read(1)) * f.tell())
counter("a database", database, lambda db: db.execute("insert into log values (0)").lastrowid)
counter("a hash", hashlib.md5, lambda h: h.update(b"x") or h.digest()[0])
counter(
    "a context variable",
    lambda: contextvars.ContextVar("n", default=0),
    lambda n: n.set(n.get() + 1) and n.get(),
)


@case
def a_weak_reference(world):
    world.held = Counting()
    reference = weakref.ref(world.held)
    return lambda: late(bumped(reference()))


@case
def a_default_argument(world):
    return lambda seen=[]: seen.append(0) or late(len(seen))


@case
def a_keyword_default(world):
    return lambda *, seen=[]: seen.append(0) or late(len(seen))


@case
def a_global_that_only_an_inner_function_mentions(world):
    world.patch.setitem(globals(), "TICKS", [])
    return lambda: (lambda: TICKS.append(0) or late(len(TICKS)))()


@case
def a_method_of_a_base_class(world):
    class Base:
        def tick(self):
            TICKS.append(0)
            return late(len(TICKS))

    world.patch.setitem(globals(), "TICKS", [])
    child = type("Child", (Base,), {})()
    return lambda: child.tick()


@case
def the_environment(world):
    world.patch.setenv("MINIGRAD_TEST_COUNT", "0")

    def tick():
        os.environ["MINIGRAD_TEST_COUNT"] = str(n := int(os.environ["MINIGRAD_TEST_COUNT"]) + 1)
        return late(n)

    return tick


@case
def a_tensor_that_is_assigned(world):
    count = mg.tensor(0.0)
    return lambda: count.assign(count.numpy() + 1) or count / 100, count.item


@case
def a_tensor_that_is_replaced(world):
    world.count = mg.tensor(0.0)
    return lambda: bumped(world, "count") / 100, lambda: world.count.item()


@case
def a_tensor_that_is_replaced_unseen(world):
    world.count = mg.tensor(0.0)

    def tick():
        world.count = mg.tensor(world.count.item() + 1)
        return late(world.count.item())

    return tick


# Files, logging and threads


@case
def a_file_that_is_opened_each_time(world):
    path = world.folder / "log"
    path.write_text("")

    def write():
        with open(path, "a") as file:
            return float(file.write("x"))

    return write, path.read_text


@case
def a_file_descriptor(world):
    world.file = tempfile.TemporaryFile()  # noqa: SIM115
    number = world.file.fileno()
    return lambda: float(os.write(number, b"x")), lambda: os.fstat(number).st_size


@case
def standard_error(world):
    world.patch.setattr(sys, "stderr", stream := io.StringIO())
    return lambda: sys.stderr.writelines(["x"]) or 1.0, stream.getvalue


@case
def a_logger_that_is_looked_up(world):
    logger, stream = logging.getLogger("awkward"), io.StringIO()
    world.patch.setattr(logger, "handlers", [logging.StreamHandler(stream)])
    world.patch.setattr(logger, "propagate", False)
    return lambda: logging.getLogger("awkward").warning("x") or 1.0, stream.getvalue


@case
def a_thread_that_counts(world):
    thing = Counting()

    def tick():
        thread = threading.Thread(target=bumped, args=[thing])
        thread.start()
        thread.join()
        return late(thing.n)

    return tick


@case
def ops_in_another_thread(world):
    w = mg.tensor(0.5)

    def compute():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(mg.tanh, w).result()

    return compute


# Impure only in a later call, when the audit has ended


def flips_later(off, on):
    """A case in which a coin is flipped, and never falls, once a setting has been switched."""

    def flipping(world):
        rng, config = np.random.default_rng(0), {"noise": off}
        world.before_call = lambda call: config.update(noise=on if call >= 2 else off)
        world.config = config
        return lambda: float(world.config["noise"] == on and rng.random() < 1e-9), rng.random

    CASES[f"from {off} to {on}"] = flipping


flips_later(False, True)
flips_later(0.0, 0.1)
flips_later("test", "train")
flips_later(None, [])
flips_later(*enum.Enum("Phase", "TEST TRAIN"))


@case
def noise_that_is_switched_on(world):
    rng = np.random.default_rng(0)
    world.before_call = lambda call: setattr(world, "noise", [[[call >= 2]]])
    return lambda: rng.normal() if world.noise[0][0][0] else 0.0


@case
def a_list_that_is_filled_later(world):
    world.before_call = lambda call: setattr(world, "log", [] if call >= 2 else None)
    return lambda: world.log is None or world.log.append(1) or True, lambda: len(world.log)


@case
def a_hook_that_is_set_later(world):
    count = itertools.count()
    world.before_call = lambda call: setattr(world, "hook", count.__next__ if call >= 2 else int)
    return lambda: late(world.hook()), count.__next__


def chatter():
    return 1.0


@case
def a_global_function_that_is_replaced(world):
    said, patch = [], world.patch
    versions = chatter, lambda: said.append(1) or 1.0
    world.before_call = lambda call: patch.setitem(globals(), "chatter", versions[call >= 2])
    return lambda: chatter(), said.copy


# Settings that change between calls


@case
def a_singleton(world):
    class Config:
        def __new__(cls):
            cls.only = vars(cls).get("only") or super().__new__(cls)
            return cls.only

    world.before_call = lambda call: setattr(Config(), "leak", call / 10)
    return lambda: Config().leak


@case
def an_enum_that_is_defined_again(world):
    world.before_call = lambda call: setattr(world, "Leak", enum.Enum("Leak", {"LOW": call / 10}))
    return lambda: world.Leak.LOW.value


@case
def a_file_of_settings(world):
    path = world.folder / "leak"
    world.before_call = lambda call: path.write_text(f"0.{call}")
    return lambda: float(path.read_text())


def history_of(name, folder, monkeypatch):
    world = types.SimpleNamespace(before_call=lambda call: None, folder=folder)
    with monkeypatch.context() as world.patch:
        made = CASES[name](world)
        del world.patch
        term, effects = made if type(made) is tuple else (made, lambda: None)
        w, results = mg.tensor(0.5, requires_grad=True), []

        def step(h, _):
            return mg.tanh(h * w) + term(), h

        for call, steps in enumerate([12, 1, 3, 30]):
            world.before_call(call)
            last, ys = mg.scan(step, 0.1, steps=steps)
            results += [ys.numpy(), [mg.grad(last, w).item()]]
        return np.concatenate(results), effects()


@pytest.mark.filterwarnings("ignore::minigrad.PlainLoopWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize("name", CASES)
def test_an_awkward_step_equals_the_plain_loop(name, tmp_path, monkeypatch):
    audit._audit_of.cache_clear()
    monkeypatch.setattr(audit, "REPEATS", 8)
    results, effects = history_of(name, tmp_path, monkeypatch)
    with mg.eager():
        plain_results, plain_effects = history_of(name, tmp_path, monkeypatch)
    np.testing.assert_allclose(results, plain_results, rtol=1e-9, atol=1e-12)
    assert effects == plain_effects


@pytest.mark.parametrize("holder", [lambda: {"epoch": 0}, lambda: [0]])
def test_a_threshold_may_switch_a_side_effect_on(holder):
    settings, log = holder(), []
    key = "epoch" if type(settings) is dict else 0

    def step(h, _):
        if (settings["epoch"] if key else settings[0]) > 5:
            log.append(1)
        return h * 0.5, None

    for settings[key] in range(1, 6):
        mg.scan(step, 1.0, steps=300)
    with pytest.warns(mg.PlainLoopWarning, match="changes log"):
        for settings[key] in range(6, 8):
            mg.scan(step, 1.0, steps=300)
    assert len(log) == 600


class Logged:
    logging = False

    def by_attribute(self, h, _):
        if self.logging:
            TICKS.append(None)
        return h * 0.5, None


def logged_by_global(h, _):
    if LOGGING:
        TICKS.append(None)
    return h * 0.5, None


@pytest.mark.parametrize("step", [Logged().by_attribute, logged_by_global])
def test_an_attribute_or_a_global_may_switch_a_side_effect_on(step, monkeypatch):
    def run(on):
        monkeypatch.setitem(globals(), "LOGGING", on)
        getattr(step, "__self__", Logged()).logging = on
        mg.scan(step, 1.0, steps=300)

    monkeypatch.setitem(globals(), "TICKS", [])
    run(False)
    with pytest.warns(mg.PlainLoopWarning, match="changes TICKS"):
        run(True)
    assert len(TICKS) == 300


LOOK_ALIKES = {
    "zeros": lambda: (0.0, -0.0),
    "arrays": lambda: (np.zeros(()), -np.zeros(())),
    "weights": lambda: [mg.tensor(1.0, requires_grad=True) for _ in range(2)],
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_comparing_traces_finds_on_every_call_what_no_snapshot_shows(name, monkeypatch):
    audit._audit_of.cache_clear()
    monkeypatch.setattr(audit, "REPEATS", 8)
    monkeypatch.setattr(audit, "SECONDS", np.inf)
    monkeypatch.setattr(audit, "side_effect_of", lambda step, run, briefly: (run(), None))
    usual, rare = LOOK_ALIKES[name]()
    factors = itertools.cycle([usual] * 5 + [rare])
    for _ in range(4):
        with pytest.warns(mg.PlainLoopWarning, match="changes from one run to the next"):
            mg.scan(lambda h, _: (h * next(factors), None), 1.0, steps=6)
