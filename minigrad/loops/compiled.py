"""The compiled loop, as one node in the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from minigrad import ops
from minigrad.graph import Op
from minigrad.loops.plain import Course, PlainLoop
from minigrad.loops.program import Program
from minigrad.modes import mode, switched
from minigrad.tensors import NUMBERS, Tensor, Value
from minigrad.walk import walk

if TYPE_CHECKING:
    from minigrad.compiler.run import Run


def unroll(step: Program, course: Course, inputs: Sequence[Value]) -> Sequence[Tensor]:
    """Run a recorded step as the plain loop, on its states, sequences and constants."""
    states, arguments = course.states, len(step.arguments)
    loop = PlainLoop(inputs[:states], inputs[states:arguments], course)
    return loop.run(lambda *given: step(*given, *inputs[arguments:]))


def _rule(
    gs: list[Value], ys: Value, *inputs: Value, step: Program, course: Course, run: Run
) -> Sequence[Value]:
    recording = isinstance(ys[0], Tensor)
    if not recording and not mode.anomaly:
        return run.backward(gs)

    # Native code leaves no graph to differentiate again, and no op to blame. The plain loop does.
    with switched("grad", True):
        own = [_stand_in(x, recording) for x in inputs]
        seeds = [(y, g) for y, g in zip(unroll(step, course, own), gs) if g is not None]
    targets = [x for x in own if isinstance(x, Tensor) and x.tracked]
    found = walk(seeds, targets, create_graph=recording)
    return [found.get(x) if isinstance(x, Tensor) else None for x in own]


def _stand_in(x: Value, recording: bool) -> Value:
    """x with a place of its own in the graph, where a walk can stop.

    While recording, an array is an input that wants no gradient. Otherwise all inputs are arrays.
    """
    if isinstance(x, Tensor):
        return ops.identity(x)
    return x if type(x) in NUMBERS else Tensor(x, not recording and x.dtype.kind == "f")


# The inputs are the states, the sequences, and then whatever the step closed over.
compiled = Op("scan", lambda *inputs, step, course, run: run.forward(inputs), joint=_rule)
