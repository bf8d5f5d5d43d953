"""Where each axis goes. There is one rule for each kind of op.

Two axes are linked if each position along one only ever meets the same position along the other:

    h: (32, 8), W: (8, 5), b: (5,)          axis 0 of h, of h @ W and of y
    y = tanh(h @ W + b)                     axis 1 of W, of h @ W and of y, and axis 0 of b

An axis that some op does not pass on, such as h's axis 1 here, is mixed. Sizes alone never decide.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from minigrad import ops
from minigrad.graph import Kind
from minigrad.tensors import Shape, Value
from minigrad.tracing.program import Instruction, Program, ScanSpec, Spec
from minigrad.tracing.rewriting import is_uniform, literal_op, rewrite, with_step

Axis = tuple[int, int]  # a slot and one of its axes
Link = list[tuple[int, int]]  # axes of one instruction, whose inputs and then outputs are counted

WHOLE = (None, None, None)  # how a key holds `:`


def links(instruction: Instruction, program: Program) -> Iterable[Link]:
    """The axes that an instruction passes on."""
    op, count = instruction.op, len(instruction.inputs)
    shapes = [program.specs[slot].shape for slot in instruction.inputs + instruction.outputs]
    if scan := instruction.get("scan"):
        return _through_scan(scan)
    if op is literal_op:
        return [[(0, axis)] for axis in range(len(shapes[0]))] if is_uniform(instruction) else []
    if op.kind is Kind.ELEMENTWISE or op is ops.broadcast_op:
        return _broadcast(dict(enumerate(shapes)), shapes[-1])
    if op.kind is Kind.CONTRACTION:
        return _through_product(*shapes)
    if op.kind is Kind.GATHER:
        return _through_key(instruction, shapes)
    if op is ops.transpose_op:
        return [[(0, old), (1, new)] for new, old in enumerate(instruction.get("axes"))]
    if op is ops.reshape_op:
        return _through_reshape(*shapes)
    if op.kind is None or not count:
        return []
    along, rank = instruction.get("axis"), max(map(len, shapes))
    along = along if isinstance(along, tuple) else (along,)
    others = [
        [(i, axis) for axis in range(len(shape)) if len(shape) < rank or axis not in along]
        for i, shape in enumerate(shapes)
    ]
    return map(list, zip(*others))


def _broadcast(shapes: dict[int, Shape], common: Shape) -> list[Link]:
    return [
        [(i, len(s) - back) for i, s in shapes.items() if len(s) >= back and s[-back] == size]
        for back, size in zip(range(len(common), 0, -1), common)
    ]


def _through_product(a: Shape, b: Shape, y: Shape) -> list[Link]:
    stack = y[: len(y) - (len(a) > 1) - (len(b) > 1)]
    rows = [[(0, len(a) - 2), (2, len(stack))]] if len(a) > 1 else []
    columns = [[(1, len(b) - 1), (2, len(y) - 1)]] if len(b) > 1 else []
    return _broadcast({0: a[:-2], 1: b[:-2], 2: stack}, stack) + rows + columns


def _through_reshape(old: Shape, new: Shape) -> Iterator[Link]:
    """Axes that start at the same element share their outermost factor, as (B, H) and (B·H,) do."""
    free = [*range(len(new))]
    for axis, size in enumerate(old):
        for other in free:
            if math.prod(new[:other]) == math.prod(old[:axis]) and (size == 1) == (new[other] == 1):
                free.remove(other)
                yield [(0, axis), (1, other)]
                break


class Picks(NamedTuple):
    """A key in two parts: `basic` makes a view, along whose axes `picked` the index arrays pick.

    Their broadcast axes then stand from position `at` among the view's other axes. `whole` says
    which axis of x each axis of the view is, where it is all of one.
    """

    basic: tuple[Any, ...]
    picked: dict[int, Any]
    at: int
    whole: dict[int, int]

    @staticmethod
    def of(key: tuple[Any, ...], rank: int) -> Picks:
        fancy = [i for i, k in enumerate(key) if k is ops.ARRAY or type(k) in (int, ops.Each)]
        unnamed = [WHOLE] * (rank - sum(k is not None and k is not ... for k in key))
        basic: list[Any] = []
        picked, whole, at, axis, made = {}, {}, 0, 0, 0
        for i, k in enumerate(key if ... in key else (*key, ...)):
            if fancy[:1] == [i] and fancy[-1] - i < len(fancy):  # if they stand side by side
                at = made
            for item in unnamed if k is ... else [k]:
                if item is ops.ARRAY or type(item) is ops.Each:
                    picked[made], item = item, WHOLE
                if item == WHOLE:
                    whole[made] = axis
                basic.append(item)
                axis, made = axis + (item is not None), made + (type(item) is not int)
        return Picks(tuple(basic), picked, at, whole)

    def others(self) -> list[int]:
        """The view's axes that nothing picks along."""
        return [
            i for i in range(sum(type(k) is not int for k in self.basic)) if i not in self.picked
        ]


def _through_key(instruction: Instruction, shapes: list[Shape]) -> Iterator[Link]:
    last = len(shapes) - 1
    table, result = (0, last) if instruction.op is ops.index_op else (last, 0)
    picks = Picks.of(instruction.get("key"), len(shapes[table]))
    others = picks.others()
    rank = len(shapes[result]) - len(others)
    for i, axis in enumerate(others):
        if axis in picks.whole:
            yield [(table, picks.whole[axis]), (result, i + rank * (i >= picks.at))]

    common = shapes[result][picks.at : picks.at + rank]
    for i, link in enumerate(_broadcast(dict(enumerate(shapes[1:last], 1)), common)):
        counted = {
            picks.whole[axis]: k.size
            for axis, k in picks.picked.items()
            if type(k) is ops.Each and k.trailing == rank - 1 - i
        }
        fits = all(shapes[table][axis] == size == common[i] for axis, size in counted.items())
        if fits and (counted or result == last):  # or else a scatter sums over it
            yield [*link, *((table, axis) for axis in counted), (result, picks.at + i)]


def _edges(scan: ScanSpec) -> list[tuple[int, int]]:
    """For the instruction's inputs and outputs, the step's slot, and how many axes of time."""
    states, xs, constants, _ = scan.given(scan.step.inputs)
    new, ys, totals = scan.made(scan.step.outputs)
    lengths = (states + xs)[:1] if scan.ragged else []
    parts = (states, 0), (xs, 1), (constants + lengths + new, 0), (ys, 1), (totals, 0)
    return [(slot, time) for slots, time in parts for slot in slots]


def _through_scan(scan: ScanSpec) -> Iterator[Link]:
    axes, edges = step_axes(scan), _edges(scan)
    found: dict[Axis, Link] = defaultdict(list)
    for i, (slot, time) in enumerate(edges):
        is_lengths = scan.ragged and i == len(scan.step.inputs)
        for axis in range(1 if is_lengths else len(scan.step.specs[slot].shape)):
            found[axes.root((slot, axis))].append((i, axis + time))
    return (link for root, link in found.items() if axes.follow([root]) is not None)


class Axes:
    """The axes of a program, in groups that are linked."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._groups: dict[Axis, list[Axis]] = {}
        self._mixed: set[Axis] = set()
        for each in program.instructions:
            slots, passed = each.inputs + each.outputs, set()
            for link in links(each, program):
                self.join([(slots[i], axis) for i, axis in link])
                passed.update(link)
            for i, slot in enumerate(slots):
                axes = range(len(program.specs[slot].shape))
                self._mixed.update((slot, axis) for axis in axes if (i, axis) not in passed)

    def group(self, axis: Axis) -> list[Axis]:
        return self._groups.setdefault(axis, [axis])

    def root(self, axis: Axis) -> Axis:
        return self.group(axis)[0]

    def join(self, axes: Sequence[Axis]) -> None:
        *smaller, largest = sorted({id(g): g for g in map(self.group, axes)}.values(), key=len)
        for group in smaller:
            largest += group
            self._groups.update(dict.fromkeys(group, largest))

    def follow(self, seeds: Iterable[Axis]) -> dict[int, int] | None:
        """Which axis of each slot is linked to the seeds, or None if they are mixed anywhere."""
        reached = {axis for root in {*map(self.root, seeds)} for axis in self.group(root)}
        found = dict(reached)
        return found if len(found) == len(reached) and self._mixed.isdisjoint(reached) else None


@functools.lru_cache(maxsize=64)
def step_axes(scan: ScanSpec) -> Axes:
    """Those of a step, whose states come round again. Lengths go with axis 0 of what changes."""
    step, axes = scan.step, Axes(scan.step)
    for old, new in zip(step.inputs[: scan.states], step.outputs):
        for axis in range(len(step.specs[old].shape)):
            axes.join([(old, axis), (new, axis)])
    if scan.ragged:
        changing = step.inputs[: scan.states + scan.sequences] + step.outputs
        axes.join([(slot, 0) for slot in changing if step.specs[slot].shape])
    return axes


def resized(program: Program, axes: dict[int, int], old: int, new: int) -> Program:
    """The program for `new` rows instead of `old`, given the axis of rows of each slot with one."""

    def spec_of(slot: int) -> Spec:
        shape, dtype = program.specs[slot]
        sizes = (n * new // old if axes.get(slot) == axis else n for axis, n in enumerate(shape))
        return Spec(tuple(sizes), dtype)

    def rewriter(instruction: Instruction, operands: list[Value]) -> Value:
        slots = instruction.inputs + instruction.outputs
        if axes.keys().isdisjoint(slots):
            return None
        if scan := instruction.get("scan"):
            edges = zip(slots, _edges(scan))
            seeds = [(inner, axes[slot] - time) for slot, (inner, time) in edges if slot in axes]
            inside = step_axes(scan).follow(seeds)
            assert inside is not None
            return with_step(instruction, operands, resized(scan.step, inside, old, new))
        result = spec_of(instruction.outputs[0])
        changed = {"shape": result.shape, "spec": result}
        if instruction.op.kind is Kind.GATHER:
            table = slots[0 if instruction.op is ops.index_op else -1]
            changed["key"] = _recounted(
                instruction.get("key"), spec_of(table).shape, axes.get(table)
            )
        return instruction.run(*operands, **{k: changed.get(k, v) for k, v in instruction.settings})

    return rewrite(program, rewriter, [*map(spec_of, program.inputs)])


def _recounted(key: tuple[Any, ...], shape: Shape, rows: int | None) -> tuple[Any, ...]:
    """The key, where any index that counts along the axis `rows` counts to that axis's new size."""
    picks = Picks.of(key, len(shape))
    items = (
        ops.Each(shape[rows], k.trailing) if picks.whole[axis] == rows and k is not ops.ARRAY else k
        for axis, k in picks.picked.items()
    )
    return tuple(next(items) if k is ops.ARRAY or type(k) is ops.Each else k for k in key)
