"""Copies rectangles between arrays: weights into their panels, and gradients back out."""

import functools
from typing import NamedTuple

from minigrad.compiler.matrices import Piece
from minigrad.compiler.native.ir import Function, Module, Pointer, Val, Variable
from minigrad.compiler.native.target import Vectors


class Move(NamedTuple):
    """Copy `rows` × `columns` elements from one array to another, transposed if `turn`.

    The arrays are numbers in a list of addresses. A step is the distance between rows.
    """

    source: int
    source_offset: int
    source_step: int
    target: int
    target_offset: int
    target_step: int
    rows: int
    columns: int
    turn: bool


def packing(piece: Piece, array: int, panels: int, offset: int) -> Move:
    """The move from an array of weights to a matrix that starts at `offset` in `panels`."""
    block = piece.block
    turn = block.strides[1] != 1
    source = array, block.offset, block.strides[turn]
    rows, columns = block.shape[::-1] if turn else block.shape
    return Move(*source, panels, offset + piece.offset, piece.stride, rows, columns, turn)


def undone(move: Move) -> Move:
    rows, columns = (move.columns, move.rows) if move.turn else (move.rows, move.columns)
    return Move(*move[3:6], *move[:3], rows, columns, move.turn)


@functools.cache
def move_job(vectors: Vectors) -> Module:
    """job(record, part, parts) does one share of a table of moves.

    The record is (table, its length, addresses, copies, distance). Each source exists in several
    copies that far apart, one for each thread's sums, and they are added up on the way.
    """
    module = vectors.module("move")
    code = module.function(module.name, "record", "part", "parts")
    table, count, addresses, copies, distance = (code["record"].pointer("i64")[i] for i in range(5))
    part, parts = code["part"], code["parts"]

    def array(number: Val) -> Pointer:
        return addresses.pointer("i64")[number].pointer(vectors.kind)

    with code.loop(count * part // parts, count * (part + 1) // parts) as number:
        move = (table.pointer("i64") + number * len(Move._fields)).fields(Move)
        source = array(move.source) + move.source_offset, move.source_step
        target = array(move.target) + move.target_offset, move.target_step
        rows, columns, turn = move.rows, move.columns, move.turn.differs(0)
        narrowest = turn.choose(rows.at_most(columns), columns)
        sizes = sorted({vectors.lanes, min(vectors.lanes, 4), 1})
        for size, larger in zip(sizes, [*sizes[1:], 1 << 62]):
            for turned in (False, True):
                fits = (narrowest >= size) & (narrowest < larger)
                with code.when(fits & turn.equals(turned)):
                    _copy(code, source, target, rows, columns, (copies, distance), size, turned)
    return module


def _copy(
    code: Function,
    source: tuple[Pointer, Val],
    target: tuple[Pointer, Val],
    rows: Val,
    columns: Val,
    copies: tuple[Val, Val],
    lanes: int,
    turned: bool,
) -> None:
    """Copy in tiles of one vector, or squares of them if turned. The last ones overlap."""
    height = lanes if turned else 1
    with code.loop(0, rows, height) as top, code.loop(0, columns, lanes) as left:
        row, column = top.at_most(rows - height), left.at_most(columns - lanes)
        places = [source[0] + ((row + i) * source[1] + column) for i in range(height)]
        sums = [Variable(place.load(lanes)) for place in places]
        with code.loop(1, copies[0]) as copy:
            for total, place in zip(sums, places):
                total.set(total.get() + (place + copy * copies[1]).load(lanes))
        tile = [total.get() for total in sums]
        if turned:
            tile, row, column = _transposed(tile), column, row
        for i, vector in enumerate(tile):
            (target[0] + ((row + i) * target[1] + column)).store(vector)


def _transposed(rows: list[Val]) -> list[Val]:
    """Interleaving the top half with the bottom half, log n times over, transposes n × n."""
    n = len(rows)
    picks = [lane + n * side for lane in range(n) for side in (0, 1)]
    for _ in range(n.bit_length() - 1):
        pairs = zip(rows[: n // 2], rows[n // 2 :])
        rows = [a.shuffle(b, half) for a, b in pairs for half in (picks[:n], picks[n:])]
    return rows
