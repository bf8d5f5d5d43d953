"""Give each value a place in memory, and turn each op into statements.

    a, b = split(z)                 t[0:8] = tanh(z[0:8])
    y = concat([tanh(a), b])   →    t[8:16] = z[8:16]

Reshapes, slices and the like become strides. A value that would only be copied into another buffer,
by a concat or to be saved, is computed there in the first place.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad import ops
from minigrad.compiler.matrices import Matrix, round_up
from minigrad.compiler.memory import (
    NEUTRAL,
    Assign,
    Buffer,
    Outer,
    Place,
    Product,
    Statement,
    View,
)
from minigrad.graph import Op
from minigrad.tensors import Array, Shape
from minigrad.tracing.program import Instruction, Program
from minigrad.tracing.rewriting import VIEWS, fill

FOLDS = {ops.sum_op: ops.add, ops.max_op: ops.maximum, ops.min_op: ops.minimum}


class Lowered(NamedTuple):
    """What to do once before the loop, at each step, and once after it."""

    enter: list[Statement]
    step: list[Statement]
    leave: list[Statement]


def lower(
    program: Program,
    sources: Sequence[Buffer | Matrix],
    sinks: Sequence[Buffer | Matrix],
    carried: int,
    lanes: int,
) -> Lowered:
    """Inputs are read from `sources`, and outputs written to `sinks`.

    The first `carried` outputs are the next step's first inputs. An output whose sink is a matrix
    is that matrix's gradient, and is summed over rows and steps.
    """
    shapes = [spec.shape for spec in program.specs]
    lowering = _Lowering(shapes, lanes)
    for slot, source in zip(program.inputs, sources):
        lowering.values[slot] = source.view(shapes[slot]) if isinstance(source, Buffer) else source

    enter: list[Statement] = []
    leave: list[Statement] = []
    carries = []
    for slot, final in zip(program.inputs[:carried], sinks):
        assert isinstance(final, Buffer)
        carry = Buffer(Place.CARRY, final.size).view(shapes[slot])
        enter.append(_assignment(carry, [lowering.values[slot]]))
        leave.append(_assignment(final.view(shapes[slot]), [carry]))
        lowering.values[slot] = lowering.copied(carry)
        carries.append(carry)

    for instruction in program.instructions:
        lowering.instruction(instruction)
    for slot, sink in zip(program.outputs[carried:], sinks[carried:]):
        if isinstance(sink, Buffer):
            lowering.store(sink.view(shapes[slot]), lowering.values[slot])
        else:
            lowering.total(sink, lowering.values[slot])
    for slot, carry in zip(program.outputs, carries):
        lowering.assign(carry, [lowering.values[slot]])

    for statement in lowering.statements:
        statement.sources = [view.settled() for view in statement.sources]
        if not isinstance(statement, Outer):
            statement.target = statement.target.settled()
    return Lowered(enter, lowering.statements, leave)


def _assignment(target: View, sources: Sequence[View], *how: Any, **flags: Any) -> Assign:
    shape = np.broadcast_shapes(target.shape, *(view.shape for view in sources))
    return Assign(target.stretched(shape), [v.stretched(shape) for v in sources], *how, **flags)


class _Lowering:
    def __init__(self, shapes: list[Shape], lanes: int) -> None:
        self.shapes, self.lanes = shapes, lanes
        self.values: dict[int, Any] = {}  # a view, a matrix, or the two factors of its gradient
        self.statements: list[Statement] = []

    def instruction(self, instruction: Instruction) -> None:
        op, settings = instruction.op, dict(instruction.settings)
        operands = [self.values[slot] for slot in instruction.inputs]
        shape = self.shapes[instruction.outputs[0]]
        if op in VIEWS:
            results = self.view(op, operands[0], settings)
        else:
            results = [self.compute(op, operands, settings, shape)]
        self.values.update(zip(instruction.outputs, results))

    def view(self, op: Op, x: View | Matrix, settings: dict[str, Any]) -> Sequence[View | Matrix]:
        if isinstance(x, Matrix):
            return [x.transposed()]
        if op is ops.index_op and Ellipsis not in settings["key"]:
            settings = {"key": (*settings["key"], ...)}  # a lone element stays a view
        return self.moved(x, lambda array: op.forward(array, **settings))

    def compute(self, op: Op, operands: list[Any], settings: dict[str, Any], shape: Shape) -> Any:
        if op is fill:
            return View.literal(settings["value"], shape)
        if op is ops.matmul:
            a, b = operands
            return self.product(a, b) if isinstance(b, Matrix) else (a, b)
        if op is ops.astype_op and settings["dtype"].kind != "b":
            return operands[0]
        if op in FOLDS:
            return self.fold(FOLDS[op], operands[0], settings["axis"], shape)

        result = _fresh(shape)
        if op in (ops.concat_op, ops.stack_op):
            self.join(result, operands, settings["axis"], op is ops.stack_op)
        elif op is ops.scatter_op:
            self.assign(result, [View.literal(0, shape)])
            (part,) = self.view(ops.index_op, result, {"key": settings["key"]})
            assert isinstance(part, View)
            self.assign(part, operands)
        elif op is ops.cumsum_op:
            self.accumulate(result, operands[0], settings["axis"])
        else:
            self.assign(result, operands, op, settings)
        return result

    def product(self, x: View, matrix: Matrix) -> View:
        rows, width = x.shape[0], matrix.shape[1]
        stride = round_up(width, self.lanes)  # the kernel writes whole vectors
        result = View(Buffer(Place.STEP, rows * stride), 0, (rows, width), (stride, 1))
        self.statements.append(Product(result, [self.in_workspace(x)], matrix))
        return result

    def total(self, matrix: Matrix, gradient: Any) -> None:
        if isinstance(gradient, View):  # a plain sum over rows is a product with a row of ones
            gradient = View.literal(1, (1, 1)), *self.moved(gradient, lambda g: g.reshape(1, -1))
        turned, g = gradient
        x = turned._replace(shape=turned.shape[::-1], strides=turned.strides[::-1])
        if not (g.buffer.in_workspace and g.contiguous):
            g = self.copied(g)
        x = x if x.buffer.place is Place.LITERAL else self.in_workspace(x)
        self.statements.append(Outer([x, g], matrix))

    def fold(self, op: Op, x: View, axes: Shape, shape: Shape) -> View:
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if kept == x.shape:
            return self.moved(x, lambda array: array.reshape(shape))[0]
        result = _fresh(shape)
        statement = _assignment(result.buffer.view(kept), [x], fold=op)
        if 0 in statement.target.strides[:-1]:  # it is folded in memory, not in a register
            self.assign(result, [View.literal(NEUTRAL[op.name], shape)])
        self.statements.append(statement)
        return result

    def join(self, result: View, parts: list[View], axis: int, stacked: bool) -> None:
        start = 0
        for part in parts:
            strides = result.strides[:axis] + result.strides[axis + stacked :]
            self.store(View(result.buffer, start * result.strides[axis], part.shape, strides), part)
            start += 1 if stacked else part.shape[axis]

    def accumulate(self, result: View, x: View, axis: int) -> None:
        self.assign(result, [x])
        if x.shape[axis] > 1:
            before = (slice(None),) * axis
            early, late = self.moved(result, lambda a: (a[*before, :-1], a[*before, 1:]))
            self.assign(late, [early, late], ops.add, serial=True)

    def store(self, target: View, x: View) -> None:
        buffer = x.buffer
        whole = x.contiguous and math.prod(x.shape) == buffer.size
        if buffer.movable and whole and target.buffer.in_workspace and target.contiguous:
            buffer.inside, buffer.movable = target, False
        else:
            self.assign(target, [x])

    def assign(self, target: View, sources: Sequence[View], *how: Any, **flags: Any) -> None:
        self.statements.append(_assignment(target, sources, *how, **flags))

    def copied(self, x: View) -> View:
        result = _fresh(x.shape)
        self.assign(result, [x])
        return result

    def in_workspace(self, x: View) -> View:
        """Products need their rows evenly spaced, which the caller's arrays do not promise."""
        return x if x.buffer.in_workspace else self.copied(x)

    def moved(self, x: View, move: Callable[[Array], Any]) -> list[View]:
        views = x.through(move) or self.copied(x).through(move)
        assert views is not None
        return views


def _fresh(shape: Shape) -> View:
    return Buffer(Place.STEP, math.prod(shape), movable=True).view(shape)
