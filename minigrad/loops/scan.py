"""`scan`: checks its arguments, then takes the compiled loop if it can and the plain one if not."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad import compiler
from minigrad.loops.body import Body, Step
from minigrad.loops.compiled import compiled, unroll
from minigrad.loops.nesting import Nesting, flatten, unflatten
from minigrad.loops.plain import Course, PlainLoop
from minigrad.loops.program import Program, Spec
from minigrad.loops.purity import Surroundings
from minigrad.loops.recording import Recording
from minigrad.modes import mode, switched
from minigrad.tensors import Array, Tensor, Value, as_tensor

_MOST_SHAPES = 128  # that a FixedStep remembers


class PlainLoopWarning(UserWarning):
    """A step could not be compiled. The results are the same, but slower."""


class _Recorded(NamedTuple):
    program: Program
    constants: list[Value]
    dtypes: list[Any]
    y_nesting: Nesting


class FixedStep:
    """A step whose owner vouches that it is pure, and always reads the same tensors and numbers.

    `scan` then records it once for each shape, not at every call. Make a new one when anything
    that it reads is replaced; new values in the same parameter are fine.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.known: dict[Any, _Recorded] = {}

    def __call__(self, state: Any, x: Any) -> tuple[Any, Any]:
        return self.step(state, x)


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
        blank = [Tensor(np.zeros(x.shape[1:], x.dtype)) for x in sequences]
        ys = body(*states, *blank)[len(states) :]
        results: Sequence[Tensor] = [
            *states,
            *(Tensor(np.zeros((0, *y.shape), y.dtype)) for y in ys),
        ]
    elif mode.eager or mode.anomaly:
        results = PlainLoop(states, sequences, course).run(body)
    else:
        results = _record_and_run(body, states, sequences, course, checkpoint)
    final, ys = results[: len(states)], results[len(states) :]
    return unflatten(final, state_nesting), unflatten(ys, body.y_nesting)


def _record_and_run(
    body: Body, states: list[Tensor], xs: list[Tensor], course: Course, checkpoint: bool
) -> Sequence[Tensor]:
    specs = [(s.value.shape, s.value.dtype) for s in states]
    specs += [(x.value.shape[1:], x.value.dtype) for x in xs]
    grad = mode.grad
    known = body.step.known if isinstance(body.step, FixedStep) else {}
    key = (*specs, body.state_nesting, body.x_nesting, grad)

    recorded = known.get(key)
    if recorded is None or recorded.dtypes != _dtypes(recorded.constants):
        loop, surroundings = PlainLoop(states, xs, course), Surroundings(body.step)
        recording = Recording([*map(Spec._make, specs)], loop.enter)
        with switched("named", mode.named):  # an abandoned recording enters the loop's first step
            first = recording.call(body)
            obstacle = recording.obstacle or _impurity(recording, surroundings)
            if obstacle is not None:
                _warn(obstacle)
                real = recording.abandon(obstacle)
                loop.leave([real[slot] for slot in recording.outputs] if first is None else first)
                return loop.run(body)
        if len(known) >= _MOST_SHAPES:
            known.clear()
        constants = [*recording.constants.values()]
        recorded = _Recorded(recording.program(), constants, _dtypes(constants), body.y_nesting)
        known[key] = recorded

    program, constants, _, body.y_nesting = recorded
    inputs = [*states, *xs, *constants]
    wanted = tuple([grad and isinstance(x, Tensor) and x.requires_grad for x in inputs])
    try:
        run = compiler.prepare(program, course, wanted, checkpoint)
        results: Sequence[Tensor] = compiled(*inputs, step=program, course=course, run=run)
    except compiler.NoNativeForm as error:
        _warn(str(error))
        return unroll(program, course, inputs)
    return results


def _dtypes(constants: list[Value]) -> list[Any]:
    return [x.value.dtype for x in constants if isinstance(x, Tensor)]


def _impurity(recording: Recording, surroundings: Surroundings) -> str | None:
    return "a tensor escapes from it" if recording.escaped else surroundings.change()


def _warn(obstacle: str) -> None:
    message = (
        f"this step runs as the plain Python loop, because {obstacle}. The results are the same, "
        "but slower; to ask for the plain loop, use `with mg.eager():`"
    )
    warnings.warn(message, PlainLoopWarning, stacklevel=4)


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
