"""The one matrix product, C (+)= A @ B, for any sizes. It is compiled once and shared by all steps.

A tile of C, up to six rows by one panel, stays in registers while k runs. Each turn loads one row
of the panel, and multiplies it by one broadcast element of A for each of the tile's rows.
"""

import functools
from typing import NamedTuple

from minigrad.compiler.llvm import pairs, thread_pool
from minigrad.compiler.llvm.ir import Function, Module, Operand, Pointer, Val, Variable
from minigrad.compiler.llvm.target import Vectors

HEIGHT = 6
BUSY = 8  # sums in flight that keep two multiply-add units of latency 4 busy
ROW_BLOCK, DEPTH_BLOCK = 192, 512  # this much of A stays in the second-level cache


class Operands(NamedTuple):
    """Steps are in elements. For B and C a step is the distance between rows, and they are read
    and written in whole vectors. B may be `packed` in panels instead."""

    a: Pointer
    a_row_step: Operand
    a_depth_step: Operand
    b: Pointer
    b_step: Operand
    c: Pointer
    c_step: Operand
    rows: Operand
    depth: Operand
    vectors: Operand  # across B and C
    packed: Operand = 0
    add: Operand = 0
    backwards: Operand = 0  # take the panels last to first, while the last ones are still in cache


def emit_product(
    code: Function, vectors: Vectors, operands: Operands, last: Pointer, team: Operand
) -> None:
    """`last` is the last panel's `panel_code`. A `team` of threads shares out the panels."""
    record = code.record([*operands, last])
    thread_pool.share(code, code.library(product_job(vectors)), record, team)


@functools.cache
def product_job(vectors: Vectors) -> Module:
    """job(record, part, parts) does one share of the panels.

    The record is the `Operands`, and then the address of the last panel's `panel_code`.
    """
    module = vectors.module("product")
    code = module.function(module.name, "record", "part", "parts")
    *fields, last = (code["record"].pointer("i64")[i] for i in range(len(Operands._fields) + 1))
    a, a_row, a_depth, b, b_step, c, c_step, rows, depth, across, packed, add, backwards = fields
    width = across * vectors.lanes
    panels = (width + (vectors.panel - 1)) // vectors.panel
    first = panels * code["part"] // code["parts"]
    stop = panels * (code["part"] + 1) // code["parts"]
    full = code.library(panel_code(vectors, vectors.across)).address()

    with code.loop(0, rows, ROW_BLOCK) as row, code.loop(0, depth, DEPTH_BLOCK) as k:
        height, deep = (rows - row).at_most(ROW_BLOCK), (depth - k).at_most(DEPTH_BLOCK)
        block = _Block(a.pointer(vectors.kind) + (row * a_row + k * a_depth), a_row, a_depth)
        if vectors.paired:
            block = _paired_block(code, vectors, block, height, deep)
        with code.loop(first, stop) as turn:
            left = backwards.differs(0).choose(first + stop - 1 - turn, turn) * vectors.panel
            own = (width - left).at_most(vectors.panel)
            in_panels = packed.differs(0)
            step = in_panels.choose(own, b_step)
            offset = in_panels.choose(
                left * depth + (k >> int(vectors.paired)) * own, left + k * step
            )
            panel = b.pointer(vectors.kind) + offset
            if vectors.paired:  # packed panels are in pairs already
                spare = code.allocate("float", vectors.lanes, DEPTH_BLOCK // 2 * vectors.across)
                with code.when(packed.equals(0)):
                    pair = code.library(pairs.pair_rows(vectors))
                    code.call(pair, panel, step, deep, own, spare, own)
                panel = in_panels.choose(panel.address(), spare.address()).pointer("float")
                step = own
            code.call(
                own.equals(vectors.panel).choose(full, last).pointer("i64"),
                *(*block, panel, step),
                *(c.pointer(vectors.kind) + (row * c_step + left), c_step),
                *(height, (deep + 1) >> 1 if vectors.paired else deep, add | k),
            )
    return module


class _Block(NamedTuple):
    """A part of A."""

    start: Pointer
    row_step: Val
    depth_step: Val


def _paired_block(code: Function, vectors: Vectors, a: _Block, rows: Val, depth: Val) -> _Block:
    """One of A's two steps is 1. The copy's other step is no power of two, to spare the cache."""
    lanes = vectors.lanes
    long, wide = DEPTH_BLOCK // 2 + lanes, ROW_BLOCK + lanes
    copy, along = code.allocate("float", lanes, long * wide // lanes), a.depth_step.equals(1)
    with code.when(along):
        pair = code.library(pairs.pair_columns(vectors))
        code.call(pair, a.start, a.row_step, rows, depth, copy, long)
    with code.when(along.equals(False)):
        pair = code.library(pairs.pair_rows(vectors))
        code.call(pair, a.start, a.depth_step, depth, rows, copy, wide)
    return _Block(copy, along.choose(long, 1), along.choose(1, wide))


@functools.cache
def panel_code(vectors: Vectors, across: int) -> Module:
    """The product for one panel that is `across` vectors wide."""
    module = vectors.module(f"panel{across}")
    parameters = "a a_row a_depth b b_step c c_step rows depth add"
    code = module.function(module.name, *parameters.split())
    done = Variable(code.constant(0))
    with code.repeat(lambda: done.get() < code["rows"]):
        row = done.get()
        left = code["rows"] - row
        # Two even tiles at the end are faster than a full one and a sliver.
        height = ((left > HEIGHT) & (left < 2 * HEIGHT)).choose(left >> 1, left.at_most(HEIGHT))
        a = code["a"].pointer(vectors.kind) + row * code["a_row"]
        c = code["c"].pointer(vectors.kind) + row * code["c_step"]
        for rows in range(1, HEIGHT + 1):
            with code.when(height.equals(rows)):
                _tile(code, vectors, a, c, rows, across)
        done.set(row + height)
    return module


def _tile(code: Function, vectors: Vectors, a: Pointer, c: Pointer, rows: int, across: int) -> None:
    lanes, depth = vectors.lanes, code["depth"]
    cells = [(i, j) for i in range(rows) for j in range(across)]
    # A small tile takes several k in turn, into separate sums, so as not to wait on any of them.
    ways = 1 << ((BUSY - 1) // len(cells)).bit_length() if len(cells) < HEIGHT else 1
    zero = code.constant(0, vectors.kind, lanes)
    sums = [{cell: Variable(zero) for cell in cells} for _ in range(ways)]
    a_rows = [a + code["a_row"] * i for i in range(rows)]

    def fused(x: Val, y: Val, total: Val) -> Val:
        return (
            pairs.multiply_add(x, y, total) if vectors.paired else x.intrinsic("fmuladd", y, total)
        )

    def multiply_add(k: Val, into: dict[tuple[int, int], Variable]) -> None:
        b = code["b"].pointer(vectors.kind) + k * code["b_step"]
        weights = [(b + j * lanes).load(lanes) for j in range(across)]
        offset = k * code["a_depth"]
        for i in range(rows):
            x = a_rows[i][offset].splat(lanes)
            for j in range(across):
                into[i, j].set(fused(x, weights[j], into[i, j].get()))

    even = depth & -ways
    with code.loop(0, even, ways) as k:
        for way in range(ways):
            multiply_add(k + way, sums[way])
    if ways > 1:
        with code.loop(even, depth) as k:
            multiply_add(k, sums[0])
    while len(sums) > 1:
        spare, *sums = sums
        for cell in cells:
            sums[0][cell].set(sums[0][cell].get() + spare[cell].get())
        sums.append(sums.pop(0))

    places = {(i, j): c + code["c_step"] * i + j * lanes for i, j in cells}
    with code.when(code["add"].differs(0)):
        for cell, place in places.items():
            sums[0][cell].set(sums[0][cell].get() + place.load(lanes))
    for cell, place in places.items():
        place.store(sums[0][cell].get())
