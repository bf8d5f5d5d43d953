"""The bfloat16 form of a product's factors: two neighbours along its depth in each 32 bits.

    a0 a1 a2 a3 a4      →      [a0 a1] [a2 a3] [a4 0]

One instruction multiplies two pairs and adds both products to a float32. To the product kernel a
matrix of pairs is just a matrix that is half as deep.
"""

import functools

from minigrad.compiler.llvm.ir import Module, Val
from minigrad.compiler.llvm.target import Vectors


def multiply_add(a: Val, b: Val, total: Val) -> Val:
    code, lanes = total.code, 2 * total.lanes
    halves = (code.emit("bfloat", lanes, f"bitcast {x} to <{lanes} x bfloat>") for x in (a, b))
    return code.external("llvm.x86.avx512bf16.dpbf16ps.512", "float", total.lanes, total, *halves)


def rounded(low: Val, high: Val) -> Val:
    """The 16 bits of each float of two vectors: the nearest, or the even one of two."""
    name, lanes = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", 2 * low.lanes
    return low.code.external(name, "bfloat", lanes, high, low)


def _in_floats(halves: Val) -> Val:
    lanes = halves.lanes // 2
    return halves.code.emit("float", lanes, f"bitcast {halves} to <{lanes} x float>")


@functools.cache
def pair_rows(vectors: Vectors) -> Module:
    """Pairs each even row with the next. The target has whole vectors, and may be the source."""
    module, lanes = vectors.module("pair_rows"), vectors.lanes
    code = module.function(module.name, "source", "step", "rows", "width", "target", "target_step")
    source, target = code["source"].pointer("float"), code["target"].pointer("float")
    in_turn = [lane + side for lane in range(lanes) for side in (0, lanes)]
    with code.loop(0, code["rows"], 2) as row, code.loop(0, code["width"], lanes) as column:
        place, left = source + (row * code["step"] + column), code["width"] - column
        second = (place + code["step"]).load_some(lanes, (row + 1 < code["rows"]).choose(left, 0))
        halves = rounded(place.load_some(lanes, left), second)
        pairs = _in_floats(halves.shuffle(halves, in_turn))
        (target + ((row >> 1) * code["target_step"] + column)).store(pairs)
    return module


@functools.cache
def pair_columns(vectors: Vectors) -> Module:
    """Pairs each even column with the next. The target's rows are whole vectors."""
    module, lanes = vectors.module("pair_columns"), vectors.lanes
    code = module.function(module.name, "source", "step", "rows", "width", "target", "target_step")
    source, target = code["source"].pointer("float"), code["target"].pointer("float")
    with code.loop(0, code["rows"]) as row, code.loop(0, code["width"], 2 * lanes) as column:
        place, left = source + (row * code["step"] + column), code["width"] - column
        low, high = ((place + i).load_some(lanes, left - i) for i in (0, lanes))
        pairs = _in_floats(rounded(low, high))
        (target + (row * code["target_step"] + (column >> 1))).store(pairs)
    return module
