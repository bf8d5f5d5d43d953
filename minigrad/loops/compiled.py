"""A compiled program as one node in the graph. Its derivative is another such node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minigrad import compiler
from minigrad.backward import backpropagate
from minigrad.graph import Node, Op
from minigrad.modes import mode, switched
from minigrad.tensors import NUMBERS, Array, Tensor, Value, as_tensor, wrap
from minigrad.tracing.derivatives import Pullback, to_save, tracked_slots, vjp
from minigrad.tracing.program import Program, lazy
from minigrad.tracing.requests import asks_for_gradients
from minigrad.tracing.rerolling import reroll
from minigrad.tracing.rewriting import pruned
from minigrad.tracing.scans import with_saved_values
from minigrad.tracing.stages import depths_of, stages_of


class Part(NamedTuple):
    """A node stands for these outputs of a program. Others with its `call` stand for the rest."""

    call: object
    program: Program
    outputs: list[int]


class Compiled:
    """A program, for inputs of which those at the positions `needs_grad` require gradients.

    `forward` is the form that runs. After the program's own outputs, it has those that its
    derivative reads. The inputs from `stable` on seldom change, as weights do not in inference.
    A whole function has a `count` of results, after which its outputs are effects.
    """

    def __init__(
        self,
        program: Program,
        needs_grad: tuple[int, ...],
        stable: int,
        precision: str | None,
        count: int | None = None,
        saves: bool = True,
    ) -> None:
        self.program, self.needs_grad, self.precision = program, needs_grad, precision
        self.stable = len(program.inputs) if needs_grad else stable
        self.is_whole, self.count = count is not None, len(program.outputs[:count])
        tracked = tracked_slots(program, [program.inputs[i] for i in needs_grad])
        self.tracked = [slot in tracked for slot in program.outputs[:count]]
        is_staged = self.is_whole and any(depths_of(program, self.count, tracked))
        self.stages = stages_of(program, self.count, needs_grad) if is_staged else []
        # A tensor that is returned as it came stays the same one: by result, which input that is.
        sources = {program.inputs[i]: i for i in needs_grad if self.is_whole}
        self.passed = {n: sources[y] for n, y in enumerate(program.outputs[:count]) if y in sources}
        # A program that takes a derivative itself is seldom differentiated again.
        learns = asks_for_gradients(program)
        self.saves = saves and any(self.tracked) and not (learns or self.stages)
        self._backward: dict[Hashable, tuple[Pullback, list[int]]] = {}

    @lazy
    def forward(self) -> Program:
        forward = compiler.prepare(reroll(self.program) if self.is_whole else self.program)
        if not self.saves:
            return forward
        forward = with_saved_values(forward)
        saved = to_save(forward, self._flags(self.needs_grad), forward.inputs + forward.outputs)
        return pruned(replace(forward, outputs=(*forward.outputs, *saved)))

    @lazy
    def kernel(self) -> compiler.Kernel:
        return compiler.Kernel(self.forward, self.stable, self.precision)

    def outputs(
        self,
        inputs: Sequence[Value],
        values: Sequence[Value],
        results: tuple[Array, ...],
        shown: bool = False,
    ) -> list[Tensor]:
        """The kernel's results as tensors, in the graph if they carry gradients or are `shown`."""
        if not (shown or any(self.tracked)):
            return [*map(wrap, results[: self.count])]
        if self.stages:
            return self.in_stages(inputs, values, results)
        node = Node(call_op, inputs, values, {"function": self}, results, self.needs_grad)
        made = [wrap(results[i], flag, node, i) for i, flag in enumerate(self.tracked)]
        for n, i in self.passed.items():
            made[n] = inputs[i]
        return made

    def in_stages(
        self, inputs: Sequence[Value], values: Sequence[Value], results: Sequence[Array] = ()
    ) -> list[Tensor]:
        """Each stage runs now. If its results are given, it only runs for a backward pass."""
        made: dict[int, Tensor] = {}
        token = object()
        for program, needs_grad, earlier, own in self.stages:
            stage = compiled(program, needs_grad, 0, self.precision, len(own), not results)
            given = [*inputs, *(made[i] for i in earlier)]
            arrays = [*values, *(made[i]._value for i in earlier)]
            result = tuple(results[i] for i in own) if results else stage.kernel(arrays)
            settings = {"function": stage, "part": Part(token, self.program, own)}
            node = Node(call_op, given, arrays, settings, result, needs_grad)
            made |= {i: wrap(result[n], self.tracked[i], node, n) for n, i in enumerate(own)}
        return [inputs[self.passed[n]] if n in self.passed else made[n] for n in range(self.count)]

    def _flags(self, positions: Sequence[int]) -> tuple[bool, ...]:
        return tuple(map({*positions}.__contains__, range(len(self.program.inputs))))

    def backward(
        self, gs: list[Value], ys: Sequence[Value], inputs: Sequence[Value], wanted: Sequence[int]
    ) -> list[Value]:
        given = tuple([i for i, g in enumerate(gs) if g is not None])
        if (key := (given, *wanted)) not in self._backward:
            known = self.forward.inputs + self.forward.outputs
            program, positions = vjp(self.forward, self._flags(wanted), given, known)
            used = [i for i, slot in enumerate(program.inputs) if slot in program.slots_read]
            program = replace(program, inputs=tuple(program.inputs[i] for i in used))
            self._backward[key] = Pullback(program, positions), used
        (program, positions), used = self._backward[key]
        operands = [*map([*inputs, *ys, *map(gs.__getitem__, given)].__getitem__, used)]
        if isinstance(ys[0], Tensor):
            # A user's rule may start a backward pass of its own, and not from zeros.
            idle = mode.from_zeros and not any(as_tensor(gs[i]).numpy().any() for i in given)
            results = call(program, operands, None, self.precision, gives_zeros=idle)
        else:
            results = compiled(program, (), len(operands), self.precision).kernel(operands)
        gradients = [None] * len(inputs)
        for i, g in zip(positions, results):
            gradients[i] = g
        return gradients


compiled = functools.lru_cache(maxsize=1024)(Compiled)


def call(
    program: Program,
    inputs: Sequence[Value],
    stable: int | None = None,
    precision: str | None = None,
    gives_zeros: bool = False,
) -> Sequence[Value]:
    """`program(*inputs)` on tensors, compiled. One that `gives_zeros` need not be run."""
    inputs = [wrap(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else x for x in inputs]
    values, needs_grad = [], []
    for i, x in enumerate(inputs):
        if type(x) in NUMBERS:
            values.append(x)
        else:
            values.append(x._value)
            if x.tracked:
                needs_grad.append(i)
    stable = len(inputs) if stable is None else stable
    tracked = tuple(needs_grad) if mode.grad else ()
    function = compiled(program, tracked, stable, precision, None, not gives_zeros)
    if gives_zeros:
        zeros = (np.zeros(*spec) for spec in program.specs_of(program.outputs))
        return function.outputs(inputs, values, tuple(zeros))
    try:
        # Figures and timelines follow a loop even where no gradient does.
        return function.outputs(inputs, values, function.kernel(values), shown=mode.grad)
    except compiler.Fault:
        pass
    return program(*inputs)  # which raises the error that a user would have got


def _rule(
    gs: list[Value], ys: Sequence[Value], *inputs: Value, function: Compiled, **_: Part
) -> list[Value] | Callable[[Sequence[int]], list[Value]]:
    if not mode.anomaly or isinstance(ys[0], Tensor):
        return functools.partial(function.backward, gs, ys, inputs)
    # Native code leaves no op to blame. The plain loop does.
    own = [
        x if type(x) in NUMBERS else wrap(x, i in function.needs_grad) for i, x in enumerate(inputs)
    ]
    with switched("grad", True):
        seeds = [(y, g) for y, g in zip(function.program(*own), gs) if g is not None]
    found = backpropagate(seeds)
    return [found.get(x) if isinstance(x, Tensor) else None for x in own]


def _forward(*inputs: Value, function: Compiled, **_: Part) -> tuple[Array, ...]:
    return function.kernel(inputs)


call_op = Op("compiled", None, _forward, joint=_rule)
