"""Element-wise ops that are written in others. Each has its own rule, to keep its far tails."""

import functools
import math
from typing import Literal

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from minigrad.ops.elementwise import (
    abs,
    as_float,
    clip,
    exp,
    expm1,
    in_one_pass,
    log1p,
    maximum,
    minimum,
    relu,
    sigmoid,
    where,
)
from minigrad.tensors import Tensor, Value


@np.errstate(under="ignore")
def _softplus(x: Value) -> Value:
    return relu(x) + log1p(exp(-abs(as_float(x))))


softplus = in_one_pass("softplus", _softplus, lambda g, y, x: g * sigmoid(x))
log_sigmoid = in_one_pass(
    "log_sigmoid", lambda x: -softplus(-as_float(x)), lambda g, y, x: g * sigmoid(-x)
)
silu = in_one_pass(
    "silu", lambda x: x * sigmoid(x), lambda g, y, x: g * (sigmoid(x) + y * sigmoid(-x))
)
elu_op = in_one_pass(
    "elu",
    lambda x, alpha: where(x > 0, x, alpha * expm1(minimum(x, 0))),
    lambda g, y, x, alpha: where(x > 0, g, g * alpha * exp(minimum(x, 0))),
)


def elu(x: Value, alpha: float = 1.0) -> Tensor:
    """x where it is positive, and alpha · (exp(x) − 1) elsewhere."""
    return elu_op(as_float(x), alpha=float(alpha))


@np.errstate(invalid="ignore")
def _gap(a: Value, b: Value) -> Value:
    """a − b, where equal infinities are 0 apart."""
    gap = a - b
    return where((gap != gap) & (a == b), 0, gap)


logaddexp = in_one_pass(
    "logaddexp",
    np.logaddexp,
    lambda g, y, a, b: g * sigmoid(_gap(a, b)),
    lambda g, y, a, b: g * sigmoid(_gap(b, a)),
    in_ops=lambda a, b: maximum(a, b) + log1p(exp(-abs(_gap(a, b)))),
)


@functools.cache
def _tail_polynomial(degree: int) -> list[float]:
    """NumPy has no erf. But Φ(−a) = t · exp(−a²/2) · p(2t − 1), with t = 4 / (4 + a), for a p so
    smooth that a short polynomial fits it to the last digits. These are its coefficients."""

    def p(u: float) -> float:
        t = (u + 1) / 2
        a = 4 / t - 4
        return math.erfc(a / math.sqrt(2)) / 2 * math.exp(a * a / 2) / t

    fit = Chebyshev.interpolate(np.vectorize(p), degree, domain=[-0.8, 1])  # a from 36 to 0
    return [*map(float, fit.convert(kind=Polynomial).coef)]


@np.errstate(over="ignore", under="ignore")
def _bell(x: Value) -> Value:
    return exp(-0.5 * x * x)


def _normal_cdf(x: Value) -> Value:
    t = 4 / (4 + abs(x))
    u = 2 * t - 1
    p: Value = 0.0
    for coefficient in reversed(_tail_polynomial(22 if x.dtype.itemsize > 4 else 9)):
        p = p * u + coefficient
    tail = t * p * _bell(x)
    return where(x < 0, tail, 1 - tail)


_PEAK = 1 / math.sqrt(2 * math.pi)  # of the normal density

normal_cdf = in_one_pass("normal_cdf", _normal_cdf, lambda g, y, x: g * _PEAK * _bell(x))
gelu_op = in_one_pass(
    "gelu", lambda x: x * normal_cdf(x), lambda g, y, x: g * (normal_cdf(x) + x * _PEAK * _bell(x))
)


def _tanh_gelu_logit(x: Value) -> Value:
    x = clip(x, -30, 30)  # the curve is flat beyond, and x³ would overflow
    return 4 * _PEAK * x * (1 + 0.044715 * x * x)  # (1 + tanh z) / 2 is σ(2z)


def _tanh_gelu_rule(g: Value, y: Value, x: Value) -> Value:
    z, x = _tanh_gelu_logit(x), clip(x, -30, 30)
    return g * (sigmoid(z) + y * sigmoid(-z) * 4 * _PEAK * (1 + 3 * 0.044715 * x * x))


tanh_gelu_op = in_one_pass("gelu", lambda x: x * sigmoid(_tanh_gelu_logit(x)), _tanh_gelu_rule)


def gelu(x: Value, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """x · Φ(x), where Φ is the normal distribution function, or its approximation by tanh."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return (gelu_op if approximate == "none" else tanh_gelu_op)(as_float(x))
