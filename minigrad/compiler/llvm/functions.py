"""The native form of each element-wise op, on vectors.

exp, log, sin and their relatives are written out, because the system's take one number at a time.
They are accurate relative to their result, however small, and NaN passes through all of them.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minigrad import ops
from minigrad.compiler.llvm.ir import BITS, Val, Variable
from minigrad.graph import Op


class Format(NamedTuple):
    integer: str  # of the same size
    mantissa: int
    bias: int
    exp_terms: int  # enough for the last bit
    log_terms: int
    sin_terms: int


FORMATS = {"float": Format("i32", 23, 127, 7, 5, 7), "double": Format("i64", 52, 1023, 13, 11, 11)}
LN2 = math.log(2)
LN2_HIGH = 355 / 512  # so short that multiplying it by an exponent is exact
LN2_LOW = -2.1219444005469058e-4
PI_PARTS = 3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21  # likewise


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


def _usually(y: Val, is_usual: Val, by_the_system: Callable[[], Val]) -> Val:
    """y, but for rare arguments, which the system's function takes one at a time."""
    result = Variable(y)
    with y.code.when(is_usual.equals(False).any()):
        result.set(is_usual.choose(y, by_the_system()))
    return result.get()


def _wave(x: Val, name: str, phase: float) -> Val:
    """sin(x + phase · π) = ± sin(r), for an r within π/2 of 0."""
    r = x.cast("double")
    shifted = _fma(r, 1 / math.pi, phase) + 1.5 * 2.0**52
    turns = shifted - 1.5 * 2.0**52 - phase
    for part in PI_PARTS:
        r = _fma(turns, -part, r)
    sign = shifted.convert("bitcast", "i64") << 63
    r = (r.convert("bitcast", "i64") ^ sign).convert("bitcast", "double").cast(x.kind)
    terms = FORMATS[x.kind].sin_terms
    y = r * _polynomial(r * r, [(-1) ** i / math.factorial(2 * i + 1) for i in range(terms)])
    y = y.at_least(-1).at_most(1)
    return _usually(y, x.intrinsic("fabs") < 1e5, lambda: x.intrinsic(name))


def power(a: Val, b: Val) -> Val:
    if a.kind == "double":
        return a.intrinsic("pow", b)
    y = exp(b.cast("double") * log(a.cast("double"))).cast(a.kind)
    return _usually(y, (a > 0) & y.equals(y), lambda: a.intrinsic("pow", b))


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


def expm1(x: Val) -> Val:
    _, power, p = _reduced(x.at_least(-50).at_most(50))
    return (x > 50).choose(exp(x), _fma(power, p, power - 1))


def _divided(a: Val, b: Val) -> tuple[Val, Val]:
    """a // b and a % b, as in NumPy: the remainder has b's sign, and an integer // 0 is 0."""
    if a.is_float:
        rest = a % b
        whole = b.equals(0).choose(a / b, ((a - rest) / b).intrinsic("rint"))
    else:
        minus_one = b.equals(-1) if b.is_signed else b.differs(b)  # the processor traps on these
        safe = (b.equals(0) | minus_one).choose(1, b)
        whole, rest = b.equals(0).choose(0, minus_one.choose(-a, a // safe)), a % safe
    crossed = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return crossed.choose(whole - 1, whole), crossed.choose(rest + b, rest)


def right_shift(a: Val, b: Val) -> Val:
    top = BITS[a.kind] - 1
    return ((b < 0) | (b > top)).choose((a >> top) >> 1, a >> (b & top))


def _on_floats(intrinsic: str) -> Callable[[Val], Val]:
    return lambda x: x.intrinsic(intrinsic) if x.is_float else x


# Each primitive element-wise op. Its operands have one dtype, but for a condition.
NATIVE: dict[Op, Callable[..., Val]] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.divide: operator.truediv,
    ops.floor_divide: lambda a, b: _divided(a, b)[0],
    ops.remainder: lambda a, b: _divided(a, b)[1],
    ops.negative: operator.neg,
    ops.exp: exp,
    ops.expm1: expm1,
    ops.log: log,
    ops.log1p: log1p,
    ops.sigmoid: sigmoid,
    ops.tanh: tanh,
    ops.fixed_power: fixed_power,
    ops.power_op: power,
    ops.sqrt: _on_floats("sqrt"),
    ops.sin: lambda x: _wave(x, "sin", 0),
    ops.cos: lambda x: _wave(x, "cos", 0.5),
    ops.floor: _on_floats("floor"),
    ops.rint: _on_floats("rint"),
    ops.abs: lambda x: x.intrinsic("fabs") if x.is_float else (x < 0).choose(-x, x),
    ops.sign: lambda x: (x > 0).choose(1, (x < 0).choose(-1, x)),
    ops.relu: lambda x: x.at_least(0),
    ops.maximum: maximum,
    ops.minimum: minimum,
    ops.clip_op: lambda x, low, high: minimum(maximum(x, low), high),
    ops.where: lambda condition, a, b: condition.cast("i1").choose(a, b),
    ops.less: operator.lt,
    ops.less_equal: operator.le,
    ops.equal: Val.equals,
    ops.not_equal: Val.differs,
    ops.bitwise_and: operator.and_,
    ops.bitwise_or: operator.or_,
    ops.bitwise_xor: operator.xor,
    ops.right_shift: right_shift,
    ops.invert: lambda x: x ^ -1,
}
_LONG = ops.exp, ops.expm1, ops.log, ops.log1p, ops.sigmoid, ops.tanh, ops.sin, ops.cos
COSTS: dict[Op | None, int] = dict.fromkeys((*_LONG, ops.power_op), 20)  # in operations
_ON_BOOLEANS = {ops.add: ops.bitwise_or, ops.multiply: ops.bitwise_and}


def apply(op: Op, operands: Sequence[Val], **settings: Any) -> Val:
    """float16 is computed in float32, and the caller rounds the result."""
    op = _ON_BOOLEANS.get(op, op) if operands[0].kind == "i1" else op
    return NATIVE[op](*(x.cast("float") if x.kind == "half" else x for x in operands), **settings)
