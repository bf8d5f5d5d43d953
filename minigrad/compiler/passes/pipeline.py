"""The passes on programs, in a row. `prepare` comes before derivatives, and `finish` after."""

import functools
import itertools
from collections.abc import Callable

from minigrad import ops
from minigrad.compiler.passes.checkpoint import in_stretches
from minigrad.compiler.passes.expand import expand, opened
from minigrad.compiler.passes.hoist import hoisted, run_hoisted
from minigrad.compiler.passes.products import merge_products
from minigrad.compiler.passes.promote import promoter
from minigrad.compiler.passes.slices import split_slices
from minigrad.tensors import Value
from minigrad.tracing.program import Instruction, Program, Rewriter, ScanSpec
from minigrad.tracing.requests import asks_for_gradients, differentiate
from minigrad.tracing.rewriting import rewrite
from minigrad.tracing.rows import by_rows, without_lengths
from minigrad.tracing.scans import scan_op, with_saved_values


@functools.lru_cache(maxsize=64)
def prepare(program: Program) -> Program:
    """The program with each scan in the form that runs best, and its gradients written out."""
    if any(each.get("units") for each in program.instructions):  # a Jacobian is a further scan
        program = differentiate(without_lengths(program))
    scans = [each for each in program.instructions if each.get("scan") and not each.get("batch")]
    program = rewrite(program, _by_kind(_for_one_row, promoter(program)))
    if any(each.get("scan").checkpoint for each in scans):
        program = rewrite(program, in_stretches)
    program = split_slices(program)
    if asks_for_gradients(program):
        program = differentiate(with_saved_values(program))
    return program


def _by_kind(for_scans: Callable[..., Value], for_others: Rewriter) -> Rewriter:
    """Two passes in one, because each new length takes them again."""

    def rewriter(instruction: Instruction, operands: list[Value]) -> Value:
        if instruction.op is scan_op:
            return for_scans(*operands, **dict(instruction.settings))
        return for_others(instruction, operands)

    return rewriter


def _for_one_row(*inputs: Value, scan: ScanSpec, steps: int, batch: int | None = None) -> Value:
    if batch:
        return None
    return by_rows(*hoisted(scan._replace(step=_promoted(scan.step)), inputs), steps, _merged)


@functools.lru_cache(maxsize=256)
def _promoted(step: Program) -> Program:
    def inner(*inputs: Value, scan: ScanSpec, steps: int) -> Value:
        scan = scan._replace(step=_promoted(scan.step), checkpoint=False)
        return run_hoisted(scan, inputs, steps=steps)

    return rewrite(step, _by_kind(inner, promoter(step)))


def _merged(*inputs: Value, scan: ScanSpec, **sizes: int) -> Value:
    return run_hoisted(_with_merged_products(scan, _shared(scan)), inputs, **sizes)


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

    def inner(*inputs: Value, scan: ScanSpec, **sizes: int) -> Value:
        scan, operands = hoisted(scan, inputs)
        return run_hoisted(_finished(scan), operands, **sizes)

    program = expand(rewrite(program, _by_kind(inner, opened)))
    return rewrite(program, promoter(program, long))


@functools.lru_cache(maxsize=256)
def _finished(scan: ScanSpec) -> ScanSpec:
    weights = {*itertools.compress(scan.given(scan.step.inputs)[2], _shared(scan))}
    if any(each.op is ops.matmul and each.inputs[0] in weights for each in scan.step.instructions):
        scan = _with_merged_products(scan, _shared(scan))  # a second derivative leaves such
    return scan._replace(step=finish(scan.step, ops.LONG))
