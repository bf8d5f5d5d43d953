"""Turns an instruction into a term.

    hx @ W.T        →   W hx             v[:, :, None] * k[:, None]   →   v kᵀ
    (q * k).sum(-1) →   qᵀ k             (S * q[:, None]).sum(-1)     →   S q

What matrix algebra has no sign for keeps NumPy's: `transpose(x, (1, 0, 2))`, `x[:, None]`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Kind
from minigrad.random import uniform_op
from minigrad.tensors import Array, Shape
from minigrad.tracing.axes import WHOLE
from minigrad.tracing.program import Instruction, Spec
from minigrad.tracing.rewriting import literal_op
from minigrad.viz.common import operands
from minigrad.viz.equations import terms
from minigrad.viz.equations.terms import Term, dot, squeezed, term, transposed
from minigrad.viz.figures.boxes import border_op

Key = Sequence[object]

LOGIC = {"add": "or", "bitwise_or": "or", "bitwise_and": "and", "invert": "not"}  # on booleans


def translated(each: Instruction, xs: Sequence[Term], specs: Sequence[Spec]) -> list[Term]:
    """A term for each output, given one for each input. `specs` are the program's."""
    op, shapes = each.op, [specs[slot].shape for slot in each.inputs]
    results, axis = [specs[slot].shape for slot in each.outputs], each.get("axis")
    if op in (ops.split_op, ops.unstack_op):
        cuts = each.get("cuts")
        items = range(len(results)) if cuts is None else zip((0, *cuts), (*cuts, None))
        keys = ([*[WHOLE] * axis, item] for item in items)
        return [_gathered("index", key, xs, shapes, y) for key, y in zip(keys, results)]

    (y,), xs = results, operands(op, xs)
    if op is literal_op:
        return [constant(np.asarray(each.run()[0]))]
    if op is uniform_op:
        return [term("uniform", [terms.ZERO, terms.ONE], y)]
    if op.kind is Kind.ELEMENTWISE or op is ops.broadcast_op:
        return [_elementwise(each, [*map(_spread, xs, shapes, [y] * len(xs))], specs)]
    if op.kind is Kind.CONTRACTION:
        return [_product(xs, shapes, y)]
    if op.kind is Kind.GATHER:
        return [_gathered(op.name, each.get("key"), xs, shapes, y)]
    if op.kind is Kind.JOIN:
        return [_joined(xs, shapes, y, axis)]
    if op is ops.reshape_op:
        x = xs[0].args[0] if xs[0].op == "reshape" else xs[0]
        return [x if x.shape == squeezed(y) else term("reshape", [x], y, str(squeezed(y)))]
    if op is ops.transpose_op:
        return [_permuted(xs[0], _renumbered(each.get("axes"), shapes[0]), y)]
    xs += [terms.number(x) for _, x in each.settings if isinstance(x, float) and x]
    if axis is not None:
        return [_along(op.name, xs, _renumbered(np.ravel(axis), shapes[0]), y)]
    return [term(op.name, xs, y)]


def constant(array: Array) -> Term:
    array = array.squeeze()
    if not array.ndim or (array == array.flat[0]).all():
        return terms.number(array.flat[0].item(), array.shape)
    rows = [constant(np.asarray(row)) for row in array]
    return terms.vector(rows) if array.ndim == 1 else term("stack", rows, array.shape, "axis=0")


def _renumbered(axes: Iterable[int], shape: Shape) -> Shape:
    """Axes of an array, as those of its term."""
    return tuple(len(squeezed(shape[:axis])) for axis in axes if shape[axis] != 1)


def _restored(x: Term, shape: Shape) -> Term:
    """x with its axes of size 1, for an op that counts them."""
    key = ", ".join("None" if n == 1 else ":" for n in shape)
    return term("index", [x], shape, key) if 1 in shape else x


def _spread(x: Term, shape: Shape, y: Shape) -> Term:
    axes = [axis for axis, n in enumerate(shape, len(y) - len(shape)) if n != 1]
    return terms.spread(x, _renumbered(axes, y), squeezed(y))


def _elementwise(each: Instruction, xs: list[Term], specs: Sequence[Spec]) -> Term:
    op, name, shape = each.op, each.op.name, xs[0].shape
    kinds = specs[each.inputs[0]].kind + specs[each.outputs[0]].kind
    if op is ops.astype_op and kinds in ("fi", "fu"):
        name = "trunc"
    elif op is ops.astype_op and kinds[1] == "b":
        name, xs = "not_equal", [*xs, terms.ZERO]
    elif op in (ops.astype_op, ops.identity, ops.require_op, ops.broadcast_op, border_op):
        return xs[0]
    elif op is ops.negative:
        name, xs = "subtract", [terms.ZERO, *xs]
    elif kinds == "bb":
        name = LOGIC.get(name, name)
    numbers = [terms.number(x) for _, x in each.settings if isinstance(x, int | float)]
    return terms.elementwise(name, xs + numbers, shape)


def _product(xs: Sequence[Term], shapes: list[Shape], y: Shape) -> Term:
    (a, b), (left, right) = xs, shapes
    if squeezed(left[:-2] + right[:-2]):
        shapes = [shape[1:] if shape[:-2][:1] == (1,) else shape for shape in shapes]  # the batch
        return term("matmul", [*map(_restored, xs, shapes)], y)
    if left[-1] == 1 and not (a.shape and b.shape):
        return terms.elementwise("multiply", [a, b], a.shape or b.shape)
    if left[-1] == 1:
        return dot(a, transposed(b))
    if len(a.shape) == 2:
        return dot(a, b)
    is_weight = b.op == "symbol" and not b.detail.timed  # wᵀ x, and not xᵀ w
    return dot(transposed(b), a) if len(b.shape) == 2 or is_weight else dot(transposed(a), b)


def _permuted(x: Term, order: Shape, y: Shape) -> Term:
    if list(order) == sorted(order):
        return x
    return transposed(x) if len(order) == 2 else term("transpose", [x], y, str(order))


def _joined(xs: Sequence[Term], shapes: list[Shape], y: Shape, axis: int) -> Term:
    if len(xs) == 1 or not squeezed(y[:axis] + y[axis + 1 :]):
        return terms.vector(xs)
    detail = f"axis={len(squeezed(y[:axis]))}"
    if all(len(x.shape) < len(squeezed(y)) for x in xs):
        return term("stack", xs, y, detail)
    kept = [tuple(n for n, whole in zip(shape, y) if whole != 1) for shape in shapes]
    return term("concat", [*map(_restored, xs, kept)], y, detail)


def _along(op: str, xs: Sequence[Term], axes: Shape, y: Shape) -> Term:
    x, rank = xs[0], len(xs[0].shape)
    if not axes and op in ("sum", "mean", "max", "min", "logsumexp", "cumsum", "flip"):
        return x
    if op == "sum" and x.op == "multiply" and rank == 1 and all(z.shape for z in x.args):
        return dot(transposed(x.args[0]), x.args[1])
    if op == "sum" and rank == 2 and len(axes) == 1:
        return dot(x if axes[0] else transposed(x), terms.number(1, (x.shape[axes[0]],)))
    detail = f"axis={axes[0] if len(axes) == 1 else axes}"
    return term(op, xs, y, detail if len(axes) < rank else None)


def _gathered(op: str, key: Key, xs: Sequence[Term], shapes: list[Shape], y: Shape) -> Term:
    """`x[key]`, or for "scatter", zeros to which x is added at the key."""
    x, table = xs[0], shapes[0] if op == "index" else y
    arrays, items = iter(xs[1:]), [k for k in key if k is not None]
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [WHOLE] * (len(table) - len(items) + (... in items))
    picks = [(_picked(k, n, arrays), n) for k, n in zip(items, table)]
    live = [(k, n) for k, n in picks if n != 1]
    if sum(map(_is_array, picks)) > sum(map(_is_array, live[:1])):
        # Where such arrays put their axes depends on all of the key, so every axis stays.
        arrays = map(_restored, xs[1:], shapes[1:])
        live = [(_picked(k, n, arrays), n) for k, n in zip(items, table)]
        x = _restored(x, table) if op == "index" else x
    else:
        table = squeezed(table)
    while live and live[-1][0] == range(live[-1][1]):
        live.pop()
    if not live:
        return x
    if len(table) == 1 and isinstance(span := live[0][0], range) and span.step == 1:
        return terms.part(x, span) if op == "index" else terms.among_zeros({span.start: x}, *table)
    text = ", ".join("{}" if isinstance(k, Term) else terms.slice_text(k, n) for k, n in live)
    indices = [k for k, _ in live if isinstance(k, Term)]
    return term(op, [x, *indices], y, text if op == "index" else f"{table}, [{text}]")


def _picked(k: Any, size: int, arrays: Iterator[Term]) -> range | Term:
    if k is ops.ARRAY:
        return next(arrays)
    if isinstance(k, ops.Each):
        counted = constant(np.arange(k.size))
        return _restored(counted, (k.size, *[1] * k.trailing)) if k.size > 1 else range(1)
    return range(size)[slice(*k) if isinstance(k, tuple) else slice(k, k + 1 or None)]


def _is_array(pick: tuple[range | Term, int]) -> bool:
    return isinstance(pick[0], Term) and pick[0].shape != ()
