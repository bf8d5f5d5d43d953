"""The update rules: (weight, gradient, *moments, *numbers) -> (weight, *moments).

Each is a pure function of single elements, with no branches, so it runs on arrays or records.
"""

from minigrad.ops import relu, sqrt
from minigrad.tensors import Value

New = tuple[Value, ...]


def heavy_ball(
    w: Value, g: Value, v: Value, lr: float, decay: float, mu: float, gain: float
) -> New:
    """With μ = 0 and a gain of 1, this is plain gradient descent."""
    v = mu * v + gain * (g + decay * w)
    return w - lr * v, v


def nesterov(w: Value, g: Value, v: Value, lr: float, decay: float, mu: float) -> New:
    g = g + decay * w
    v = mu * v + g
    return w - lr * (g + mu * v), v


def adam(
    w: Value,
    g: Value,
    m: Value,
    v: Value,
    lr: float,
    decay: float,
    shrink: float,
    rate1: float,
    rate2: float,
    eps: float,
) -> New:
    """Adam decays through the gradient, and AdamW shrinks the weight. A rate is 1 − β."""
    g = g + decay * w
    m = m + rate1 * (g - m)
    v = v + rate2 * (g * g - v)
    return shrink * w - lr * m / (sqrt(v) + eps), m, v


def rmsprop(
    w: Value,
    g: Value,
    square: Value,
    mean: Value,
    v: Value,
    lr: float,
    decay: float,
    rate: float,
    mean_rate: float,
    mu: float,
    eps: float,
) -> New:
    """A rate is 1 − α. Unless the rule is centred, `mean_rate` is 0 and the mean stays 0."""
    g = g + decay * w
    square = square + rate * (g * g - square)
    mean = mean + mean_rate * (g - mean)
    v = mu * v + g / (sqrt(relu(square - mean * mean)) + eps)  # rounding may go below 0
    return w - lr * v, square, mean, v
