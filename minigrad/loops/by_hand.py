"""Finds the loops that were written with `for`, by rolling up the ops that they left in a graph."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Kind, Node
from minigrad.loops.loop import (
    DIFFER,
    Irregular,
    Loop,
    Row,
    all_same,
    content,
    is_total,
    is_weight,
    named,
    row_of,
)
from minigrad.loops.opening import outputs_of
from minigrad.tensors import Tensor, Value
from minigrad.tracing.graphs import program_of
from minigrad.tracing.plain_loop import StepRecord, loop_end
from minigrad.tracing.program import Program
from minigrad.tracing.rerolling import sliced_at
from minigrad.tracing.runs import Run, runs


def loops_by_hand(nodes: list[Node], outputs: Sequence[Tensor]) -> list[Loop]:
    """The recurrences among `nodes`. Raises Irregular if only some steps of one are alike."""
    alike = [loop for loop in _rolled(nodes, outputs) if _is_recurrence(loop)]
    loops = [loop for loop in alike if loop.steps > 2 or any(loop.sequences)]
    inside = {node for loop in loops or alike for node in loop.nodes}
    stray = {use for node in nodes if node not in inside for use in _uses_of_weights(node)}
    for loop in loops or alike:
        new = loop.scan.step.outputs[: len(loop.first)]
        uses = (use for node in loop.nodes_by_step[-1] for use in _uses_of_weights(node))
        if len({*new}) < len(new) or not stray.isdisjoint(uses):
            raise Irregular(DIFFER)
    return loops


def followers(nodes: list[Node], outputs: Sequence[Tensor], loops: list[Loop]) -> list[Loop]:
    """The loops that take what these made, step by step, as a head and a loss do."""
    reached, found = {node for loop in loops for node in loop.nodes}, []
    for node in nodes:
        if any(getattr(x, "node", None) in reached for x in node.inputs):
            reached.add(node)
    for loop in _rolled(nodes, outputs):
        xs = [x for record in loop.records for x in record.x if getattr(x, "node", None) in reached]
        if len(xs) >= loop.steps > 2 and any(loop.steps == other.steps for other in loops):
            found.append(loop)
    return found


def _is_recurrence(loop: Loop) -> bool:
    """Adding things up is none, and nor is x * w * w * w."""
    first, *others = loop.scan.step.instructions
    return bool(loop.final) and (bool(others) or first.op is ops.matmul)


def _uses_of_weights(node: Node) -> list[Hashable]:
    """The weights that a node applies to data, as a step does and a penalty does not."""
    inputs = {i: x for i, x in enumerate(node.inputs) if isinstance(x, Tensor)}
    for i, x in inputs.items():
        inputs[i] = x.node.inputs[0] if x.node and x.node.op is ops.transpose_op else x
    uses: list[Hashable] = [(node.op, i, x) for i, x in inputs.items() if is_weight(x)]
    return uses if len(uses) < len(inputs) and node.op is not loop_end else []


def _rolled(nodes: list[Node], outputs: Sequence[Tensor]) -> list[Loop]:
    program, inputs = program_of(nodes, [], outputs)
    tensors = row_of(program, inputs, nodes)
    firsts: dict[Hashable, int] = {}
    same = {slot: firsts.setdefault(content(x), slot) for slot, x in zip(program.inputs, inputs)}

    def shares_weights(run: Run) -> bool:
        xs = run.scan.given(run.scan.step.inputs)[1]
        return not any(is_weight(tensors[slot]) for x in xs for slot in run.columns[x])

    loops, taken = [], set()
    for run in reversed(runs(program, same, shares_weights)):
        if nodes[run.stop - 1] in taken:  # it is part of a later loop's first step
            continue
        rows = [{y: tensors[c[k]] for y, c in enumerate(run.columns)} for k in range(run.steps)]
        before = nodes[max(2 * run.start - run.stop, 0) : run.start]
        if first := _first_step(run, rows[0], before):
            rows.insert(0, first)
        loops.append(_loop(run, rows))
        taken.update(loops[-1].nodes)
    return loops[::-1]


def _first_step(run: Run, second: Row, before: list[Node]) -> Row | None:
    """The row of a step before the run, if the nodes there make one.

    It may start from a number, and lack the ops that left no node because they needed no gradient.
    """
    step = run.scan.step
    states, _, constants, _ = run.scan.given(step.inputs)
    row = {slot: second[slot] for slot in constants}
    row |= {new: second[old] for old, new in zip(states, step.outputs)}
    missing, early = [], {each.op for each in run.early} | {ops.unstack_op}
    for each in reversed(step.instructions):
        while before and before[-1].op in early and before[-1].op is not each.op:
            before.pop()
        node = before[-1] if before else None
        if node and (node.op, (*node.settings.items(),)) == (each.op, each.settings):
            seen = [*zip(each.inputs + each.outputs, (*node.inputs, *outputs_of(node)))]
            fits = node.op.kind is Kind.ELEMENTWISE or all(
                np.shape(x) == step.specs[slot].shape for slot, x in seen
            )
            if fits and all(all_same([x, row[slot]]) for slot, x in seen if slot in row):
                row |= seen
                before.pop()
                continue
        missing += each.inputs + each.outputs
    lost = any(getattr(row.get(slot), "tracked", False) for slot in missing)
    return None if lost or not any(getattr(row.get(y), "node", None) for y in step.makers) else row


def _loop(run: Run, rows: list[Row]) -> Loop:
    step = run.scan.step
    states, xs, _, _ = run.scan.given(step.inputs)
    new, ys, _ = run.scan.made(step.outputs)
    slices = [_slices([row.get(x) for row in rows]) for x in xs]
    reverse = next((each[2] for each in slices if each), False)
    times = range(len(rows))[:: -1 if reverse else 1]
    leads = [each.outputs[0] for each in step.instructions]
    made = [[node for y in leads if (node := getattr(row.get(y), "node", None))] for row in rows]
    first = [rows[0].get(slot) for slot in states]
    new = [y for x, y in zip(states, new) if not is_total(step, x, y)]
    states = [x for x, y in zip(states, step.outputs) if y in new]
    carried = [_entrance(step, slot, rows[0]) for slot in states]
    step = named(step, rows)

    records = []
    for time, row, nodes in zip(times, rows, made):
        parts: list[Any] = [[*map(row.get, part)] for part in (states, xs, new, ys)]
        parts.append([(name, row[y]) for y, name in step.names if y in row and y in step.makers])
        records.append(StepRecord(time, nodes[0].serial, carried, *parts))
        carried = [row[slot] for slot in new]
    sequences = [each[:2] if each and each[2] == reverse else None for each in slices]
    nodes = [*itertools.chain(*made)]
    loop = Loop(nodes, records, first, carried, sequences, len(rows), reverse)
    loop.table = step, dict(zip(times, rows))
    loop.scan = run.scan._replace(step=step, reverse=reverse)
    return loop


def _slices(column: list[Value]) -> tuple[Tensor, int, bool] | None:
    """If these are all the slices of one tensor: that, the axis, and whether they go backwards."""
    places, wholes = {}, {}
    for k, x in enumerate(column):
        node = getattr(x, "node", None)
        if node and (at := sliced_at(node.op, node.settings, x.index, np.shape(node.values[0]))):
            places[k], wholes[node.inputs[0].key] = at, node.inputs[0]
        elif x is not None:
            return None
    (whole, *others), last = wholes.values(), len(column) - 1
    axis = places[last][0]
    for reverse in (False, True) if whole.shape[axis] == len(column) and not others else ():
        if all(at == (axis, last - k if reverse else k) for k, at in places.items()):
            return whole, axis, reverse
    return None


def _entrance(step: Program, slot: int, row: Row) -> Value:
    """A first state, if the first step read it as one tensor that stands for nothing else."""
    x = row.get(slot)
    if not isinstance(x, Tensor) or x.shape != step.specs[slot].shape:
        return None
    for each in step.instructions:
        node = getattr(row.get(each.outputs[0]), "node", None)
        for read, y in itertools.zip_longest(each.inputs, node.inputs if node else ()):
            if (read == slot) != (getattr(y, "key", None) in {x.key}):
                return None
    return x
