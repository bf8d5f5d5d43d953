"""Finds out whether a step is pure, by watching it.

A step is traced on every call, so nothing goes stale. While its program is new, the following steps
are traced too, each in its turn. If one differs from the first, or has a side effect, the traces so
far were the first steps of the plain loop, which goes on from there. So nothing happens twice.
"""

from __future__ import annotations

import functools
import time
import weakref
import zlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from minigrad.loops.settings import Settings
from minigrad.loops.snapshot import side_effect_of
from minigrad.tensors import NUMBERS, Tensor, Value
from minigrad.tracing.plain_loop import FlatStep, PlainLoop
from minigrad.tracing.program import Program, Rewriter, Spec
from minigrad.tracing.tracer import Trace, Tracer

REPEATS, SECONDS = 256, 0.05  # an audit ends at whichever comes first
REPEATS_AFTER_A_CHANGE = 2


@dataclass
class Audit:
    """How far the audit of one step has come."""

    repeats: int = 0
    seconds: float = 0.0
    looked: bool = False  # for side effects
    numbers: Sequence[float] = ()  # the settings that it looked with
    side_effect: str | None = None
    constants: Sequence[Any] = ()  # the `fingerprint` of those that it last repeated with


@functools.lru_cache(maxsize=512)
def _audit_of(program: Program, outline: Hashable) -> Audit:
    return Audit()


class Impure(Exception):
    """The step cannot be compiled. The loop has taken the steps that were traced."""


def audited(
    step: Any, body: FlatStep, specs: Sequence[Spec], loop: PlainLoop, rewriter: Rewriter
) -> Trace:
    """The trace that stands for every step of the loop. `body` is the step, on flat arguments."""
    traces: list[Trace] = []

    def real_arguments(count: int) -> list[Tensor]:
        for earlier in traces[len(loop.ys) : count]:
            loop.leave(earlier.run_instead("a later step differs"))
        return loop.enter()

    def trace_next() -> Trace:
        trace = Trace(specs, functools.partial(real_arguments, len(traces)), rewriter)
        traces.append(trace)
        if (results := trace.call(body)) is not None:
            loop.leave(results)
            raise Impure(trace.obstacle)
        return trace

    def give_up(obstacle: str) -> Impure:
        for trace in traces:
            loop.leave(trace.run_instead(obstacle))
        return Impure(obstacle)

    try:
        first = trace_next()
        program, constants = first.program(), [*first.constants.values()]
        settings, marks = Settings(step), fingerprint(constants)
        audit = _audit_of(program, settings.outline)
        # A number that has passed a threshold may have switched a side effect on.
        audit.looked &= settings.numbers == audit.numbers
        least = 0 if audit.looked and marks == audit.constants else REPEATS_AFTER_A_CHANGE
        while len(traces) < loop.steps and not audit.side_effect:
            if len(traces) > least and (audit.repeats >= REPEATS or audit.seconds >= SECONDS):
                break
            if audit.looked:
                start, trace = time.perf_counter(), trace_next()
                audit.seconds += time.perf_counter() - start
            else:  # not at the first step, which may fill caches
                trace, audit.side_effect = side_effect_of(
                    step, trace_next, briefly=audit.repeats > 0
                )
                audit.looked, audit.numbers = True, settings.numbers
            obstacle = difference(program, constants, trace.program(), trace.constants.values())
            if obstacle and not audit.side_effect:
                audit.repeats, audit.seconds = 0, 0.0
                raise give_up(obstacle)
            audit.repeats, audit.constants = audit.repeats + 1, marks
        if audit.side_effect:
            raise give_up(audit.side_effect)
        return first
    finally:
        traces.clear()  # they are in a cycle


def difference(
    first: Program, constants: Iterable[Value], later: Program, new: Iterable[Value]
) -> str | None:
    """Why one trace cannot stand for another, in words that follow "because"."""
    if first != later:
        return "its ops change from one run to the next"
    if not all(map(_is_same, constants, new)):
        return (
            "a number or an array in it changes from one run to the next, as a counter does, or "
            "random numbers that are not mg.random's"
        )
    return None


def _is_same(a: Value, b: Value) -> bool:
    if type(a) in NUMBERS:
        return repr(a) == repr(b)  # unlike ==, it tells 0.0 from −0.0, and NaN is NaN
    if a is b or Tracer in (type(a), type(b)):
        return a is b
    return not (a.tracked or b.tracked) and a._value.tobytes() == b._value.tobytes()


def fingerprint(constants: Sequence[Value]) -> list[Any]:
    """Equal if the numbers and the arrays are. What learns is expected to change."""
    return [
        x if type(x) in NUMBERS else type(x) is Tensor and not x.tracked and _mark(x)
        for x in constants
    ]


def _mark(x: Tensor) -> int:
    if (mark := _marks.get(id(x))) is None:
        mark = _marks[id(x)] = zlib.crc32(x._value.tobytes())
        weakref.finalize(x, _marks.pop, id(x), None)
    return mark


_marks: dict[int, int] = {}
