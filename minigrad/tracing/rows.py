"""Finds a scan's batch axis, and rewrites its step for one row.

    h: (32, 8), mask: (32, 8), b: (8,)      →     h: (1, 8), mask: (1, 8) by row, b: (8,) shared
    return tanh(h * mask + b)                     return tanh(h * mask + b)

The batch axis starts as axis 0 of the states. If no op mixes it, the same step serves any batch
size, threads can share out the rows, and a finished row can be skipped. If one does, as in
`h.mean(axis=0)`, or if there are only single vectors, the whole step counts as one row.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigrad import ops
from minigrad.tensors import Value
from minigrad.tracing.axes import resized, step_axes
from minigrad.tracing.plain_loop import only_live, restarted, without_padding
from minigrad.tracing.program import Instruction, Program, ScanSpec, Spec
from minigrad.tracing.rewriting import rewrite, shaped, trace, with_step
from minigrad.tracing.scans import scan_op

MOST_REPEATED = 16  # elements of a state with no rows, such as a clock, that each row may carry


class Rows(NamedTuple):
    """How many rows there are, and on which axis of each slot that has them."""

    batch: int
    axes: dict[int, int]


@functools.lru_cache(maxsize=256)
def find_rows(scan: ScanSpec) -> Rows | None:
    step, shapes = scan.step, [spec.shape for spec in scan.step.specs]
    changing = step.inputs[: scan.states + scan.sequences]
    leaders = [slot for slot in changing if len(shapes[slot]) > (not scan.ragged)]
    if not leaders or not (batch := shapes[leaders[0]][0]):
        return None
    states, _, totals = scan.made(step.outputs)
    alike = [slot for slot in changing if shapes[slot][:1] == (batch,)]
    for seeds in alike, leaders[:1]:
        axes = step_axes(scan).follow((slot, 0) for slot in seeds)
        if (
            axes is not None
            and all(shapes[slot][axis] % batch == 0 for slot, axis in axes.items())
            and all(slot in axes or math.prod(shapes[slot]) <= MOST_REPEATED for slot in states)
            and all(slot in axes for slot in totals)
        ):
            return Rows(batch, axes)
    return None


@functools.lru_cache(maxsize=256)
def _for_one_row(scan: ScanSpec) -> ScanSpec:
    batch, axes = find_rows(scan) or Rows(1, {})
    flagged = scan.given(scan.step.inputs)[2] + scan.made(scan.step.outputs)[2]
    step = without_lengths(resized(scan.step, axes, batch, 1))
    return scan._replace(step=step, by_row=tuple(slot in axes for slot in flagged))


def by_rows(scan: ScanSpec, inputs: Sequence[Value], steps: int, run: Value) -> list[Value]:
    """Record the scan with a step for one row. `run` stands in for `scan_op`."""
    rows = find_rows(scan)
    if rows is None and scan.ragged:
        return _masked(scan, inputs, steps, functools.partial(by_rows, run=run))
    batch, axes = rows or Rows(1, {})
    step = scan.step

    def rows_first(x: Value, slot: int, time: int) -> Value:
        if slot not in axes:
            return ops.broadcast_to(
                ops.expand_dims(x, time), (*x.shape[:time], batch, *x.shape[time:])
            )
        at = time + axes[slot]
        x = ops.reshape(x, (*x.shape[:at], batch, x.shape[at] // batch, *x.shape[at + 1 :]))
        return _moved(x, at, time)

    def rows_back(y: Value, slot: int, time: int) -> Value:
        shape = y.shape[:time] + step.specs[slot].shape
        if slot not in axes:
            return shaped(y if batch == 1 else y[:, 0] if time else y[0], shape)
        return shaped(_moved(y, time, time + axes[slot]), shape)

    states, xs, constants, lengths = scan.given([*zip(inputs, (*step.inputs, -1))])
    results = run(
        *(rows_first(x, slot, 0) for x, slot in states),
        *(rows_first(x, slot, 1) for x, slot in xs),
        *(rows_first(x, slot, 0) if slot in axes else x for x, slot in constants),
        *(ops.astype(x, np.int64) for x, _ in lengths),
        scan=_for_one_row(scan),
        steps=steps,
        batch=batch,
    )
    states, ys, totals = scan.made([*zip(results, step.outputs)])
    return [
        *(rows_back(y, slot, 0) for y, slot in states),
        *(rows_back(y, slot, 1) for y, slot in ys),
        *(rows_back(y, slot, 0) if slot in axes else y for y, slot in totals),
    ]


def _moved(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return x if source == target else ops.transpose(x, tuple(order))


def without_lengths(program: Program) -> Program:
    """The program, in which the scans with lengths, at any depth, mask their results instead."""

    def run(scan: ScanSpec, inputs: Sequence[Value], steps: int) -> Value:
        return scan_op(*inputs, scan=scan, steps=steps)

    def rewriter(instruction: Instruction, operands: list[Value]) -> Value:
        if not (scan := instruction.get("scan")):
            return None
        if scan.ragged:
            scan = scan._replace(step=without_lengths(scan.step))
            return _masked(scan, operands, instruction.get("steps"), run)
        return with_step(instruction, operands, without_lengths(scan.step))

    has_scans = any(each.get("scan") for each in program.instructions)
    return rewrite(program, rewriter) if has_scans else program


def _masked(scan: ScanSpec, inputs: Sequence[Value], steps: int, run: Value) -> list[Value]:
    """Run a scan with lengths as one without, which has a mask among its xs."""
    states, xs, constants, (lengths,) = scan.given(inputs)
    live = np.arange(steps)[:, None] < lengths
    xs = [without_padding(x, lengths, scan.reverse) for x in xs]
    return [*run(_masking(scan), [*states, *xs, live, *constants, *states], steps)]


@functools.lru_cache(maxsize=64)
def _masking(scan: ScanSpec) -> ScanSpec:
    count, changing = scan.states, scan.states + scan.sequences
    specs = scan.step.specs_of(scan.step.inputs)

    def step(*arguments: Value) -> list[Value]:
        states, xs, live = arguments[:count], arguments[count:changing], arguments[changing]
        constants, first = arguments[changing + 1 : len(specs) + 1], arguments[len(specs) + 1 :]
        shown = restarted(live, states, first) if find_rows(scan) else states
        return only_live(live, scan.step(*shown, *xs, *constants), states)

    mask = Spec(specs[0].shape[:1], np.dtype(bool))
    masked = trace(step, [*specs[:changing], mask, *specs[changing:], *specs[:count]])
    return scan._replace(step=masked, sequences=scan.sequences + 1, ragged=False, by_row=())
