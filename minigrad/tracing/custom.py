"""Looks inside an op from `mg.defop`, by tracing its forward and its rules.

The result is an ordinary op that is written in other ops. What they closed over becomes more
inputs, so nothing in it can go stale.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from minigrad import ops
from minigrad.custom import CustomOp
from minigrad.graph import Kind, Op, Rule, operand
from minigrad.modes import switched
from minigrad.tensors import NUMBERS, Value, as_tensor
from minigrad.tracing import tracer
from minigrad.tracing.program import Program, Spec


def opened(op: CustomOp, inputs: Sequence[Value], settings: dict[str, Any]) -> Value:
    """Record the op. Raises CannotTrace if its forward or a rule needs values."""
    inputs = [*map(operand, inputs)]
    if len(inputs) != len(op.rules):
        raise TypeError
    tensors = [x for x in inputs if type(x) not in NUMBERS]
    specs = [*map(Spec.of, tensors)]
    constants: list[Value] = []

    def traced(part: str, function: Rule, leading: list[Spec]) -> Program:
        def call(*arguments: Value) -> list[Value]:
            rest = iter(arguments[len(leading) :])
            own = [x if type(x) in NUMBERS else next(rest) for x in inputs]
            return [ops.identity(as_tensor(function(*arguments[: len(leading)], *own, **settings)))]

        trace = tracer.Trace(leading + specs)
        try:
            with switched("grad", True):
                trace.call(call)
        except (tracer.CannotTrace, AttributeError, TypeError) as error:
            reason = str(error).replace("'Tracer' object", "a tensor")
            raise tracer.CannotTrace(f"cannot be traced: in its {part}, {reason}") from error
        constants.extend(trace.constants.values())
        return trace.program()

    forward = traced("forward", op.original, [])
    y = forward.specs_of(forward.outputs)
    rules = [
        traced("rule", rule, y + y) if rule and Spec.of(x).kind == y[0].kind == "f" else None
        for rule, x in zip(op.rules, inputs)
        if type(x) not in NUMBERS
    ]
    return _written_in_ops(op.name, forward, *rules)(*tensors, *constants)


@functools.lru_cache(maxsize=256)
def _written_in_ops(name: str, forward: Program, *rules: Program | None) -> Op:
    count = start = len(rules)
    functions: list[Rule | None] = []
    for program, leading in zip((forward, *rules), (0, *[2] * count)):
        stop = start + len(program.inputs) - leading - count if program else start
        places = [*range(leading + count), *range(leading + start, leading + stop)]
        functions.append(program and functools.partial(_call, program, places))
        start = stop
    kinds = {
        each.op.kind for program in (forward, *rules) if program for each in program.instructions
    }
    kind = Kind.ELEMENTWISE if kinds == {Kind.ELEMENTWISE} and _uses_all(forward, count) else None
    assert functions[0]
    return Op(name, kind, functions[0], *functions[1:], in_ops=True)


def _uses_all(forward: Program, count: int) -> bool:
    """Only then has its result the shape that its inputs broadcast to."""
    shape = forward.specs[forward.outputs[0]].shape
    return all(spec.shape in (shape, ()) for spec in forward.specs_of(forward.inputs[:count]))


def _call(program: Program, places: list[int], *arguments: Value) -> Value:
    return program(*(arguments[i] for i in places))[0]
