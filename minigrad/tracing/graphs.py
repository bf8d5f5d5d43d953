"""Reads a stretch of a recorded graph as a program."""

from collections.abc import Hashable, Iterable, Sequence

from minigrad.graph import Node
from minigrad.tensors import Tensor, Value
from minigrad.tracing.program import Instruction, Program, Spec


def program_of(
    nodes: Iterable[Node], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[Program, list[Value]]:
    """The program of these nodes, and what else they read, which follows `inputs` in its own."""
    specs = [*map(Spec.of, inputs)]
    slots: dict[Hashable, int] = {x.key: slot for slot, x in enumerate(inputs)}
    constants: dict[int, Value] = {}

    def slot_of(x: Value) -> int:
        slot = slots.setdefault(x.key, len(specs)) if isinstance(x, Tensor) else len(specs)
        if slot == len(specs):
            constants[slot] = x
            specs.append(Spec.of(x))
        return slot

    instructions = []
    for node in nodes:
        operands = tuple(map(slot_of, node.inputs))
        results = node.result if type(node.result) is tuple else [node.result]
        made = range(len(specs), len(specs) + len(results))
        specs += map(Spec.of, results)
        slots.update({(node, index): slot for index, slot in enumerate(made)})
        instructions.append(Instruction(node.op, operands, (*made,), (*node.settings.items(),)))
    returned = tuple(map(slot_of, outputs))
    program = Program(tuple(specs), (*range(len(inputs)), *constants), (*instructions,), returned)
    return program, [*constants.values()]
