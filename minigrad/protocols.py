"""NumPy's functions, called on tensors. Those with a rule record; none cuts a gradient silently."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.modes import mode
from minigrad.tensors import Array, Tensor, Value

_SAME_NAME = """
    add subtract multiply divide negative power matmul exp log log1p sqrt abs sin cos tanh sign
    maximum minimum clip where less less_equal equal not_equal invert sum mean var max min cumsum
    stack split reshape transpose swapaxes expand_dims squeeze broadcast_to flip take_along_axis
    astype
"""

RECORDED: dict[Any, Callable[..., Value]] = {
    **{getattr(np, name): getattr(ops, name) for name in _SAME_NAME.split()},
    np.concatenate: ops.concat,
    np.amax: ops.max,
    np.amin: ops.min,
    np.greater: lambda a, b: ops.less(b, a),
    np.greater_equal: lambda a, b: ops.less_equal(b, a),
    np.bitwise_and: ops.both,
    np.bitwise_or: ops.either,
    np.square: lambda x: x**2,
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x, axis=None: x.size if axis is None else x.shape[axis],
    np.zeros_like: lambda x, dtype=None: np.zeros(x.shape, dtype or x.dtype),
    np.ones_like: lambda x, dtype=None: np.ones(x.shape, dtype or x.dtype),
}
_OPTIONS = {"axis", "axes", "keepdims", "ddof", "shape"}


def call(function: Any, args: tuple[Value, ...], options: dict[str, Any]) -> Value:
    """Record `function` if it has a rule. Otherwise run it on arrays, if no gradient is lost."""
    if function in RECORDED and options.keys() <= _OPTIONS:
        return RECORDED[function](*args, **options)

    def unwrap(x: Value) -> Value:
        if isinstance(x, Tensor):
            return leave_graph(x, f"np.{function.__name__}({', '.join(['...', *options])})")
        return type(x)(map(unwrap, x)) if type(x) in (list, tuple) else x

    return function(*unwrap(args), **{name: unwrap(x) for name, x in options.items()})


def leave_graph(x: Tensor, action: str) -> Array:
    if x.requires_grad and mode.grad:
        raise TypeError(
            f"{action} would cut the gradient of {x.describe()}. Use minigrad's ops (mg.stack "
            "joins a list of tensors, and mg.defop adds an op), or .numpy() to leave the graph"
        )
    return x.numpy()
