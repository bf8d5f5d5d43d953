"""Get the backward step from the ops' rules, and choose what the forward step saves for it.

    forward(h, x):                      backward(g, saved y):
        y = tanh(h * x)         →           a = g * (1 - y * y)
        return y                            return a * x

There is no calculus here. The step becomes a graph whose values are placeholders, and the engine's
own walk goes over it, so that the rules record what they would have computed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from minigrad import ops
from minigrad.backward import walk
from minigrad.graph import Node
from minigrad.tensors import Tensor, Value
from minigrad.tracing.program import Program
from minigrad.tracing.rewriting import ELEMENTWISE, VIEWS, fill, makers, slots_read, trace

_CHEAP = {fill, ops.concat_op, ops.stack_op, *VIEWS, *ELEMENTWISE}
_CHEAP -= {ops.sin, ops.cos, ops.power_op}


class Pullback(NamedTuple):
    """`program` takes a value for every slot of the step, then a gradient for each given output.

    It returns a gradient for each input in `reached`.
    """

    program: Program
    reached: list[int]


def pullback(step: Program, wanted: Sequence[bool], given: Sequence[int]) -> Pullback:
    reached: list[int] = []

    def backward(*arguments: Value) -> list[Value]:
        values, gradients = arguments[: len(step.specs)], arguments[len(step.specs) :]
        graph = _graph(step, values, wanted)
        seeds = [(graph[step.outputs[i]], g) for i, g in zip(given, gradients)]
        found = walk([(y, g) for y, g in seeds if y.requires_grad])
        reached.extend(i for i, slot in enumerate(step.inputs) if graph[slot] in found)
        return [found[graph[step.inputs[i]]] for i in reached]

    specs = [*step.specs, *(step.specs[step.outputs[i]] for i in given)]
    return Pullback(trace(backward, specs), reached)


def _graph(step: Program, values: Sequence[Value], wanted: Sequence[bool]) -> dict[int, Tensor]:
    graph = {slot: wrap(values[slot], want) for slot, want in zip(step.inputs, wanted)}
    for op, inputs, outputs, settings in step.instructions:
        several = op in (ops.split_op, ops.unstack_op)
        result = tuple(values[slot] for slot in outputs) if several else values[outputs[0]]
        tensors = [graph[slot] for slot in inputs]
        node = Node(op, tensors, [x._value for x in tensors], dict(settings), result)
        tracked = op.differentiable and any(x.requires_grad for x in tensors)
        for index, slot in enumerate(outputs):
            is_float = step.specs[slot].kind == "f"
            graph[slot] = wrap(values[slot], tracked and is_float, node, index)
    return graph


def to_save(step: Program, states: int, backward: Pullback) -> list[int]:
    """The slots that the rules read, but for those that are cheap to get again from the others."""
    read = slots_read(backward.program)
    saved = [slot for slot in step.inputs[:states] if slot in read]
    at_hand = {*saved, *step.inputs[states:]}
    for instruction in step.instructions:
        if instruction.op in _CHEAP and at_hand.issuperset(instruction.inputs):
            at_hand.update(instruction.outputs)
        else:
            saved += [slot for slot in instruction.outputs if slot in read]
            at_hand.update(saved)
    return saved


def run_backward(
    step: Program, backward: Pullback, known: dict[int, Value], gradients: Sequence[Value]
) -> dict[int, Value]:
    """The inputs' gradients by position. What is not `known` is computed just before its use."""
    made_by = makers(step)
    values = dict(enumerate(gradients, start=len(step.specs))) | known

    def get(slot: int) -> Value:
        pending = [slot]  # not recursion, since a chain of cheap ops may be any length
        while pending:
            if pending[-1] in values:
                pending.pop()
                continue
            maker = made_by[pending[-1]]
            if missing := [each for each in maker.inputs if each not in values]:
                pending += reversed(missing)
            else:
                values.update(zip(maker.outputs, maker.run(*map(values.get, maker.inputs))))
        return values[slot]

    for instruction in backward.program.instructions:
        values.update(zip(instruction.outputs, instruction.run(*map(get, instruction.inputs))))
    return dict(zip(backward.reached, map(get, backward.program.outputs)))
