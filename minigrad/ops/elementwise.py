"""Ops on each element, with NumPy's broadcasting. In a rule, y is the result and g its gradient."""

import numpy as np
from numpy.typing import DTypeLike

from minigrad.graph import Op, Rule
from minigrad.tensors import Value, shape_of

_FIT = "counted from the right, their axes must be equal or 1; reshape or index one of them"


def _binary(name: str, forward: Rule, *rules: Rule | None) -> Op:
    return Op(name, forward, *rules, hint=_FIT)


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
    return 1 / (1 + np.exp(np.multiply(x, -1.0)))


@np.errstate(under="ignore")
def _softplus(x: Value) -> Value:
    return relu(x) + log1p(exp(-abs(x)))


sigmoid = Op("sigmoid", _sigmoid, lambda g, y, x: g * (y * (1 - y)))
tanh = Op("tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
relu = Op("relu", lambda x: np.maximum(x, 0), lambda g, y, x: where(y <= 0, 0, g))
softplus = Op("softplus", _softplus, lambda g, y, x: g * sigmoid(x))

where: Op = _binary(
    "where",
    np.where,
    None,
    lambda g, y, condition, a, b: where(condition, g, 0),
    lambda g, y, condition, a, b: where(condition, 0, g),
)


def _if_larger(g: Value, a: Value, b: Value) -> Value:
    """The share of g that goes to a: all of it if a is the larger, and half in a tie."""
    return where(a < b, 0, where(a == b, g / 2, g))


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


def clip(x: Value, min: Value = None, max: Value = None) -> Value:
    """x, held between the bounds that are given. A value on a bound keeps its whole gradient."""
    if min is not None:
        x = where(less(x, min) | not_equal(min, min), min, x)
    if max is not None:
        x = where(less(max, x) | not_equal(max, max), max, x)
    return x


# At 0, adding a comparison turns 0 · ∞ into the derivative's limit, 0.
general_power = _binary(
    "power",
    np.power,
    lambda g, y, a, b: g * b * power(a + ((a == 0) & (b == 0)), b - 1),
    lambda g, y, a, b: g * y * log(a + (a == 0)),
)
fixed_power = Op(
    "power",
    lambda x, exponent: np.asarray(x) ** exponent,
    lambda g, y, x, exponent: (
        g * (exponent * power(x, exponent - 1)) if exponent else np.zeros(shape_of(x), g.dtype)
    ),
)


def power(a: Value, b: Value) -> Value:
    """a ** b. A small whole or half exponent is part of the op, so it compiles to products."""
    if type(b) in (int, float) and -8 <= b <= 8 and (2 * b) % 1 == 0:
        return fixed_power(a, exponent=b)
    return general_power(a, b)


cast = Op("astype", lambda x, dtype: np.asarray(x).astype(dtype), lambda g, y, x, dtype: g)


def astype(x: Value, dtype: DTypeLike) -> Value:
    """x in another dtype. The gradient comes back in the dtype of x."""
    return x if getattr(x, "dtype", None) is np.dtype(dtype) else cast(x, dtype=np.dtype(dtype))


identity = Op("identity", lambda x: x, lambda g, y, x: g)

# No gradient passes through these.
detach = Op("detach", lambda x: x)
sign = Op("sign", np.sign)
less = _binary("less", np.less)
less_equal = _binary("less_equal", np.less_equal)
equal = _binary("equal", np.equal)
not_equal = _binary("not_equal", np.not_equal)
both = _binary("and", np.bitwise_and)
either = _binary("or", np.bitwise_or)
invert = Op("not", np.invert)
