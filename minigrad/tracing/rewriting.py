"""What the passes share: each makes a new program by running the old one on tracers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Kind
from minigrad.random import reserve_op
from minigrad.tensors import Shape, Tensor, Value
from minigrad.tracing.program import Instruction, Program, Rewriter, ScanSpec, Spec
from minigrad.tracing.tracer import Direct, record, watch_op


def _literal_value(data: bytes, spec: Spec) -> Value:
    values = np.frombuffer(data, spec.dtype)
    if spec.kind == "-":
        return values.item()
    return (
        np.broadcast_to(values[0], spec.shape) if len(values) == 1 else values.reshape(spec.shape)
    )


# A constant that is part of a program, such as the 1 of a rule's `1 - y`. If its elements are all
# alike, `data` holds just one.
literal_op = Direct("literal", _literal_value, lambda data, spec: spec)


def filled(value: float, spec: Spec) -> Value:
    return literal_op(data=np.array(value, spec.dtype).tobytes(), spec=spec)


def is_uniform(instruction: Instruction) -> bool:
    """Whether it is a literal whose elements are all alike."""
    if instruction.op is not literal_op:
        return False
    spec: Spec = instruction.get("spec")
    return bool(len(instruction.get("data")) == np.dtype(spec.dtype).itemsize)


def trace(function: Callable[..., Sequence[Value]], specs: Sequence[Spec]) -> Program:
    """The program of `function`, with its constants as literals and no work wasted."""
    program, constants = record(function, specs)
    slots = program.inputs[len(specs) :]
    literals = [literal(slot, x, program.specs[slot]) for slot, x in zip(slots, constants)]
    instructions = (*literals, *program.instructions)
    return simplified(
        replace(program, inputs=program.inputs[: len(specs)], instructions=instructions)
    )


def rewrite(program: Program, rewriter: Rewriter, specs: Sequence[Spec] | None = None) -> Program:
    """Run each instruction through `rewriter`, which returns new results, or None to keep it."""
    rewritten = functools.partial(program, rewriter=rewriter)
    return trace(rewritten, program.specs_of(program.inputs) if specs is None else specs)


def with_step(instruction: Instruction, operands: Sequence[Value], step: Program) -> Value:
    """Run a scan instruction with another step."""
    return instruction.run(*operands, scan=instruction.get("scan")._replace(step=step))


def shaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else ops.reshape(x, shape)


def literal(slot: int, x: Value, spec: Spec) -> Instruction:
    values = np.asarray(x._value if isinstance(x, Tensor) else x, spec.dtype).ravel()
    bits = values.view(f"u{values.itemsize}")
    data = values[:1].tobytes() if (bits == bits[:1]).all() else values.tobytes()
    return Instruction(literal_op, (), (slot,), (("data", data), ("spec", spec)))


def simplified(program: Program) -> Program:
    """With nothing computed twice, or from uniform literals alone, or for no output."""
    first: dict[Any, tuple[int, ...]] = {}
    same: dict[int, int] = {}
    uniform: dict[int, Value] = {}
    reshaped: dict[int, int] = {}
    kept = []
    for op, inputs, outputs, settings in program.instructions:
        inputs = tuple([same.get(slot, slot) for slot in inputs])
        each, spec = Instruction(op, inputs, outputs, settings), program.specs[outputs[0]]
        if op is ops.reshape_op:  # of a reshape, the first is needless
            each = each._replace(inputs=(reshaped.get(inputs[0], inputs[0]),))
            reshaped[outputs[0]] = each.inputs[0]
        if _does_nothing(each, program):
            same[outputs[0]] = each.inputs[0]
            continue
        if inputs and len(outputs) == 1 and all(slot in uniform for slot in inputs):
            each = _folded(each, [uniform[slot] for slot in inputs], spec)
        if is_uniform(each):
            uniform[outputs[0]] = _literal_value(each.get("data"), Spec((), spec.dtype))
        distinct = outputs if op in (watch_op, reserve_op) else None
        earlier = first.setdefault((each.op, each.inputs, each.settings, distinct), outputs)
        same.update(zip(outputs, earlier))
        if earlier is outputs:
            kept.append(each)
    outputs = tuple([same.get(slot, slot) for slot in program.outputs])
    return pruned(replace(program, instructions=tuple(kept), outputs=outputs))


def _does_nothing(instruction: Instruction, program: Program) -> bool:
    op, inputs, outputs, _ = instruction
    if op is ops.transpose_op:
        return [*instruction.get("axes")] == sorted(instruction.get("axes"))
    may = op in (ops.identity, ops.reshape_op, ops.broadcast_op)
    return may and program.specs[inputs[0]].shape == program.specs[outputs[0]].shape


def _folded(instruction: Instruction, values: list[Value], spec: Spec) -> Instruction:
    if instruction.op.kind is Kind.VIEW:
        return literal(instruction.outputs[0], values[0], spec)
    if instruction.op.kind is Kind.ELEMENTWISE and instruction.op is not ops.require_op:
        with np.errstate(all="ignore"):
            return literal(instruction.outputs[0], instruction.run(*values)[0], spec)
    return instruction


def pruned(program: Program) -> Program:
    """Without the instructions that no output depends on, inside scans too."""
    needed, kept = set(program.outputs), []
    for each in reversed(program.instructions):
        if needed.isdisjoint(each.outputs):
            continue
        if scan := each.get("scan"):
            scan, inputs, outputs = _narrowed(scan, tuple([y in needed for y in each.outputs]))
            settings = tuple(dict(each.settings, scan=scan).items())
            slots = _at(each.inputs, inputs), _at(each.outputs, outputs)
            each = Instruction(each.op, *slots, settings)
        needed.update(each.inputs)
        kept.append(each)
    return replace(program, instructions=tuple(reversed(kept)), names=())


def _at(items: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    return tuple([items[i] for i in positions])


@functools.lru_cache(maxsize=512)
def _narrowed(scan: ScanSpec, used: tuple[bool, ...]) -> tuple[ScanSpec, list[int], list[int]]:
    """The scan that gives just the used outputs, and which inputs and outputs it still has."""
    step, outputs = scan.step, [i for i, flag in enumerate(used) if flag]
    while True:
        narrow = pruned(replace(step, outputs=_at(step.outputs, outputs)))
        inputs = [i for i, slot in enumerate(step.inputs) if slot in narrow.slots_read]
        if not (carried := {i for i in inputs if i < scan.states}.difference(outputs)):
            break
        outputs = sorted([*outputs, *carried])

    states = [i for i in outputs if i < scan.states]
    inputs = sorted({*states, *inputs})
    first_constant, first_total = scan.states + scan.sequences, len(used) - scan.totals
    constants = [i - first_constant for i in inputs if i >= first_constant]
    totals = [i - first_total + scan.constants for i in outputs if i >= first_total]
    narrowed = scan._replace(
        step=replace(narrow, inputs=_at(step.inputs, inputs)),
        states=len(states),
        sequences=len(inputs) - len(states) - len(constants),
        totals=len(totals),
        by_row=scan.by_row and _at(scan.by_row, constants + totals),
    )
    return narrowed, inputs + [len(step.inputs)] * scan.ragged, outputs
