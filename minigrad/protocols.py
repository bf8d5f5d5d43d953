"""NumPy's functions, called on tensors. Those with a rule record; none cuts a gradient silently."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Op
from minigrad.modes import mode, traced
from minigrad.tensors import Array, Tensor, Value

_SAME_NAME = """
    add subtract multiply divide floor_divide remainder negative power matmul dot outer
    exp expm1 log log1p logaddexp sqrt abs sin cos tanh sign floor rint maximum minimum clip where
    less less_equal equal not_equal invert bitwise_and bitwise_or bitwise_xor right_shift
    sum mean var std max min argmax argmin cumsum cumprod take_along_axis
    stack split reshape transpose swapaxes moveaxis expand_dims squeeze broadcast_to
    flip pad roll repeat tril triu
"""


def _round(x: Value, decimals: int = 0) -> Value:
    scale = 10.0**decimals
    return ops.astype(ops.rint(x * scale) / scale if decimals else ops.rint(x), x.dtype)


def _heaviside(x: Value, at_zero: Value) -> Value:
    return ops.where(ops.equal(x, 0), at_zero, ops.relu(ops.sign(ops.as_float(x))))


RECORDED: dict[Any, Callable[..., Value]] = {
    **{getattr(np, name): getattr(ops, name) for name in _SAME_NAME.split()},
    np.concatenate: ops.concat,
    np.amax: ops.max,
    np.amin: ops.min,
    np.astype: ops.astype,
    np.greater: lambda a, b: ops.less(b, a),
    np.greater_equal: lambda a, b: ops.less_equal(b, a),
    np.einsum: lambda *arguments, optimize=False: ops.einsum(*arguments),
    np.linalg.norm: ops.norm,
    np.round: _round,
    np.around: _round,
    np.heaviside: _heaviside,
    np.ceil: lambda x: -ops.floor(-x),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == np.inf,
    np.isfinite: lambda x: abs(x) < np.inf,
    np.logical_and: lambda a, b: ops.not_equal(a, 0) & ops.not_equal(b, 0),
    np.logical_or: lambda a, b: ops.not_equal(a, 0) | ops.not_equal(b, 0),
    np.logical_not: lambda x: x == 0,
    np.square: lambda x: x**2,
    np.ravel: lambda x: x.ravel(),
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x, axis=None: x.size if axis is None else x.shape[axis],
    np.zeros_like: lambda x, dtype=None: np.zeros(x.shape, dtype or x.dtype),
    np.ones_like: lambda x, dtype=None: np.ones(x.shape, dtype or x.dtype),
}

# After the array and the axis, NumPy's order of arguments is not ours.
_AFTER_AXIS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys([np.sum, np.mean], ("dtype", "out", "keepdims")),
    **dict.fromkeys([np.var, np.std], ("dtype", "out", "ddof", "keepdims")),
    **dict.fromkeys([np.max, np.min, np.amax, np.amin], ("out", "keepdims")),
}
_OUR_SPELLING = {"a_min": "min", "a_max": "max", "indices_or_sections": "sections"}


def call(function: Any, args: tuple[Value, ...], options: dict[str, Any]) -> Value:
    """Record `function` if it has a rule. Otherwise run it on arrays, if no gradient is lost."""
    names = _AFTER_AXIS.get(function, ())
    if 2 < len(args) <= 2 + len(names):
        args, options = args[:2], options | dict(zip(names, args[2:]))
    options = {k: v for k, v in options.items() if v is not None or k not in ("dtype", "out")}
    out = out[0] if type(out := options.get("out")) is tuple else out
    if isinstance(out, Tensor) and traced("is_array", out) is True:  # as it may be under jit
        trace: Any = mode.trace
        return trace.overwrite(out, call(function, args, options | {"out": None}))
    ours = {_OUR_SPELLING.get(name, name): value for name, value in options.items()}
    if function in RECORDED and _takes(RECORDED[function], len(args), *ours):
        return RECORDED[function](*args, **ours)

    def unwrap(x: Value) -> Value:
        if isinstance(x, Tensor):
            return leave_graph(x, f"{_spelling(function)}({', '.join(['...', *options])})")
        return type(x)(map(unwrap, x)) if type(x) in (list, tuple) else x

    return function(*unwrap(args), **{name: unwrap(x) for name, x in options.items()})


def _spelling(function: Any) -> str:
    """Such as "np.linalg.norm"."""
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module.replace('numpy', 'np')}.{function.__name__}"


@functools.cache
def _takes(function: Callable[..., Value], count: int, *names: str) -> bool:
    if isinstance(function, Op):
        return not names and (function is not ops.where or count == 3)
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def leave_graph(x: Tensor, action: str) -> Array:
    traced("read", x, action)
    if x.requires_grad and mode.grad:
        raise TypeError(
            f"{action} would cut the gradient of {x.describe()}. Use minigrad's ops (mg.stack "
            "joins a list of tensors, and mg.defop adds an op), or .numpy() to leave the graph"
        )
    return x.numpy()
