"""Make each product with weights one wide product for each thing that is multiplied.

    z = concat([h, x])                  fh, ih = split(h @ [Wf.T[:n] | Wi.T[:n]])
    f = z @ Wf.T                →       fx, ix = split(x @ [Wf.T[n:] | Wi.T[n:]])
    i = z @ Wi.T                        f, i = fh + fx, ih + ix

The matrices in brackets become new inputs of the step, packed once a call. Taking the concat apart
lets x's product leave the recurrence, and spares x's gradient where nobody wants it. A product of
two values that both change is written as a multiplication and a sum.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from minigrad import ops
from minigrad.compiler.matrices import Block, Matrix
from minigrad.compiler.passes.rows import Role
from minigrad.tensors import Value
from minigrad.tracing.program import Instruction, Program, Spec
from minigrad.tracing.rewriting import input_specs, is_transpose, makers, shaped, trace


class Factor(NamedTuple):
    """A value that is multiplied by weights. `columns` says that it is the B of `W @ B`."""

    slot: int
    columns: bool


def merge_products(
    step: Program, roles: tuple[Role, ...], dtype: Any
) -> tuple[Program, list[Matrix]]:
    """The new step takes one more input for each matrix."""
    blocks: dict[Factor, list[Block]] = defaultdict(list)
    terms: dict[Instruction, list[tuple[Factor, int]]] = defaultdict(list)
    made_by = makers(step)
    for instruction in step.instructions:
        if instruction.op is ops.matmul:
            for factor, block in _terms(instruction, step, roles, made_by):
                terms[instruction].append((factor, len(blocks[factor])))
                blocks[factor].append(block)
    matrices = {factor: Matrix(tuple(parts)) for factor, parts in blocks.items()}

    def merged(*inputs: Value) -> list[Value]:
        packed = dict(zip(matrices, inputs[len(roles) :]))
        seen: dict[int, Value] = {}

        def term(factor: Factor, number: int) -> Value:
            x = ops.swapaxes(seen[factor.slot], -1, -2) if factor.columns else seen[factor.slot]
            product = shaped(x, (math.prod(x.shape[:-1]), x.shape[-1])) @ packed[factor]
            starts = matrices[factor].starts
            part = ops.split(product, starts[1:], 1)[number] if len(starts) > 1 else product
            part = shaped(part, (*x.shape[:-1], part.shape[1]))
            return ops.swapaxes(part, -1, -2) if factor.columns else part

        def rewriter(instruction: Instruction, operands: list[Value]) -> Value:
            seen.update(zip(instruction.inputs, operands))
            if instruction in terms:
                first, *rest = (term(*each) for each in terms[instruction])
                return sum(rest, first)
            return _multiply_and_sum(*operands) if instruction.op is ops.matmul else None

        return step(*inputs[: len(roles)], rewriter=rewriter)

    specs = input_specs(step) + [Spec(matrix.shape, dtype) for matrix in matrices.values()]
    return trace(merged, specs), list(matrices.values())


def _terms(
    product: Instruction, step: Program, roles: tuple[Role, ...], made_by: dict[int, Instruction]
) -> Iterator[tuple[Factor, Block]]:
    """The product as a sum of factors times blocks of weights. Nothing, if it has no weights."""

    def weights(slot: int) -> Block | None:
        maker = made_by.get(slot)
        if maker is not None:
            block = weights(maker.inputs[0]) if is_transpose(maker) else None
            return block and block.transposed()
        source, shape = step.inputs.index(slot), step.specs[slot].shape
        if roles[source] is not Role.SHARED or len(shape) != 2:
            return None
        return Block.whole(source, product.outputs[0], shape)

    a, b = product.inputs
    if block := weights(b):
        factor = Factor(a, columns=False)
    elif block := weights(a):
        factor, block = Factor(b, columns=len(step.specs[b].shape) > 1), block.transposed()
    else:
        return

    axis = len(step.specs[factor.slot].shape) - 1 - factor.columns
    maker = made_by.get(factor.slot)
    joined = maker and maker.op is ops.concat_op and dict(maker.settings)["axis"] == axis
    start = 0
    for slot in maker.inputs if maker and joined else [factor.slot]:
        depth = step.specs[slot].shape[axis]
        yield Factor(slot, factor.columns), block.rows(start, depth)
        start += depth


def _multiply_and_sum(a: Value, b: Value) -> Value:
    if b.ndim == 1:
        return ops.sum(a * b, -1)
    return ops.sum(a[..., None] * (b if a.ndim == 1 else b[..., None, :, :]), -2)
