"""The passes on programs, in a row. `prepare` comes before derivatives, and `finish` after."""

import functools
import itertools

from minigrad import ops
from minigrad.compiler.passes.checkpoint import in_stretches
from minigrad.compiler.passes.expand import expand
from minigrad.compiler.passes.hoist import hoisted, run_hoisted
from minigrad.compiler.passes.products import merge_products
from minigrad.compiler.passes.promote import promote
from minigrad.compiler.passes.slices import split_slices
from minigrad.tensors import Value
from minigrad.tracing.program import Instruction, Program, ScanSpec
from minigrad.tracing.requests import differentiate
from minigrad.tracing.rewriting import rewrite
from minigrad.tracing.rows import by_rows
from minigrad.tracing.scans import with_saved_values
from minigrad.tracing.tracer import gradients_op


@functools.lru_cache(maxsize=64)
def prepare(program: Program) -> Program:
    """The program with each scan in the form that runs best, and its gradients written out."""
    program = promote(program)
    scans = [each for each in program.instructions if each.get("scan") and not each.get("batch")]
    if scans:
        program = rewrite(rewrite(program, _for_one_row), _merged)
    if any(each.get("scan").checkpoint for each in scans):
        program = rewrite(program, in_stretches)
    program = split_slices(program)
    if any(each.op is gradients_op for each in program.instructions):
        program = differentiate(with_saved_values(program))
    return program


def _for_one_row(instruction: Instruction, operands: list[Value]) -> Value:
    if not (scan := instruction.get("scan")) or instruction.get("batch"):
        return None
    scan, operands = hoisted(scan._replace(step=_promoted(scan.step)), operands)
    return by_rows(scan, operands, instruction.get("steps"))


@functools.lru_cache(maxsize=256)
def _promoted(step: Program) -> Program:
    def inner(instruction: Instruction, operands: list[Value]) -> Value:
        if scan := instruction.get("scan"):
            scan = scan._replace(step=_promoted(scan.step), checkpoint=False)
            return run_hoisted(scan, operands, steps=instruction.get("steps"))
        return None

    return rewrite(promote(step), inner)


def _merged(instruction: Instruction, operands: list[Value]) -> Value:
    sizes = dict(instruction.settings)
    if not (scan := sizes.pop("scan", None)):
        return None
    return run_hoisted(_with_merged_products(scan, _shared(scan)), operands, **sizes)


def _shared(scan: ScanSpec) -> tuple[bool, ...]:
    return tuple(not own for own in scan.by_row[: scan.constants])


@functools.lru_cache(maxsize=256)
def _with_merged_products(scan: ScanSpec, shared: tuple[bool, ...]) -> ScanSpec:
    def weights(step: Program) -> set[int]:
        return {slot for slot, flag in zip(scan.given(step.inputs)[2], shared) if flag}

    def inner(instruction: Instruction, operands: list[Value]) -> Value:
        if own := instruction.get("scan"):
            flags = tuple(slot in weights(step) for slot in own.given(instruction.inputs)[2])
            own = _with_merged_products(own, flags)
            return run_hoisted(own, operands, steps=instruction.get("steps"))
        return None

    step = split_slices(scan.step)
    step = merge_products(step, weights(step))
    return scan._replace(step=rewrite(step, inner))


def finish(program: Program, long: int = 0) -> Program:
    """The program in the ops that have statements. Outside loops every sum counts as long, so
    that no size needs other code than another."""

    def inner(instruction: Instruction, operands: list[Value]) -> Value:
        sizes = dict(instruction.settings)
        if not (scan := sizes.pop("scan", None)):
            return None
        scan, operands = hoisted(scan, operands)
        return run_hoisted(_finished(scan), operands, **sizes)

    if any(each.get("scan") for each in program.instructions):
        program = rewrite(program, inner)
    program = promote(program, long)
    return program if (expanded := expand(program)) is program else promote(expanded, long)


@functools.lru_cache(maxsize=256)
def _finished(scan: ScanSpec) -> ScanSpec:
    weights = {*itertools.compress(scan.given(scan.step.inputs)[2], _shared(scan))}
    if any(each.op is ops.matmul and each.inputs[0] in weights for each in scan.step.instructions):
        scan = _with_merged_products(scan, _shared(scan))  # a second derivative leaves such
    return scan._replace(step=finish(scan.step, ops.LONG))
