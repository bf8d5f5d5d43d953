"""A program's derivative, as a program.

    forward(h, x):                      backward(x, y, g):
        y = tanh(h * x)         →           a = g * (1 - y * y)
        return y                            return a * x

There is no calculus here. The program becomes a graph whose values are tracers, and the engine's
own chain rule goes over it, so that the rules record what they would have computed.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from minigrad import ops
from minigrad.backward import Totals, chain_rule
from minigrad.graph import Kind, Node
from minigrad.tensors import Value, wrap
from minigrad.tracing.program import Instruction, Program, ScanSpec
from minigrad.tracing.rewriting import filled, literal_op, trace

_COSTLY = {ops.sin, ops.cos, ops.power_op, ops.right_shift}  # the last makes random numbers
_SLOW = {ops.exp, ops.expm1, ops.log, ops.log1p, ops.sigmoid, ops.tanh}  # slower than memory


def tracked_slots(program: Program, sources: Iterable[int]) -> set[int]:
    """The slots that require gradients, if these do."""
    slots = set(sources)
    for op, inputs, outputs, _ in program.instructions:
        if op.differentiable and not slots.isdisjoint(inputs):
            slots.update(slot for slot in outputs if program.specs[slot].kind == "f")
    return slots


def reached(program: Program, outputs: Iterable[int]) -> set[int]:
    """The slots that a gradient gets to from these."""
    slots = {slot for slot in outputs if program.specs[slot].kind == "f"}
    for each in reversed(program.instructions):
        if slots.isdisjoint(each.outputs):
            continue
        if scan := each.get("scan"):
            given = frozenset(i for i, slot in enumerate(each.outputs) if slot in slots)
            positions: Iterable[int] = reached_inputs(scan, given)
        elif each.op.joint:
            positions = range(len(each.inputs))
        else:
            positions = (i for i, rule in enumerate(each.op.rules) if rule)
        inputs = (each.inputs[i] for i in positions)
        slots.update(slot for slot in inputs if program.specs[slot].kind == "f")
    return slots


@functools.lru_cache(maxsize=256)
def reached_inputs(scan: ScanSpec, given: frozenset[int]) -> frozenset[int]:
    """Which inputs of a scan get a gradient from the given outputs, over any number of steps."""
    slots = reached(scan.step, [scan.step.outputs[i] for i in given])
    inputs = {i for i, slot in enumerate(scan.step.inputs) if slot in slots}
    states = {i for i in inputs | given if i < scan.states}
    return frozenset(inputs | states) if given >= states else reached_inputs(scan, given | states)


def pull_back(
    program: Program,
    values: dict[int, Value],
    seeds: Iterable[tuple[int, Value]],
    targets: Sequence[int],
) -> list[Value]:
    """Record the gradient of each target slot, or None. `values` has a tracer for each slot."""
    graph = {slot: wrap(values[slot], True) for slot in targets}
    route = []
    for op, inputs, outputs, settings in program.instructions:
        positions = [i for i, slot in enumerate(inputs) if slot in graph]
        if positions and op.differentiable:
            several = op in (ops.split_op, ops.unstack_op) or "scan" in dict(settings)
            result = tuple(map(values.get, outputs)) if several else values[outputs[0]]
            tensors, operands = [*map(graph.get, inputs)], [*map(values.get, inputs)]
            node = Node(op, tensors, operands, dict(settings), result, positions)
            route.append((node, positions))
            for index, slot in enumerate(outputs):
                if program.specs[slot].kind == "f":
                    graph[slot] = wrap(values[slot], True, node, index)

    found: dict[Hashable, Value] = {}

    def note(node: Node, index: int, g: Value) -> Value:
        found[node, index] = g
        return g

    totals = Totals((graph[slot], g) for slot, g in seeds if slot in graph)
    chain_rule(reversed(route), totals, note)
    return [found.get(graph[slot].key, totals.of(graph[slot])) for slot in targets]


class Pullback(NamedTuple):
    """`program` takes the forward's known values, and then a gradient for each given output.

    It returns a gradient for each of the `inputs`, which are positions.
    """

    program: Program
    inputs: list[int]


@functools.lru_cache(maxsize=256)
def vjp(
    program: Program, needs_grad: tuple[bool, ...], given: tuple[int, ...], known: tuple[int, ...]
) -> Pullback:
    """Whatever the rules read that is not among the `known` slots is computed again."""
    seeds = [program.outputs[i] for i in given]
    targets = [i for i, needed in enumerate(needs_grad) if needed]
    inputs: list[int] = []

    def backward(*arguments: Value) -> list[Value]:
        values = {slot: filled(0, program.specs[slot]) for slot in program.inputs}
        values |= dict(zip(known, arguments))
        for source, slot in _reshaped_into(program, known).items():
            values[source] = ops.reshape(values[slot], program.specs[source].shape)
        for each in program.instructions:
            results = each.run(*map(values.get, each.inputs))
            values.update({y: values.get(y, new) for y, new in zip(each.outputs, results)})
        slots = [program.inputs[i] for i in targets]
        found = pull_back(program, values, zip(seeds, arguments[len(known) :]), slots)
        inputs.extend(i for i, g in zip(targets, found) if g is not None)
        return [g for g in found if g is not None]

    return Pullback(trace(backward, program.specs_of([*known, *seeds])), inputs)


def _reshaped_into(program: Program, known: Sequence[int]) -> dict[int, int]:
    """The slots that are as good as known, since a reshape of each is."""
    found: dict[int, int] = {}
    for each in reversed(program.instructions):
        (y, *_), inputs = each.outputs, each.inputs
        if each.op is ops.reshape_op and (y in found or y in known) and inputs[0] not in known:
            found[inputs[0]] = found.get(y, y)
    return found


def to_save(program: Program, needs_grad: Sequence[bool], known: Sequence[int]) -> list[int]:
    """The slots that the rules read, but for those that are known or cheap to get from others."""
    slots = (*program.inputs, *program.makers)
    seeds = [slot for slot in program.outputs if program.specs[slot].kind == "f"]
    targets = [slot for slot, needed in zip(program.inputs, needs_grad) if needed]

    def backward(*arguments: Value) -> list[Value]:
        gradients = zip(seeds, arguments[len(slots) :])
        found = pull_back(program, dict(zip(slots, arguments)), gradients, targets)
        return [g for g in found if g is not None]

    rules = trace(backward, program.specs_of([*slots, *seeds]))
    at_hand = {*known, *_reshaped_into(program, known)}
    read = {slot for slot, own in zip(slots, rules.inputs) if own in rules.slots_read} - at_hand
    # What must be saved to have each slot: itself, or less from which it can be made again.
    price = {slot: {slot} - at_hand for slot in program.inputs}
    saved = {slot for slot in program.inputs if slot in read}

    def size(slots: set[int]) -> int:
        return sum(math.prod(program.specs[slot].shape) for slot in slots)

    for each in program.instructions:
        sources = set().union(*map(price.__getitem__, each.inputs)) - saved
        for slot in each.outputs:
            is_smaller = len(sources) < 8 and size(sources) <= size({slot}) - (slot in read)
            again = not sources or (is_smaller and each.op not in _SLOW)
            again = again and _is_cheap(each, program)
            price[slot] = set() if slot in at_hand else sources if again else {slot}
            saved |= price[slot] if slot in read else set()
    return sorted(saved)


def _is_cheap(instruction: Instruction, program: Program) -> bool:
    op = instruction.op
    if op is ops.matmul:  # an outer product is
        return program.specs[instruction.inputs[0]].shape[-1] == 1
    if op.kind in (Kind.ELEMENTWISE, Kind.VIEW, Kind.JOIN, Kind.GATHER):
        return op not in _COSTLY
    return op is literal_op
