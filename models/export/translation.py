"""Translates the programs of one function at many sizes into one graph that serves any size.

A program has its sizes baked in, as in `h.reshape(len(h), 2, 4)`, and a number alone does not say
where it came from. So what differs between the programs is computed from the size of the input:

    reshape(h, (3, 2, 4))   reshape(h, (7, 2, 4))   reshape(h, (8, 2, 4))   →   (batch, 2, 4)
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from minigrad.models.export.graph import Graph, Wire
from minigrad.models.export.lowering import Traced
from minigrad.models.export.primitives import translate
from minigrad.tensors import NUMBERS, Array, Shape, Value
from minigrad.tracing.program import Instruction, Program
from minigrad.tracing.tracer import CannotTrace


class Translation:
    """Its methods take one of a thing for each sample, and find the rule behind them."""

    def __init__(self, samples: dict[Shape, Traced], axes: Sequence[str]) -> None:
        self.g, self.samples = Graph(), samples
        self.free = dict(zip(zip(*samples), axes))  # an axis is known by its size in each sample
        self.axes: dict[Shape, tuple[Wire, int]] = {}  # where each can be measured

    def serialized(self, inputs: list[str], outputs: list[str], metadata: dict[str, str]) -> bytes:
        programs, constants = zip(*self.samples.values())
        wires = [Wire(name, spec.dtype) for name, spec in zip(inputs, programs[0].specs)]
        wires = [self._typed(programs, *pair) for pair in enumerate(wires)]
        results = self._run(programs, [*wires, *map(list, zip(*constants))])
        return self.g.serialized(wires, dict(zip(outputs, results)), metadata)

    def _run(self, programs: Sequence[Program], inputs: Sequence[Value]) -> list[Wire]:
        """An input is a wire, or a list with a constant for each sample."""
        program, values = programs[0], dict(zip(programs[0].inputs, inputs))

        def read(slot: int) -> Value:
            x = self._constant(values[slot]) if type(values[slot]) is list else values[slot]
            values[slot] = self._typed(programs, slot, x) if isinstance(x, Wire) else x
            return values[slot]

        for versions in zip(*(each.instructions for each in programs)):
            op, slots, outputs, _ = versions[0]
            operands, made = [*map(read, slots)], program.specs_of(outputs)
            if versions[0].get("scan"):
                results = self._loop(versions, operands, [Wire("", y.dtype) for y in made])
            else:
                settings = dict(self._number([each.settings for each in versions]))
                deciding = program.specs_of(slots) if made[0].kind == "b" else made[:1]
                results = translate(self.g, op, operands, deciding, settings)
            values.update(zip(outputs, results))
        return [*map(read, program.outputs)]

    def _loop(self, scans: Sequence[Instruction], operands: list[Value], like: Any) -> list[Wire]:
        """ONNX also has Scan, but ONNX Runtime cannot run that for no steps."""
        g, outside = self.g, self.axes
        states, xs, constants, _ = scans[0].get("scan").given(operands)
        count = g.size(xs[0], 0) if xs else self._number([each.get("steps") for each in scans])

        def body(time: Wire, going: Wire, *state: Wire) -> list[Wire]:
            x = [g.op("Gather", each, time)._replace(dtype=each.dtype) for each in xs]
            steps = [each.get("scan").step for each in scans]
            return [going, *self._run(steps, [*state, *x, *constants])]

        step = g.body(body, [Wire("", np.int64), Wire("", bool), *states])
        self.axes = outside
        return g.node("Loop", [count, True, *states], like, body=step)

    def _typed(self, programs: Sequence[Program], slot: int, x: Wire) -> Wire:
        """x with the dtype and the axes of the slot."""
        axes = [*zip(*(program.specs[slot].shape for program in programs))]
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else self.free.get(sizes) for sizes in axes)
        self.axes = self.axes | {n: (x, axis) for axis, n in enumerate(axes) if n not in self.axes}
        return self.g.wire(x, programs[0].specs[slot].dtype)._replace(shape=shape)

    def _constant(self, samples: Sequence[Value]) -> Value:
        if type(samples[0]) in NUMBERS:
            return self._number(samples)
        if all(sample is samples[0] for sample in samples):
            return self.g.wire(samples[0].numpy())
        return self._array([sample.numpy() for sample in samples])

    def _number(self, samples: Sequence[Any]) -> Any:
        """A number or a setting. It may be a + b·m + c·n + d·m·n, where m and n are axes' sizes."""
        g, first = self.g, samples[0]
        if len({repr(sample) for sample in samples}) == 1:  # NaN does not equal itself
            return first
        if all(type(sample) is tuple and len(sample) == len(first) for sample in samples):
            return tuple(map(self._number, zip(*samples)))
        is_number = all(type(sample) in (int, float) for sample in samples)
        for m, n in itertools.product(self.axes if is_number else (), self.free):
            terms, values = np.array([np.ones(len(m)), m, n, np.multiply(m, n)]), np.array(samples)
            if (factors := _fit(terms.T, values)) is not None:
                a, b = (g.size(*self.axes[sizes]) for sizes in (m, n))
                wires = (g.wire(x, values.dtype) for x in (1, a, b, g.op("Mul", a, b)))
                parts = [g.op("Mul", k, x) for k, x in zip(factors, wires) if k]
                return reduce(partial(g.op, "Add"), parts)
        seen = {shape[:2]: value for shape, value in [*zip(self.samples, samples)][:8]}
        raise CannotTrace(
            f"it has a number that is {seen} at batch sizes and lengths, and only a × size + b can "
            "be followed; write x / len(x), not x * (1 / len(x))"
        )

    def _array(self, samples: Sequence[Array]) -> Wire:
        """An array that is alike all along its free axes, or counts along one, or is a triangle."""
        g, shape = self.g, self._number([x.shape for x in samples])
        free = [axis for axis, size in enumerate(shape) if isinstance(size, Wire)]
        x = max(samples, key=lambda x: min([x.shape[axis] for axis in free], default=0))
        row = x[tuple(slice(1 if axis in free else None) for axis in range(x.ndim))]
        if _all_are(samples, lambda *_: row):
            return g.op("Expand", row, g.ints(*shape)) if free else g.wire(row)
        places = [g.op("Range", 0, size, 1) for size in shape]
        if len(free) == 1 and x.dtype.kind != "b":
            (axis,), start = free, row.astype(np.result_type(row, np.int64))
            step = x.take([1], axis) - start
            if _all_are(samples, lambda *index: start + step * index[axis]):
                place = g.op("Reshape", places[axis], [-1, *[1] * (x.ndim - 1 - axis)])
                return g.op("Add", start, g.op("Mul", step, g.wire(place, step.dtype)))
        for k in (0, -1) if x.ndim == 2 and free else ():
            below, above = x[-1, 0], x[0, -1]
            if _all_are(samples, lambda i, j: np.where(j - i <= k, below, above)):  # noqa: B023
                offset = g.op("Sub", places[1], g.op("Unsqueeze", places[0], [1]))
                return g.op("Where", g.op("LessOrEqual", offset, k), float(below), float(above))
        raise CannotTrace(
            f"an array of shape {x.shape} or an initial state is random, or is computed from a "
            "size; make all its rows alike, or compute it in ops from mg.tensor(np.arange(n))"
        )


def _all_are(samples: Sequence[Array], rule: Callable[..., Value]) -> bool:
    """Whether each element of each sample is `rule` of its indices."""
    made = (np.broadcast_to(rule(*np.indices(x.shape, sparse=True)), x.shape) for x in samples)
    return all(np.array_equal(x, y.astype(x.dtype), equal_nan=True) for x, y in zip(samples, made))


def _fit(terms: Array, values: Array) -> Array | None:
    """The fewest leading factors with which the terms add up to the values, if there are any."""
    for count in (2, 3, 4) if np.isfinite(values).all() else ():
        factors = np.linalg.lstsq(terms[:, :count], values)[0]
        factors = np.rint(factors).astype(values.dtype) if values.dtype.kind == "i" else factors
        if np.allclose(terms[:, :count] @ factors, values, 1e-10, 1e-12 * abs(values).max()):
            return np.asarray(factors)
    return None
