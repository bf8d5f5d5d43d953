"""Make each product with weights one wide product for each thing that is multiplied.

    z = concat([h, x])                  fh, ih = split(h @ concat([Wf[:n], Wi[:n]], 1))
    f = z @ Wf                  →       fx, ix = split(x @ concat([Wf[n:], Wi[n:]], 1))
    i = z @ Wi                          f, i = fh + fx, ih + ix

The weights always come on the right, as (depth, width) or as (heads, depth, width), and what is
done to them is hoisted afterwards. Taking the concat apart lets x's product leave the recurrence,
and spares x's gradient where nobody wants it.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from minigrad import ops
from minigrad.tensors import Shape, Value
from minigrad.tracing.program import Instruction, Program
from minigrad.tracing.rewriting import shaped, trace


class Factor(NamedTuple):
    """A value that is multiplied by weights with these stack axes. It may be the B of `W @ B`."""

    slot: int
    on_the_right: bool
    stack: Shape


class Term(NamedTuple):
    """The weights that a factor meets: part `number` of them, if they are cut at these depths."""

    weights: int
    cuts: Shape
    number: int


def merge_products(step: Program, weights: Container[int]) -> Program:
    """`weights` are the inputs that are the same for all steps and rows."""
    terms: dict[Factor, list[Term]] = defaultdict(list)
    sums: dict[Instruction, list[tuple[Factor, int]]] = defaultdict(list)
    for each in step.instructions:
        for factor, term in _terms(each, step, weights):
            sums[each].append((factor, len(terms[factor])))
            terms[factor].append(term)

    def merged(*inputs: Value) -> list[Value]:
        values = dict(zip(step.inputs, inputs))

        @functools.cache
        def products(factor: Factor) -> list[Value]:
            blocks = [_block(values[term.weights], factor, term) for term in terms[factor]]
            edges = [*itertools.accumulate(block.shape[-1] for block in blocks[:-1])]
            y = _product(
                values[factor.slot], ops.concat(blocks, -1) if edges else blocks[0], factor
            )
            parts = ops.split(y, edges, -1) if edges else [y]
            return [_turned(part) if factor.on_the_right else part for part in parts]

        def rewriter(instruction: Instruction, operands: list[Value]) -> Value:
            values.update(zip(instruction.inputs, operands))
            if instruction not in sums:
                return None
            total = functools.reduce(ops.add, [products(f)[i] for f, i in sums[instruction]])
            return shaped(total, step.specs[instruction.outputs[0]].shape)

        return step(*inputs, rewriter=rewriter)

    return trace(merged, step.specs_of(step.inputs)) if sums else step


def _terms(
    product: Instruction, step: Program, weights: Container[int]
) -> list[tuple[Factor, Term]]:
    """The product as a sum of factors times blocks of weights. Nothing, if it has no weights."""
    if product.op is not ops.matmul or 0 in step.specs[product.outputs[0]].shape:
        return []
    on_the_right = product.inputs[1] not in weights
    x, w = product.inputs[:: -1 if on_the_right else 1]
    shape = step.specs[w].shape
    if w not in weights or len(shape) < 2 or 0 in shape:
        return []
    rank = len(step.specs[x].shape)
    axis, maker = max(rank - 1 - on_the_right, 0), step.makers.get(x)
    joined = maker and maker.op is ops.concat_op and maker.get("axis") == axis
    parts = [s for s in maker.inputs if step.specs[s].shape[axis]] if maker and joined else [x]
    cuts = tuple(itertools.accumulate(step.specs[slot].shape[axis] for slot in parts[:-1]))
    return [(Factor(s, on_the_right, shape[:-2]), Term(w, cuts, i)) for i, s in enumerate(parts)]


def _turned(x: Value) -> Value:
    return ops.swapaxes(x, -1, -2) if x.ndim > 1 else x


def _block(w: Value, factor: Factor, term: Term) -> Value:
    w = _turned(w) if factor.on_the_right else w
    heads = math.prod(factor.stack)
    w = shaped(w, (heads, *w.shape[-2:]) if heads > 1 else w.shape[-2:])
    return ops.split(w, term.cuts, -2)[term.number] if term.cuts else w


def _product(x: Value, w: Value, factor: Factor) -> Value:
    """x @ w, where each axis of x that is no head's counts among its rows."""
    x = _turned(x) if factor.on_the_right else x
    x = x if x.ndim > 1 else x[None]
    padded = (1,) * (x.ndim - 2 - len(factor.stack)) + factor.stack
    own = (1,) * (len(padded) + 2 - x.ndim) + x.shape[:-2]
    shape = (*map(max, own, padded), *x.shape[-2:])
    heads = [axis for axis, size in enumerate(padded) if size > 1]
    order = heads + [axis for axis in range(len(shape)) if axis not in heads]
    x = ops.transpose(ops.broadcast_to(x, shape), tuple(order))
    y = shaped(x, (*w.shape[:-2], x.size // math.prod(w.shape[:-1]), w.shape[-2])) @ w
    y = shaped(y, (*x.shape[:-1], w.shape[-1]))
    return ops.transpose(y, tuple(map(order.index, range(len(order)))))
