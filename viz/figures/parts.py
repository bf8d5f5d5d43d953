"""What an unrolled figure is made of: the parts of one step, which stand for every step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minigrad.tensors import Shape, Tensor, Value


class Untileable(Exception):
    """Copies of one step would not tell the truth about this graph. The message says why."""


class Sample(NamedTuple):
    """A part at one step: `value[pick]`, whose gradient is that of `tensor`, picked alike."""

    tensor: Value = None
    value: Value = None
    pick: tuple[Any, ...] = ()


Sampler = Callable[[int], Sample]


@dataclass(eq=False)
class Part:
    """One value in a step, and the op that makes it.

    The kinds that reading gives are: "op"; "piece", one result of an op that has several; "input";
    "constant", the same at every step; "state" and "next", where a state enters and leaves a step;
    "output"; and "port", where outputs enter the ops that follow the loop.
    Folding turns some ops into a "gate", a "norm" or a "join", and adds "bundle".
    """

    kind: str
    shape: Shape = ()
    name: str | None = None
    at: Sampler = lambda time: Sample()
    inputs: list[Part] = field(default_factory=list)
    op: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    loop: object = None  # the loop whose step this is in, if any
    fixed: bool = False  # it is made of constants alone, so it is a tag on whatever uses it
    only: set[int] | None = None  # the steps at which an output is used, if not at all of them
    unrecorded: int | None = None  # a step at which this op left no node
    absorbed: bool = False  # it is drawn inside the parts that use it
    wires: list[Part] = field(default_factory=list)  # the drawn parts that it gets values from


@dataclass(eq=False)
class State:
    """What a loop carries from step to step. `before.at` gives the initial value."""

    before: Part
    after: Part
    reverse: bool
    total: bool = False  # it only adds up what other states lead to, as a running loss does
    origin: str | None = None  # the name of the initial value, if another panel shows its making

    @property
    def heading(self) -> int:
        return -1 if self.reverse else 1

    @classmethod
    def between(cls, before: Part, made: Part, reverse: bool) -> State:
        before.name = made.name or before.name
        return cls(before, passing("next", made), reverse)


def passing(kind: str, part: Part) -> Part:
    """A part that takes the value of another as it is."""
    if part.fixed:  # a tag needs a part to stand on
        part = Part("op", part.shape, None, part.at, [part], "identity", loop=part.loop)
    return Part(kind, part.shape, part.name, part.at, [part])


def applied(
    op: str, settings: dict[str, Any], inputs: list[Part], results: Sequence[Part], several: bool
) -> Sequence[Part]:
    """Make `results` the results of an op, and return them."""
    whole = Part("op", loop=results[0].loop) if several else results[0]
    whole.op, whole.settings, whole.inputs = op, settings, inputs
    whole.fixed = all(part.fixed for part in inputs)
    for i, piece in enumerate(results if several else ()):
        piece.kind, piece.inputs, piece.fixed = "piece", [whole], whole.fixed
        piece.settings = {"number": i + 1, "of": len(results)}
    return results


def in_order(ends: Iterable[Part], sources: Callable[[Part], Iterable[Part]]) -> list[Part]:
    """`ends` and all that is behind them, each part after its sources."""
    done: dict[Part, None] = {}
    stack = [(part, False) for part in reversed([*ends])]
    while stack:
        part, ready = stack.pop()
        if ready:
            done[part] = None
        elif part not in done:
            stack += [(part, True), *((source, False) for source in reversed([*sources(part)]))]
    return list(done)


def name_of(x: Value) -> str | None:
    return x.name if isinstance(x, Tensor) else None
