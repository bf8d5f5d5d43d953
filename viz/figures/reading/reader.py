"""Reads loops of one length as a panel, with the ops that lead into them and those that follow."""

from __future__ import annotations

import itertools
import string
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from minigrad import ops
from minigrad.graph import Node, history
from minigrad.loops.loop import Irregular, Loop, all_same, content, is_total, is_weight
from minigrad.loops.opening import keys_of, outputs_of
from minigrad.random import uniform_op
from minigrad.tensors import Tensor, Value
from minigrad.tracing.axes import step_axes
from minigrad.tracing.plain_loop import loop_end
from minigrad.tracing.rerolling import sliced_at
from minigrad.viz.common import in_order
from minigrad.viz.figures.parts import (
    Panel,
    Part,
    Sample,
    State,
    applied,
    drawable,
    name_of,
    needs_gradient,
    passing,
)
from minigrad.viz.figures.reading import stepwise
from minigrad.viz.figures.reading.stepwise import Time

MOST_PORTS = 8


class Found(NamedTuple):
    """What a tensor is in a panel: a part at every step, at one `step`, or else in the tail."""

    part: Part
    time: Time | None = None
    step: int | None = None


class Reader:
    """Fills in `panel`. `links` names the values that pass from one panel to another."""

    def __init__(
        self, loops: list[Loop], earlier: list[Loop], most_steps: int, links: dict[Hashable, str]
    ) -> None:
        self.loops, self.links = loops, links
        self.steps = steps = loops[0].steps
        shown = [*range(steps)] if steps <= max(most_steps, 4) else [0, steps - 2, steps - 1]
        self.panel = Panel(steps, [steps - 1] if most_steps == 1 else shown, most_steps == 1)
        self.sources: list[Tensor] = []  # what comes in, and whose making is not drawn here
        self.linked: list[Tensor] = []  # those of them that an earlier panel makes
        self._earlier = {node for loop in earlier for node in loop.nodes}
        self._found: dict[Hashable, Found] = {}
        self._given: dict[Hashable, Part] = {}
        self._columns: list[tuple[Part, list[Value]]] = []

    def read(self, nodes: list[Node], outputs: list[Tensor]) -> bool:
        """Whether the loops make one panel. They do not if one is behind another's source."""
        starts = {loop.nodes[-1]: loop for loop in self.loops}
        inside = {node for loop in self.loops for node in loop.nodes}
        self._names = {name_of(x) for node in nodes for x in (*node.inputs, *outputs_of(node))}
        for node in nodes:
            if node in starts:
                self._read_loop(starts[node])
            elif node not in inside:
                found = [self._found.get(getattr(x, "key", None)) for x in node.inputs]
                if any(found):
                    self._follow(node, found)
        behind = history(self.sources)
        if not inside.isdisjoint(behind):
            return False
        self.panel.notes += self._notes(undrawn=len({*behind} - {*history(self.linked)}))
        for x in outputs:
            self._finish(x)
        self._connect_tail()
        return True

    def _notes(self, undrawn: int) -> Iterator[str]:
        if any(loop.lengths is not None for loop in self.loops):
            yield "past its length, a row keeps its state and outputs 0"
        if self.links:
            yield f"{', '.join(self.links.values())}: handed from one loop up to the next"
        if undrawn:
            yield f"not drawn: {undrawn:,} earlier op{'s' * (undrawn > 1)} behind inputs or weights"

    # The loops

    def _read_loop(self, loop: Loop) -> None:
        scan, (_, rows) = loop.scan, loop.table
        step, names = scan.step, dict(scan.step.names)
        states, xs, constants, _ = scan.given(step.inputs)

        def own(kind: str, slot: int) -> Part:
            def at(time: int) -> Sample:
                x = rows.get(time, {}).get(slot)
                skipped = loop.lengths is not None and (loop.lengths <= time).any()
                return Sample(x, None if skipped else _held(x))

            return Part(kind, step.specs[slot].shape, names.get(slot), at, loop=loop)

        parts = {slot: own("state", slot) for slot in states}
        for slot, sequence in itertools.zip_longest(xs, loop.sequences):
            if sequence:
                whole, axis = sequence
                parts[slot] = self._sequence(whole, Time(axis), names.get(slot))
            else:
                parts[slot] = self._data(own("input", slot), loop.column(slot), any(loop.sequences))
        batched = [(slot, 0) for slot in states if len(step.specs[slot].shape) > 1]
        by_row = step_axes(scan).follow(batched) or {}
        for slot in constants:
            x = loop.column(slot)[-1]
            parts[slot] = self._constant(x, memory=slot in by_row and np.ndim(x) > 2)
        for op, inputs, outputs, settings in step.instructions:
            results = [own("op", slot) for slot in outputs]
            applied(op, dict(settings), [parts[slot] for slot in inputs], results)
            parts.update(zip(outputs, results))
            for time, (slot, part) in itertools.product(rows, zip(outputs, results)):
                if getattr(rows[time].get(slot), "node", None):
                    self._found[rows[time][slot].key] = Found(part, step=time)
                else:
                    part.unrecorded = time

        end, (new, ys, _) = loop.nodes[-1], scan.made(step.outputs)
        for i, (before, made, first) in enumerate(zip(states, new, loop.first)):
            parts[before].name = parts[made].name or parts[before].name or name_of(first)
            state = State(parts[before], passing("next", parts[made]), loop.reverse)
            state.total = is_total(step, before, made) and _follows_another(state)
            state.origin = self._source(first)
            self.panel.states.append(state)
            if end.op is loop_end:
                self._found[end, i] = self._final(state)
        for i, slot in enumerate(ys if end.op is loop_end else (), len(states)):
            self._found[end, i] = Found(drawable(parts[slot]), Time())

    def _final(self, state: State) -> Found:
        return Found(state.after.inputs[0], step=0 if state.reverse else self.steps - 1)

    def _data(self, part: Part, column: list[Value], beside_sequences: bool) -> Part:
        """What is new at each step, though it is no slice of a sequence."""
        found = [self._found.get(getattr(x, "key", None)) for x in column]
        if found[0] and found == [Found(found[0].part, step=t) for t in range(self.steps)]:
            return found[0].part
        if any(is_weight(x) or (beside_sequences and not isinstance(x, Tensor)) for x in column):
            raise Irregular("a Python number or a weight changes from step to step")
        for other, its in self._columns:
            if all(map(all_same, zip(column[::-1], its[::-1]))):
                return other
        self.sources += filter(needs_gradient, column)
        self._columns.append((part, column))
        return part

    # What they take

    def _sequence(self, x: Tensor, time: Time, name: str | None = None, depth: int = 0) -> Part:
        """One step of x, with the ops before the loop that made it step by step."""
        if (found := self._found.get(x.key)) and found.time == time:
            return found.part
        key = content(x), time
        if key not in self._given:
            node = x.node if not found and depth < 20 and not _is_drawn_at_random(x) else None
            if node and (times := stepwise.times_of_inputs(node, time, self.steps)):
                for i, part in enumerate(self._each_step(node, time, times, depth + 1)):
                    self._given[(node, i), time] = part
            elif node and (delay := stepwise.delay_of(x, time, self.steps)):
                part = self._given[key] = self._part("op", x, time)
                part.op, part.settings = "delay", {"lag": delay[1]}
                part.inputs = [self._sequence(delay[0], time, depth=depth + 1)]
            else:
                part = self._given[key] = self._part("input", x, time)
                part.name = self._source(x) or name or part.name
        return self._given[key]

    def _constant(self, x: Value, depth: int = 0, memory: bool = False) -> Part:
        """A value that every step shares. If it has no name, its last few ops are spelt out.

        A `memory` is data, of which each row has its own, and comes in by a wire.
        """
        key = content(x) if isinstance(x, Tensor) else object()
        if key not in self._given:
            part = self._given[key] = self._part("constant", x, None)
            node = getattr(x, "node", None) if not part.name and depth < 3 else None
            is_short = node and len(node.inputs) <= 2
            if node and is_short and not (self._after_loop(x) or _is_drawn_at_random(x)):
                ys = [self._constant(y, depth + 1, memory and np.ndim(y) > 2) for y in node.inputs]
                self._given[key] = self._apply(node, ys, None)[x.index]
            else:
                link = self._source(x)
                part.name, part.shared = link or part.name, memory or bool(link)
                part.kind, part.fixed = "input" if part.shared else "constant", not part.shared
        return self._given[key]

    def _after_loop(self, x: Tensor) -> bool:
        return bool(self._earlier) and not self._earlier.isdisjoint(history([x]))

    def _source(self, x: Value) -> str | None:
        """Note that x comes in from outside. If an earlier panel makes it, return its name."""
        if not needs_gradient(x):
            return None
        self.sources.append(x)
        if not self._after_loop(x):
            return None
        self.linked.append(x)
        taken = {*self.links.values(), *self._names}
        free = (letter for letter in string.ascii_uppercase if letter not in taken)
        return self.links.setdefault(x.key, next(free, "…"))

    def _part(self, kind: str, x: Value, time: Time | None) -> Part:
        shape, value = np.shape(x), _held(x)
        if time is None:
            return Part(kind, shape, name_of(x), _always(Sample(x, value)))
        return Part(
            kind,
            time.step_shape(shape, self.steps),
            name_of(x),
            lambda t: Sample(x, value, time.pick(shape, self.steps, t)),
        )

    # What follows them

    def _follow(self, node: Node, found: list[Found | None]) -> None:
        """Take in an op that uses what the loops gave."""
        first, made = found[0], keys_of(node)
        picked = self._found.get(_picked_from_stack(node))
        if picked and picked.step in self.panel.shown:
            self._found[made[0]] = picked
        elif first and (time := self._gathered(node, first.part, found)):
            self._found[made[0]] = Found(first.part, time)
        elif first and first.time and (steps := self._taken_apart(node, first.time)):
            self._found |= {key: Found(first.part, step=step) for key, step in zip(made, steps)}
        else:
            parts, time = self._at_each_step_or_in_tail(node, found)
            self._found |= {key: Found(part, time) for key, part in zip(made, parts)}

    def _at_each_step_or_in_tail(
        self, node: Node, found: list[Found | None]
    ) -> tuple[Sequence[Part], Time | None]:
        for time in stepwise.possible_times(outputs_of(node)[0].shape, self.steps):
            times = stepwise.times_of_inputs(node, time, self.steps)
            if times and all(not f or (t and f.time == t) for f, t in zip(found, times)):
                return self._each_step(node, time, times), time
        inputs = [self._in_tail(f) if f else self._constant(x) for f, x in zip(found, node.inputs)]
        return self._apply(node, inputs, None), None

    def _gathered(self, node: Node, part: Part, found: list[Found | None]) -> Time | None:
        """Where time is, if this op joins one part's steps into a sequence."""
        if node.op not in (ops.stack_op, ops.concat_op) or len(found) != self.steps:
            return None
        if any(each != Found(part, step=step) for step, each in enumerate(found)):
            return None
        axis = node.settings["axis"]
        return Time(axis, node.result.shape[axis] // self.steps)

    def _taken_apart(self, node: Node, time: Time) -> Sequence[int]:
        """The step that each result is, if they are steps of the sequence."""
        shape = node.values[0].shape
        places = [sliced_at(node.op, node.settings, i, shape) for i in range(len(keys_of(node)))]
        whole = time.run == 1 and shape[time.axis] == self.steps
        return [at[1] for at in places if whole and at and at[0] == time.axis]

    def _each_step(
        self, node: Node, time: Time, times: list[Time | None], depth: int = 0
    ) -> Sequence[Part]:
        inputs = [
            self._sequence(x, its, depth=depth) if its else self._constant(x)
            for x, its in zip(node.inputs, times)
        ]
        return inputs if stepwise.moves_only_time(node, time) else self._apply(node, inputs, time)

    def _apply(self, node: Node, inputs: list[Part], time: Time | None) -> Sequence[Part]:
        results = [self._part("op", x, time) for x in outputs_of(node)]
        if _is_mean(node) and inputs[0].op == "sum":
            return applied(ops.mean_op, inputs[0].settings, inputs[0].inputs, results)
        return applied(node.op, node.settings, inputs, results)

    def _in_tail(self, found: Found) -> Part:
        if found.time is None and found.step is None:
            return found.part
        return self.panel.ports.setdefault((found.part, found.step), Part("port"))

    def _connect_tail(self) -> None:
        """Keep the ports that the tail uses, and feed each from an output above the steps."""
        panel = self.panel
        tail = in_order(panel.results)
        panel.ports = {key: port for key, port in panel.ports.items() if port in tail}
        if panel.general:  # what follows the loop is no part of a step
            for part, _ in panel.ports:
                self._show(part, None)
            panel.ports, panel.results, panel.notes = {}, [], []
        if len(panel.ports) > MOST_PORTS or {t for _, t in panel.ports} - {None, *panel.shown}:
            raise Irregular("what follows its loop treats the steps one by one")
        for (part, step), port in panel.ports.items():
            port.inputs = [self._show(part, step)]
            port.at = _always(part.at(self.steps - 1 if step is None else step))

    def _show(self, part: Part, step: int | None) -> Part:
        """The output that shows a part above its step, or above every step."""
        if part not in self.panel.outputs:
            self.panel.outputs[part] = passing("output", part)
            self.panel.outputs[part].only = set()
        output = self.panel.outputs[part]
        output.only = None if step is None or output.only is None else output.only | {step}
        return output

    def _finish(self, x: Tensor) -> None:
        found, link = self._found.get(x.key), self.links.get(x.key)
        if found is None:
            self.linked.append(x)
        elif link or not self._is_final_state(x):
            if link or (found.time is None and found.step is None):
                self.panel.results.append(end := passing("output", self._in_tail(found)))
                end.shape, end.at = x.shape, _always(Sample(x, x.numpy()))
            else:
                end = self._show(found.part, found.step)
            end.name = link or x.name or end.name

    def _is_final_state(self, x: Tensor) -> bool:
        """Whether x is on show already, at the ends of the rails."""
        found = self._found.get(x.key)
        if found and x.node and x.node.op in (ops.reshape_op, ops.stack_op) and found.step is None:
            return not found.time and all(map(self._is_final_state, x.node.inputs))
        return any(found == self._final(state) for state in self.panel.states)


def _follows_another(state: State) -> bool:
    return any(x.kind == "state" and x is not state.before for x in in_order([state.after]))


def _is_drawn_at_random(x: Tensor) -> bool:
    """As a dropout mask is, whose making is of no interest."""
    return not x.tracked and any(node.op is uniform_op for node in history([x]))


def _is_mean(node: Node) -> bool:
    """cross_entropy divides a sum by the number of targets that count, which is mostly all."""
    total = getattr(node.inputs[0], "node", None) if node.op is ops.divide else None
    if not total or total.op is not ops.sum_op or needs_gradient(node.inputs[1]):
        return False
    return np.array_equal(node.values[1] * total.result.size, total.values[0].size)


def _held(x: Value) -> Value:
    return x.numpy() if isinstance(x, Tensor) else x


def _always(sample: Sample) -> Callable[[int], Sample]:
    return lambda time: sample


def _picked_from_stack(node: Node) -> Hashable:
    """The key of `stack(parts)[i]`, as when `h[-1]` takes the top layer's final state."""
    if node.op is not ops.index_op or [*map(type, node.settings["key"])] != [int]:
        return None
    stack = node.inputs[0].node
    if stack and stack.op is ops.reshape_op and stack.result.shape == stack.values[0].shape:
        stack = stack.inputs[0].node
    whole = stack and stack.op is ops.stack_op and stack.settings["axis"] == 0
    return stack.inputs[node.settings["key"][0]].key if whole else None
