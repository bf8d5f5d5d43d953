"""Expressions in a textbook's algebra, and the identities that keep them short.

A term has no axes of size 1, so it is a number, a column vector, a matrix or a higher array. Only
the transpose of a vector, as a factor of a product, is a row.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from minigrad.tensors import Shape


@dataclass(frozen=True, eq=False)
class Term:
    op: str
    args: tuple[Term, ...]
    shape: Shape
    detail: Any


_TERMS: weakref.WeakValueDictionary[Any, Term] = weakref.WeakValueDictionary()


def term(op: str, args: Sequence[Term], shape: Shape, detail: Any = None) -> Term:
    """Equal terms are one object, so a value that is used twice is seen to be."""
    fields = op, tuple(args), squeezed(shape) if op != "transposed" else shape, detail
    return _TERMS.setdefault(fields, Term(*fields))


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(n for n in shape if n != 1)


def number(value: float, shape: Shape = ()) -> Term:
    return negative(number(-value, shape)) if value < 0 else term("number", [], shape, float(value))


ZERO, ONE = number(0), number(1)


def shifted(x: Term, steps: int) -> Term:
    """x as it is that many steps later."""
    return term("shifted", [], x.shape, (x, steps))


def negative(x: Term) -> Term:
    return x.args[0] if x.op == "negative" else term("negative", [x], x.shape)


def transposed(x: Term) -> Term:
    if x.op == "transposed":
        return x.args[0]
    if not x.shape or x.op == "diag":
        return x
    if len(x.shape) == 2 and x.op == "dot":
        return dot(*map(transposed, reversed(x.args)))
    if len(x.shape) == 2 and x.op in ("add", "negative") and all(y.shape for y in x.args):
        return term(x.op, [*map(transposed, x.args)], x.shape[::-1])
    return term("transposed", [x], (*x.shape, 1)[1::-1])


def dot(a: Term, b: Term) -> Term:
    """The matrix product."""
    if a.op == "negative":
        return negative(dot(a.args[0], b))
    if b.op == "negative":
        return negative(dot(a, b.args[0]))
    if len(b.shape) == 1 and a.op == "diag":
        return elementwise("multiply", [a.args[0], b], b.shape)
    if len(b.shape) == 1 and a.op == "dot" and any(x.op == "diag" for x in a.args):
        return dot(a.args[0], dot(a.args[1], b))
    return term("dot", [a, b], a.shape[:1] + b.shape[1:])


def spread(x: Term, axes: Sequence[int], shape: Shape) -> Term:
    """x, with its own axes at `axes`, repeated along the others of `shape`."""
    if len(axes) == len(shape):
        return x
    if x.op == "number":
        return number(x.detail, shape)
    x, own = _unspread(x)
    return term("spread", [x], shape, tuple(axes[i] for i in own))


def _unspread(x: Term) -> tuple[Term, Shape]:
    if x.op == "number":
        return number(x.detail), ()
    return (x.args[0], x.detail) if x.op == "spread" else (x, tuple(range(len(x.shape))))


def aligned(x: Term, axes: Sequence[int], shape: Shape) -> Term:
    """x, with its own axes at `axes`, as it is written beside an array of `shape`."""
    if len(axes) in (0, len(shape)):
        return x
    if len(shape) > 2:
        key = [":" if axis in axes else "None" for axis in range(len(shape))]
        return term("index", [x], x.shape, ", ".join(key))
    ones = number(1, (shape[1 - axes[0]],))
    return dot(ones, transposed(x)) if axes[0] else dot(x, transposed(ones))


def elementwise(op: str, operands: Sequence[Term], shape: Shape) -> Term:
    """An op on operands of one shape. Those that were spread to it are written as they were."""
    cores, places = zip(*map(_unspread, operands))
    used = sorted({axis for axes in places for axis in axes})
    places = tuple(tuple(map(used.index, axes)) for axes in places)
    inner = tuple(shape[i] for i in used)
    if op == "multiply" and len(inner) == 2 and min(map(len, places)) == 1:
        return spread(_scaled(dict(zip(places, cores)), inner), used, shape)
    if op == "or" and cores[1] is ZERO:  # as in a clip with one bound
        return operands[0]
    args = [aligned(x, axes, inner) for x, axes in zip(cores, places)]
    simplify = {"add": _add, "subtract": _subtract, "multiply": _multiply, "divide": _divide}
    result = simplify[op](args[0], args[1], inner) if op in simplify else term(op, args, inner)
    return spread(result, used, shape)


def _scaled(factors: dict[Shape, Term], shape: Shape) -> Term:
    """A column times a row is their outer product, and either scales a matrix as a diagonal."""
    column, row, matrix = map(factors.get, [(0,), (1,), (0, 1)])
    if column and row:
        return dot(column, transposed(row))
    assert matrix
    diagonal = term("diag", [*filter(None, [column, row])], (shape[row is not None],) * 2)
    return dot(diagonal, matrix) if column else dot(matrix, diagonal)


def _add(a: Term, b: Term, shape: Shape) -> Term:
    if ZERO in (a, b):
        return b if a is ZERO else a
    if b is a or (a.op == "add" and b is a.args[1]):  # as from the two factors of x * x
        return _add(ZERO if b is a else a.args[0], _multiply(number(2), b, b.shape), shape)
    if a.op == b.op == "vector":  # the gradients of a vector's slices, each among zeros
        pieces = [(span, x) for span, x in (*spans(a), *spans(b)) if _unspread(x)[0] is not ZERO]
        if len({i for span, _ in pieces for i in span}) == sum(len(span) for span, _ in pieces):
            return among_zeros({span.start: x for span, x in pieces}, shape[0])
    return term("add", [a, b], shape)


def _subtract(a: Term, b: Term, shape: Shape) -> Term:
    return _add(a, b if b is ZERO else negative(b), shape)


def _multiply(a: Term, b: Term, shape: Shape) -> Term:
    if ONE in (a, b):
        return b if a is ONE else a
    if a.op == "negative":
        return negative(_multiply(a.args[0], b, shape))
    if b.op == "negative":
        return negative(_multiply(a, b.args[0], shape))
    return term("power", [a, number(2)], shape) if a is b else term("multiply", [a, b], shape)


def _divide(a: Term, b: Term, shape: Shape) -> Term:
    if a.op == "negative":
        return negative(_divide(a.args[0], b, shape))
    return a if b is ONE else term("divide", [a, b], shape)


def vector(parts: Sequence[Term]) -> Term:
    """Numbers and vectors, one under another."""
    parts = [x for x in parts if x.shape != (0,)]
    size = sum(math.prod(x.shape) for x in parts)
    return parts[0] if len(parts) == 1 else term("vector", parts, (size,))


def spans(joined: Term) -> Iterator[tuple[range, Term]]:
    stop = 0
    for x in joined.args:
        start, stop = stop, stop + math.prod(x.shape)
        yield range(start, stop), x


def among_zeros(pieces: dict[int, Term], size: int) -> Term:
    """A vector that has each piece from its own position on."""
    parts, stop = list[Term](), 0
    for start, x in sorted(pieces.items()):
        parts += number(0, (start - stop,)), x
        stop = start + math.prod(x.shape)
    return vector([*parts, number(0, (size - stop,))])


def slice_text(span: range, size: int) -> str:
    if len(span) == 1:
        return str(span[0])
    start, stop = span.start or "", span.stop if 0 <= span.stop < size else ""
    return f"{start}:{stop}" + (f":{span.step}" if span.step != 1 else "")


def part(x: Term, span: range) -> Term:
    """Some elements of a vector. Those of a sum of terms Wᵀ v come from some columns of each W."""
    key, shape = slice_text(span, x.shape[0]), (len(span),)
    if x.op == "vector" and span in (pieces := dict(spans(x))):
        return pieces[span]
    if not _is_pulled_back(x):
        return term("index", [x], shape, key)
    a, b = x.args
    if x.op == "add":
        return _add(part(a, span), part(b, span), shape)
    return dot(transposed(term("index", a.args, b.shape + shape, f":, {key}")), b)


def _is_pulled_back(x: Term) -> bool:
    if x.op == "add":
        return all(map(_is_pulled_back, x.args))
    return x.op == "dot" and x.args[0].op == "transposed" and x.args[0].args[0].op == "symbol"
