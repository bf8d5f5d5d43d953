"""Ops, and the nodes that they leave behind. Both are plain data."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any, overload

import numpy as np

from minigrad.modes import mode
from minigrad.tensors import NUMBERS, Notes, Tensor, Value, to_array, wrap

Rule = Callable[..., Value]

serials = itertools.count()
_NO_SETTINGS: dict[str, Any] = {}  # shared, so that a node is one object less


class Kind(Enum):
    """What an op does with axes. The compiler, the export and the figures go by this."""

    ELEMENTWISE = auto()  # element by element, with broadcasting
    REDUCTION = auto()  # combines the elements along `axis`, and leaves the other axes alone
    VIEW = auto()  # shows one input's elements in another arrangement
    JOIN = auto()  # puts its inputs side by side along `axis`
    CONTRACTION = auto()  # a matrix product
    GATHER = auto()  # picks elements by a key, or adds them back there


class Op:
    """A name, a kind, a NumPy forward, and the derivative.

    The derivative is one `rule(g, y, *inputs, **settings)` for each input, where `y` is the result
    and `g` its gradient; None, or no rule, lets no gradient through. An op with any number of
    inputs has one `joint` rule instead, which returns all their gradients. Where `forward` returns
    a tuple, `g` is a list, with None for an output that nothing used. A joint rule may also return
    a function that gives the gradients once it is told which positions are wanted.

    Called with tensors, an op returns tensors. Called with none, it is just its forward. So a rule
    that is written in ops computes on arrays, and records on tensors.

    `in_ops` is the forward written in other ops, or True if `forward` is. Such an op compiles and
    exports with no more code. `hint` is what to tell someone whose inputs do not fit.
    """

    def __init__(
        self,
        name: str,
        kind: Kind | None,
        forward: Callable[..., Any],
        *rules: Rule | None,
        joint: Rule | None = None,
        in_ops: Rule | bool = False,
        hint: str = "",
        passes_nan: bool = False,
    ) -> None:
        self.name, self.kind, self.forward = name, kind, forward
        self.rules, self.joint = rules, joint
        self.in_ops = forward if in_ops is True else in_ops or None
        self.hint = hint
        self.passes_nan = passes_nan or kind in (Kind.VIEW, Kind.JOIN)  # padding is often NaN
        self.most_inputs = getattr(forward, "nin", sys.maxsize)  # a ufunc overwrites one more
        self.differentiable = joint is not None or any(rules)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @overload
    def __call__(self, a: Tensor, b: Value = ..., c: Value = ..., /) -> Tensor: ...
    @overload
    def __call__(self, a: Value, b: Tensor, c: Value = ..., /) -> Tensor: ...
    @overload
    def __call__(self, *inputs: Value, **settings: Any) -> Value: ...
    def __call__(self, *inputs: Value, **settings: Any) -> Value:
        if len(inputs) > self.most_inputs:
            raise TypeError(f"{self.name} takes {self.most_inputs} inputs, not {len(inputs)}")
        for x in inputs:
            if isinstance(x, Tensor):
                break
            if hasattr(x, "mask"):
                to_array(x)  # which refuses masked entries
        else:
            return self.forward(*inputs, **settings)
        if mode.trace is not None:
            return mode.trace.record(self, inputs, settings)

        values: list[Value] = []
        needs_grad = []
        for x in inputs:
            if isinstance(x, Tensor):
                if x.tracked:
                    needs_grad.append(len(values))
                values.append(x._value)
            elif type(x) in NUMBERS:
                values.append(x)
            else:
                return self(*map(operand, inputs), **settings)

        try:
            result = self.forward(*values, **settings) if settings else self.forward(*values)
        except ValueError as error:
            self.explain(error, values, settings)
            raise
        if mode.anomaly:
            check_finite(self.name, mode.step, values, result, self.passes_nan)

        several = type(result) is tuple
        if not several and type(result) is not np.ndarray:
            result = np.asarray(result)
        if needs_grad and mode.grad and self.differentiable:
            return Node(self, inputs, values, settings, result, needs_grad).outputs()
        # Figures and timelines follow all of a loop, even where no gradient does.
        if (several or mode.named is not None) and (mode.grad or mode.probing):
            needs_grad = needs_grad if mode.grad else []
            return Node(self, inputs, values, settings, result, needs_grad).outputs(False)
        return tuple(map(wrap, result)) if several else wrap(result)

    def explain(self, error: ValueError, values: Sequence[Value], settings: dict[str, Any]) -> None:
        """Raise an error that says more than NumPy's."""
        shapes = ", ".join(str(np.shape(value)) for value in values)
        asked = "".join(f" with {name}={value}" for name, value in settings.items())
        reason = f"{asked}: {self.hint}" if self.hint else f": {error}"
        if self.kind is not None and "error" not in settings:
            raise ValueError(f"{self.name} cannot take inputs of shape {shapes}{reason}") from error


class Node:
    """One use of an op. It points back at its inputs only, so a graph has no cycles.

    `inputs` are tensors and Python numbers, `values` what they held at the time, and `needs_grad`
    the positions of those that required a gradient then. `result` is an array, or a tuple of
    arrays. Later nodes have larger `serial`s.
    """

    __slots__ = (
        "inputs",
        "needs_grad",
        "notes",
        "op",
        "result",
        "serial",
        "settings",
        "step",
        "values",
    )

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Value],
        values: Sequence[Value],
        settings: dict[str, Any],
        result: Value,
        needs_grad: Sequence[int],
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.values = tuple(values)  # the garbage collector soon learns to skip a tuple of arrays
        self.settings = settings or _NO_SETTINGS
        self.result = result
        self.needs_grad = tuple(needs_grad)
        self.serial = next(serials)
        self.step = mode.step
        self.notes: dict[int, Notes] | None = None

    def outputs(self, tracked: bool = True) -> Value:
        """The result as tensors. Only floats have gradients."""
        result = self.result
        if type(result) is not tuple:
            return wrap(result, tracked and result.dtype.kind == "f", self)
        return tuple(
            [wrap(y, tracked and y.dtype.kind == "f", self, i) for i, y in enumerate(result)]
        )


def operand(x: Value) -> Value:
    """A tensor or a Python number as it is, and anything else copied into a tensor."""
    return x if isinstance(x, Tensor) or type(x) in NUMBERS else wrap(to_array(x))


def history(outputs: Iterable[Tensor], since: int = 0) -> list[Node]:
    """The nodes behind `outputs`, oldest first, back to the serial `since`."""
    found: set[Node] = set()
    stack: list[Value] = list(outputs)
    while stack:
        node = getattr(stack.pop(), "node", None)
        if node is not None and node not in found and node.serial >= since:
            found.add(node)
            stack += node.inputs
    return sorted(found, key=operator.attrgetter("serial"))


def check_finite(
    what: str, step: int | None, given: Sequence[Value], made: Value, passes_nan: bool = False
) -> None:
    """Raise if `made` holds a NaN, or an infinity that did not come from `given`."""

    def holds(test: np.ufunc, values: Sequence[Value]) -> bool:
        arrays = (x._value if isinstance(x, Tensor) else x for x in values if x is not None)
        return any(test(array).any() for array in arrays)

    results = made if isinstance(made, tuple | list) else [made]
    place = "" if step is None else f" at step {step + 1} (xs[{step}])"
    if holds(np.isnan, results):
        if not holds(np.isnan, given):
            raise FloatingPointError(f"{what} produced NaN{place}")
        if not passes_nan:
            raise FloatingPointError(f"{what} was given NaN{place}")
    if holds(np.isinf, results) and not holds(np.isinf, given):
        raise FloatingPointError(f"{what} produced an infinity{place}")
