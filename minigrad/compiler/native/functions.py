"""The native form of each element-wise op, on vectors.

exp, log and their relatives are written out, because the system's take one number at a time. They
are accurate relative to their result, however small, and NaN passes through all of them.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from minigrad import ops
from minigrad.compiler.native.ir import Val
from minigrad.graph import Op


class Format(NamedTuple):
    integer: str  # of the same size
    mantissa: int
    bias: int
    exp_terms: int  # enough for the last bit
    log_terms: int


FORMATS = {"float": Format("i32", 23, 127, 7, 5), "double": Format("i64", 52, 1023, 13, 11)}
LN2 = math.log(2)
LN2_HIGH = 355 / 512  # so short that multiplying it by an exponent is exact
LN2_LOW = -2.1219444005469058e-4


def _fma(a: Val, b: Val | float, c: Val | float) -> Val:
    return a.intrinsic("fmuladd", b, c)


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """Σ coefficients[i] · xⁱ"""
    *rest, last = coefficients
    return functools.reduce(lambda total, c: _fma(total, x, c), reversed(rest), x.like(last))


def _rounded(x: Val, factor: float) -> tuple[Val, Val]:
    """n = round(x · factor), and 2ⁿ. Adding a huge number leaves n in the lowest bits."""
    form = FORMATS[x.kind]
    huge = 1.5 * 2.0**form.mantissa + form.bias
    shifted = _fma(x, factor, huge)
    power = shifted.convert("bitcast", form.integer) << form.mantissa
    return shifted - huge, power.convert("bitcast", x.kind)


def _reduced(x: Val) -> tuple[Val, Val, Val]:
    """n, 2ⁿ and a small p, such that exp(x) = 2ⁿ (1 + p)."""
    n, power = _rounded(x, 1 / LN2)
    r = _fma(n, -LN2_LOW, _fma(n, -LN2_HIGH, x))
    series = [1 / math.factorial(i) for i in range(2, FORMATS[x.kind].exp_terms + 1)]
    return n, power, _fma(r * r, _polynomial(r, series), r)


def exp(x: Val) -> Val:
    form = FORMATS[x.kind]
    limit = (form.bias + form.mantissa + 2) * LN2
    n, _, p = _reduced(x.at_least(-limit).at_most(limit))
    half, first = _rounded(n, 0.5)  # 2ⁿ itself may not be a float, so it is applied in two parts
    return (1 + p) * first * _rounded(n - half, 1)[1]


def sigmoid(x: Val) -> Val:
    bias = FORMATS[x.kind].bias
    _, power, p = _reduced((-x).at_least(-50).at_most((bias + 1) * LN2))  # at the limit, 2ⁿ is ∞
    return 1 / _fma(power, 1 + p, 1)


def tanh(x: Val) -> Val:
    _, power, p = _reduced((x + x).at_least(-50).at_most(50))
    growth = _fma(power, p, power - 1)  # exp(2x) − 1, with nothing cancelled near 0
    return growth / (growth + 2)


def log(x: Val) -> Val:
    """x = 2ⁿ m with m near 1, and log m = 2 atanh((m − 1) / (m + 1))."""
    form = FORMATS[x.kind]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = subnormal.choose(x * 2.0**form.mantissa, x).convert("bitcast", form.integer)
    exponent = (bits - x.like(math.sqrt(0.5)).convert("bitcast", form.integer)) >> form.mantissa
    m = (bits - (exponent << form.mantissa)).convert("bitcast", x.kind)
    n = exponent.convert("trunc", "i32").convert("sitofp", x.kind)
    n = subnormal.choose(n - form.mantissa, n)
    s = (m - 1) / (m + 1)
    y = _fma(n, LN2, s * _polynomial(s * s, [2 / (2 * i + 1) for i in range(form.log_terms)]))
    edge = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(y, edge)


def log1p(x: Val) -> Val:
    """The ratio makes up for the rounding of 1 + x."""
    u = 1 + x
    return (u.equals(1) | u.equals(math.inf)).choose(x, log(u) * (x / (u - 1)))


def fixed_power(x: Val, exponent: float) -> Val:
    whole, half = divmod(abs(exponent), 1)
    factors = [x] * int(whole) + ([x.intrinsic("sqrt")] if half else [])
    product = functools.reduce(operator.mul, factors) if factors else x.like(1)
    if half and exponent != 0.5:  # as C's pow has it
        product = x.equals(-math.inf).choose(math.inf, product)
    return product if exponent >= 0 else 1 / product


def maximum(a: Val, b: Val) -> Val:
    return a.differs(a).choose(a, b.at_least(a))


def minimum(a: Val, b: Val) -> Val:
    return a.differs(a).choose(a, b.at_most(a))


def _number(truth: Val, like: Val) -> Val:
    """Booleans are the floats 0 and 1."""
    return truth.choose(like.like(1), 0)


NATIVE: dict[Op, Callable[..., Val]] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.divide: operator.truediv,
    ops.negative: operator.neg,
    ops.exp: exp,
    ops.log: log,
    ops.log1p: log1p,
    ops.sigmoid: sigmoid,
    ops.tanh: tanh,
    ops.fixed_power: fixed_power,
    ops.power_op: lambda a, b: a.intrinsic("pow", b),
    ops.sqrt: lambda x: x.intrinsic("sqrt"),
    ops.sin: lambda x: x.intrinsic("sin"),
    ops.cos: lambda x: x.intrinsic("cos"),
    ops.abs: lambda x: x.intrinsic("fabs"),
    ops.sign: lambda x: (x > 0).choose(1, (x < 0).choose(-1, x)),
    ops.relu: lambda x: x.at_least(0),
    ops.maximum: maximum,
    ops.minimum: minimum,
    ops.clip_op: lambda x, low, high: minimum(maximum(x, low), high),
    ops.where: lambda condition, a, b: condition.differs(0).choose(a, b),
    ops.less: lambda a, b: _number(a < b, a),
    ops.less_equal: lambda a, b: _number(a <= b, a),
    ops.equal: lambda a, b: _number(a.equals(b), a),
    ops.not_equal: lambda a, b: _number(a.differs(b), a),
    ops.bitwise_and: operator.mul,
    ops.bitwise_or: lambda a, b: a.at_least(b),
    ops.invert: lambda x: 1 - x,
    ops.astype_op: lambda x, dtype: _number(x.differs(0), x),  # only a cast to bool does anything
}
