"""Ops on each element, with NumPy's broadcasting. In a rule, y is the result and g its gradient."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.graph import Kind, Op, Rule
from minigrad.modes import Backend
from minigrad.tensors import Tensor, Value, shape_of

_FIT = "counted from the right, their axes must be equal or 1; reshape or index one of them"
_LARGE = 2048  # from this many elements on, passes over memory cost more than calls


def elementwise(name: str, forward: Rule, *rules: Rule | None, **facts: Any) -> Op:
    hint = _FIT if getattr(forward, "nin", len(rules)) > 1 else ""
    return Op(name, Kind.ELEMENTWISE, forward, *rules, hint=hint, **facts)


def in_one_pass(
    name: str, forward: Rule, *rules: Rule, kind: Kind = Kind.ELEMENTWISE, in_ops: Value = None
) -> Op:
    """An op that is written in others. On large arrays it is compiled, and so are its rules."""
    functions = (partial(_run, each) for each in (forward, *rules))
    return Op(name, kind, *functions, in_ops=in_ops or forward, hint=_FIT * (len(rules) > 1))


def _run(function: Rule, *arrays: Value, **settings: Value) -> Value:
    return Backend.run(function, *arrays, **settings)


add = elementwise("add", np.add, lambda g, y, a, b: g, lambda g, y, a, b: g)
subtract = elementwise("subtract", np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: -g)
multiply = elementwise("multiply", np.multiply, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
divide = elementwise("divide", np.divide, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b)
remainder = elementwise(
    "remainder", np.remainder, lambda g, y, a, b: g, lambda g, y, a, b: -g * floor_divide(a, b)
)
negative = elementwise("negative", np.negative, lambda g, y, x: -g)

exp = elementwise("exp", np.exp, lambda g, y, x: g * y)
expm1 = elementwise("expm1", np.expm1, lambda g, y, x: g * exp(x))
log = elementwise("log", np.log, lambda g, y, x: g / x)
log1p = elementwise("log1p", np.log1p, lambda g, y, x: g / (1 + x))
sqrt = elementwise("sqrt", np.sqrt, lambda g, y, x: g / (2 * y))
sin = elementwise("sin", np.sin, lambda g, y, x: g * cos(x))
cos: Op = elementwise("cos", np.cos, lambda g, y, x: -g * sin(x))
abs = elementwise("abs", np.abs, lambda g, y, x: g * sign(x))


@np.errstate(over="ignore", under="ignore")  # exp(−x) = ∞ gives the right answer, 0
def _sigmoid(x: Value) -> Value:
    return np.reciprocal(np.exp(-as_float(x)) + 1.0)


def _relu(x: Value) -> Value:
    # NumPy has vector code for `clip` with a number, and not for `maximum`.
    return x.clip(0, np.inf) if _large_floats(x) else np.maximum(x, 0)


sigmoid = elementwise("sigmoid", _sigmoid, lambda g, y, x: g * (y * (1 - y)))
tanh = elementwise("tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
relu = elementwise("relu", _relu, lambda g, y, x: where(y <= 0, 0, g))


def _large_floats(x: Value) -> bool:
    return type(x) is np.ndarray and x.size >= _LARGE and x.dtype.char in "fd"


def _where(condition: Value, a: Value, b: Value) -> Value:
    """`np.where`. Rules mostly choose between g and 0, which is 20 times faster with no branch."""
    for x, other, keep in (a, b, np.not_equal), (b, a, np.equal):
        if type(other) is int and other == 0 and _large_floats(x):
            bits = x.view(f"i{x.itemsize}")  # as integers, so that even ∞ times 0 is 0
            return (bits * keep(condition, False)).view(x.dtype)
    return np.where(condition, a, b)


where: Op = elementwise(
    "where",
    _where,
    None,
    lambda g, y, condition, a, b: where(condition, g, 0),
    lambda g, y, condition, a, b: where(condition, 0, g),
    passes_nan=True,
)


def _if_larger(g: Value, a: Value, b: Value) -> Value:
    """The share of g that goes to a: all of it if a is the larger, and half in a tie."""
    return where(a < b, 0, g) / (1 + astype(a == b, g.dtype))


maximum = elementwise(
    "maximum",
    np.maximum,
    lambda g, y, a, b: _if_larger(g, a, b),
    lambda g, y, a, b: _if_larger(g, b, a),
)
minimum = elementwise(
    "minimum",
    np.minimum,
    lambda g, y, a, b: _if_larger(g, b, a),
    lambda g, y, a, b: _if_larger(g, a, b),
)


clip_op = elementwise(
    "clip",
    np.clip,
    lambda g, y, x, low, high: where((x < low) | (high < x) | (high < low), 0, g),
    lambda g, y, x, low, high: where((x < low) & (low <= high), g, 0),
    lambda g, y, x, low, high: where((high < x) | (high < low), g, 0),
)


def clip(x: Value, min: Value = None, max: Value = None) -> Tensor:
    """x, held between the bounds that are given. A value on a bound keeps its whole gradient."""
    if min is None and max is None:
        return identity(x)
    if min is None or max is None:  # the one bound is chosen wherever it is NaN
        bound, beyond = (min, less(x, min)) if max is None else (max, less(max, x))
        return where(beyond | not_equal(bound, bound), bound, x)
    return clip_op(x, min, max)


def _fixed_power(x: Value, exponent: float) -> Value:
    x = np.asarray(x)
    if exponent > 2 and exponent % 1 == 0 and x.dtype.char in "fd":
        return _fixed_power(x, exponent - 1) * x  # NumPy's own is 400 times slower where x < 0
    return x**exponent


# At 0, adding a comparison turns 0 · ∞ into the derivative's limit, 0.
power_op = elementwise(
    "power",
    np.power,
    lambda g, y, a, b: g * b * power(a + ((a == 0) & (b == 0)), b - 1.0),
    lambda g, y, a, b: g * y * log(astype(a + (a == 0), g.dtype)),
)


def _fixed_power_rule(g: Value, y: Value, x: Value, exponent: float) -> Value:
    if exponent == 0:
        return np.zeros(shape_of(x), g.dtype)
    return g * (exponent * (x if exponent == 2 else power(x, exponent - 1)))


fixed_power = elementwise("power", _fixed_power, _fixed_power_rule)


def power(a: Value, b: Value) -> Tensor:
    """a ** b. A small whole or half exponent is part of the op, so it compiles to products."""
    if type(b) in (int, float) and -8 <= b <= 8 and (2 * b) % 1 == 0:
        return fixed_power(a if type(b) is int else as_float(a), exponent=b)
    return power_op(a, b)


astype_op = elementwise(
    "astype",
    lambda x, dtype: np.asarray(x).astype(dtype),
    lambda g, y, x, dtype: g,
    passes_nan=True,
)


def astype(x: Value, dtype: DTypeLike) -> Tensor:
    """x in another dtype. The gradient comes back in the dtype of x."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "biuf":
        raise TypeError(f"a tensor holds real numbers or booleans, not {dtype}; use .numpy() first")
    dtype = dtype if dtype.isnative else np.dtype(dtype.type)
    return x if hasattr(x, "dtype") and x.dtype == dtype else astype_op(x, dtype=dtype)


def as_float(x: Value) -> Value:
    """x if it is floats, or else x as float64, in which −x and x − y cannot wrap around."""
    return x if hasattr(x, "dtype") and x.dtype.kind == "f" else astype_op(x, dtype=np.dtype(float))


def widened(x: Value) -> Value:
    """x as floats of 32 bits or more. In float16, 256² overflows, and so does a count of 65,536."""
    x = as_float(x)
    return astype(x, np.float32) if x.dtype.itemsize < 4 else x


identity = elementwise("identity", lambda x: x, lambda g, y, x: g, in_ops=True, passes_nan=True)


def _require(x: Value, wrong: Value, error: type[Exception], message: str) -> Value:
    if np.any(wrong):
        raise error(message.format(np.asarray(x)[wrong].flat[0]))
    return x


require_op = elementwise("require", _require, lambda g, y, x, wrong, **_: g, passes_nan=True)


def require(x: Value, wrong: Value, message: str, error: type[Exception] = ValueError) -> Value:
    """x, or an error if it is `wrong` anywhere. The first such element fills the message's {}.

    Unlike an `if`, this is an op, so compiled code makes the check too.
    """
    return require_op(x, wrong, error=error, message=message)


# No gradient passes through these.
detach = elementwise("detach", lambda x: x, in_ops=True, passes_nan=True)
sign: Op = elementwise("sign", np.sign)
floor: Op = elementwise("floor", np.floor)
rint = elementwise("rint", np.rint)
floor_divide: Op = elementwise("floor_divide", np.floor_divide)
less: Op = elementwise("less", np.less)
less_equal: Op = elementwise("less_equal", np.less_equal)
equal = elementwise("equal", np.equal)
not_equal: Op = elementwise("not_equal", np.not_equal)
bitwise_and: Op = elementwise("bitwise_and", np.bitwise_and)
bitwise_or: Op = elementwise("bitwise_or", np.bitwise_or)
bitwise_xor = elementwise("bitwise_xor", np.bitwise_xor)
right_shift = elementwise("right_shift", np.right_shift)
invert = elementwise("invert", np.invert)
