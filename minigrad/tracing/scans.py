"""A loop as one instruction. Its derivative is a loop in the other direction.

    h, ys, saved = scan(step, h, xs, W)     →     gh, gxs, gW = scan(vjp(step), gh, gys, saved, W)

So a derivative of any order is a scan too. What the rules read is among the forward scan's ys. If
it is not, as with `checkpoint`, the forward scan is run again to get it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minigrad import ops
from minigrad.tensors import Value, as_tensor
from minigrad.tracing import derivatives
from minigrad.tracing.plain_loop import PlainLoop
from minigrad.tracing.program import Instruction, Program, ScanSpec, Spec
from minigrad.tracing.rewriting import filled, trace
from minigrad.tracing.tracer import Direct


def _run(*inputs: Value, scan: ScanSpec, steps: int) -> tuple[Value, ...]:
    states, xs, constants, lengths = scan.given(inputs)
    loop = PlainLoop(
        [*map(as_tensor, states)], [*map(as_tensor, xs)], steps, scan.reverse, *lengths
    )
    results = loop.run(lambda *given: [*map(as_tensor, scan.step(*given, *constants))])
    states, ys, totals = scan.made(results)
    return (*states, *ys, *(ops.sum(each, 0) for each in totals))


def _infer(*inputs: Spec, scan: ScanSpec, steps: int, batch: int | None = None) -> tuple[Spec, ...]:
    states, ys, totals = scan.made(scan.step.specs_of(scan.step.outputs))
    rows = () if batch is None else (batch,)
    by_row = scan.by_row[scan.constants :] or [False] * scan.totals
    leading = [rows] * len(states) + [(steps, *rows)] * len(ys) + [rows * own for own in by_row]
    return tuple(Spec(a + y.shape, y.dtype) for a, y in zip(leading, states + ys + totals))


def _floats(scan: ScanSpec) -> tuple[bool, ...]:
    return tuple(spec.kind == "f" for spec in scan.step.specs_of(scan.step.inputs))


@functools.lru_cache(maxsize=256)
def saving(scan: ScanSpec) -> ScanSpec:
    """The scan with what its derivative reads as further ys."""
    step = with_saved_values(scan.step)
    states, ys, totals = scan.made(step.outputs)
    saved = derivatives.to_save(step, _floats(scan), [*step.inputs[scan.states :], *ys])
    outputs = (*states, *ys, *saved, *totals)
    return scan._replace(step=replace(step, outputs=outputs), checkpoint=False)


def with_saved_values(program: Program) -> Program:
    """The program, in which each scan without `checkpoint` has the ys that its derivative needs.

    They are not yet used, so this is the last pass before a derivative is taken.
    """
    specs, instructions = [*program.specs], []
    for each in program.instructions:
        if (scan := each.get("scan")) and not scan.checkpoint:
            settings: dict[str, Any] = dict(each.settings, scan=saving(scan))
            cut = len(each.outputs) - scan.totals
            made = _infer(**settings)
            extra = made[cut : len(made) - scan.totals]
            slots = range(len(specs), len(specs) + len(extra))
            specs += extra
            outputs = (*each.outputs[:cut], *slots, *each.outputs[cut:])
            each = Instruction(each.op, each.inputs, outputs, tuple(settings.items()))
        instructions.append(each)
    return replace(program, specs=tuple(specs), instructions=tuple(instructions))


def stretch(
    scan: ScanSpec, inputs: Sequence[Value], start: int, stop: int, **sizes: Any
) -> list[Value]:
    """Run the steps from `start` to `stop`."""
    states, xs, constants, lengths = scan.given(inputs)
    if stop - start < sizes["steps"]:
        xs = [x[start:stop] for x in xs]
        lengths = [ops.clip(each - start, 0, stop - start) for each in lengths]
    sizes["steps"] = stop - start
    return [*scan_op(*states, *xs, *constants, *lengths, scan=scan, **sizes)]


def _rule(gs: list[Value], ys: Value, *inputs: Value, scan: ScanSpec, **sizes: Any) -> list[Value]:
    full, (_, ys, _), (g_states, g_ys, g_totals) = saving(scan), scan.made(ys), scan.made(gs)
    again = full.made(scan_op(*inputs, scan=full, **sizes))[1]  # dropped if nothing reads it
    ys = again if scan.checkpoint else ys + again[len(ys) :]
    g_ys += [None] * (len(ys) - len(g_ys))
    states, xs, constants, lengths = scan.given(inputs)
    operands = [x for x in (*xs, *ys, *g_ys, *constants, *g_totals, *lengths) if x is not None]

    # A state whose gradient is absent sends nothing back, not even 0 · NaN. While that makes a
    # difference, as it may for the last few steps, they are taken one at a time.
    parts: list[tuple[int, dict[int, Value]]] = []
    done, steps = 0, sizes["steps"]
    while done < steps:
        given = frozenset(i for i, g in enumerate(g_states + g_ys + g_totals) if g is not None)
        alone = done < scan.states and not _is_steady(full, given)
        backward, results = _reversed(full, given if alone else _settled(full, given))
        first = [
            filled(0, Spec.of(states[i])) if g_states[i] is None else g_states[i]
            for i in results[: backward.states]
        ]
        count = 1 if alone else steps - done
        start = done if scan.reverse else steps - done - count
        made = results and stretch(backward, first + operands, start, start + count, **sizes)
        found = dict(zip(results, made))
        present = _next(full, given) if alone else found
        g_states = [found.get(i) if i in present else None for i in range(scan.states)]
        parts.insert(len(parts) if scan.reverse else 0, (count, found))
        done += count

    g_xs = [_joined(parts, i, x) for i, x in enumerate(xs, scan.states)]
    g_constants = [_added(parts, i) for i in range(len(states + xs), len(inputs))]
    return g_states + g_xs + g_constants


def _joined(parts: list[tuple[int, dict[int, Value]]], i: int, xs: Value) -> Value:
    if len(parts) == 1 or not any(i in found for _, found in parts):
        return parts[0][1].get(i)
    return ops.concat(
        found[i] if i in found else filled(0, Spec((count, *xs.shape[1:]), xs.dtype))
        for count, found in parts
    )


def _added(parts: list[tuple[int, dict[int, Value]]], i: int) -> Value:
    terms = [found[i] for _, found in parts if i in found]
    return functools.reduce(ops.add, terms) if terms else None


def _reached(scan: ScanSpec, given: frozenset[int]) -> set[int]:
    return derivatives.reached(scan.step, [scan.step.outputs[i] for i in given])


def _next(scan: ScanSpec, given: frozenset[int]) -> frozenset[int]:
    """The outputs that have a gradient one step further back. A finished row keeps its state's."""
    slots = _reached(scan, given)
    states = {i for i in range(scan.states) if scan.step.inputs[i] in slots}
    return frozenset(states | {i for i in given if i >= scan.states or scan.ragged})


def _settled(scan: ScanSpec, given: frozenset[int]) -> frozenset[int]:
    return given | {i for i in derivatives.reached_inputs(scan, given) if i < scan.states}


@functools.lru_cache(maxsize=256)
def _is_steady(scan: ScanSpec, given: frozenset[int]) -> bool:
    """Whether the gradient passes through the same ops at this step as at all that are to come."""
    cases = given, _next(scan, given), _settled(scan, given)
    makers = scan.step.makers
    return len({frozenset(makers[y] for y in _reached(scan, c) if y in makers) for c in cases}) == 1


@functools.lru_cache(maxsize=256)
def _reversed(scan: ScanSpec, given: frozenset[int]) -> tuple[ScanSpec, list[int]]:
    """The scan that takes gradients of the given outputs back, and which inputs' it returns.

    Its xs are the forward's xs and ys and the ys' gradients, and its constants are the forward's
    and the totals' gradients.
    """
    step, first_constant = scan.step, scan.states + scan.sequences
    states, xs, constants, _ = scan.given(step.inputs)
    _, ys, _ = scan.made(step.outputs)
    g_states, g_ys, g_totals = (
        [i for i in part if i in given] for part in scan.made(range(len(step.outputs)))
    )
    known = (*xs, *ys, *constants)
    derived, reached = derivatives.vjp(step, _floats(scan), tuple(sorted(given)), known)
    carried = sorted({*g_states, *(i for i in reached if i < scan.states)})
    results = carried + [i for i in reached if i >= scan.states]
    groups = (
        [states[i] for i in carried],
        xs + ys,
        [step.outputs[i] for i in g_ys],
        constants,
        [step.outputs[i] for i in g_totals],
    )

    def backward(*arguments: Value) -> list[Value]:
        rest = iter(arguments)
        carries, sequences, seeds, fixed, more = ([*itertools.islice(rest, len(g))] for g in groups)
        seeds = [g for i, g in zip(carried, carries) if i in given] + seeds + more
        found = dict(zip(reached, derived(*sequences, *fixed, *seeds)))
        return [found[i] if i in found else filled(0, step.specs[states[i]]) for i in results]

    totals = [i - first_constant for i in results if i >= first_constant]
    flagged = [*range(scan.constants), *(i - len(step.outputs) for i in g_totals), *totals]
    spec = ScanSpec(
        step=trace(backward, step.specs_of([*itertools.chain(*groups)])),
        states=len(carried),
        sequences=len(xs + ys + g_ys),
        totals=len(totals),
        reverse=not scan.reverse,
        ragged=scan.ragged,
        by_row=scan.by_row and tuple(scan.by_row[i] for i in flagged),
        derivative=True,
    )
    return spec, results


scan_op = Direct("scan", _run, _infer, joint=_rule)
