"""Native code holds integers as floats, which is exact as long as they stay small.

So before each run, the largest magnitudes are followed from the inputs through the step. `t + 1`
and `1 - (v > 0)` pass; Fibonacci's `a + b` soon does not, and takes the plain loop.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Op
from minigrad.tensors import Value
from minigrad.tracing.plain_loop import Course
from minigrad.tracing.program import Program
from minigrad.tracing.rewriting import CannotCompile

_TOO_LARGE = "its integers may grow too large to be held exactly"

# How large a result can be, from how large its operands can. For any other op, that is their `max`.
_GROWTH: dict[Op, Callable[[list[int]], int]] = {
    ops.add: sum,
    ops.subtract: sum,
    ops.multiply: math.prod,
}
_TOTALS = {ops.sum_op, ops.cumsum_op}
ARITHMETIC = {*_GROWTH, *_TOTALS, ops.negative, ops.abs, ops.maximum, ops.minimum, ops.clip_op}


def check_exact(step: Program, inputs: Sequence[Value], course: Course, dtype: Any) -> None:
    """Raise unless each integer fits both its own dtype and `dtype`, at every step."""
    given = {
        slot: max(-int(np.min(x)), int(np.max(x)))
        for slot, x in zip(step.inputs, inputs)
        if step.specs[slot].kind in "iu" or type(x) is int
    }
    counters = [i for i in range(course.states) if step.inputs[i] in given]

    def bounds_from(start: int) -> dict[int, int]:
        return _bounds(step, given | {step.inputs[i]: start for i in counters})

    def rise(start: int) -> int:
        bounds = bounds_from(start)
        return max([start, *(bounds[step.outputs[i]] for i in counters)]) - start

    # The rise is convex, so if it is no steeper at the end than at the start, it never is.
    first = max((given[step.inputs[i]] for i in counters), default=0)
    last = first + course.steps * rise(first)
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    for slot, bound in bounds_from(last).items():
        spec = step.specs[slot]
        if spec.kind == "-":
            continue
        wraps = slot not in given and bound > np.iinfo(spec.dtype).max
        if wraps or bound > limit:
            raise CannotCompile(_TOO_LARGE)
    if rise(last) > rise(first):
        raise CannotCompile(_TOO_LARGE)


def _bounds(step: Program, given: dict[int, int]) -> dict[int, int]:
    bounds = dict(given)
    for op, inputs, outputs, _ in step.instructions:
        if step.specs[outputs[0]].kind in "iu":
            bound = _GROWTH.get(op, max)([bounds.get(slot, 1) for slot in inputs])  # 1 for booleans
            if op in _TOTALS:
                bound *= math.prod(step.specs[inputs[0]].shape)
            bounds.update(dict.fromkeys(outputs, bound))
    return bounds
