"""Copies matrices, into the layout that the product kernel wants or just transposed.

A panel is a few vectors wide and as deep as the matrix, and lies in one piece of memory:

      [ Wf.T | Wi.T ]              panel 0     panel 1     panel 2
      a b c d e f g h i j    →     a b c d     e f g h     i j . .
      k l m n o p q r s t          k l m n     o p q r     s t . .
"""

import functools
from typing import Any, NamedTuple

from minigrad.compiler.llvm.ir import Function, Module, Pointer, Val
from minigrad.compiler.llvm.target import Vectors


class Copy(NamedTuple):
    """A block goes to the row `top` and the column `left` of the target.

    `depth` is the target's if that is in panels, and else 0. `width` is the step between its rows.
    """

    rows: Any
    columns: Any
    row_step: Any
    column_step: Any  # one of the two steps is 1
    top: Any
    left: Any
    depth: Any
    width: Any


@functools.cache
def copy_code(vectors: Vectors) -> Module:
    """copy(source, target, fields, part, parts) does one share of the panels of a `Copy`."""
    module = vectors.module("copy")
    code = module.function(module.name, "source", "target", "fields", "part", "parts")
    copy, panel = code["fields"].pointer("i64").fields(Copy), vectors.panel
    first, stop = copy.left // panel, (copy.left + copy.columns + (panel - 1)) // panel
    share = (first + (stop - first) * (code["part"] + i) // code["parts"] for i in (0, 1))
    turn, packed = copy.column_step.differs(1), copy.depth.differs(0)

    with code.loop(*share) as number:
        edge = number * panel
        start = edge.at_least(copy.left)
        count = (edge + panel).at_most(copy.left + copy.columns) - start
        step = packed.choose((copy.width - edge).at_most(panel), copy.width)
        offset = packed.choose(edge * copy.depth + start - edge, start) + copy.top * step
        target = code["target"].pointer(vectors.kind) + offset, step
        origin = code["source"].pointer(vectors.kind) + (start - copy.left) * copy.column_step
        narrowest = turn.choose(copy.rows.at_most(count), count)
        sizes = sorted({vectors.lanes, min(vectors.lanes, 4), 1})
        for size, larger in zip(sizes, [*sizes[1:], 1 << 62]):
            fits = (narrowest >= size) & (narrowest < larger)
            with code.when(fits & turn.equals(False)):
                _copy(code, (origin, copy.row_step), target, copy.rows, count, size, turned=False)
            with code.when(fits & turn):
                _copy(code, (origin, copy.column_step), target, copy.rows, count, size, turned=True)
    return module


def _copy(
    code: Function,
    source: tuple[Pointer, Val],
    target: tuple[Pointer, Val],
    rows: Val,
    columns: Val,
    lanes: int,
    turned: bool,
) -> None:
    """Copy in tiles of one vector, or squares of them if turned. The last ones overlap."""
    height = lanes if turned else 1
    with code.loop(0, rows, height) as top, code.loop(0, columns, lanes) as left:
        row, column = top.at_most(rows - height), left.at_most(columns - lanes)
        across, along = (column, row) if turned else (row, column)
        tile = [(source[0] + ((across + i) * source[1] + along)).load(lanes) for i in range(height)]
        for i, vector in enumerate(_transposed(tile)):
            (target[0] + ((row + i) * target[1] + column)).store(vector)


def _transposed(rows: list[Val]) -> list[Val]:
    """Interleaving the top half with the bottom half, log n times over, transposes n × n."""
    n = len(rows)
    picks = [lane + n * side for lane in range(n) for side in (0, 1)]
    for _ in range(n.bit_length() - 1):
        pairs = zip(rows[: n // 2], rows[n // 2 :])
        rows = [a.shuffle(b, half) for a, b in pairs for half in (picks[:n], picks[n:])]
    return rows
