"""Switches that change how ops run. Each thread has its own."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minigrad.loops.recording import Recording


class Mode(threading.local):
    grad = True  # ops add nodes to the graph
    eager = False  # scan runs the plain loop
    anomaly = False  # ops raise at the first NaN or infinity
    step: int | None = None  # the step that the plain loop is at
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


def no_grad() -> AbstractContextManager[None]:
    """Compute without building a graph.

    >>> with mg.no_grad():
    ...     (mg.tensor(2.0, requires_grad=True) * 3).requires_grad
    False
    """
    return switched("grad", False)


def eager() -> AbstractContextManager[None]:
    """Run every `scan` as the plain Python loop, where a debugger or `print` sees each step."""
    return switched("eager", True)


def detect_anomaly() -> AbstractContextManager[None]:
    """Raise `FloatingPointError` at the op and step where a NaN or an infinity first arises."""
    return switched("anomaly", True)
