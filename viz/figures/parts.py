"""What an unrolled figure is made of: the parts of one step, which stand for every step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minigrad.graph import Kind, Op
from minigrad.tensors import Shape, Tensor, Value
from minigrad.viz.common import in_order, operands

SMALL, TINY = 16, 4  # the most elements that are written out: in a tooltip, and on a part
CUTTING = "split", "unstack"  # the ops whose results are pieces


class Sample(NamedTuple):
    """A part at one step: `value[pick]`, whose gradient is that of `tensor`, picked alike."""

    tensor: Value = None
    value: Value = None
    pick: tuple[Any, ...] = ()


@dataclass(eq=False)
class Part:
    """One value in a step, and the op that makes it.

    The kinds that reading gives are: "op"; "piece", one result of an op that has several; "input";
    "constant", the same at every step; "state" and "next", where a state enters and leaves a step;
    "output"; and "port", where outputs enter the ops that follow the loop.
    The layout turns some ops into a "box", "gate", "norm" or "join", and adds "bundle".
    """

    kind: str
    shape: Shape = ()
    name: str | None = None
    at: Callable[[int], Sample] = lambda time: Sample()
    inputs: list[Part] = field(default_factory=list)
    op: str = ""
    family: Kind | None = None  # the op's kind
    settings: dict[str, Any] = field(default_factory=dict)
    loop: object = None  # the loop whose step this is in, if any
    fixed: bool = False  # it is made of constants alone, so it is a tag on whatever uses it
    shared: bool = False  # an input that every step reads, as an attended memory is
    only: set[int] | None = None  # the steps at which an output is used, if not at all of them
    unrecorded: int | None = None  # a step at which this op left no node
    absorbed: bool = False  # it is drawn inside the parts that use it
    wires: list[Part] = field(default_factory=list)  # the drawn parts that it gets values from

    @property
    def wired(self) -> list[Part]:
        """The inputs that are not constants."""
        return [x for x in self.inputs if not x.fixed]

    @property
    def is_weight(self) -> bool:
        return self.kind == "constant" and needs_gradient(self.at(0).tensor)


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


@dataclass
class Panel:
    """The loops of one length, and what acts on their steps: inputs, layers, head and loss.

    What mixes the steps afterwards, such as the mean of the losses, is its tail.
    """

    steps: int
    shown: list[int]
    general: bool  # the one step on show stands for any, and is called t
    states: list[State] = field(default_factory=list)
    outputs: dict[Part, Part] = field(default_factory=dict)  # by the part that they show
    ports: dict[tuple[Part, int | None], Part] = field(default_factory=dict)  # by part and step
    results: list[Part] = field(default_factory=list)  # the ends of the tail
    notes: list[str] = field(default_factory=list)  # for the legend

    def parts(self) -> list[Part]:
        ends = [part for state in self.states for part in (state.before, state.after)]
        return in_order([*ends, *self.outputs.values(), *self.results])

    def state_of(self, part: Part) -> State:
        return next(state for state in self.states if part in (state.before, state.after))

    def sample(self, part: Part, time: int) -> Sample:
        """A state that enters a step is the value that the step before made."""
        if part.kind == "state":
            state = self.state_of(part)
            earlier, made = time - state.heading, state.after.inputs[0]
            if 0 <= earlier < self.steps and made.kind != "state":
                return made.at(earlier)
        return part.at(time)

    def samples(self) -> list[Sample]:
        parts = [part for part in self.parts() if not part.fixed]
        return [self.sample(part, time) for part in parts for time in self.shown]


def drawable(part: Part) -> Part:
    """A constant is only a tag, so one that a wire must leave gets a part to stand on."""
    if part.fixed:
        return Part("op", part.shape, None, part.at, [part], "identity", loop=part.loop)
    return part


def passing(kind: str, part: Part) -> Part:
    """A part that takes the value of another as it is."""
    part = drawable(part)
    name = None if part.kind == "state" else part.name  # it is the state of the step before
    return Part(kind, part.shape, name, part.at, [part])


def applied(
    op: Op, settings: dict[str, Any], inputs: list[Part], results: Sequence[Part]
) -> Sequence[Part]:
    """Make `results` the results of an op, and return them."""
    several = len(results) > 1 or op.name in CUTTING
    whole = Part("op", loop=results[0].loop) if several else results[0]
    whole.op, whole.family, whole.settings = op.name, op.kind, settings
    whole.inputs = operands(op, inputs)
    whole.fixed = op.name != "uniform" and all(part.fixed for part in whole.inputs)
    for i, piece in enumerate(results if several else ()):
        piece.kind, piece.inputs, piece.fixed = "piece", [whole], whole.fixed
        piece.settings = {"number": i + 1, "of": len(results)}
    return results


def name_of(x: Value) -> str | None:
    return x.name if isinstance(x, Tensor) else None


def needs_gradient(x: Value) -> bool:
    return isinstance(x, Tensor) and x.requires_grad
