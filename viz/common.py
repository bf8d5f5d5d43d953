"""What figures, equations and charts read in the same way."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from minigrad.graph import Op
from minigrad.loops.arguments import leaves
from minigrad.tensors import Tensor, Value

T = TypeVar("T")


def tensors_in(output: Value, need: str) -> list[Tensor]:
    """Those of a model's output, however it nests them. `need` begins the error's message."""
    found = [x for x in leaves(output) if x is not None]
    for x in found if output is not None else [None]:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{need}, not {type(x).__name__}; run the model, and pass what it returns"
            )
    return found


def operands(op: Op, inputs: Sequence[T]) -> list[T]:
    """The inputs worth showing: not a draw's counter, nor what a user's op has closed over."""
    own = len(op.rules) if op.in_ops is op.forward and op.rules else None
    return [*inputs[: {"uniform": 0, "require": 1}.get(op.name, own)]]


def in_order(
    ends: Iterable[T], sources: Callable[[Any], Iterable[T]] = lambda x: x.inputs
) -> list[T]:
    """`ends` and all that is behind them, each after its sources."""
    done: dict[T, None] = {}
    stack = [(x, False) for x in reversed([*ends])]
    while stack:
        x, ready = stack.pop()
        if ready:
            done[x] = None
        elif x not in done:
            stack += [(x, True), *((source, False) for source in reversed([*sources(x)]))]
    return list(done)


def visible(text: str) -> str:
    """With a newline or the like as it is typed in Python."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
