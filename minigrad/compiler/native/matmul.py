"""A whole matrix product of any size as one native call, from the pieces that the loops use."""

import ctypes
import functools
from typing import Any, NamedTuple

from minigrad.compiler.native import crew
from minigrad.compiler.native.arrays import addresses_of
from minigrad.compiler.native.ir import Function
from minigrad.compiler.native.moves import move_job
from minigrad.compiler.native.product import Operands, panel_code, product_job
from minigrad.compiler.native.target import Vectors, load_for_good

# The arrays of a call
SHAPE, MOVES, PACKED, A, B, C, COUNT = range(7)


class Shape(NamedTuple):
    """Only one of `by_rows` and `by_columns`, which count threads, exceeds 1."""

    rows: Any
    depth: Any
    vectors: Any
    a_row_step: Any
    a_depth_step: Any
    moves: Any
    by_rows: Any
    by_columns: Any


@functools.cache
def matmul_call(vectors: Vectors, last_panel: int) -> Any:
    """call(arrays), for a B whose last panel is that many vectors wide."""
    module = vectors.module(f"matmul{last_panel}")
    code = module.function(module.name, "arrays")
    addresses = addresses_of(code["arrays"], COUNT, aligned=[PACKED])
    shape = addresses[SHAPE].pointer("i64").fields(Shape)
    packing = code.record([addresses[MOVES], shape.moves, addresses, 1, 0])
    crew.share(code, code.library(move_job(vectors)), packing, shape.by_rows * shape.by_columns)
    crew.share(code, code.symbol("part"), addresses, shape.by_rows)
    _emit_part(module.function("part", "addresses", "part", "parts"), vectors, last_panel)
    return ctypes.CFUNCTYPE(None, ctypes.py_object)(load_for_good(module)[module.name])


def _emit_part(code: Function, vectors: Vectors, last_panel: int) -> None:
    addresses = code["addresses"].pointer("i64")
    shape = addresses[SHAPE].pointer("i64").fields(Shape)
    first, stop = (shape.rows * (code["part"] + i) // code["parts"] for i in (0, 1))
    a, b, c = (addresses[number].pointer(vectors.kind) for number in (A, PACKED, C))
    width = shape.vectors * vectors.lanes
    left = a + first * shape.a_row_step, shape.a_row_step, shape.a_depth_step
    operands = Operands(
        *left, b, 0, c + first * width, width, stop - first, shape.depth, shape.vectors
    )
    record = code.record([*operands, code.library(panel_code(vectors, last_panel))])
    crew.share(code, code.library(product_job(vectors)), record, shape.by_columns)
