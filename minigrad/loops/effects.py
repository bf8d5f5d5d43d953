"""Traces a function that may call `backward`, set `.grad` and assign to tensors.

None of that happens while it is traced. Each effect is an instruction, which takes place in its
turn if the trace is abandoned. Otherwise they become inputs and outputs of a pure program:

    w.grad = g;  w.assign(w - g)        →       (w, g) -> (new w, new gradient of w)
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from minigrad import ops
from minigrad.graph import Op
from minigrad.loops.arguments import is_value, signature
from minigrad.loops.arrays import Arrays, StartOver
from minigrad.loops.guards import Guards, Write
from minigrad.loops.scan import compile_scans
from minigrad.modes import mode
from minigrad.tensors import Tensor, Value, Watched, as_tensor, shape_of, wrap
from minigrad.tracing import blame
from minigrad.tracing.derivatives import reached, tracked_slots
from minigrad.tracing.program import Instruction, Program, Spec
from minigrad.tracing.requests import asks_for_gradients, differentiate
from minigrad.tracing.rewriting import pruned
from minigrad.tracing.rows import without_lengths
from minigrad.tracing.stages import depths_of
from minigrad.tracing.tracer import Direct, Trace, Tracer, watch_op

MOST_STAGES = 6  # of results that are computed from one another; each has a backward to compile


def _assign(leaf: Tensor, values: Value) -> Tensor:
    leaf.assign(values)
    return leaf


def _set_grad(leaf: Tensor, gradient: Value = None) -> tuple[()]:
    leaf.grad = gradient
    return ()


assign_op = Direct("assign", _assign, lambda leaf, values: leaf)
get_grad_op = Direct("get_grad", lambda leaf: wrap(leaf.grad.copy()), lambda leaf: leaf)
set_grad_op = Direct("set_grad", _set_grad, lambda *_: ())


class Effects(NamedTuple):
    """The leaves whose `.grad` the program takes, and those that must have none; then those whose
    values and gradients it gives, and those whose `.grad` it clears."""

    accumulated: list[Tensor]
    empty: list[Tensor]
    assigned: list[Tensor]
    graded: list[Tensor]
    cleared: list[Tensor]


class EffectsTrace(Trace):
    """Every tensor that the function uses is a constant, and the first are those it is `given`."""

    def __init__(self, guards: Guards, given: list[Tensor]) -> None:
        super().__init__([], list, compile_scans)
        self.guards, self.given = guards, len({*map(self.slot_of, given)})
        self.slots: dict[Tensor, list[int]] = {}  # of each assigned leaf, from first to last
        self.old_grads: dict[Tensor, int | None] = {}
        self.grads: dict[Tensor, int | None] = {}
        # One tracer for each gradient's slot, so that a change in place shows under all its names.
        self.shared: weakref.WeakValueDictionary[int, Tracer] = weakref.WeakValueDictionary()
        self.writes: list[Write] = []  # the attributes that it has set
        self.unwritten: list[Write] = []  # and what those were
        self.arrays = Arrays()

    def shown(self, given: Value, x: Tensor) -> Value:
        """What the function gets for an argument, of which x is the tensor."""
        if given is x:
            return x
        if isinstance(given, np.ndarray):
            self.arrays.given[self.slot_of(x)] = given
        self.arrays.slots.add(self.slot_of(x))
        return Tracer(self._link, self.slot_of(x), Spec.of(x))

    def closed(self) -> list[Value]:
        """The constants that are no arguments."""
        return [*self.constants.values()][self.given :]

    def close(self) -> None:
        leaves = [*self.closed(), *self.slots, *self.grads, *self.old_grads]
        self.unwritten, self.writes = self.guards.close(x for x in leaves if type(x) is Tensor)

    def outline(self) -> Hashable:
        """Equal for traces that differ only in their sizes."""
        values = (signature(x) for x in self.guards.values() if is_value(x))
        return *(each[:2] for each in self.instructions), self.outputs, *values

    def unreturnable(self) -> str | None:
        """A result's graph can only lead to the weights as they were before the call."""
        program, count = self.program(), len(self.outputs)
        new = {slots[-1] for leaf, slots in self.slots.items() if leaf.tracked}
        if self._grad and not new.isdisjoint(reached(program, self.outputs)):
            return "it returns what it computed from updated weights; compute that under no_grad"
        tracked = tracked_slots(program, self.sources() if self._grad else ())
        if max(depths_of(program, count, tracked), default=0) >= MOST_STAGES:
            return "it returns a long row of tensors, each computed from the last; mg.stack them"
        return None

    def pure(self) -> tuple[Program, Effects]:
        """Its inputs are the constants and then any old gradients."""
        instructions = []
        for each in (program := self.program()).instructions:
            if each.op is assign_op:
                instructions.append(Instruction(watch_op, each.inputs[1:], each.outputs))
            elif each.op not in (get_grad_op, set_grad_op):
                instructions.append(each)
        old = {leaf: slot for leaf, slot in self.old_grads.items() if slot is not None}
        new = {leaf: slot for leaf, slot in self.grads.items() if slot is not None}
        outputs = (*program.outputs, *(slots[-1] for slots in self.slots.values()), *new.values())
        inputs = (*program.inputs, *old.values())
        empty, cleared = [*self.old_grads.keys() - old], [*self.grads.keys() - new]
        effects = Effects([*old], empty, [*self.slots], [*new], cleared)
        return replace(
            program, inputs=inputs, instructions=(*instructions,), outputs=outputs
        ), effects

    def sources(self) -> dict[int, Tensor]:
        """The slots of the tensors that require gradients."""
        found = {slot: x for slot, x in self.constants.items() if isinstance(x, Tensor)}
        found |= {slot: leaf for leaf, slots in self.slots.items() for slot in slots}
        return {slot: x for slot, x in found.items() if x.tracked}

    def is_tracked(self, slot: int) -> bool | None:
        if self.obstacle is not None:
            return None
        return self._grad and slot in tracked_slots(self.program(), self.sources())

    def record(self, op: Op, inputs: Sequence[Value], settings: dict[str, Any]) -> Value:
        if mode.anomaly:
            self.abandon("it uses detect_anomaly()")
            return op(*inputs, **settings)
        made = super().record(op, inputs, settings)
        if self.obstacle is None:
            self.arrays.note(self, op, [*inputs], made)
        return made

    def is_array(self, x: Value) -> bool:
        if type(x) is not Tracer:
            return not isinstance(x, Tensor)
        return x.link.trace is self and x.slot in self.arrays.slots and not self.arrays.is_twin(x)

    def as_tensor(self, x: Tracer) -> Any:
        return self.arrays.twin_of(x) if self.is_array(x) else NotImplemented

    def abandon(self, obstacle: str) -> dict[int, Value]:
        """A name for a gradient goes on showing what is done to that array."""
        was_tracing, real = self.obstacle is None, super().abandon(obstacle)
        for leaf, slot in (self.old_grads | self.grads).items() if was_tracing else ():
            if slot is not None and slot in self.shared:
                real[slot] = wrap(leaf.stored_grad)
        return real

    def may_be_array(self, x: Tracer) -> bool:
        return not x.tracked

    def before_writing(self, x: Tracer, as_numpy: bool = False) -> None:
        if self.obstacle is None and self.is_array(x) and (as_numpy or self.arrays.is_shared(x)):
            raise StartOver(f"it changes an array in place{blame.place()}")

    def overwrite(self, x: Tracer, new: Value) -> Value:
        leaves = [leaf for leaf, slot in (self.old_grads | self.grads).items() if slot == x.slot]
        is_array = self.is_array(x) and (x.shape or x.slot in self.arrays.given)  # no NumPy scalar
        if self.arrays.is_twin(x) or (isinstance(new, Tensor) and not (leaves or is_array)):
            return new
        fits = new.shape == x.shape and np.can_cast(new.dtype, x.dtype, "same_kind")
        self.before_writing(x, as_numpy=not fits)
        if x.slot in self.arrays.given:
            self.abandon("it writes into an array that it is given")
            self.arrays.given[x.slot][...] = new
        elif leaves:
            leaves[0].grad = new
        elif self.obstacle is None and new.tracked:
            return new
        if self.obstacle is not None:
            gradient = leaves[0].stored_grad if leaves else None
            x._value = np.array(new, x.numpy().dtype) if gradient is None else gradient
        elif leaves:
            x.slot = self.grads[leaves[0]] or 0
            self.shared[x.slot] = x
            self.arrays.slots.add(x.slot)
        else:
            x.slot, self.arrays.changed = self.slot_of(ops.identity(new.astype(x.dtype))), True
            self.arrays.slots.add(x.slot)
        return x

    def is_source(self, x: Tensor) -> bool:
        return super().is_source(x) or (type(x) is not Tracer and x.node is None)

    def attribute(self, thing: Watched, name: str) -> Any:
        self.guards.note(thing, name)

    def read(self, x: Tensor, how: str | None = None) -> Any:
        self.abandon(blame.reading(how))
        return NotImplemented

    def set_requires_grad(self, x: Tensor) -> Any:
        self.abandon("it sets requires_grad")
        return NotImplemented

    def assign(self, leaf: Tensor, values: Value) -> Any:
        if (values := self._fitted(leaf, values)) is NotImplemented:
            return values
        slots = self.slots.setdefault(leaf, [self.slot_of(leaf)])
        slots.append(assign_op(leaf, values).slot)
        self.closed_over[id(leaf)] = slots[-1]
        return None

    def get_grad(self, leaf: Tensor) -> Any:
        if self._fitted(leaf, leaf) is NotImplemented:
            return NotImplemented
        if leaf not in self.grads and leaf not in self.old_grads:
            self.old_grads[leaf] = None if leaf.stored_grad is None else get_grad_op(leaf).slot
        slot = self.grads.get(leaf, self.old_grads.get(leaf))
        if slot is None:
            return None
        self.arrays.slots.add(slot)
        return self.shared.setdefault(slot, Tracer(self._link, slot, self.specs[slot]))

    def set_grad(self, leaf: Tensor, gradient: Value) -> Any:
        if type(gradient) is Tracer and gradient is self.shared.get(self.grads.get(leaf) or -1):
            return None  # as at the end of `w.grad *= 2`
        fitted = self._fitted(leaf, leaf if gradient is None else gradient)
        if fitted is NotImplemented:
            return fitted
        set_grad_op(leaf, *[fitted] * (gradient is not None))
        self.grads[leaf] = None if gradient is None else fitted.slot
        return None

    def _fitted(self, leaf: Tensor, values: Value) -> Any:
        """Values for a leaf. If they are wrong for it, the engine is left to say so."""
        if type(leaf) is Tracer or leaf.node is not None or shape_of(values) != leaf.shape:
            self.abandon(f"it uses {blame.entry()} of a tensor that is no leaf")
            return NotImplemented
        return ops.detach(ops.astype(as_tensor(values), leaf.dtype))

    def backward(self, y: Tensor, seed: Value) -> Any:
        if (leaves := self._leaves_behind(y)) is None:
            return NotImplemented
        for leaf, g in zip(leaves, super().pull_back(y, leaves, seed, create_graph=False)):
            old = self.get_grad(leaf)
            self.set_grad(leaf, g if old is None else old + g)
        return None

    def pull_back(self, y: Tensor, xs: Sequence[Tensor], *options: Any, **more: Any) -> Any:
        if any(type(x) is not Tracer for x in xs) and self._leaves_behind(y) is None:
            return NotImplemented
        return super().pull_back(y, xs, *options, **more)

    def _reached(self, start: int) -> set[int]:
        """What a derivative depends on only shows once it is written out."""
        program = pruned(replace(self.program(), outputs=(start,)))
        slots = reached(program, [start])
        if not asks_for_gradients(program):
            return slots
        written = differentiate(without_lengths(program))
        exact = reached(written, written.outputs)
        return slots - {old for old, new in zip(program.inputs, written.inputs) if new not in exact}

    def _leaves_behind(self, y: Tensor) -> list[Tensor] | None:
        """Those that a gradient gets to from y, if the program has all of the way there."""
        start, sources = self.slot_of(y), self.sources()
        behind = {slot: sources[slot] for slot in sorted(self._reached(start) & sources.keys())}
        for slot, x in behind.items():
            if x.node is not None:
                self.abandon(f"a gradient goes on to {x.describe()} that was computed outside it")
            elif x.leaf_notes and x.leaf_notes.hooks:
                self.abandon(f"{x.describe()} has a hook")
            elif slot != self.closed_over[id(x)]:
                self.abandon(f"{x.describe()} was updated after it was used")
        return None if self.obstacle else [*behind.values()]
