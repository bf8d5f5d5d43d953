"""Give each value a place in memory, and turn each op into statements.

    a, b = split(z)                 t[0:8] = tanh(z[0:8])
    y = concat([tanh(a), b])   →    t[8:16] = z[8:16]

Reshapes, slices and the like become strides. A value that would only be copied into another buffer,
as by a concat, is computed there in the first place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad import ops
from minigrad.compiler.statements import (
    WIDEST_TOTAL,
    Assign,
    Buffer,
    Place,
    Statement,
    View,
    dense_strides,
    round_up,
)
from minigrad.graph import Kind, Op
from minigrad.tensors import Shape
from minigrad.tracing.axes import Picks
from minigrad.tracing.program import Instruction, Program, Spec
from minigrad.tracing.rewriting import is_uniform, literal_op

FOLDS = {ops.sum_op: ops.add, ops.max_op: ops.maximum, ops.min_op: ops.minimum}
SHORT = 5  # an axis that is shorter than this makes poor vectors

# (index, size, stride, offset) -> offset + index · stride, for an index that may count from the end
offset_op = Op("offset", Kind.ELEMENTWISE, lambda i, size, stride, start: start + i % size * stride)


def neutral(fold: Op, dtype: np.dtype[Any]) -> Any:
    """What a fold starts from."""
    if fold is ops.add:
        return 0
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if fold is ops.maximum else np.iinfo(dtype).max
    ends = (-math.inf, math.inf) if dtype.kind == "f" else (False, True)
    return ends[fold is ops.minimum]


def _longest_last(order: Sequence[int], shape: Shape) -> list[int]:
    """The axes that a loop runs over, with a longer one for the vectors if the last is short."""
    order = [axis for axis in order if shape[axis] != 1]
    longest = max(order, key=shape.__getitem__, default=0)
    if order and shape[order[-1]] < SHORT and shape[longest] >= 2 * SHORT:
        order.append(order.pop(order.index(longest)))
    return order


class Machine(NamedTuple):
    """What lowering needs to know of the processor, and of the precision that was asked for."""

    vector_bytes: int
    bfloat16: bool = False

    def pairs(self, factor: View) -> bool:
        return self.bfloat16 and factor.dtype == np.float32


class Lowering:
    """The statements of one program. A subclass says what its scans and large products become."""

    place: Place  # of what it computes

    def __init__(self, program: Program, machine: Machine) -> None:
        self.program, self.machine, self.vector_bytes = program, machine, machine.vector_bytes
        self.values: dict[int, View] = {}
        self.statements: list[Statement] = []
        self.movable: set[Buffer] = set()

    def scan(self, instruction: Instruction) -> list[View]:
        raise NotImplementedError

    def table(self, values: Any) -> View:
        """A literal whose elements differ."""
        raise NotImplementedError

    def on_the_kernel(self, instruction: Instruction, a: View, b: View) -> View | None:
        """a @ b, for stacks of one shape, if the product kernel is the way to compute it."""
        raise NotImplementedError

    def operand(self, slot: int) -> View:
        """A value, as element-wise work should read it."""
        return self.values[slot]

    def instruction(self, instruction: Instruction) -> None:
        specs = self.program.specs_of(instruction.outputs)
        if instruction.get("scan"):
            results = self.scan(instruction)
        elif all(0 in spec.shape for spec in specs):
            results = [View.literal(0, spec.dtype, spec.shape) for spec in specs]
        elif instruction.op.kind is Kind.VIEW:
            results = self.views(instruction, self.values[instruction.inputs[0]], specs)
        else:
            results = [self.compute(instruction, specs[0])]
        self.values.update(zip(instruction.outputs, results))

    def views(self, instruction: Instruction, x: View, specs: list[Spec]) -> list[View]:
        op, axis = instruction.op, instruction.get("axis")
        if op is ops.reshape_op:
            return [self.reshaped(x, specs[0].shape)]
        if op is ops.broadcast_op:
            return [x.broadcast(specs[0].shape)]
        if op is ops.transpose_op:
            return [x.axes(instruction.get("axes"))]
        if op is ops.flip_op:
            for each in np.atleast_1d(axis).tolist():
                x = x.part(each, x.shape[each] - 1, x.shape[each], -1)
            return [x]
        return self.pieces(x, axis, [spec.shape for spec in specs])

    def pieces(self, x: View, axis: int, shapes: list[Shape]) -> list[View]:
        """x, cut along an axis into parts of these shapes, which may lack that axis."""
        parts, start = [], 0
        others = [each for each in range(len(x.shape)) if each != axis]
        for shape in shapes:
            kept = len(shape) == len(x.shape)
            part = x.part(axis, start, shape[axis] if kept else 1)
            parts.append(part if kept else part.axes(others))
            start += part.shape[axis]
        return parts

    def compute(self, instruction: Instruction, spec: Spec) -> View:
        op, (shape, dtype) = instruction.op, spec
        if op is literal_op:
            values = np.frombuffer(instruction.get("data"), dtype)
            uniform = is_uniform(instruction)
            return (
                View.literal(values[0], dtype, shape)
                if uniform
                else self.table(values.reshape(shape))
            )
        if op.kind is Kind.CONTRACTION:
            a, b, stacked = self.factors(instruction)
            result = self.on_the_kernel(instruction, a, b) if a.size and b.size else None
            if result is None:
                self.multiply_add(result := self.fresh(stacked, dtype), a, b)
            return self.reshaped(result, shape)
        if op is ops.index_op:
            picked, offsets = self.picked(self.values[instruction.inputs[0]], instruction, shape)
            if offsets is None:
                return picked
            self.assign(result := self.fresh(shape, dtype), [picked, offsets], indexed=True)
            return result

        operands = [*map(self.operand, instruction.inputs)]
        if op in FOLDS:
            return self.fold(FOLDS[op], operands[0], instruction.get("axis"), shape)
        dense = op.kind is Kind.ELEMENTWISE and _are_flat([x.broadcast(shape) for x in operands])
        result = self.fresh(shape, dtype, dense)
        if op.kind is Kind.JOIN:
            parts = self.pieces(result, instruction.get("axis"), [x.shape for x in operands])
            for part, x in zip(parts, operands):
                self.store(part, x)
        elif op is ops.scatter_op:
            self.fill(result, 0)
            self.scatter(result, instruction)
        elif op is ops.cumsum_op:
            self.accumulate(result, operands[0], instruction.get("axis"))
        else:
            settings = instruction.settings if op is ops.fixed_power else ()
            self.assign(result, operands, op=None if op is ops.astype_op else op, settings=settings)
        return result

    def factors(self, product: Instruction) -> tuple[View, View, Shape]:
        """Those of a product as stacks of matrices, with the same stack axes; and its shape so."""
        a, b = map(self.values.__getitem__, product.inputs)
        a = a if len(a.shape) > 1 else a.indexed([None, (None,)])
        b = b if len(b.shape) > 1 else b.indexed([(None,), None])
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = a.broadcast(stack + a.shape[-2:]), b.broadcast(stack + b.shape[-2:])
        return a, b, (*stack, a.shape[-2], b.shape[-1])

    def multiply_add(self, target: View, a: View, b: View, adds_on: bool = False) -> None:
        """target = a @ b, as element-wise work."""
        whole = [(None,)] * (len(a.shape) - 1)
        target, a = target.indexed([*whole, None, (None,)]), a.indexed([*whole, (None,), None])
        b = b.indexed([*whole[1:], None, (None,), (None,)])
        fold = ops.add if adds_on or a.shape[-2] != 1 else None
        self.assign(target, [a, b], op=ops.multiply, fold=fold, adds_on=adds_on)

    def fold(self, op: Op, x: View, axes: Shape, shape: Shape) -> View:
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if kept == x.shape:
            return self.reshaped(x, shape)
        self.assign(result := self.fresh(kept, x.dtype), [x], fold=op)
        return self.reshaped(result, shape)

    def accumulate(self, result: View, x: View, axis: int) -> None:
        rest = x.shape[axis] - 1
        self.assign(result.part(axis, 0, 1), [x.part(axis, 0, 1)])
        sources = [result.part(axis, 0, rest), x.part(axis, 1, rest)]
        self.assign(result.part(axis, 1, rest), sources, op=ops.add, serial=axis)

    def picked(self, x: View, instruction: Instruction, shape: Shape) -> tuple[View, View | None]:
        """x[key], of that shape: a view, and the offsets that the index arrays add to it."""
        picks = Picks.of(instruction.get("key"), len(x.shape))
        x, indices = x.indexed(picks.basic), map(self.values.__getitem__, instruction.inputs[1:])
        rest = x.axes(picks.others())
        counts = [0] * (len(shape) - len(rest.shape))
        after, offsets = (1,) * (len(rest.shape) - picks.at), None
        for axis, item in picks.picked.items():
            if item is not ops.ARRAY:
                counts[-1 - item.trailing] += x.strides[axis] * (item.size > 1)
                continue
            index = next(indices)
            index = index._replace(shape=index.shape + after, strides=index.strides + after)
            numbers = (View.literal(n, np.int64) for n in (x.shape[axis], x.strides[axis]))
            sources = [index, *numbers, offsets or View.literal(0, np.int64)]
            offsets = self.fresh(np.broadcast_shapes(index.shape, sources[-1].shape), np.int64)
            self.assign(offsets, sources, op=offset_op)
        strides = (*rest.strides[: picks.at], *counts, *rest.strides[picks.at :])
        return View(x.buffer, x.offset, shape, strides), offsets

    def scatter(self, total: View, instruction: Instruction) -> None:
        """Add the instruction's values into the total."""
        values = self.values[instruction.inputs[0]]
        target, offsets = self.picked(total, instruction, values.shape)
        sources = [values] if offsets is None else [values, offsets]
        self.assign(target, sources, fold=ops.add, adds_on=True, indexed=offsets is not None)

    def assign(self, target: View, sources: Sequence[View], **how: Any) -> None:
        """Add a statement, whose loops follow the memory of its target, or of what it folds."""
        shapes = {target.shape, *(view.shape for view in sources)}
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else target.shape
        views = [view.broadcast(shape) for view in (target, *sources)]
        leader = min(views, key=lambda view: view.strides.count(0)) if how.get("fold") else views[0]
        strides = [abs(stride) for stride in leader.strides]
        order = (
            sorted(range(len(shape)), key=lambda a: -strides[a])
            if _is_full(leader)
            else range(len(shape))
        )
        order = [axis for axis in order if shape[axis] != 1]
        if how.get("serial") is not None or not _are_flat(views):
            order = _longest_last(order, shape)
        if how.get("serial") is not None:
            how["serial"] = (
                order.index(how["serial"]) - len(order) if how["serial"] in order else None
            )
        views = [view.axes(order) if order else view.axes(()).broadcast((1,)) for view in views]
        if how.get("fold") and not how.get("adds_on") and self._folds_in_memory(views[0]):
            self.fill(target, neutral(how["fold"], target.dtype))
            how["adds_on"] = True
        if 0 not in shape:
            self.statements.append(Assign(views[:1], views[1:], **how))

    def _folds_in_memory(self, target: View) -> bool:
        """Whether the loops come back to an element of the target after they have left it."""
        folded = [stride == 0 for stride in target.strides[:-1]]
        is_held = self.place is Place.STEP and target.shape[-1] <= WIDEST_TOTAL
        return 0 in target.shape or (folded != sorted(folded) if is_held else any(folded))

    def fill(self, target: View, value: Any) -> None:
        self.assign(target, [View.literal(value, target.dtype)])

    def store(self, target: View, x: View) -> None:
        """Copy x, or better, have it computed in the target."""
        buffer, place = x.buffer, target.buffer.home.place
        whole = buffer in self.movable and x.size == buffer.size and x.contiguous and not x.offset
        if whole and target.contiguous and place in (self.place, Place.ARGUMENT):
            buffer.inside = target
            self.movable.remove(buffer)
        else:
            self.assign(target, [x])

    def fresh(self, shape: Shape, dtype: Any, dense: bool = False) -> View:
        buffer = Buffer(self.place, np.dtype(dtype), math.prod(shape))
        self.movable.add(buffer)
        if dense:
            return buffer.view(shape)
        order = _longest_last(range(len(shape)), shape)
        strides = dict(zip(order, dense_strides(tuple(shape[axis] for axis in order))))
        return View(buffer, 0, shape, tuple(strides.get(axis, 0) for axis in range(len(shape))))

    def padded(self, shape: Shape, dtype: Any) -> View:
        """A fresh value whose rows are whole vectors apart."""
        width = round_up(shape[-1], self.vector_bytes // dtype.itemsize)
        return self.fresh((*shape[:-1], width), dtype, dense=True)._replace(shape=shape)

    def copied(self, x: View) -> View:
        self.assign(result := self.fresh(x.shape, x.dtype, dense=True), [x])
        return result

    def reshaped(self, x: View, shape: Shape) -> View:
        return x.reshaped(shape) or self.copied(x).buffer.view(shape)


def _are_flat(views: Sequence[View]) -> bool:
    """Whether one loop, from the first element to the last, would do for them all."""
    return all(view.contiguous or not any(view.strides) for view in views)


def _is_full(view: View) -> bool:
    return all(stride or size == 1 for size, stride in zip(view.shape, view.strides))


def fits_the_kernel(a: View, b: View) -> bool:
    """Whether a product has enough of each axis for its tiles, and a dtype that it has."""
    (rows, depth), width = a.shape[-2:], b.shape[-1]
    return a.dtype.kind == "f" and rows > 1 and depth > 1 and width > 3
