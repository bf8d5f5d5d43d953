"""Ctrl-C leaves nothing changed, and a fork leaves nothing locked."""

import gc
import multiprocessing
import os
import sys
import threading

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.llvm import target
from minigrad.loops import audit
from minigrad.modes import Mode, mode


def run(width=2):
    def step(h, _):
        with mg.no_grad():
            held = h * 1
        return h + held, None

    return mg.scan(step, np.ones(width), steps=3)[0].tolist()


def switches():
    own = [getattr(mode, name) for name in vars(Mode) if not name.startswith("_")]
    return own, gc.isenabled(), sys.getprofile(), np.geterr()


def test_ctrl_c_as_any_function_of_the_tracer_or_the_loops_starts():
    def interrupt(frame, event, _):
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        is_new = code not in hit and code.co_name != "<genexpr>"  # which also starts to be closed
        if is_new and module.startswith(("minigrad.tracing", "minigrad.loops")):
            hit.add(code)
            raise KeyboardInterrupt

    expected, before, hit, tracer = run(), switches(), set(), sys.gettrace()
    while True:
        audit._audit_of.cache_clear()
        try:
            sys.settrace(interrupt)
            run()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert (switches(), run()) == (before, expected)
    assert len(hit) > 30


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_compiles(monkeypatch):
    compiling, forking, real = threading.Event(), threading.Event(), target._compiled

    def slowly(*given):
        if threading.current_thread() is other:
            compiling.set()
            forking.wait(60)
        return real(*given)

    other = threading.Thread(target=run, args=[101])
    monkeypatch.setattr(target, "_compiled", slowly)
    other.start()
    assert compiling.wait(60)
    threading.Timer(0.1, forking.set).start()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(run, [102]).get(timeout=60) == [8] * 102
    other.join()
