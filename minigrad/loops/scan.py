"""`scan`: checks its arguments, then takes the compiled loop if it can and the plain one if not."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import compiler, ops
from minigrad.loops.body import Body, Step
from minigrad.loops.compiled import compiled, unroll
from minigrad.loops.effects import watching
from minigrad.loops.nesting import flatten, unflatten
from minigrad.loops.plain import Course, PlainLoop
from minigrad.loops.program import Spec
from minigrad.loops.recording import Recording
from minigrad.loops.reuse import remember, remembered
from minigrad.loops.surroundings import Surroundings, shape_and_dtype
from minigrad.modes import mode, switched
from minigrad.tensors import NUMBERS, Array, Tensor, as_tensor


class PlainLoopWarning(UserWarning):
    """A step could not be compiled. The results are the same, but slower."""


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

    Each of state, x and y is a tensor, a tuple of them, or None. With no xs, give `steps`.
    `reverse` starts from the end; the ys stay in the order of xs. `lengths` has each row's number
    of steps, the rows being axis 1 of xs and axis 0 of each state: past its length, a row keeps its
    state and outputs zeros. `checkpoint` saves memory by computing the steps again in backward.

    >>> total, running = mg.scan(lambda s, x: (s + x, s + x), 0.0, mg.tensor([1.0, 2.0, 3.0]))
    >>> running
    tensor([1., 3., 6.])
    """
    if mode.recording is not None:
        mode.recording.abandon("it holds another scan")
    states, state_nesting = flatten(state)
    sequences, x_nesting = flatten(xs)
    steps = _count_steps(sequences, steps)
    if lengths is not None:
        lengths = _checked_lengths(lengths, steps, states, sequences)
    course = Course(len(states), len(sequences), steps, reverse, lengths)
    body = Body(step, states, state_nesting, x_nesting, course)

    if steps == 0:
        results = _no_steps(body, states, sequences)
    elif mode.eager or mode.anomaly:
        results = PlainLoop(states, sequences, course).run(body)
    else:
        results = _record_and_run(body, states, sequences, course, checkpoint)
    final, ys = results[: course.states], results[course.states :]
    return unflatten(final, state_nesting), unflatten(ys, body.y_nesting)


def _no_steps(body: Body, states: list[Tensor], xs: list[Tensor]) -> Sequence[Tensor]:
    """The ys are empty, but only a trial step can tell their shapes."""
    with np.errstate(all="ignore"):
        trial = body(*states, *(Tensor(np.zeros(x.shape[1:], x.dtype)) for x in xs))
    return [*states, *(ops.expand_dims(y, 0)[:0] for y in trial[len(states) :])]


def _record_and_run(
    body: Body, states: list[Tensor], xs: list[Tensor], course: Course, checkpoint: bool
) -> Sequence[Tensor]:
    around = Surroundings(body.step)
    specs = [*map(shape_and_dtype, states)]
    for x in xs:
        specs.append((x.value.shape[1:], x.value.dtype))
    even = course.lengths is None
    key = around.key(), *specs, body.state_nesting, body.x_nesting, mode.grad, even

    if around.complete and (known := remembered.get(key)):
        program, constants, body.y_nesting = known.program, known.constants(around), known.y_nesting
    else:
        loop = PlainLoop(states, xs, course)
        recording = _record(body, [*map(Spec._make, specs)], around, loop)
        if recording.obstacle is not None:
            _warn(recording.obstacle)
            return loop.run(body)
        remember(key, recording, around, body.y_nesting)
        program, constants = recording.program(), [*recording.constants.values()]

    inputs = states + xs + constants
    wanted = (False,) * len(inputs)
    if mode.grad:
        wanted = tuple([type(x) not in NUMBERS and x.tracked for x in inputs])
    try:
        run = compiler.prepare(program, course, wanted, checkpoint)
        results: Sequence[Tensor] = compiled(*inputs, step=program, course=course, run=run)
    except compiler.NoNativeForm as error:
        _warn(str(error))
        return unroll(program, course, inputs)
    return results


def _record(body: Body, specs: list[Spec], around: Surroundings, loop: PlainLoop) -> Recording:
    """If the recording meets an obstacle, it becomes the first step of the plain `loop`."""
    recording = Recording(specs, loop.enter)
    with switched("named", mode.named), watching(around) as side_effect:
        if (first := recording.call(body, side_effect)) is not None:
            loop.leave(first)
    return recording


def _warn(obstacle: object) -> None:
    message = (
        f"this step runs as the plain Python loop, because {obstacle}. The results are the same, "
        "but slower; to ask for the plain loop, use `with mg.eager():`"
    )
    warnings.warn(message, PlainLoopWarning, stacklevel=4)


def _count_steps(xs: list[Tensor], steps: int | None) -> int:
    if steps is None and len(xs) == 1 and xs[0].value.ndim:
        return len(xs[0].value)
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


def _checked_lengths(given: Any, steps: int, states: list[Tensor], xs: list[Tensor]) -> Array:
    lengths = as_tensor(given).value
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
    for row in np.flatnonzero((lengths < 0) | (lengths > steps)):
        raise ValueError(
            f"row {row} has length {lengths[row]}, but there are {steps} steps; "
            f"a length is from 0 to {steps}"
        )
    return lengths.astype(np.int64)
