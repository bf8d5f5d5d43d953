"""Compiles the engine's large jobs: products, losses, activations and draws.

It is not only faster. After a product, the threads of NumPy's BLAS keep spinning for a while, and
would take the cores from the next loop.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.compiler.llvm import target
from minigrad.compiler.runtime.kernel import Fault, Kernel
from minigrad.modes import mode
from minigrad.tensors import Tensor, Value
from minigrad.tracing.program import Spec
from minigrad.tracing.rewriting import trace

LARGE = 1 << 14  # elements


def run(function: Callable[..., Value], *arrays: Value, size: int = 0, **settings: Any) -> Value:
    """`function(*arrays, **settings)`, for a pure function of ops."""
    if mode.trace is None and _is_large(arrays, size) and not target.obstacle():
        # A transposed matrix is passed as what it is the transpose of, and not copied.
        turned = tuple([x.ndim == 2 and x.flags.fnc for x in arrays])
        given = [x.T if flag else x for x, flag in zip(arrays, turned)]
        specs = tuple(map(Spec.of, given))
        kernel, several = _compiled(function, specs, turned, mode.precision, *settings.items())
        try:
            return kernel(given) if several else kernel(given)[0]
        except Fault:
            pass
    return function(*arrays, **settings)


def _is_large(arrays: tuple[Value, ...], size: int) -> bool:
    for x in arrays:
        if not isinstance(x, np.ndarray | np.generic) or x.itemsize > 8 or not x.dtype.isnative:
            return False
        size = max(size, x.size)
    return size >= LARGE


@functools.lru_cache(maxsize=256)
def _compiled(
    function: Callable[..., Value],
    specs: tuple[Spec, ...],
    turned: tuple[bool, ...],
    precision: str | None,
    *settings: Any,
) -> tuple[Kernel, bool]:
    several = False

    def flat(*given: Value) -> list[Value]:
        nonlocal several
        result = function(*(x.T if flag else x for x, flag in zip(given, turned)), **dict(settings))
        several = not isinstance(result, Tensor)
        return [*result] if several else [result]

    return Kernel(trace(flat, specs), len(specs), precision), several
