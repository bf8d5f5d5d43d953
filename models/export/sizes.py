"""Translates the programs of one function at many sizes into one graph that serves any size.

A program has its sizes baked in, as in `h.reshape(len(h), 2, 4)`, and a number alone does not say
where it came from. So what differs between the programs is computed from the size of the input:

    reshape(h, (3, 2, 4))   reshape(h, (5, 2, 4))   reshape(h, (8, 2, 4))   →   (batch, 2, 4)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.models.export.graph import Graph, Wire
from minigrad.models.export.sampling import Sample
from minigrad.models.export.translations import loop, translate
from minigrad.tensors import NUMBERS, Array, Shape, Value
from minigrad.tracing.program import Instruction, Program, Spec
from minigrad.tracing.tracer import CannotTrace


class Sizes:
    """Its methods take one of a thing for each sample, and find the rule behind them."""

    def __init__(self, g: Graph, samples: Sequence[Sample], axes: Sequence[str]) -> None:
        self.g, self.samples = g, samples
        self.free = [*zip(*(sample.shape[:2] for sample in samples))]
        self.names = dict(zip(self.free, axes))
        self.axes: dict[Shape, tuple[Wire, int]] = {}  # where each size can be read

    def translated(self) -> list[Wire]:
        """Give the graph its inputs, and return its outputs."""
        programs, constants, (names, *_), _ = zip(*self.samples)
        for name, slot in zip(names, programs[0].inputs):
            specs = [program.specs[slot] for program in programs]
            self.g.inputs.append(self._typed(Wire(name, specs[0].dtype), specs))
        return self._run(programs, [*self.g.inputs, *map(list, zip(*constants))])

    def _run(self, programs: Sequence[Program], inputs: Sequence[Value]) -> list[Wire]:
        """An input is a wire, or a list with a constant for each sample."""
        values = dict(zip(programs[0].inputs, inputs, strict=True))

        def read(slot: int) -> Value:
            if type(values[slot]) is list:
                values[slot] = self._constant(values[slot])
            return values[slot]

        for versions in zip(*(program.instructions for program in programs)):
            op, slots, outputs, _ = first = versions[0]
            operands = [*map(read, slots)]
            made = [[program.specs[slot] for program in programs] for slot in outputs]
            if first.get("scan"):
                results = self._scan(versions, operands, made)
            else:
                settings = dict(self._number([each.settings for each in versions]))
                specs = programs[0].specs_of(slots)
                results = translate(self.g, op, operands, specs, made[0][0], **settings)
            values.update(zip(outputs, map(self._typed, results, made), strict=True))
        return [self.g.wire(read(slot)) for slot in programs[0].outputs]

    def _scan(
        self, versions: Sequence[Instruction], operands: list[Value], made: list[list[Spec]]
    ) -> list[Wire]:
        g, scan = self.g, versions[0].get("scan")
        steps = [each.get("scan").step for each in versions]
        states, xs, constants, _ = scan.given(operands)
        count = g.size(xs[0], 0) if xs else self._number([each.get("steps") for each in versions])

        def step(*arguments: Wire) -> list[Wire]:
            specs = ([each.specs[slot] for each in steps] for slot in steps[0].inputs)
            outside = dict(self.axes)
            results = self._run(steps, [*map(self._typed, arguments, specs), *constants])
            self.axes = outside
            return results

        specs = ([each.specs[slot] for each in steps] for slot in steps[0].outputs[scan.states :])
        shapes = [self._number([spec.shape for spec in each]) for each in specs]
        ys = [Wire("", each[0].dtype, shape) for each, shape in zip(made[scan.states :], shapes)]
        return loop(g, scan, step, count, states, xs, ys)

    def _typed(self, x: Wire, specs: Sequence[Spec]) -> Wire:
        """x with the dtype and the axes of its specs."""
        axes = [*zip(*(spec.shape for spec in specs))]
        shape = (sizes[0] if len(set(sizes)) == 1 else self.names.get(sizes) for sizes in axes)
        x = self.g.wire(x, specs[0].dtype)._replace(shape=tuple(shape))
        self.axes = {sizes: (x, axis) for axis, sizes in enumerate(axes)} | self.axes
        return x

    def _constant(self, samples: Sequence[Value]) -> Value:
        if type(samples[0]) in NUMBERS:
            return self._number(samples)
        if all(sample is samples[0] for sample in samples):
            return self.g.wire(samples[0].numpy())
        return self._typed(self._array([x.numpy() for x in samples]), [*map(Spec.of, samples)])

    def _number(self, samples: Sequence[Any]) -> Any:
        """A number or a setting. One that varies must be a + b·m + c·n + d·m·n, where m and n are
        the input's free axes, or else m is the length of another axis, as of x[::2].
        """
        g, first = self.g, samples[0]
        if len({repr(sample) for sample in samples}) == 1:  # NaN does not equal itself
            return first
        if all(type(sample) is tuple and len(sample) == len(first) for sample in samples):
            return tuple(map(self._number, zip(*samples)))
        kind = np.result_type(*map(type, samples)).kind
        for m in self.axes if kind in "if" and np.isfinite(samples).all() else ():
            for n in self.free:
                terms = np.array([np.ones(len(m)), m, n, np.multiply(m, n)]).T
                if (factors := _fit(terms, np.array(samples))) is not None:
                    a, b = (g.size(*self.axes[sizes]) for sizes in (m, n))
                    products = zip(factors, [1, a, b, g.op("Mul", a, b)])
                    parts = [g.op("Mul", k, g.wire(x, k.dtype)) for k, x in products if k]
                    return functools.reduce(functools.partial(g.op, "Add"), parts)
        seen = {sample.shape[:2]: value for sample, value in zip(self.samples, samples)}
        raise CannotTrace(
            f"it has a number that cannot be followed: at batch sizes and lengths it is {seen}. "
            "Only a × size + b can be; write x / len(x), not x * (1 / len(x))"
        )

    def _array(self, samples: Sequence[Array]) -> Wire:
        """An array that is fixed, or changes evenly along its free axes, or is a triangle."""
        g, dtype = self.g, samples[0].dtype

        def is_always(rule: Callable[..., Value]) -> bool:
            made = (rule(x, np.indices(x.shape, sparse=True)) for x in samples)
            pairs = ((x, np.broadcast_to(y, x.shape).astype(dtype)) for x, y in zip(samples, made))
            return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)

        shape = self._number([x.shape for x in samples])
        free = [axis for axis, size in enumerate(shape) if isinstance(size, Wire)]
        x = max(samples, key=lambda x: min([x.shape[axis] for axis in free], default=0))
        row = x[tuple(slice(1 if axis in free else None) for axis in range(x.ndim))]
        if is_always(lambda *_: row):
            return g.op("Expand", row, g.ints(*shape)) if free else g.wire(row)

        counts = (g.op("Range", 0, size, 1) for size in shape)
        places = [
            g.op("Reshape", n, g.ints(-1, *[1] * (x.ndim - 1 - i))) for i, n in enumerate(counts)
        ]
        if x.ndim == 2 and free:
            for k, low, high in (0, x[-1, 0], x[0, -1]), (-1, x[-1, 0], x[0, -1]):
                if is_always(lambda _, i: np.where(i[1] - i[0] <= k, low, high)):  # noqa: B023
                    below = g.op("LessOrEqual", g.op("Sub", places[1], places[0]), k)
                    return g.op("Where", below, float(low), float(high), dtype=float)
        if len(free) == 1 and row.size == 1 and dtype.kind != "b":
            (axis,), step = free, x.flat[1].item() - x.flat[0].item()
            if is_always(lambda x, i: x.flat[:1] + step * i[axis]):
                firsts = {x.flat[0].item() for x in samples if x.size}
                start = self._number([x.flat[0].item() if x.size else min(firsts) for x in samples])
                ramp = g.op("Mul", g.wire(places[axis], type(step)), step)
                return g.op("Expand", g.op("Add", ramp, g.wire(start, type(step))), g.ints(*shape))
        raise CannotTrace(
            f"an array of shape {x.shape} or an initial state is random, or is computed from a "
            "size; make all its rows alike, or compute it in ops from mg.tensor(np.arange(n))"
        )


def _fit(terms: Array, values: Array) -> Array | None:
    """The fewest leading factors with which the terms add up to the values, if there are any."""
    for count in 2, 3, 4:
        factors = np.linalg.lstsq(terms[:, :count], values)[0]
        factors = np.rint(factors).astype(values.dtype) if values.dtype.kind == "i" else factors
        if np.allclose(terms[:, :count] @ factors, values, 1e-10, 1e-12 * abs(values).max()):
            return np.asarray(factors)
    return None
