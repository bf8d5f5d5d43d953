"""Calls a function on placeholders and writes down its ops, without computing them.

A recording can be abandoned at any moment, such as when the function reads a value. The ops so far
are then run on real tensors, each placeholder turns into its real twin, and the function carries on
unaware. So a step that cannot be compiled has not been called one time too many: its recording was
the first step of the plain loop.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.custom import CustomOp
from minigrad.graph import Op, operand
from minigrad.loops.program import Instruction, Program, Spec
from minigrad.modes import mode, switched
from minigrad.tensors import NUMBERS, Shape, Tensor, Value


class Link:
    """Held by each placeholder of a recording, so it lives exactly as long as one of them does."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording


class Placeholder(Tensor):
    """A tensor that has a shape and a dtype, and gets the rest only if it is asked for it."""

    __slots__ = ("link", "slot", "spec")

    def __init__(self, link: Link, slot: int, spec: Spec) -> None:
        self.link = link
        self.slot = slot
        self.spec = spec

    @property
    def shape(self) -> Shape:
        return self.spec[0]

    @property
    def dtype(self) -> Any:
        return self.spec[1]

    def named(self, name: str) -> Tensor:
        if self.link.recording is not mode.recording:
            return super().named(name)
        self.link.recording.names[self.slot] = name
        return self

    def __getattr__(self, name: str) -> Any:  # Python calls this for a slot that is still empty
        if name not in Tensor.__slots__:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        twin = self.link.recording.abandon("it reads the value of a tensor")[self.slot]
        Tensor.__init__(self, twin.value, twin.requires_grad, twin.node, twin.index)
        self.leaf_notes = twin.leaf_notes
        return getattr(self, name)


class Recording:
    """One call of a function. `real_arguments` is asked for tensors only if it is abandoned."""

    def __init__(
        self, specs: Sequence[Spec], real_arguments: Callable[[], Sequence[Tensor]] | None = None
    ) -> None:
        self.specs = list(specs)
        self.arguments = tuple(range(len(specs)))
        self.constants: dict[int, Value] = {}  # by slot
        self.instructions: list[tuple[Any, ...]] = []
        self.outputs: tuple[int, ...] = ()
        self.names: dict[int, str] = {}
        self.obstacle: str | None = None  # why it was abandoned
        self.copies: set[int] = set()  # the slots of constants that came as arrays
        self.peeked = False  # whether the value of a closed-over tensor was read
        self._real_arguments = real_arguments
        self._real: dict[int, Value] = {}
        self._closed_over: dict[int, int] = {}  # from a tensor's id to its slot
        self._grad, self._outer = mode.grad, mode.recording
        self._link: Any = None

    def call(
        self,
        function: Callable[..., Sequence[Value]],
        side_effect: Callable[[], str | None] = lambda: None,
    ) -> Sequence[Value] | None:
        """Record `function`. If the recording has to be abandoned, return the real results.

        It is, if a placeholder outlives the call, or if `side_effect` afterwards names one.
        """
        link = self._link = Link(self)
        mode.recording = self
        try:
            results = function(*[Placeholder(link, *pair) for pair in enumerate(self.specs)])
            if self.obstacle is not None:
                return results
            self.outputs = tuple(map(self.slot_of, results))
        finally:
            outer, self._link = self._outer, None
            mode.recording = outer if outer and outer.obstacle is None else None
            if outer and self.peeked:
                outer.peeked = True
        placeholders = weakref.ref(link)
        del link, results
        obstacle = side_effect()
        if self._real_arguments and _outlives(placeholders):
            obstacle = "a tensor escapes from it"
        if obstacle:
            real = self.abandon(obstacle)
            return [real[slot] for slot in self.outputs]
        return None

    def record(self, op: Op, inputs: Sequence[Value], settings: dict[str, Any]) -> Value:
        """Write down one op, and return placeholders for its results."""
        link, specs = self._link, self.specs
        slots = [
            x.slot if type(x) is Placeholder and x.link is link else self.slot_of(x) for x in inputs
        ]
        fixed = tuple(settings.items()) if settings else ()
        try:
            several, results = _infer(op, fixed, *[specs[slot] for slot in slots])
        except Exception:  # if the inputs are at fault, running the op raises again
            self.abandon(f"{op.name} has no native form")
            return op(*inputs, **settings)

        first = len(specs)
        specs += results
        if several:
            outputs = tuple(range(first, len(specs)))
            made: Value = tuple(Placeholder(link, slot, specs[slot]) for slot in outputs)
        else:
            outputs, made = (first,), Placeholder(link, first, results[0])
        self.instructions.append((op, tuple(slots), outputs, fixed))
        if self._grad and not mode.grad and op is not ops.detach:  # no_grad inside the function
            return tuple(map(ops.detach, made)) if several else ops.detach(made)
        return made

    def slot_of(self, x: Value) -> int:
        """The slot of a placeholder. Anything else was closed over, and becomes a constant."""
        if type(x) is Placeholder and x.link is self._link:
            return x.slot
        slot = len(self.specs)
        if type(x) in NUMBERS:
            self.specs.append(Spec((), type(x)))
        else:
            if not isinstance(x, Tensor):
                x = operand(x)
                self.copies.add(slot)
            if self._closed_over.setdefault(id(x), slot) != slot:
                return self._closed_over[id(x)]
            self.specs.append(Spec(x.value.shape, x.value.dtype))
        self.constants[slot] = x
        return slot

    def program(self) -> Program:
        parts = self.specs, self.arguments, self.constants, self.instructions, self.outputs
        return _interned(*map(tuple, parts), tuple(self.names.items()))

    def abandon(self, obstacle: str) -> dict[int, Value]:
        """Stop recording, run the ops so far, and return the real tensor of every slot."""
        if self.obstacle is None:
            if self._real_arguments is None:
                raise NotRecordable(obstacle)
            self.obstacle = obstacle
            if mode.recording is self:
                mode.recording = None
            if self._outer:
                self._outer.abandon(obstacle)
            with switched("grad", self._grad):
                self._real = self.program().evaluate(
                    [*self._real_arguments(), *self.constants.values()]
                )
            self._real_arguments = None
        return self._real


def _outlives(link: weakref.ref[Link]) -> bool:
    if link() is not None:
        gc.collect(1)  # it may only be in a dead cycle, such as a recursive inner function makes
    return link() is not None


class NotRecordable(Exception):
    """A function did something that only real values allow. The message says what."""


def record(
    function: Callable[..., Sequence[Value]], specs: Sequence[Spec]
) -> tuple[Program, list[Value]]:
    """The program of a pure function, and the constants that it closed over."""
    recording = Recording(specs)
    recording.call(function)
    return recording.program(), list(recording.constants.values())


@functools.lru_cache(maxsize=256)
def _interned(
    specs: Any, arguments: Any, constants: Any, instructions: Any, outputs: Any, names: Any
) -> Program:
    """Equal recordings give the same object, which later caches then find at a glance."""
    instructions = tuple(map(Instruction._make, instructions))
    return Program(specs, arguments, constants, instructions, outputs, names)


@functools.lru_cache(maxsize=4096)
def _infer(op: Op, settings: Any, *specs: Spec) -> tuple[bool, tuple[Spec, ...]]:
    """Whether an op has several results, and their specs: learnt by running it once on zeros."""
    if isinstance(op, CustomOp) or (op is ops.indexing and any(s.dtype == bool for s in specs[1:])):
        raise NotRecordable  # zeros tell nothing of what it does with other values
    zeros = [
        dtype() if isinstance(dtype, type) else np.zeros(shape, dtype) for shape, dtype in specs
    ]
    with np.errstate(all="ignore"):
        result = op.forward(*zeros, **dict(settings))
    several = type(result) is tuple
    arrays = map(np.asarray, result if several else [result])
    return several, tuple(Spec(array.shape, array.dtype) for array in arrays)
