"""How the learning rate changes over a run."""

import math


def warmup_cosine(step: int, steps: int, warmup: int = 0, floor: float = 0.0) -> float:
    """The share of the full learning rate for update number `step` of `steps`, counting from 0.

    It climbs to 1 over `warmup` updates, then falls to `floor` along half a cosine. Use it as
    `optimizer.lr = 0.01 * warmup_cosine(step, steps, warmup=100)`.

    >>> [round(warmup_cosine(step, 6, warmup=2), 2) for step in range(7)]
    [0.5, 1.0, 1.0, 0.85, 0.5, 0.15, 0.0]
    """
    if step < 0 or not 0 <= warmup <= steps:
        raise ValueError(
            f"expected step ≥ 0 and 0 ≤ warmup ≤ steps, not {step=}, {warmup=}, {steps=}"
        )
    if step < warmup:
        return (step + 1) / warmup
    if step >= steps:
        return floor
    return floor + (1 - floor) * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
