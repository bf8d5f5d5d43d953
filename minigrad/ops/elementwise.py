"""Ops on each element, with NumPy's broadcasting. In a rule, y is the result and g its gradient."""

import numpy as np
from numpy.typing import DTypeLike

from minigrad.graph import Op, Rule
from minigrad.tensors import Value, shape_of

_FIT = "counted from the right, their axes must be equal or 1; reshape or index one of them"
_LARGE = 2048  # from this many elements on, passes over memory cost more than calls


def _binary(name: str, forward: Rule, *rules: Rule | None, moves: bool = False) -> Op:
    return Op(name, forward, *rules, hint=_FIT, moves=moves)


add = _binary("add", np.add, lambda g, y, a, b: g, lambda g, y, a, b: g)
subtract = _binary("subtract", np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: -g)
multiply = _binary("multiply", np.multiply, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
divide = _binary("divide", np.divide, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b)
negative = Op("negative", np.negative, lambda g, y, x: -g)

exp = Op("exp", np.exp, lambda g, y, x: g * y)
log = Op("log", np.log, lambda g, y, x: g / x)
log1p = Op("log1p", np.log1p, lambda g, y, x: g / (1 + x))
sqrt = Op("sqrt", np.sqrt, lambda g, y, x: g / (2 * y))
sin = Op("sin", np.sin, lambda g, y, x: g * cos(x))
cos: Op = Op("cos", np.cos, lambda g, y, x: -g * sin(x))
abs = Op("abs", np.abs, lambda g, y, x: g * sign(x))


@np.errstate(over="ignore", under="ignore")  # exp(−x) = ∞ gives the right answer, 0
def _sigmoid(x: Value) -> Value:
    return np.reciprocal(np.exp(-as_float(x)) + 1.0)


@np.errstate(under="ignore")
def _softplus(x: Value) -> Value:
    return relu(x) + log1p(exp(-abs(as_float(x))))


def _relu(x: Value) -> Value:
    # NumPy has vector code for `clip` with a number, and not for `maximum`.
    return x.clip(0, np.inf) if _large_floats(x) else np.maximum(x, 0)


sigmoid = Op("sigmoid", _sigmoid, lambda g, y, x: g * (y * (1 - y)))
tanh = Op("tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
relu = Op("relu", _relu, lambda g, y, x: where(y <= 0, 0, g))
softplus = Op("softplus", _softplus, lambda g, y, x: g * sigmoid(x))


def _large_floats(x: Value) -> bool:
    return type(x) is np.ndarray and x.size >= _LARGE and x.dtype.char in "fd"


def _where(condition: Value, a: Value, b: Value) -> Value:
    """`np.where`. Rules mostly choose between g and 0, which is 20 times faster with no branch."""
    for x, other, keep in (a, b, np.not_equal), (b, a, np.equal):
        if type(other) is int and other == 0 and _large_floats(x):
            bits = x.view(f"i{x.itemsize}")  # as integers, so that even ∞ times 0 is 0
            return (bits * keep(condition, False)).view(x.dtype)
    return np.where(condition, a, b)


where: Op = _binary(
    "where",
    _where,
    None,
    lambda g, y, condition, a, b: where(condition, g, 0),
    lambda g, y, condition, a, b: where(condition, 0, g),
    moves=True,
)


def _if_larger(g: Value, a: Value, b: Value) -> Value:
    """The share of g that goes to a: all of it if a is the larger, and half in a tie."""
    return where(a < b, 0, g) / (1 + astype(a == b, g.dtype))


maximum = _binary(
    "maximum",
    np.maximum,
    lambda g, y, a, b: _if_larger(g, a, b),
    lambda g, y, a, b: _if_larger(g, b, a),
)
minimum = _binary(
    "minimum",
    np.minimum,
    lambda g, y, a, b: _if_larger(g, b, a),
    lambda g, y, a, b: _if_larger(g, a, b),
)


clipping = _binary(
    "clip",
    np.clip,
    lambda g, y, x, low, high: where((x < low) | (high < x) | (high < low), 0, g),
    lambda g, y, x, low, high: where((x < low) & (low <= high), g, 0),
    lambda g, y, x, low, high: where((high < x) | (high < low), g, 0),
)


def clip(x: Value, min: Value = None, max: Value = None) -> Value:
    """x, held between the bounds that are given. A value on a bound keeps its whole gradient."""
    if min is None and max is None:
        return identity(x)
    if min is None or max is None:  # the one bound is chosen wherever it is NaN
        bound, beyond = (min, less(x, min)) if max is None else (max, less(max, x))
        return where(beyond | not_equal(bound, bound), bound, x)
    return clipping(x, min, max)


def _fixed_power(x: Value, exponent: float) -> Value:
    x = np.asarray(x)
    if exponent > 2 and exponent % 1 == 0 and x.dtype.char in "fd":
        return _fixed_power(x, exponent - 1) * x  # NumPy's own is 400 times slower where x < 0
    return x**exponent


# At 0, adding a comparison turns 0 · ∞ into the derivative's limit, 0.
general_power = Op(
    "power",
    np.power,
    lambda g, y, a, b: g * b * power(a + ((a == 0) & (b == 0)), b - 1.0),
    lambda g, y, a, b: g * y * log(astype(a + (a == 0), g.dtype)),
)


def _fixed_power_rule(g: Value, y: Value, x: Value, exponent: float) -> Value:
    if exponent == 0:
        return np.zeros(shape_of(x), g.dtype)
    return g * (exponent * (x if exponent == 2 else power(x, exponent - 1)))


fixed_power = Op("power", _fixed_power, _fixed_power_rule)


def power(a: Value, b: Value) -> Value:
    """a ** b. A small whole or half exponent is part of the op, so it compiles to products."""
    if type(b) in (int, float) and -8 <= b <= 8 and (2 * b) % 1 == 0:
        return fixed_power(a if type(b) is int else as_float(a), exponent=b)
    return general_power(a, b)


cast = Op(
    "astype", lambda x, dtype: np.asarray(x).astype(dtype), lambda g, y, x, dtype: g, moves=True
)


def astype(x: Value, dtype: DTypeLike) -> Value:
    """x in another dtype. The gradient comes back in the dtype of x."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "biuf":
        raise TypeError(f"a tensor holds real numbers or booleans, not {dtype}; use .numpy() first")
    return x if getattr(x, "dtype", None) is dtype else cast(x, dtype=dtype)


def as_float(x: Value) -> Value:
    """x if it is floats, or else x as float64, in which −x and x − y cannot wrap around."""
    return x if hasattr(x, "dtype") and x.dtype.kind == "f" else cast(x, dtype=np.dtype(float))


identity = Op("identity", lambda x: x, lambda g, y, x: g, moves=True)

# No gradient passes through these.
detach = Op("detach", lambda x: x, moves=True)
sign: Op = Op("sign", np.sign)
less: Op = _binary("less", np.less)
less_equal: Op = _binary("less_equal", np.less_equal)
equal = _binary("equal", np.equal)
not_equal = _binary("not_equal", np.not_equal)
both: Op = _binary("and", np.bitwise_and)
either: Op = _binary("or", np.bitwise_or)
invert = Op("not", np.invert)
