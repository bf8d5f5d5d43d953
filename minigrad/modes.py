"""Switches that change how ops run. Each thread has its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np


class Trace(Protocol):
    """What takes the engine's place while a function is traced. `minigrad.tracing` has one."""

    def record(self, op: Any, inputs: Sequence[Any], settings: dict[str, Any]) -> Any:
        """Write an op down instead of running it."""

    def intercept(self, method: str, *arguments: Any) -> Any:
        """Stand in for a method that reads or changes a tensor, or return NotImplemented."""


class Mode(threading.local):
    grad = True  # ops add nodes to the graph
    eager = False  # scan and jit run as plain Python
    anomaly = False  # ops raise at the first NaN or infinity
    from_zeros = False  # a backward pass starts from zeros, and only its graph is wanted
    precision: str | None = None  # of products, if it is not their operands'
    step: int | None = None  # the step that the plain loop is at
    named: list[tuple[str, Any]] | None = None  # what that step has named so far
    probing = False  # that step leaves nodes even under no_grad, to show whether it mixes rows
    trace: Trace | None = None


mode = Mode()


class Backend:
    """Runs a pure function of ops on arrays. The compiler puts a faster way here for large jobs.

    `size` is how many elements the job works on, where that is more than any one array has.
    """

    run: Callable[..., Any] = staticmethod(lambda f, *x, size=0, **settings: f(*x, **settings))


def traced(method: str, *arguments: Any) -> Any:
    """What the current trace makes of a call, or NotImplemented if it is to run as usual."""
    return NotImplemented if mode.trace is None else mode.trace.intercept(method, *arguments)


@contextmanager
def switched(name: str, value: Any) -> Iterator[None]:
    """Set one switch for the length of a `with` block or a decorated function."""
    before = getattr(mode, name)
    try:
        setattr(mode, name, value)
        yield
    finally:
        setattr(mode, name, before)


@contextmanager
def no_grad() -> Iterator[None]:
    """Compute without building a graph. `@mg.no_grad()` does so for a whole function.

    >>> with mg.no_grad():
    ...     (mg.tensor(2.0, requires_grad=True) * 3).requires_grad
    False
    """
    with switched("grad", False):
        yield


@contextmanager
def eager() -> Iterator[None]:
    """Run `scan` and `jit` as plain Python, where a debugger or `print` sees each step."""
    with switched("eager", True):
        yield


@contextmanager
def precision(name: str) -> Iterator[None]:
    """With "bfloat16", compiled float32 products may round their factors to it, for speed.

    Sums, tensors and files stay float32. So do products, unless the processor has AVX-512 BF16.
    """
    if name not in ("float32", "bfloat16"):
        raise ValueError(f'the precision is "float32" or "bfloat16", not {name!r}')
    with switched("precision", None if name == "float32" else name):
        yield


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise `FloatingPointError` at the op and step where a NaN or an infinity first arises."""
    with switched("anomaly", True), np.errstate(all="ignore"):
        yield
