"""Turns a scan's step into native code."""

from minigrad.compiler.run import Run


class NoNativeForm(Exception):
    """The step cannot be compiled. The message says why."""


def prepare(program, course, wanted, checkpoint):
    return Run(program, course, wanted)


def set_num_threads(count: int) -> None:
    """How many threads compiled loops may use."""
