"""A cell's first state and its step, as ONNX nodes that serve any batch size.

A recording has the batch size baked in, as in `h.reshape(len(h), 2, 4)`, and a number alone does
not say where it came from. So the step is recorded at several batch sizes, and what differs
between them is computed from the size of the input:

    reshape(h, (2, 2, 4))   reshape(h, (3, 2, 4))   reshape(h, (37, 2, 4))   →   (batch, 2, 4)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.compiler.passes.expand import WRITTEN_IN_OPS
from minigrad.graph import Op
from minigrad.loops.body import Body
from minigrad.loops.effects import watching
from minigrad.loops.nesting import LEAF
from minigrad.loops.surroundings import Surroundings
from minigrad.models.cells import Cell
from minigrad.models.export.graph import Axes, Graph, Wire
from minigrad.models.export.translations import COMPARISONS, TRANSLATIONS, translate
from minigrad.models.recurrent import initial_state_of
from minigrad.modes import switched
from minigrad.tensors import Array, Shape, Tensor, Value
from minigrad.tracing.plain_loop import Course
from minigrad.tracing.program import Program, Spec
from minigrad.tracing.tracer import Trace, Tracer

BATCHES = 2, 3, 37  # the first two show how a number grows, and the last confirms it


class _ForExport(Trace):
    """A recording that holds only ops with a translation."""

    def record(self, op: Op, inputs: Sequence[Value], settings: dict[str, Any]) -> Value:
        if not any(type(x) is Tracer for x in inputs):  # such as W.T: the weights are final
            with switched("recording", None):
                return op(*inputs, **settings)
        if op in TRANSLATIONS or op is ops.astype_op:
            return super().record(op, inputs, settings)
        if op in WRITTEN_IN_OPS:
            return op.forward(*inputs, **settings)
        self.abandon(f"the op {op.name} has no translation to ONNX")
        return op(*inputs, **settings)


class Step:
    """The step of `cell` in the graph g, for inputs like xs, which is (steps, batch, ...)."""

    def __init__(self, g: Graph, cell: Cell, xs: Wire, dtype: np.dtype[Any]) -> None:
        self.g, self.cell, self.batch = g, cell, g.size(xs, 1)
        recorded = [self._record(batch, xs, dtype) for batch in BATCHES]
        self.programs, self.constants, self.starts = zip(*recorded)
        outlines = {
            (p.constants, p.outputs, *(each[:3] for each in p.instructions)) for p in self.programs
        }
        if len(outlines) > 1:
            raise self._refusal("it takes other ops at other batch sizes, as a loop over rows does")

        program = self.programs[0]
        results = [(program.specs[slot].dtype, self._axes(slot)) for slot in program.outputs]
        shapes = [axes for _, axes in results]
        if any(axes[:1] != ("batch",) or "batch" in axes[1:] for axes in shapes):
            raise self._refusal(f"its state and y need the batch on axis 0 only, but are {shapes}")
        self.state_specs = results[: len(self.starts[0])]

    def initial_state(self) -> list[Wire]:
        parts = [self._array(arrays, "its initial state") for arrays in zip(*self.starts)]
        return [part.shaped(*axes) for part, (_, axes) in zip(parts, self.state_specs)]

    def __call__(self, *arguments: Wire) -> list[Wire]:
        """(*states, x) -> (*new states, *ys)"""
        g, program = self.g, self.programs[0]
        values: dict[int, Value] = dict(zip(program.arguments, arguments))
        for slot, *samples in zip(program.constants, *self.constants):
            if isinstance(samples[0], Tensor):
                array = self._array([x.numpy() for x in samples], "an array in its step")
                values[slot] = array.shaped(*self._axes(slot))
            else:
                values[slot] = self._setting(samples)

        for versions in zip(*(each.instructions for each in self.programs)):
            op, inputs, outputs, _ = versions[0]
            settings = dict(self._setting([each.settings for each in versions]))
            results = [values[slot] for slot in inputs]
            if op is not ops.astype_op:  # which is just the cast that follows every op
                deciding = inputs if op in COMPARISONS else outputs
                dtype = _common_dtype([program.specs[slot] for slot in deciding])
                results = translate(g, op, results, dtype, **settings)
            for slot, result in zip(outputs, results, strict=True):
                values[slot] = g.wire(result, program.specs[slot].dtype).shaped(*self._axes(slot))
        return [values[slot] for slot in program.outputs]

    def _record(
        self, batch: int, xs: Wire, dtype: np.dtype[Any]
    ) -> tuple[Program, list[Value], list[Array]]:
        """The step's program, its constants, and the initial state."""
        step = self.cell.step
        try:
            start, nesting = initial_state_of(self.cell, batch, dtype)
            arguments = [*start, Tensor(np.zeros((batch, *map(int, xs.shape[2:])), xs.dtype))]
            recording = _ForExport([Spec(x.shape, x.dtype) for x in arguments], lambda: arguments)
            body = Body(step, start, nesting, LEAF, Course(len(start), 1, 1))
            with watching(Surroundings(step)) as side_effect:
                recording.call(body, side_effect)
        except ValueError as error:
            raise self._refusal(f"it fails on a batch of {batch}: {error}") from error
        if obstacle := recording.obstacle:
            raise self._refusal(
                f"{obstacle}. A step must be a pure function of its state, its x and the weights, "
                "written in minigrad's own ops; mg.where chooses by value"
            )
        return recording.program(), [*recording.constants.values()], [x.numpy() for x in start]

    # Each of these takes one sample for each of BATCHES, and finds the rule behind them.

    def _setting(self, samples: Sequence[Any]) -> Any:
        """A setting or a number. What grows in step with the batch size becomes a wire."""
        g, first = self.g, samples[0]
        if len({repr(sample) for sample in samples}) == 1:  # NaN does not equal itself
            return first
        if all(type(sample) is tuple and len(sample) == len(first) for sample in samples):
            return tuple(map(self._setting, zip(*samples)))
        if all(type(sample) in (int, float) for sample in samples):
            slope = samples[1] - first
            offset = first - slope * BATCHES[0]
            if np.allclose([slope * batch + offset for batch in BATCHES], samples, 1e-12, 0):
                return g.op("Add", g.op("Mul", g.wire(self.batch, type(slope)), slope), offset)
        raise self._refusal(
            f"its step has a number that is {samples} at batch sizes {BATCHES}, and only "
            "a × batch + b can be followed; write x / len(x), not x * (1 / len(x))"
        )

    def _array(self, samples: Sequence[Array], what: str) -> Wire:
        """An array that is fixed, or the same for each row, or the rows' numbers."""
        g, first = self.g, samples[0]
        if all(np.array_equal(first, sample, equal_nan=True) for sample in samples):
            return g.wire(first)
        if first.ndim and len({sample.ndim for sample in samples}) == 1:
            shape = self._setting([sample.shape for sample in samples])
            if all(np.array_equal(x.flat, range(n)) for x, n in zip(samples, BATCHES)):
                numbers = g.op("Reshape", g.op("Range", 0, self.batch, 1), g.ints(*shape))
                return g.wire(numbers, first.dtype)
            row = first[tuple(slice(1 if isinstance(n, Wire) else None) for n in shape)]
            # Rows that a matrix product made may differ in their last digits.
            if all(np.allclose(x, row, rtol=1e-6, atol=0, equal_nan=True) for x in samples):
                return g.op("Expand", row, g.ints(*shape))
        raise self._refusal(f"{what} is random, or differs from row to row; make all rows alike")

    def _axes(self, slot: int) -> Axes:
        shapes: list[Shape] = [program.specs[slot].shape for program in self.programs]
        return tuple(sizes[0] if len(set(sizes)) == 1 else "batch" for sizes in zip(*shapes))

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{type(self.cell).__name__} cannot be exported: {reason}")


def _common_dtype(specs: Sequence[Spec]) -> np.dtype[Any]:
    """As in NumPy, a Python number does not widen an array."""
    return np.result_type(*(s.dtype() if isinstance(s.dtype, type) else s.dtype for s in specs))
