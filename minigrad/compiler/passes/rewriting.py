"""What the passes share: each makes a new program by running the old one on placeholders."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Op
from minigrad.loops.program import Instruction, Program, Rewriter, Spec
from minigrad.loops.recording import NotRecordable, record
from minigrad.tensors import Shape, Tensor, Value

# A literal: one number, such as the 1 of a rule's `1 - y`, in every element.
fill = Op("fill", lambda value, spec: np.full(spec.shape, value, spec.dtype))

ELEMENTWISE = {
    *(ops.add, ops.subtract, ops.multiply, ops.divide, ops.negative, ops.abs, ops.sign),
    *(ops.exp, ops.log, ops.log1p, ops.sqrt, ops.sin, ops.cos, ops.general_power, ops.fixed_power),
    *(ops.sigmoid, ops.tanh, ops.relu, ops.softplus, ops.maximum, ops.minimum, ops.where),
    *(ops.less, ops.less_equal, ops.equal, ops.not_equal, ops.both, ops.either, ops.invert),
    *(ops.clipping, ops.identity, ops.detach, ops.cast),
}
# These only look at their input in another way, and cost nothing.
VIEWS = {
    *(ops.reshaping, ops.transposing, ops.broadcasting, ops.flipping),
    *(ops.indexing, ops.splitting, ops.unstacking),
}
WHOLE_AXIS = (None, None, None)  # how a key holds `:`


class NoNativeForm(Exception):
    """A step cannot be compiled. The message says why."""


def trace(function: Callable[..., Sequence[Value]], specs: Sequence[Spec]) -> Program:
    """The program of `function`, with its constants as literals and no work wasted."""
    try:
        program, constants = record(function, specs)
    except NotRecordable as error:
        raise NoNativeForm(*error.args) from error
    literals = tuple(
        Instruction(fill, (), (slot,), (("value", _only_value(x)), ("spec", program.specs[slot])))
        for slot, x in zip(program.constants, constants)
    )
    program = replace(program, constants=(), instructions=literals + program.instructions)
    return pruned(_without_repeats(program))


def rewrite(program: Program, rewriter: Rewriter, specs: Sequence[Spec] | None = None) -> Program:
    """Run each instruction through `rewriter`, which returns new results, or None to keep it."""
    rewritten = functools.partial(program, rewriter=rewriter)
    return trace(rewritten, input_specs(program) if specs is None else specs)


def pruned(program: Program) -> Program:
    """Without the instructions that no output depends on."""
    needed, kept = set(program.outputs), []
    for instruction in reversed(program.instructions):
        if not needed.isdisjoint(instruction.outputs):
            needed.update(instruction.inputs)
            kept.append(instruction)
    return replace(program, instructions=tuple(reversed(kept)), names=())


def slots_read(program: Program) -> set[int]:
    return set(program.outputs).union(*(each.inputs for each in program.instructions))


def input_specs(program: Program) -> list[Spec]:
    return [program.specs[slot] for slot in program.inputs]


def makers(program: Program) -> dict[int, Instruction]:
    """For each slot but the inputs, the instruction that computes it."""
    return {slot: each for each in program.instructions for slot in each.outputs}


def is_transpose(instruction: Instruction) -> bool:
    """Of a matrix."""
    return instruction.op is ops.transposing and dict(instruction.settings)["axes"] == (1, 0)


def shaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else ops.reshape(x, shape)


def _without_repeats(program: Program) -> Program:
    first: dict[Any, tuple[int, ...]] = {}
    same: dict[int, int] = {}
    kept = []
    for op, inputs, outputs, settings in program.instructions:
        inputs = tuple(same.get(slot, slot) for slot in inputs)
        earlier = first.setdefault((op, inputs, settings), outputs)
        same.update(zip(outputs, earlier))
        if earlier is outputs:
            kept.append(Instruction(op, inputs, outputs, settings))
    outputs = tuple(same.get(slot, slot) for slot in program.outputs)
    return replace(program, instructions=tuple(kept), outputs=outputs)


def _only_value(x: Value) -> float:
    array = np.asarray(x.value if isinstance(x, Tensor) else x, float)
    if not np.array_equal(array, np.full_like(array, array.flat[0]), equal_nan=True):
        raise NoNativeForm("a rule builds an array of its own")
    return float(array.flat[0])
