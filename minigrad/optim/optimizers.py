"""Optimizers, with PyTorch's names, defaults and results. Each picks a rule and its numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from minigrad.compiler.large import by_rows
from minigrad.files.matching import matched
from minigrad.optim import rules
from minigrad.optim.parameters import distinct
from minigrad.tensors import Array, Tensor, Value

Rule = Callable[..., rules.New]


class Optimizer:
    """Updates the parameters from their `.grad`. Settings such as `lr` are plain attributes."""

    moment_names: tuple[str, ...] = ()
    lr: float
    weight_decay: float

    def __init__(self, parameters: Iterable[Tensor], **settings: Any) -> None:
        for name, value in settings.items():
            if not np.all(np.isfinite(value) & (np.asarray(value) >= 0)):
                raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}")
        self.parameters = distinct(parameters)
        self.setting_names = tuple(settings)
        vars(self).update(settings)
        self.counts = [0] * len(self.parameters)  # how many updates each has had
        self.moments = [
            [np.zeros(p.shape, p.dtype) for _ in self.moment_names] for p in self.parameters
        ]

    def rule(self, t: int) -> tuple[Rule, tuple[float, ...]]:
        """The rule for a parameter's t-th update, counting from 1, and its numbers."""
        raise NotImplementedError

    def step(self) -> None:
        """Update each parameter that has a gradient."""
        for i, p in enumerate(self.parameters):
            if p.grad is not None:
                arrays = [p.value, p.grad, *self.moments[i]]
                self.counts[i] += 1
                rule, numbers = self.rule(self.counts[i])
                new = by_rows(rule, arrays, [*map(float, numbers)])
                p.value, *self.moments[i] = map(np.asarray, new)

    def zero_grad(self) -> None:
        """Forget the gradients, to which `backward` would otherwise add."""
        for p in self.parameters:
            p.grad = None

    def state_dict(self) -> dict[str, Array]:
        """A copy of the settings, counts and moments. `mg.save` writes it to a file."""
        state = {name: np.array(getattr(self, name)) for name in self.setting_names}
        state["counts"] = np.array(self.counts)
        for i, moments in enumerate(self.moments):
            state |= {f"{i}.{name}": m.copy() for name, m in zip(self.moment_names, moments)}
        return state

    def load_state_dict(self, arrays: Mapping[str, Value], prefix: str = "") -> None:
        """Carry on from a `state_dict`. If it does not fit, nothing changes."""
        state = matched(arrays, self.state_dict(), type(self).__name__, prefix)
        vars(self).update({name: state[name].tolist() for name in (*self.setting_names, "counts")})
        for i, p in enumerate(self.parameters):
            self.moments[i] = [state[f"{i}.{name}"].astype(p.dtype) for name in self.moment_names]


class SGD(Optimizer):
    """w ← w − lr · g, or with momentum μ: v ← μ v + g and w ← w − lr · v.

    >>> w = mg.tensor(1.0, requires_grad=True)
    >>> (w * w).backward()
    >>> SGD([w], lr=0.25).step()
    >>> w.item()
    0.5
    """

    moment_names = ("velocity",)
    momentum: float
    dampening: float
    nesterov: bool

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov=True needs a momentum above 0, and no dampening")
        super().__init__(
            parameters,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def rule(self, t: int) -> tuple[Rule, tuple[float, ...]]:
        numbers = self.lr, self.weight_decay, self.momentum
        if self.nesterov:
            return rules.nesterov, numbers
        return rules.heavy_ball, (*numbers, 1 - self.dampening if self.momentum and t > 1 else 1)


class Adam(Optimizer):
    """w ← w − lr · m̂ / (√v̂ + eps), where m̂ and v̂ are running means of g and g²."""

    moment_names = ("mean", "square")
    decoupled = False
    betas: tuple[float, float]
    eps: float

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if len(betas) != 2 or max(betas) >= 1:
            raise ValueError(f"betas must be two numbers below 1, not {betas!r}")
        super().__init__(parameters, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def rule(self, t: int) -> tuple[Rule, tuple[float, ...]]:
        beta1, beta2 = self.betas
        decay = (0, 1 - self.lr * self.weight_decay) if self.decoupled else (self.weight_decay, 1)
        # The means start at 0, and so fall short by 1 − βᵗ. Scaling lr and eps makes up for it.
        root = math.sqrt(1 - beta2**t)
        lr = self.lr * root / (1 - beta1**t)
        return rules.adam, (lr, *decay, 1 - beta1, 1 - beta2, self.eps * root)


class AdamW(Adam):
    """Adam, but weight decay shrinks w directly, by lr · weight_decay, and is not added to g."""

    decoupled = True

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(parameters, lr, betas, eps, weight_decay)


class RMSprop(Optimizer):
    """w ← w − lr · g / (√v + eps), where v is a running mean of g², or its variance if centred."""

    moment_names = ("square", "mean", "velocity")
    alpha: float
    eps: float
    momentum: float
    centered: bool

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        if alpha > 1:
            raise ValueError(f"alpha must be from 0 to 1, not {alpha!r}")
        super().__init__(
            parameters,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )

    def rule(self, t: int) -> tuple[Rule, tuple[float, ...]]:
        rates = 1 - self.alpha, 1 - self.alpha if self.centered else 0
        return rules.rmsprop, (self.lr, self.weight_decay, *rates, self.momentum, self.eps)
