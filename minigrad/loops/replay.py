"""What `jit` keeps of a traced call, and does again when a call is like it."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from minigrad import compiler, random
from minigrad.loops.arguments import Source
from minigrad.loops.arrays import ArrayArgument
from minigrad.loops.audit import difference
from minigrad.loops.compiled import compiled
from minigrad.loops.effects import EffectsTrace
from minigrad.loops.guards import Guards, set_attributes
from minigrad.modes import mode
from minigrad.tensors import NUMBERS, Array, Changes, Tensor, Value, wrap
from minigrad.tracing.derivatives import reached
from minigrad.tracing.requests import asks_for_gradients, with_counter

AGAIN: Any = object()  # a call is not like this one, and must be looked up or traced

_value = operator.attrgetter("_value")


class Slot:
    """Stands for a tensor in a function's result."""


class Call(NamedTuple):
    """`data` has a tensor for each tensor and array in the arguments."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]
    data: list[Tensor]


class Plain:
    """A call that could not be compiled, so that those like it go straight to the function."""

    audited = True

    def __init__(self, function: Callable[..., Any], call: Call, guards: Guards) -> None:
        self.function, self.guards = function, guards
        self.objects: list[Any] = []  # references to the arguments that count by their ids
        self.checked = -1  # the count of `Changes` at which the attributes were last compared
        self.source = source = Source("arguments, options")
        switches = source.name(mode)
        source.expect(f"{switches}.grad", mode.grad)
        source.expect(f"{switches}.precision", mode.precision)
        source.expect_arguments("arguments", call.arguments)
        if call.options:
            source.expect_arguments("options", call.options)
        else:
            source.refuse("options")
        guards.write(source)
        self.match = source.returning("True")

    def serves(self, arguments: Any, options: Any) -> Any:
        if self.checked != Changes.attributes:
            now = Changes.attributes
            if not self.guards.hold():
                return None
            self.checked = now
            self.forget()
        return self.match(arguments, options)

    def call(self, arguments: Any, options: Any) -> Any:
        return self.function(*arguments, **options) if self.serves(arguments, options) else AGAIN

    def forget(self) -> None:
        """Let go of what was only kept for the very next call."""


class Bound(NamedTuple):
    """The values of the closed-over tensors, and what was made of them."""

    version: int
    values: list[Value]
    arrays: list[Array]
    call: Any
    setup: Array


class Replay(Plain):
    """The program's inputs are the arguments, old gradients, the random counter, and constants.

    It serves only calls that have the `pinned` tensors where this one has them.
    """

    audited = False
    bound: Bound | None = None

    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        trace: EffectsTrace,
        result: Any,
        pinned: set[Tensor],
    ) -> None:
        super().__init__(function, call, trace.guards)
        self.traced, self.writes = trace.program(), trace.writes
        program, self.effects = trace.pure()
        data, outputs = [*dict.fromkeys(call.data)], [*dict.fromkeys(trace.outputs)]
        program = replace(program, outputs=(*outputs, *program.outputs[len(trace.outputs) :]))
        own, count = len(data), len(trace.constants)
        self.constants = trace.closed()
        order = program.inputs[:own] + program.inputs[count:] + program.inputs[own:count]
        first = len(order) - len(self.constants)
        program, self.draws = with_counter(replace(program, inputs=order), first)
        first += bool(self.draws)

        inputs = [*data, *[None] * (first - own), *self.constants]
        behind = reached(program, trace.outputs) if mode.grad else set()
        needs_grad = tuple(
            i
            for i, (x, slot) in enumerate(zip(inputs, program.inputs))
            if slot in behind and getattr(x, "tracked", False)
        )
        # The result's node must not keep the graph behind a state that the function has detached.
        self.cut = [x.tracked and i not in needs_grad for i, x in enumerate(data)]
        learns = asks_for_gradients(program)
        stable = len(inputs) if self.effects.assigned else first
        self.compiled = compiled(program, needs_grad, stable, trace.precision, len(outputs))
        self.has_graph = any(self.compiled.tracked)
        places = {id(x): i for i, x in enumerate(self.constants)}
        self.places = [places.get(id(x)) for x in self.effects.assigned]
        self.has_effects = any(self.effects[2:]) or bool(self.writes)
        self._write_match(call, learns, pinned)

        source, results = Source("results"), map(outputs.index, trace.outputs)

        def leaf(x: Any) -> str:
            if x is Slot:
                return f"results[{next(results)}]"
            return source.name(x) + ".copy()" * isinstance(x, np.ndarray)

        self.build = source.returning(source.built(result, leaf))

    def _write_match(self, call: Call, learns: bool, pinned: set[Tensor]) -> None:
        """Add which arguments must be the very tensors that they were, and which must not be."""
        source, effects = self.source, self.effects
        changed = {x for part in effects for x in part}
        closed_over = source.name({*map(id, self.constants), *map(id, changed)})
        variables: dict[Tensor, str] = {}
        for name, x in zip(source.data, call.data):
            if x in variables:
                source.refuse(f"{name} is not {variables[x]}")
            elif x in changed or x in pinned or self.guards.reach(x):
                source.refuse(f"{name} is not {source.name(weakref.ref(x))}()")
            elif type(x) is not ArrayArgument and (learns or changed):
                # If it is a plain leaf, a gradient may have stopped there, and must again.
                is_end = x.tracked and not (x.node or (x.leaf_notes and x.leaf_notes.hooks))
                tracked = [f"{name} is {other}" for y, other in variables.items() if y.tracked]
                unlike = [
                    *tracked,
                    f"{name}.node",
                    f"{name}.leaf_notes and {name}.leaf_notes.hooks",
                ]
                source.refuse(f"id({name}) in {closed_over}", *unlike * is_end)
            variables.setdefault(x, name)
        for x in effects.accumulated + effects.empty:
            source.refuse(f"{source.name(x)}.stored_grad is {'not ' * (x in {*effects.empty})}None")

        # A node keeps its inputs, so it needs a copy of an array. Native code only reads them.
        dense, copied = source.name(np.ascontiguousarray), source.name(np.array)
        arrays, tensors = [], []
        for (x, name), is_cut in zip(variables.items(), self.cut):
            if is_cut and self.has_graph:
                name = source.variable(f"{source.name(wrap)}({name}._value)")
            if isinstance(x, ArrayArgument) and self.has_graph:
                name = source.variable(f"{source.name(wrap)}({copied}({name}, order='C'))")
            is_tensor = self.has_graph or not isinstance(x, ArrayArgument)
            arrays.append(f"{dense}({name}{'._value' * is_tensor}), ")
            tensors.append(f"{name}, ")
        self.match = source.returning(f"[{''.join(arrays)}], [{''.join(tensors)}]")

    def difference(self, later: EffectsTrace) -> str | None:
        """Why this cannot stand for the trace of a later call that it matches."""
        if {*self.effects.assigned} != later.slots.keys():
            return "it assigns to a tensor that is new on every call"
        return difference(self.traced, self.constants, later.program(), later.closed())

    def data_of(self, call: Call) -> tuple[list[Array], list[Tensor]]:
        """What `match` would give, had the traced call changed nothing that it checks."""
        data = [
            wrap(x._value) if is_cut else x for x, is_cut in zip(dict.fromkeys(call.data), self.cut)
        ]
        return [np.ascontiguousarray(x._value) for x in data], data

    def call(self, arguments: Any, options: Any) -> Any:
        if (found := self.serves(arguments, options)) is None:
            return AGAIN
        result = self.run(*found)
        return self.function(*arguments, **options) if result is AGAIN else result

    def run(self, arrays: list[Array], data: list[Tensor]) -> Any:
        """The function's result, or AGAIN if a check in it fails. Then nothing has changed."""
        if self.effects.accumulated:
            arrays += [np.ascontiguousarray(x.stored_grad) for x in self.effects.accumulated]
        if self.draws:
            arrays.append(random.advance(self.draws))
        try:
            if self.compiled.stages and not self.has_effects:
                return self.build(self.compiled.in_stages(*self._inputs(arrays, data)))
            bound = self.bound
            if bound is None or bound.version != Changes.values:
                bound = self.bound = self._bind(arrays)
            results = bound.call.run(arrays + bound.arrays, bound.setup)
        except compiler.Fault:
            random.advance(-self.draws)
            return AGAIN
        if self.has_graph:
            tensors = self.compiled.outputs(*self._inputs(arrays, data, bound.values), results)
        else:
            tensors = [*map(wrap, results[: self.compiled.count])]
        if self.has_effects:
            self._commit(results[self.compiled.count :], bound)
        return self.build(tensors)

    def _closed_values(self) -> list[Value]:
        return [x if type(x) in NUMBERS else x._value for x in self.constants]

    def _inputs(
        self, arrays: list[Array], data: list[Tensor], closed: list[Value] | None = None
    ) -> tuple[list[Value], list[Value]]:
        """The program's, as a node holds them: the tensors, and their values."""
        more = arrays[len(data) :]
        values = [*map(_value, data), *more, *(closed or self._closed_values())]
        return [*data, *map(wrap, more), *self.constants], values

    def _bind(self, arrays: list[Array]) -> Bound:
        version, kernel, values = Changes.values, self.compiled.kernel, self._closed_values()
        dense, call = kernel.arrays_of(values, len(arrays)), kernel.current()
        return Bound(version, values, dense, call, call.set_up(arrays + dense, [*arrays, *values]))

    def _commit(self, results: Sequence[Array], bound: Bound) -> None:
        effects, rest = self.effects, iter(results)
        for x, array in zip(effects.assigned, rest):
            x._value = array
        for x, array in zip(effects.graded, rest):
            x.stored_grad = array
        for x in effects.cleared:
            x.stored_grad = None
        if effects.assigned:  # the next update starts from these, unless more has changed by then
            Changes.values += 1
            values, arrays = [*bound.values], [*bound.arrays]
            for i, array in zip(self.places, results):
                if i is not None:
                    values[i] = arrays[i] = array
            self.bound = Bound(bound.version + 1, values, arrays, bound.call, bound.setup)
        set_attributes(self.writes)

    def forget(self) -> None:
        self.bound = None
