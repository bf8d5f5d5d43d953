"""Ops that users define."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.graph import Op, Rule
from minigrad.tensors import Tensor, Value, broadcasts_to, read_only, to_array


class CustomOp(Op):
    """An op whose forward and rules may do anything. `original` is the forward as it was given."""

    original: Callable[..., Any]

    def __call__(self, *inputs: Value, **settings: Any) -> Value:
        for name, setting in settings.items():
            if isinstance(setting, np.ndarray | list):  # it must not change before backward
                settings[name] = setting.copy()
        return super().__call__(*inputs, **settings)


def defop(name: str, forward: Callable[..., Any], *rules: Rule | None) -> Op:
    """Make an op from a NumPy function and one `rule(g, y, *inputs)` for each input.

    A rule returns its input's gradient, given the result y and its gradient g. Write it with
    operators and minigrad's ops, and higher derivatives work too. None marks an input with no
    gradient. Keyword arguments of a call go to the forward and to each rule.

    >>> sinh = mg.defop("sinh", np.sinh, lambda g, y, x: g * mg.sqrt(1 + y * y))
    >>> x = mg.tensor(0.0, requires_grad=True)
    >>> mg.grad(sinh(x), x)
    tensor(1.)
    """

    def guarded_forward(*inputs: Value, **settings: Any) -> Value:
        if len(inputs) != len(rules):
            raise TypeError(
                f"{name} has {len(rules)} rules but was given {len(inputs)} inputs; "
                "give defop one rule, or None, for each input"
            )
        return to_array(forward(*map(_protected, inputs), **settings))

    def guarded(i: int, rule: Rule) -> Rule:
        def guarded_rule(g: Value, y: Value, *inputs: Value, **settings: Any) -> Value:
            gradient = rule(*map(_protected, (g, y, *inputs)), **settings)
            if gradient is None:
                raise TypeError(f"rule {i} of {name} returned None instead of a gradient")
            if not isinstance(gradient, Tensor):
                gradient = to_array(gradient)
            elif not isinstance(y, Tensor):  # it closed over a tensor, in a pass on arrays
                gradient = gradient.numpy()
            shape, own = gradient.shape, inputs[i].shape
            if not broadcasts_to(own, shape):
                raise ValueError(
                    f"rule {i} of {name} returned shape {shape} for an input of shape {own}; "
                    "return the input's shape, or the shape that it was broadcast to"
                )
            return gradient

        return guarded_rule

    checked = [None if rule is None else guarded(i, rule) for i, rule in enumerate(rules)]
    op = CustomOp(name, None, guarded_forward, *checked)
    op.original = forward
    return op


def _protected(x: Value) -> Value:
    return read_only(x) if isinstance(x, np.ndarray) else x
