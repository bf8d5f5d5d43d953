"""Move out of a scan what no step changes.

step(h, x):                             keep = sigmoid(a)
    keep = sigmoid(a)           →       step(h, x):
    return keep * h + x @ W.T               return keep * h + x @ Wt       (Wt = W.T)
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minigrad.tensors import Value
from minigrad.tracing.program import Program, ScanSpec
from minigrad.tracing.rewriting import is_uniform, pruned
from minigrad.tracing.scans import scan_op


def hoisted(scan: ScanSpec, inputs: Sequence[Value]) -> tuple[ScanSpec, list[Value]]:
    """Record what can be done beforehand, and return the scan that is left, with its inputs."""
    before, rest = _split(scan)
    states, xs, constants, lengths = scan.given(inputs)
    return rest, [*states, *xs, *before(*constants), *lengths]


def run_hoisted(scan: ScanSpec, inputs: Sequence[Value], **sizes: Any) -> Value:
    scan, inputs = hoisted(scan, inputs)
    return scan_op(*inputs, scan=scan, **sizes)


@functools.lru_cache(maxsize=512)
def _split(scan: ScanSpec) -> tuple[Program, ScanSpec]:
    """In a step for one row, what a row has to itself cannot be computed outside.

    Nor can an inner scan, which has no rows of its own.
    """
    step = pruned(scan.step)
    states, xs, constants, _ = scan.given(step.inputs)
    by_row = [slot for slot, own in zip(constants, scan.by_row) if own]
    fixed = set(constants).difference(by_row)
    literals: set[int] = set()
    outside, inside = [], []
    for each in step.instructions:
        if is_uniform(each):  # it costs nothing, so both sides get it
            literals.update(each.outputs)
            outside.append(each)
            inside.append(each)
        elif not each.get("scan") and all(s in fixed or s in literals for s in each.inputs):
            fixed.update(each.outputs)
            outside.append(each)
        else:
            inside.append(each)

    rest = replace(step, instructions=tuple(inside))
    shared = sorted(fixed & rest.slots_read)
    before = Program(step.specs, (*constants,), (*outside,), (*by_row, *shared))
    totals = scan.by_row[len(constants) :] or [False] * scan.totals
    flags = (*[True] * len(by_row), *[False] * len(shared), *totals)
    rest = replace(rest, inputs=(*states, *xs, *before.outputs))
    return pruned(before), scan._replace(step=pruned(rest), by_row=flags)
