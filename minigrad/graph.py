"""Ops, and the nodes that they leave behind. Both are plain data."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from minigrad.modes import mode
from minigrad.tensors import NUMBERS, Notes, Tensor, Value, to_array

Rule = Callable[..., Value]

serials = itertools.count()
_NO_SETTINGS: dict[str, Any] = {}  # shared, so that a node is one object less


class Node:
    """One use of an op. It points back at its inputs only, so a graph has no cycles.

    `inputs` are tensors and Python numbers, `values` what they held at the time, and `wanted` the
    positions of those that required a gradient then. `result` is an array, or a tuple of arrays.
    Later nodes have larger `serial`s.
    """

    __slots__ = (
        "inputs",
        "notes",
        "op",
        "result",
        "serial",
        "settings",
        "step",
        "values",
        "wanted",
    )

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Value],
        values: Sequence[Value],
        settings: dict[str, Any],
        result: Value,
        wanted: Sequence[int] | None = None,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.values = tuple(values)  # the garbage collector soon learns to skip a tuple of arrays
        self.settings = settings or _NO_SETTINGS
        self.result = result
        if wanted is None:
            wanted = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.tracked]
        self.wanted = tuple(wanted)
        self.serial = next(serials)
        self.step = mode.step
        self.notes: dict[int, Notes] | None = None

    def outputs(self, in_graph: bool = True) -> Value:
        """The result as tensors. Only floats have gradients."""
        if type(self.result) is tuple:
            tensors = []
            for index, value in enumerate(self.result):
                tensors.append(Tensor(value, in_graph and value.dtype.kind == "f", self, index))
            return tuple(tensors)
        return Tensor(self.result, in_graph, self)


class Op:
    """A name, a NumPy forward, and the derivative.

    The derivative is one `rule(g, y, *inputs, **settings)` for each input, where `y` is the result
    and `g` its gradient; None, or no rule, lets no gradient through. An op with any number of
    inputs has one `joint` rule instead, which returns all their gradients. Where `forward` returns
    a tuple, `g` is a list, with None for an output that nothing used.

    Called with tensors, an op returns tensors. Called with none, it is just its forward. So a rule
    that is written in ops computes on arrays, and records on tensors.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        *rules: Rule | None,
        joint: Rule | None = None,
        hint: str = "",
        moves: bool = False,
    ) -> None:
        self.name = name
        self.forward = forward
        self.rules = rules
        self.joint = joint
        self.hint = hint  # what to tell someone whose inputs do not fit
        self.moves = moves  # it only moves values, so a NaN may pass: padding is often NaN
        self.most_inputs = getattr(forward, "nin", sys.maxsize)  # a ufunc overwrites one more
        self.differentiable = joint is not None or any(rules)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(self, *inputs: Value, **settings: Any) -> Value:
        if len(inputs) > self.most_inputs:
            raise TypeError(f"{self.name} takes {self.most_inputs} inputs, not {len(inputs)}")
        for x in inputs:
            if isinstance(x, Tensor):
                break
        else:
            return self.forward(*inputs, **settings) if settings else self.forward(*inputs)
        if mode.recording is not None:
            return mode.recording.record(self, inputs, settings)

        values: list[Value] = []
        wanted = []
        for x in inputs:
            if isinstance(x, Tensor):
                if x.tracked:
                    wanted.append(len(values))
                values.append(x.value)
            elif type(x) in NUMBERS:
                values.append(x)
            else:
                return self(*map(operand, inputs), **settings)

        try:
            result = self.forward(*values, **settings) if settings else self.forward(*values)
        except ValueError as error:
            shapes = ", ".join(str(np.shape(value)) for value in values)
            asked = "".join(f" with {name}={value}" for name, value in settings.items())
            reason = f"{asked}: {self.hint}" if self.hint else f": {error}"
            raise ValueError(f"{self.name} cannot take inputs of shape {shapes}{reason}") from error
        if mode.anomaly:
            check_finite(self.name, mode.step, values, result, self.moves or type(result) is tuple)

        tracked = self.differentiable if wanted else False
        if type(result) is not ndarray:
            if type(result) is not tuple:
                result = np.asarray(result)
            elif mode.grad:  # even with no gradient: figures find a loop by its unstacked input
                return Node(self, inputs, values, settings, result, wanted).outputs(tracked)
            else:
                return tuple(map(Tensor, result))
        tracked = tracked and result.dtype.kind == "f"
        if (tracked or mode.named is not None) and mode.grad:  # timelines follow all of a step
            return Tensor(result, tracked, Node(self, inputs, values, settings, result, wanted))
        return Tensor(result)


def operand(x: Value) -> Value:
    """A tensor or a Python number as it is, and anything else copied into a tensor."""
    return x if isinstance(x, Tensor) or type(x) in NUMBERS else Tensor(to_array(x))


def history(outputs: Iterable[Tensor], since: int = 0) -> list[Node]:
    """The nodes behind `outputs`, oldest first, back to the serial `since`."""
    found: set[Node] = set()
    stack: list[Value] = list(outputs)
    while stack:
        x = stack.pop()
        node = x.node if isinstance(x, Tensor) else None
        if node is not None and node.serial >= since and node not in found:
            found.add(node)
            stack.extend(node.inputs)
    return sorted(found, key=lambda node: node.serial)


def check_finite(
    what: str, step: int | None, given: Sequence[Value], made: Value, moves: bool = False
) -> None:
    """Raise if `made` holds a NaN, or an infinity that did not come from `given`."""

    def holds(test: np.ufunc, values: Sequence[Value]) -> bool:
        arrays = (x.value if isinstance(x, Tensor) else x for x in values if x is not None)
        return any(test(array).any() for array in arrays)

    results = made if isinstance(made, tuple | list) else [made]
    place = "" if step is None else f" at step {step + 1} (xs[{step}])"
    if holds(np.isnan, results):
        if not holds(np.isnan, given):
            raise FloatingPointError(f"{what} produced NaN{place}")
        if not moves:
            raise FloatingPointError(f"{what} was given NaN{place}")
    if holds(np.isinf, results) and not holds(np.isinf, given):
        raise FloatingPointError(f"{what} produced an infinity{place}")
