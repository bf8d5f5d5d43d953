"""`scan`: checks its arguments, then takes the compiled loop if it can and the plain one if not."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import compiler
from minigrad.loops.compiled import compiled, unroll
from minigrad.loops.nesting import Nesting, describe, flatten, unflatten
from minigrad.loops.plain import Course, PlainLoop
from minigrad.loops.program import Program, Spec
from minigrad.loops.purity import Surroundings
from minigrad.loops.recording import Recording
from minigrad.modes import mode
from minigrad.tensors import Array, Tensor, Value, as_tensor

Step = Callable[[Any, Any], tuple[Any, Any]]


class PlainLoopWarning(UserWarning):
    """A step could not be compiled. The results are the same, but slower."""


class FixedStep:
    """A step whose owner vouches that it is pure, and always reads the same tensors and numbers.

    `scan` then records it once for each shape, not at every call. Make a new one when anything
    that it reads is replaced; new values in the same parameter are fine.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.recorded: dict[Any, tuple[Program, list[Value], Nesting]] = {}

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
    body = _Body(step, states, state_nesting, x_nesting, course)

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
    body: _Body, states: list[Tensor], xs: list[Tensor], course: Course, checkpoint: bool
) -> Sequence[Tensor]:
    specs = [(s.value.shape, s.value.dtype) for s in states]
    specs += [(x.value.shape[1:], x.value.dtype) for x in xs]
    fixed = body.step.recorded if isinstance(body.step, FixedStep) else {}
    key = (*specs, body.state_nesting, body.x_nesting, mode.grad)

    if key in fixed:
        program, constants, body.y_nesting = fixed[key]
    else:
        loop = PlainLoop(states, xs, course)
        surroundings = Surroundings(body.step)
        recording = Recording([*map(Spec._make, specs)], loop.enter)
        first = recording.call(body)
        obstacle = recording.obstacle or _impurity(recording, surroundings)
        if obstacle is not None:
            _warn(obstacle)
            real = recording.abandon(obstacle)
            loop.leave([real[slot] for slot in recording.outputs] if first is None else first)
            return loop.run(body)
        program, constants = recording.program(), [*recording.constants.values()]
        if len(fixed) >= 64:
            fixed.clear()
        fixed[key] = program, constants, body.y_nesting

    inputs = [*states, *xs, *constants]
    grad = mode.grad
    wanted = tuple([grad and isinstance(x, Tensor) and x.requires_grad for x in inputs])
    try:
        run = compiler.prepare(program, course, wanted, checkpoint)
        results: Sequence[Tensor] = compiled(*inputs, step=program, course=course, run=run)
    except compiler.NoNativeForm as error:
        _warn(str(error))
        return unroll(program, course, inputs)
    return results


def _impurity(recording: Recording, surroundings: Surroundings) -> str | None:
    return "a tensor escapes from it" if recording.escaped else surroundings.change()


def _warn(obstacle: str) -> None:
    message = (
        f"this step runs as the plain Python loop, because {obstacle}. The results are the same, "
        "but slower; to ask for the plain loop, use `with mg.eager():`"
    )
    warnings.warn(message, PlainLoopWarning, stacklevel=4)


class _Body:
    """The user's step as a function of flat tensors, which checks what the step returns."""

    def __init__(
        self, step: Step, states: list[Tensor], nesting: Nesting, x_nesting: Nesting, course: Course
    ) -> None:
        self.step, self.states, self.course = step, states, course
        self.state_nesting, self.x_nesting = nesting, x_nesting
        self.y_nesting: Nesting = None
        self.y_layout: Any = None

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        count = self.course.states
        result = self.step(
            unflatten(arguments[:count], self.state_nesting),
            unflatten(arguments[count:], self.x_nesting),
        )
        if not isinstance(result, tuple) or len(result) != 2:
            came = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
            raise TypeError(f"a step must return (state, y), not {came}; y may be None")
        states, nesting = flatten(result[0])
        ys, self.y_nesting = flatten(result[1])
        self._check_states(states, nesting)
        self._check_outputs(ys)
        return states + ys

    def _check_states(self, states: list[Tensor], nesting: Nesting) -> None:
        if nesting != self.state_nesting and describe(nesting) != describe(self.state_nesting):
            raise TypeError(
                f"the step was given the state {describe(self.state_nesting)} and returned "
                f"{describe(nesting)}; return the same arrangement"
            )
        for i, (old, new) in enumerate(zip(self.states, states)):
            if old.shape != new.shape or old.dtype != new.dtype:
                part = "the state" if len(states) == 1 else f"state[{i}]"
                name = old.name or new.name
                raise ValueError(
                    f"{part}{f' ({name})' if name else ''} enters the step as {old.dtype} of shape "
                    f"{old.shape} and leaves as {new.dtype} of shape {new.shape}; start it with "
                    "the shape and dtype that the step returns"
                )

    def _check_outputs(self, ys: list[Tensor]) -> None:
        shapes = [y.shape for y in ys]
        if self.y_layout not in (None, shapes):
            raise ValueError(f"y must keep its shape, but went from {self.y_layout} to {shapes}")
        self.y_layout = shapes
        lengths = self.course.lengths
        if lengths is not None and any(shape[:1] != lengths.shape for shape in shapes):
            raise ValueError(
                f"with lengths, each y needs the {len(lengths)} rows on axis 0, "
                f"but the shapes are {shapes}"
            )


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
