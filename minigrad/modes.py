"""Switches that change how ops run. Each thread has its own."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from minigrad.loops.recording import Recording


class Mode(threading.local):
    grad = True  # ops add nodes to the graph
    eager = False  # scan runs the plain loop
    anomaly = False  # ops raise at the first NaN or infinity
    step: int | None = None  # the step that the plain loop is at
    named: list[tuple[str, Any]] | None = None  # what that step has named so far
    recording: Recording | None = None  # where ops are written down instead of being run


mode = Mode()


@contextmanager
def switched(name: str, value: Any) -> Iterator[None]:
    """Set one switch for the length of a `with` block or a decorated function."""
    before = getattr(mode, name)
    setattr(mode, name, value)
    try:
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
    """Run every `scan` as the plain Python loop, where a debugger or `print` sees each step."""
    with switched("eager", True):
        yield


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise `FloatingPointError` at the op and step where a NaN or an infinity first arises."""
    with switched("anomaly", True), np.errstate(all="ignore"):
        yield
