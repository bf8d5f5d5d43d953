"""What must hold of any op, as one call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from minigrad.checking import gradcheck
from minigrad.graph import Op
from minigrad.loops.nesting import flatten
from minigrad.tensors import Shape, Tensor, Value, as_tensor, tensor
from minigrad.testing.strategies import arrays, broadcastable_arrays

Function = Callable[..., Any]


def check_op(
    f: Function,
    *inputs: Shape | SearchStrategy[Any],
    reference: Function | None = None,
    order: int = 2,
) -> None:
    """Run `check_call` on generated inputs: give a shape or a strategy for each.

    With none given, `f` gets arrays that broadcast together, as an element-wise op takes.
    """
    each = [arrays(x) if isinstance(x, tuple) else x for x in inputs]
    examples = st.tuples(*each) if each else broadcastable_arrays(_count_inputs(f))

    @unhurried
    @given(examples)
    def holds(inputs: Sequence[Value]) -> None:
        check_call(f, inputs, reference, order)

    holds()


def check_call(
    f: Function, inputs: Sequence[Value], reference: Function | None = None, order: int = 2
) -> None:
    """Assert that `f(*inputs)` is right, for one example.

    Its values, shapes and dtypes are those of the NumPy function `reference`, and its derivatives
    pass `gradcheck`. It changes no input, and each `.grad` is an array of its own.
    """
    leaves = [tensor(x, x.dtype.kind == "f") if isinstance(x, np.ndarray) else x for x in inputs]
    pairs = [(x, leaf) for x, leaf in zip(inputs, leaves) if isinstance(x, np.ndarray)]
    outputs = _parts(f(*leaves))
    if reference is not None:
        for y, expected in zip(outputs, _parts(reference(*inputs)), strict=True):
            message = "the result differs from the reference"
            np.testing.assert_allclose(
                y.numpy(), expected.numpy(), *tolerances(y), err_msg=message, strict=True
            )

    made = [y.numpy().copy() for y in outputs]
    seeds = [np.ones(y.shape, y.dtype) for y in outputs]
    for y, seed in zip(outputs, seeds):
        if y.requires_grad:
            y.backward(seed)
    for before, now in [*pairs, *zip(made, outputs)]:
        np.testing.assert_array_equal(now.numpy(), before, "a value was changed in place")
    held = [*seeds, *(y.numpy() for y in outputs), *(leaf.numpy() for _, leaf in pairs)]
    for gradient in (leaf.grad for _, leaf in pairs if leaf.grad is not None):
        if any(np.shares_memory(gradient, other) for other in held):
            raise AssertionError("a gradient shares its memory with another array")
        held.append(gradient)

    if any(y.dtype.kind == "f" for y in outputs):
        gradcheck(f, _with_gradients(f, leaves), order)


def unhurried(test: Callable[[], None], **changes: Any) -> Callable[[], None]:
    """The current profile, without its clocks: an example may have to compile."""
    return settings(deadline=None, suppress_health_check=list(HealthCheck), **changes)(test)


def _count_inputs(f: Function) -> int:
    if isinstance(f, Op):
        return len(f.rules)
    parameters = inspect.signature(f).parameters.values()
    return sum(p.default is p.empty and p.kind != p.VAR_KEYWORD for p in parameters)


def _with_gradients(f: Function, inputs: Sequence[Value]) -> list[Value]:
    """An input whose rule is None is held fixed."""
    rules = f.rules if isinstance(f, Op) else ()
    fixed = {i for i, rule in enumerate(rules) if rule is None}
    return [as_tensor(x).detach() if i in fixed else x for i, x in enumerate(inputs)]


def _parts(result: Any) -> list[Tensor]:
    return flatten(tuple(result) if isinstance(result, list) else result)[0]


def tolerances(y: Tensor) -> tuple[float, float]:
    """The relative and the absolute error that rounding explains."""
    return (1e-10, 1e-12) if y.dtype.itemsize == 8 else (1e-5, 1e-7)
