"""A user's step as the loops call it: flat tensors in and out, and its results checked."""

from collections.abc import Callable
from typing import Any

from minigrad.loops.nesting import Nesting, describe, flatten, unflatten
from minigrad.tensors import Shape, Tensor

Step = Callable[[Any, Any], tuple[Any, Any]]


class Body:
    """(*states, *xs) -> (*new states, *ys). After a call, `y_nesting` says how y was arranged."""

    y_nesting: Nesting = None
    y_shapes: list[Shape] | None = None

    def __init__(
        self, step: Step, states: list[Tensor], nesting: Nesting, x_nesting: Nesting, lengths: Any
    ) -> None:
        self.step, self.states, self.lengths = step, states, lengths
        self.state_nesting, self.x_nesting = nesting, x_nesting

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        count = len(self.states)
        result = self.step(
            unflatten(arguments[:count], self.state_nesting),
            unflatten(arguments[count:], self.x_nesting),
        )
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"a step must return (state, y), not {_kind(result)}; y may be None")
        states, nesting = flatten(result[0], self.state_nesting)
        ys, self.y_nesting = flatten(result[1], self.y_nesting)
        self._check_states(states, nesting)
        self._check_outputs(ys)
        return states + ys

    def _check_states(self, states: list[Tensor], nesting: Nesting) -> None:
        if nesting != self.state_nesting and describe(nesting) != describe(self.state_nesting):
            raise TypeError(
                f"the step was given the state {describe(self.state_nesting)} and returned "
                f"{describe(nesting)}; return the same arrangement. Several parts go in a tuple: "
                "a list is stacked into one tensor"
            )
        for i, (old, new) in enumerate(zip(self.states, states)):
            if old.shape != new.shape or old.dtype != new.dtype:
                raise _changed("the state" if len(states) == 1 else f"state[{i}]", old, new)

    def _check_outputs(self, ys: list[Tensor]) -> None:
        shapes = [y.shape for y in ys]
        if self.y_shapes not in (None, shapes):
            raise ValueError(f"y must keep its shape, but went from {self.y_shapes} to {shapes}")
        self.y_shapes = shapes
        lengths = self.lengths
        if lengths is not None and any(shape[:1] != lengths.shape for shape in shapes):
            raise ValueError(
                f"with lengths, each y needs the {len(lengths)} rows on axis 0, "
                f"but the shapes are {shapes}"
            )


def _kind(result: Any) -> str:
    if isinstance(result, tuple):
        return f"{len(result)} values"
    return "one tensor" if isinstance(result, Tensor) else type(result).__name__


def _changed(part: str, old: Tensor, new: Tensor) -> ValueError:
    if name := old.name or new.name:
        part += f" ({name})"
    advice = "start it with the shape and dtype that the step returns"
    if old.dtype == "float32" and new.dtype == "float64":
        advice += (
            ", or keep the step in float32: NumPy's float64, as from np.sqrt(n) or np.eye(n), "
            "widens it, so use float(...) or .astype(np.float32). So does a boolean times a "
            "Python float: write (v > 1).astype(v.dtype), not (v > 1) * 1.0"
        )
    return ValueError(
        f"{part} enters the step as {old.dtype} of shape {old.shape} and leaves as {new.dtype} "
        f"of shape {new.shape}; {advice}"
    )
