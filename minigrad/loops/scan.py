"""`scan`: checks its arguments, then takes the compiled loop if it can and the plain one if not."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad import compiler, ops, random
from minigrad.loops.audit import Impure, audited
from minigrad.loops.body import Body, Step
from minigrad.loops.compiled import call
from minigrad.loops.nesting import flatten, unflatten
from minigrad.modes import mode
from minigrad.tensors import Tensor, Value, as_tensor, wrap
from minigrad.tracing import blame
from minigrad.tracing.plain_loop import PlainLoop
from minigrad.tracing.program import Instruction, Program, ScanSpec, Spec
from minigrad.tracing.requests import asks_for_gradients, differentiate, with_counter
from minigrad.tracing.rewriting import rewrite
from minigrad.tracing.rows import without_lengths
from minigrad.tracing.scans import scan_op
from minigrad.tracing.tracer import record, watch_op


class PlainLoopWarning(UserWarning):
    """A step or a function could not be compiled. The results are the same, but slower."""


def scan(
    step: Step,
    state: Any,
    xs: Any = None,
    *,
    steps: int | None = None,
    reverse: bool = False,
    lengths: Any = None,
    checkpoint: bool = False,
) -> tuple[Any, Any]:
    """Run `state, y = step(state, x)` for each x along axis 0 of xs. Return the state and the ys.

    Each of state, x and y is a tensor, a tuple or dict of them, or None. With no xs, give `steps`.
    `reverse` starts from the end; the ys stay in the order of xs. `lengths` has each row's number
    of steps, the rows being axis 1 of xs and axis 0 of each state: past its length, a row keeps its
    state and outputs zeros. `checkpoint` saves memory by computing the steps again in backward.

    >>> total, running = mg.scan(lambda s, x: (s + x, s + x), 0.0, mg.tensor([1.0, 2.0, 3.0]))
    >>> running
    tensor([1., 3., 6.])
    """
    states, state_nesting = flatten(state)
    sequences, x_nesting = flatten(xs)
    steps = _count_steps(sequences, steps)
    if lengths is not None:
        lengths = _checked_lengths(lengths, steps, states, sequences)
    body = Body(step, states, state_nesting, x_nesting, lengths)
    loop = PlainLoop(states, sequences, steps, bool(reverse), lengths)

    has_no_rows = lengths is not None and not states + sequences
    if steps == 0:
        results = _no_steps(body, states, sequences)
    elif (mode.trace is None and (mode.eager or mode.anomaly or not can_compile())) or has_no_rows:
        results = loop.run(body)
    else:
        results = _trace_and_run(body, loop, lengths, bool(checkpoint))
    final, ys = results[: len(states)], results[len(states) :]
    return unflatten(final, state_nesting), unflatten(ys, body.y_nesting)


def _no_steps(body: Body, states: list[Tensor], xs: list[Tensor]) -> Sequence[Tensor]:
    """The ys are empty, but only a trial step can tell their shapes."""
    with np.errstate(all="ignore"):
        trial = body(*states, *(wrap(np.zeros(x.shape[1:], x.dtype)) for x in xs))
    return [*states, *(ops.expand_dims(y, 0)[:0] for y in trial[len(states) :])]


def _trace_and_run(
    body: Body, loop: PlainLoop, lengths: Value, checkpoint: bool
) -> Sequence[Value]:
    states, xs, named = loop.state, [*loop.xs], mode.named
    specs = [Spec(x.shape, x.dtype) for x in states] + [Spec(x.shape[1:], x.dtype) for x in xs]
    try:
        trace = audited(body.step, body, specs, loop, compile_scans)
    except Impure as obstacle:
        warn(f"this step runs as the plain Python loop, because {obstacle}")
        return loop.run(body)
    finally:
        mode.named, mode.probing = named, False

    step, draws = _pure(trace.program(), len(specs))
    if draws:
        turns = np.arange(loop.steps)[:: -1 if loop.reverse else 1]
        xs.append(random.reserve(draws * loop.steps) + draws * turns)
    if not step.outputs:
        return ()
    spec = ScanSpec(step, len(states), len(xs), 0, loop.reverse, lengths is not None, checkpoint)
    inputs = [*states, *xs, *trace.constants.values(), *[lengths] * spec.ragged]
    if mode.trace is not None:
        return tuple(scan_op(*inputs, scan=spec, steps=loop.steps))
    return _run(spec, loop.steps, inputs, trace.precision)


@functools.lru_cache(maxsize=256)
def _pure(step: Program, arguments: int) -> tuple[Program, int]:
    """The step with its gradients written out, and the random counter as a last x if it draws."""
    step, draws = with_counter(step, arguments)
    if asks_for_gradients(step):
        count, names = len(step.outputs), dict(step.names)  # as outputs, named values are kept
        step = differentiate(without_lengths(replace(step, outputs=(*step.outputs, *names))))
        step = rewrite(step, lambda each, operands: operands if each.op is watch_op else None)
        named = zip(step.outputs[count:], names.values())
        step = replace(step, outputs=step.outputs[:count], names=tuple(named))
    return step, draws


def _run(
    spec: ScanSpec, steps: int, inputs: Sequence[Value], precision: str | None = None
) -> Sequence[Value]:
    return call(_program(spec, steps), inputs, spec.states + spec.sequences, precision)


@functools.lru_cache(maxsize=1024)
def _program(spec: ScanSpec, steps: int) -> Program:
    states, xs, constants, _ = spec.given(spec.step.specs_of(spec.step.inputs))
    lengths = [Spec((states + xs)[0].shape[:1], np.dtype(np.int64))] if spec.ragged else []
    specs = [*states, *(Spec((steps, *x.shape), x.dtype) for x in xs), *constants, *lengths]
    return record(functools.partial(scan_op, scan=spec, steps=steps), specs)[0]


def compile_scans(instruction: Instruction, operands: list[Value]) -> Value:
    """A rewriter, with which a program that is run op by op still has its scans compiled."""
    spec = instruction.get("scan")
    return spec and _run(spec, instruction.get("steps"), operands)


@functools.cache
def can_compile() -> bool:
    """If not, the reason is given once, and not for each loop."""
    if obstacle := compiler.obstacle():
        warn(f"every scan and jit runs as plain Python, because {obstacle}")
    return not obstacle


def warn(message: str) -> None:
    advice = "The results are the same, but slower; to ask for plain Python, use `with mg.eager():`"
    warnings.warn(f"{message}. {advice}", PlainLoopWarning, stacklevel=blame.stacklevel())


def _count_steps(xs: list[Tensor], steps: int | None) -> int:
    if any(x.ndim == 0 for x in xs):
        raise ValueError("xs needs time on axis 0, but is 0-d; close over a value that is fixed")
    counts = {len(x) for x in xs}
    if steps is not None:
        counts.add(operator.index(steps))
    if not counts:
        raise ValueError("scan needs xs, or steps= to say how long to run without them")
    if len(counts) > 1 or min(counts) < 0:
        asked = "" if steps is None else f" and steps={steps}"
        raise ValueError(f"expected one number of steps, got xs of {[len(x) for x in xs]}{asked}")
    return counts.pop()


def _checked_lengths(given: Any, steps: int, states: list[Tensor], xs: list[Tensor]) -> Value:
    lengths = as_tensor(given)
    if lengths.ndim != 1 or (lengths.size and lengths.dtype.kind not in "iu"):
        raise ValueError(
            f"lengths must be an integer for each row, not {lengths.dtype} of shape {lengths.shape}"
        )
    for batch in [s.shape[:1] for s in states] + [x.shape[1:2] for x in xs]:
        if batch != lengths.shape:
            raise ValueError(
                f"{len(lengths)} lengths need that many rows on axis 0 of each state and axis 1 "
                f"of xs, but the states are {[s.shape for s in states]} and xs "
                f"{[x.shape for x in xs]}"
            )
    message = f"a row has length {{}}, but there are {steps} steps; a length is from 0 to {steps}"
    lengths = lengths.astype(np.int64)
    outside = (lengths < 0) | (lengths > steps)
    return ops.require(lengths, outside, message) if lengths.size else None
