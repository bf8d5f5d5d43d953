"""Native code is accurate, stays in its memory, and serves other processors and threads."""

import dataclasses
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import loky
import numpy as np
import pytest
from generated import GeneratedCell, assert_loops_agree, cells
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
from minigrad import ops
from minigrad.compiler.llvm import driver, target
from minigrad.compiler.llvm.functions import NATIVE
from minigrad.compiler.runtime import kernel, memory, threads
from minigrad.loops.compiled import compiled

RICH = GeneratedCell((("joined", 0, 1), ("gates", 0, 1), ("normalised", 0, 0)), width=37, batch=7)


def natively(op, *arrays, **settings):
    _, ys = mg.scan(lambda _, xs: (None, op(*xs, **settings)), None, tuple(a[None] for a in arrays))
    return ys.numpy()[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "op", [mg.sigmoid, mg.tanh, mg.exp, mg.expm1, mg.log, mg.log1p, mg.softplus, mg.sin, mg.cos]
)
@np.errstate(all="ignore")
def test_functions_are_accurate_relative_to_their_result(op, dtype):
    info = np.finfo(dtype)
    sizes = [np.geomspace(info.smallest_subnormal * 4, info.max / 4, 20_000, dtype=float)]
    sizes += [np.linspace(0, 20, 20_000), np.linspace(0, np.log(info.max), 20_000)]
    x = (np.concatenate(sizes) * [[1], [-1]]).astype(dtype).ravel()
    exact = op(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(natively(op, x), exact, rtol=4 * info.eps, atol=info.tiny)


ON_INTEGERS = ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, ops.right_shift, ops.invert


@pytest.mark.parametrize("op", [op for op in NATIVE if op not in ON_INTEGERS], ids=str)
@np.errstate(all="ignore")
def test_nan_and_infinity_propagate_as_in_numpy(op):
    edges = np.float32([np.nan, np.inf, -np.inf, 0, 1, -1, 200, -200, 0.5])
    inputs = {ops.where: 3, ops.clip_op: 3}.get(op) or len(op.rules) or op.forward.nin
    arrays = [grid.ravel() for grid in np.meshgrid(*[edges] * inputs)]
    for fixed in [{"exponent": p} for p in (0, 3, -2, 1.5)] if op is ops.fixed_power else [{}]:
        expected = op(*arrays, **fixed)
        np.testing.assert_allclose(natively(op, *arrays, **fixed), expected, rtol=1e-6)


@pytest.mark.parametrize("fold", [mg.max, mg.min, mg.sum])
def test_one_nan_in_a_row_reaches_its_reduction(fold):
    rows = np.where(np.eye(20, 19), np.nan, 1)
    assert np.isnan(natively(fold, rows, axis=1)).tolist() == [True] * 19 + [False]


GUARD = 4096


def guarded(array):
    """A copy of `array` with a guard zone on each side, and those zones."""
    whole = np.full(array.nbytes + 2 * GUARD + 64, 255, np.uint8)
    shift = (array.ctypes.data - whole.ctypes.data) % 64  # working memory starts at a cache line
    whole = whole[shift : shift - 64]
    inner = whole[GUARD:-GUARD].view(array.dtype).reshape(array.shape)
    inner[...] = array
    return inner, (whole[:GUARD], whole[-GUARD:])


@settings(max_examples=settings.default.max_examples // 3)
@given(cells(), st.sampled_from([1, 3]))
def test_nothing_outside_the_buffers_is_touched(cell, count):
    """All-ones bytes are NaN: reading a guard, or workspace that was never written, would show."""
    zones, real_run = [], kernel.Call._run

    def guarded_run(self, table, arrays):
        copies = [guarded(array) for array in arrays]
        real_run(self, table, tuple(copy for copy, _ in copies))
        for array, (copy, guards) in zip(arrays, copies):
            zones.extend(guards)
            if array.tobytes() != copy.tobytes():
                array[...] = copy

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "take", lambda size: np.full(size + driver.SLACK, 255, np.uint8))
        patch.setattr(memory, "give_back", lambda _: None)
        patch.setattr(kernel.Call, "_run", guarded_run)
        patch.setattr(threads, "_chosen_threads", count)
        patch.setattr(threads, "WORTH_THREADS", 1)
        compiled.cache_clear()
        cell.check()
    compiled.cache_clear()
    assert zones and all((zone == 255).all() for zone in zones)


@pytest.mark.parametrize(
    "changes",
    [
        {"batch": 50, "steps": 20},  # rows shared out, over several chunks
        {"batch": 5, "steps": 70, "lengths": (70, 0, 33, 69, 1), "reverse": True},
        {"batch": 1, "steps": 140, "width": 200},  # columns shared out
        {"batch": 2, "steps": 3, "width": 530},  # deeper than one block
    ],
)
def test_threads_give_the_right_answer_and_the_same_bits_each_time(changes, three_threads):
    cell = dataclasses.replace(RICH, **changes)
    assert_loops_agree(cell.results)
    for a, b in zip(cell.results(), cell.results()):
        np.testing.assert_array_equal(a, b)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer")
def test_a_signal_ends_a_run_that_would_take_minutes():
    W = mg.tensor(np.eye(1000))

    def run(steps):
        return mg.scan(lambda h, _: (h @ W, None), np.ones((16, 1000)), steps=steps)[0].numpy()

    run(300)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
            run(1_000_000)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert (run(2) == 1).all()


def test_calls_from_several_python_threads(three_threads):
    recipes = [dataclasses.replace(RICH, seed=seed, steps=30) for seed in range(4)] * 5
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(GeneratedCell.results, recipes))
    for cell, results in zip(recipes, together):
        np.testing.assert_equal(results, cell.results())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child(three_threads):
    expected = RICH.results()
    assert any(thread.name.startswith("minigrad") for thread in threading.enumerate())
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_equal(pool.apply_async(RICH.results).get(timeout=60), expected)


@pytest.fixture(params=[("haswell", "+avx2"), ("x86-64", "")], ids=lambda pair: pair[0])
def older_x86(request, monkeypatch, fresh_kernels):
    cpu, features = request.param
    if platform.machine() not in ("x86_64", "AMD64") or features not in target.host().features:
        pytest.skip("this processor cannot run that one's code")
    older = target.Target(target.host().triple, cpu, features)
    monkeypatch.setattr(target, "host", lambda: older)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_older_x86_processors(dtype, older_x86, three_threads):
    moves = (*RICH.moves, ("logs", 0, 1), ("heads", 0, 1))
    assert_loops_agree(dataclasses.replace(RICH, moves=moves, dtype=dtype).results, dtype)


@np.errstate(all="ignore")
def test_older_x86_processors_convert_every_float16(older_x86):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    exact = halves.astype(np.float32)
    ties = np.append((exact[1:] + exact[:-1]) / 2, np.float32([65520, 1e30, 1e-40]))
    singles = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    for x, dtype in (halves, np.float32), (halves, bool), (singles, np.float16):
        result = natively(ops.astype, x, dtype=dtype)
        np.testing.assert_array_equal(result, x.astype(dtype), strict=True)
        np.testing.assert_array_equal(np.signbit(result), np.signbit(x.astype(dtype)))


def test_float16_is_computed_and_folded_on_older_x86_processors(older_x86):
    def mixed(x):
        rounded = mg.where(x > 1, ops.rint(x / 2), x % 0.75)
        return rounded.sum(0) + x.max(1, keepdims=True) + (x @ x.T)[:, :1] + x[[2, 0, 1]]

    x = np.arange(-28, 29, dtype=np.float16).reshape(3, 19) / 4
    np.testing.assert_array_equal(natively(mixed, x), mixed(mg.tensor(x)).numpy(), strict=True)


def test_aarch64_code_is_generated(fresh_kernels, monkeypatch):
    arm, modules = target.Target("aarch64-unknown-linux-gnu", "generic", "+neon"), []

    class Engine:
        def __init__(self, module, context):
            modules.append(module)

        get_function_address = close = detach = lambda *_: 1

    monkeypatch.setattr(target, "host", lambda: arm)
    monkeypatch.setattr(target, "_compiled", Engine)
    monkeypatch.setattr(kernel.Call, "_run", lambda *_: None)
    with np.errstate(all="ignore"):
        dataclasses.replace(RICH, dtype=np.float32).results()
    for module in modules:
        modules += module.libraries.difference(modules)
    code = "".join(map(target.assembly, modules))
    assert "fmla\tv" in code and ".4s" in code
    assert "isb" in code and "minigrad_yield" in code  # a thread that waits pauses, and yields


def test_lengths_batch_sizes_and_numbers_share_one_kernel(steps_run):
    w = mg.tensor(np.eye(4), requires_grad=True)
    for steps, batch, scale, lengths in (3, 4, 0.5, None), (9, 1, 2, None), (2, 2, 1.0, [1, 2]):
        mask = np.ones((batch, 4))

        def step(h, x, mask=mask, scale=scale):
            return mg.tanh(h @ w * scale + x.reshape(len(h), 4)) * mask, None

        mg.scan(step, np.ones((batch, 4)), np.ones((steps, batch, 2, 2)), lengths=lengths)
    assert steps_run == steps_run[:1] * 3


def test_code_that_leaves_the_cache_is_freed_safely():
    program = """
import gc, weakref, numpy as np, minigrad as mg
from minigrad.compiler.runtime import kernel
for n in range(2, 6):
    last, _ = mg.scan(lambda s, _: (mg.tanh(s), None), mg.tensor(np.ones(n), True), steps=2)
    code = weakref.ref(last.node.settings["function"].kernel.current().code[0].loaded)
    mg.loops.compiled.compiled.cache_clear()
    kernel._step_code.cache_clear()
    mg.compiler.llvm.jobs._maps.clear()
    last.sum().backward()
    cycle = [last]
    cycle.append(cycle)
    del last, cycle
    gc.collect()
    assert code() is None
"""
    scrambled = os.environ | {"MALLOC_PERTURB_": "165"}  # glibc then overwrites what is freed
    assert subprocess.run([sys.executable, "-c", program], env=scrambled).returncode == 0


def test_the_workspace_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "_idle", [[] for _ in range(64)])
    monkeypatch.setattr(memory, "_idle_bytes", 0)
    for block in [memory.take(100 << 20) for _ in range(9)]:
        memory.give_back(block)
    assert 0 < sum(m.size for same in memory._idle for m in same) <= memory.MOST_BYTES
    later = memory.take(1000)
    memory.give_back(later)
    assert memory.take(1000) is later  # a full pool makes room for new work


@pytest.fixture
def machine(monkeypatch):
    """Makes the process see that many cores of its own, within what loky finds usable."""

    def pretend(allowed, usable):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*range(allowed)}, raising=False)
        monkeypatch.setattr(loky, "cpu_count", lambda only_physical_cores: usable)
        threads._cores.cache_clear()

    monkeypatch.setattr(threads, "_chosen_threads", None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    yield pretend
    threads._cores.cache_clear()


def test_thread_count_follows_the_environment(machine, monkeypatch):
    machine(allowed=3, usable=8)
    for asked, expected in ("", 3), ("2,1", 2), ("16", 3), ("many", 3), ("0", 3):
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        assert mg.get_num_threads() == expected
    mg.set_num_threads(5)
    assert mg.get_num_threads() == 5
    with pytest.raises(ValueError, match="from 1 up"):
        mg.set_num_threads(0)


def test_thread_count_follows_a_containers_quota(machine):
    machine(allowed=64, usable=2)
    assert mg.get_num_threads() == 2
