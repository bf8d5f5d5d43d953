"""Native code for the large work around a loop: products, the loss, the optimizer's update.

It is not only faster. After a product, the threads of NumPy's BLAS keep spinning for a while, and
would take the cores from the next loop.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.compiler import workspace
from minigrad.compiler.matrices import Block, Matrix, round_up
from minigrad.compiler.native import crew, target
from minigrad.compiler.native.matmul import PACKED, B, Shape, matmul_call
from minigrad.compiler.native.moves import packing
from minigrad.compiler.schedule import get_num_threads, threads_for
from minigrad.modes import mode
from minigrad.tensors import Array, Tensor, Value
from minigrad.tracing.plain_loop import Course
from minigrad.tracing.program import Program, Spec
from minigrad.tracing.rewriting import CannotCompile
from minigrad.tracing.tracer import record

LARGE_ARRAY = 1 << 14  # elements
_LONGEST_CALL = 1 << 35  # multiply-adds between chances for Ctrl-C


def matmul(a: Array, b: Array) -> Array:
    """a @ b for two matrices."""
    (rows, depth), columns = a.shape, b.shape[1]
    fits = rows >= 8 and b.size and depth == len(b)
    if not (fits and a.dtype == b.dtype and a.dtype.char in "fd" and target.available()):
        return a @ b
    if a.flags.fnc and columns > rows:  # as in a weight's gradient: only the smaller one is packed
        return matmul(b.T, a.T).T
    vectors = target.Vectors(target.host(), a.dtype)
    a, b = (x if x.flags.forc and x.flags.aligned else x.copy() for x in (a, b))
    moves = _packing_table(b.shape, b.flags.c_contiguous, vectors)
    width = round_up(columns, vectors.lanes)
    call = matmul_call(vectors, vectors.last_panel(width))
    threads = threads_for(rows * depth * width)
    crew.wake(vectors.target, threads)

    c = np.empty((rows, width), a.dtype)
    packed = workspace.take(depth * width * a.itemsize)
    strides = (depth, 1) if a.flags.c_contiguous else (1, rows)
    most = max(_LONGEST_CALL // (depth * width), 256)
    for top in range(0, rows, most):
        count = min(most, rows - top)
        split = (threads, 1) if count >= min(width, 256 * threads) else (1, threads)
        shape = Shape._make([count, depth, width // vectors.lanes, *strides, len(moves), *split])
        call((np.array(shape, np.int64), moves, packed, a[top:], b, c[top:]))
    workspace.give_back(packed)
    return c if width == columns else c[:, :columns]


@functools.lru_cache(maxsize=64)
def _packing_table(shape: tuple[int, int], by_rows: bool, vectors: target.Vectors) -> Array:
    block = Block.whole(0, 0, shape) if by_rows else Block.whole(0, 0, shape[::-1]).transposed()
    pieces = Matrix((block,)).pieces(vectors.lanes, vectors.panel)
    return np.array([packing(piece, B, PACKED, 0) for piece in pieces], np.int64)


def by_rows(
    function: Callable[..., Sequence[Value]], arrays: Sequence[Value], shared: Sequence[Value] = ()
) -> Sequence[Value]:
    """`function(*arrays, *shared)`, for a pure function of ops that treats each row by itself.

    The rows are the last axis of the first array. If that is large, the function is compiled as the
    step of a scan over the rows, so that each is done while it is in cache.
    """
    first = arrays[0]
    large = type(first) is np.ndarray and first.ndim > 1 and first.size >= LARGE_ARRAY
    if not large or mode.trace or any(isinstance(x, Tensor) for x in (*arrays, *shared)):
        return function(*arrays, *shared)
    *lead, _ = first.shape
    rows = first.size // first.shape[-1]
    batch = next(n for n in range(min(rows, 2 * get_num_threads()), 0, -1) if rows % n == 0)
    sequences = [x.reshape(rows // batch, batch, *x.shape[len(lead) :]) for x in arrays]
    specs = [Spec(x.shape[1:], x.dtype) for x in sequences]
    specs += [Spec(np.shape(x), getattr(x, "dtype", type(x))) for x in shared]
    try:
        step, constants = _as_step(function, len(arrays), *specs)
        inputs = [*sequences, *shared, *constants]
        course = Course(0, len(arrays), rows // batch)
        results = mg.compiler.prepare(step, course, (False,) * len(inputs), False).forward(inputs)
    except CannotCompile:
        return function(*arrays, *shared)
    return [y.reshape(*lead, *y.shape[2:]) for y in results]


@functools.lru_cache(maxsize=64)
def _as_step(function: Any, sequences: int, *specs: Spec) -> tuple[Program, list[Value]]:
    program, constants = record(function, specs)
    arguments, closed_over = program.inputs[:sequences], program.inputs[sequences:]
    step = replace(program, arguments=arguments, constants=closed_over)
    return step, [getattr(x, "value", x) for x in constants]
