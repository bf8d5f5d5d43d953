"""Runs a program. Until the native back end is in place, NumPy does."""

from typing import Any

import numpy as np

from minigrad.compiler.schedule import get_num_threads, set_num_threads
from minigrad.modes import switched
from minigrad.tensors import Tensor
from minigrad.tracing.program import Program
from minigrad.tracing.requests import differentiate as prepare
from minigrad.tracing.rows import without_lengths


class Fault(Exception):
    pass


def obstacle() -> str | None:
    return None


def prepare(program: Program) -> Program:
    return without_lengths(program)


class Kernel:
    def __init__(self, program: Program, stable: int) -> None:
        self.program = program

    def __call__(self, values: Any) -> Any:
        with switched("grad", False), np.errstate(all="ignore"):
            results = self.program(*values)
        return tuple(np.array(y.numpy() if isinstance(y, Tensor) else y) for y in results)
