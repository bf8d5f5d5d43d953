"""Traces a function at many lengths and batch sizes, for `sizes` to compare."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.loops.scan import PlainLoopWarning
from minigrad.tensors import Array, Shape, Tensor, Value
from minigrad.tracing.program import Program, Spec
from minigrad.tracing.tracer import CannotTrace, Trace, watch_op

# Each axis takes these, and a few near the example's. Both ends are there so that a branch on a
# size shows, and both odd and even ones so that a remainder does.
SIZES = 3, 5, 8, 240, 2053, 2, 1


class Sample(NamedTuple):
    """The program takes the named `inputs`, and then the constants."""

    program: Program
    constants: list[Value]
    inputs: list[str]
    outputs: list[str]

    @property
    def shape(self) -> Shape:
        return self.program.specs[self.program.inputs[0]].shape


def traced(function: Callable[..., Any], arrays: Sequence[Array]) -> tuple[Program, list[Value]]:
    """The program and its constants. The arrays' values are used only to tell why there is none."""
    trace = Trace([*map(Spec.of, arrays)], lambda: [*map(Tensor, arrays)])
    with warnings.catch_warnings(action="ignore", category=PlainLoopWarning):
        trace.call(function)
    if trace.obstacle:
        cause = re.sub(r"^(\S+) cannot be traced", r"the op \1 has no translation", trace.obstacle)
        raise CannotTrace(
            f"{cause}. A forward and its steps must be written in minigrad's own ops, with no "
            "side effects or random numbers; mg.where chooses by value"
        )
    return trace.program(), [*trace.constants.values()]


def sampled(trace: Callable[[Array], Sample], example: Array, axes: Sequence[str]) -> list[Sample]:
    """Traces with the same ops, at the sizes along the first two axes that the function takes."""
    samples, failures = {example.shape: trace(example)}, {}

    def takes(shape: Shape) -> bool:
        if shape not in samples and shape not in failures:
            try:
                sample = trace(np.resize(example, shape))
            except CannotTrace:
                raise
            except Exception as error:  # such as a length beyond a table of positions
                failures[shape] = error
                return False
            samples[shape] = sample
            _check_alike(sample, [*samples.values()])
        return shape in samples

    base, taken = example.shape, []
    for axis, name in enumerate(axes[: example.ndim]):
        n = example.shape[axis]
        shapes = [(*base[:axis], size, *base[axis + 1 :]) for size in (*SIZES, n, n + 1, 2 * n + 3)]
        found = sorted({shape for shape in shapes if takes(shape) and shape[axis] > 2})
        if len(found) > 2:
            base = found[0]  # the other axis is tried with the least of this one
            taken.append([shape[axis] for shape in found[1:3]])
        elif not (axis == example.ndim - 1 == 1 and len(found) < 2):  # or else these are features
            shape = next(shape for shape in shapes if shape in failures)
            size = f"a batch of {shape[axis]}" if name == "batch" else f"{shape[axis]} steps"
            raise CannotTrace(f"it fails on {size}, in an input of {shape}: {failures[shape]}")
    for sizes in zip(*taken):
        takes((*sizes, *base[len(sizes) :]))
    usual = _outline(samples[base].program)
    return [sample for sample in samples.values() if _outline(sample.program) == usual]


def _check_alike(new: Sample, samples: list[Sample]) -> None:
    # The rules of a derivative leave ops out where an axis is short.
    if any(op is watch_op for op, *_ in _outline(new.program)):
        samples = [sample for sample in samples if min(sample.shape[:2]) > 2]
    if samples[1:] and _outline(samples[0].program) != _outline(samples[-1].program):
        raise CannotTrace(
            f"it takes other ops for an input of {samples[0].shape} than of {samples[-1].shape}, "
            "as a branch on a size does, or a loop over rows or steps; use mg.scan for a loop"
        )


def _outline(program: Program) -> list[tuple[Any, ...]]:
    """All of a program but its sizes."""
    specs = [(len(spec.shape), spec.dtype) for spec in program.specs]
    outline: list[tuple[Any, ...]] = [(None, program.inputs, program.outputs, specs)]
    for each in program.instructions:
        outline.append(each[:3])
        if scan := each.get("scan"):
            outline += [(None, scan[1:]), *_outline(scan.step)]
    return outline
