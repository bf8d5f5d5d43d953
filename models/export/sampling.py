"""Traces a function at many lengths and batch sizes, and checks that it takes the same ops."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.loops.nesting import flatten
from minigrad.loops.scan import PlainLoopWarning
from minigrad.models.export.lowering import Traced
from minigrad.tensors import Array, Shape, Value, as_tensor
from minigrad.tracing.program import Program, Spec
from minigrad.tracing.tracer import CannotTrace, Trace

SIZES = 3, 8, 240, 2053, 2, 1  # both ends, so that a branch on a size shows


def traced(function: Callable[..., Any], inputs: Sequence[Value]) -> Traced:
    """The inputs' values are only used if it cannot be traced, to find out why."""
    trace = Trace([*map(Spec.of, inputs)], lambda: [*map(as_tensor, inputs)])
    with warnings.catch_warnings(action="ignore", category=PlainLoopWarning):
        trace.call(lambda *given: flatten(function(*given))[0])
    if trace.obstacle:
        cause = re.sub(r"^(\S+) cannot be traced", r"the op \1 has no translation", trace.obstacle)
        raise CannotTrace(f"{cause}. Use minigrad's ops, with no side effects or random numbers")
    return trace.program(), [*trace.constants.values()]


def sampled(trace: Callable[[Array], Traced], x: Array, axes: Sequence[str]) -> dict[Shape, Traced]:
    """By the shape of x, traces at the sizes along its first two axes that the function takes."""
    samples, failures = {x.shape: trace(x)}, {}
    usual: tuple[Shape, Any] | None = None  # the first shape that it takes, and its outline

    def takes(shape: Shape) -> bool:
        nonlocal usual
        try:
            samples[shape] = samples.get(shape) or trace(np.resize(x, shape))
        except (CannotTrace, MemoryError):
            raise
        except Exception as error:  # such as a length beyond a table of positions
            failures[shape] = error
            return False
        outline = _outline(samples[shape][0])
        usual = usual or (shape, outline)
        if outline != usual[1]:
            raise CannotTrace(
                f"it takes other ops for an input of {shape} than of {usual[0]}, as a branch on "
                "a size does, or a loop over rows or steps; write a loop with mg.scan"
            )
        return True

    base, taken = x.shape, []
    takes(tuple(max(n, 3) if axis < 2 else n for axis, n in enumerate(base)))
    for axis, (n, name) in enumerate(zip(x.shape, axes)):
        sizes = dict.fromkeys((*SIZES, n, max(n - 1, 1), n + 1, 2 * n + 3))
        shapes = [(*base[:axis], size, *base[axis + 1 :]) for size in sizes]
        found = sorted(shape for shape in shapes if takes(shape) and shape[axis] > 2)
        if len(found) > 2:
            base = found[0]  # the other axis is tried with the least of this one
            taken.append([shape[axis] for shape in found[1:3]])
        elif axis != 1 or x.ndim != 2 or found[1:]:  # or else these are features
            shape = next(filter(failures.get, shapes))
            size = f"a batch of {shape[axis]}" if name == "batch" else f"{shape[axis]} steps"
            raise CannotTrace(f"it fails on {size}, in an input of {shape}: {failures[shape]}")
    for pair in zip(*taken):  # a product of the two sizes only shows when both change
        takes((*pair, *base[len(pair) :]))
    return samples


def _outline(program: Program) -> tuple[tuple[Any, ...], ...]:
    """All of a program but its sizes."""
    parts: list[Any] = [program.outputs, *((len(shape), dtype) for shape, dtype in program.specs)]
    for each in program.instructions:
        scan = each.get("scan")
        parts += [each[:3], *_outline(scan.step), scan[1:]] if scan else [each[:3]]
    return tuple(parts)
