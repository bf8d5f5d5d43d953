"""Optimizers, with PyTorch's names, defaults and results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.files.matching import matched
from minigrad.loops.jit import trusted
from minigrad.modes import no_grad
from minigrad.optim.parameters import distinct
from minigrad.tensors import Array, Tensor, Value, Watched, tensor

Values = tuple[Value, ...]


class Setting:
    """A number that is kept in a tensor, so that changing it does not make `jit` trace again."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Optimizer | None, owner: type) -> Any:
        if optimizer is None:
            return self
        value = optimizer.settings[self.name].tolist()
        return tuple(value) if type(value) is list else value

    def __set__(self, optimizer: Optimizer, value: Any) -> None:
        if self.name in optimizer.settings:
            optimizer.settings[self.name].assign(value)
        else:
            optimizer.settings[self.name] = tensor(value, dtype=float)


class Optimizer(Watched):
    """Updates the parameters from their `.grad`. Settings such as `lr` are attributes."""

    moment_names: tuple[str, ...] = ()
    lr, weight_decay = Setting(), Setting()

    def __init__(self, parameters: Iterable[Tensor], **settings: Any) -> None:
        self.parameters = distinct(parameters)
        self.settings: dict[str, Tensor] = {}
        self.setting_names = tuple(settings)
        for name, value in settings.items():
            if not np.all(np.isfinite(value) & (np.asarray(value) >= 0)):
                raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}")
            setattr(self, name, value)
        self.counts = tensor([0] * len(self.parameters))  # how many updates each has had
        # In float16, the square of a small gradient is 0, and so is eps.
        zeros = (np.zeros(p.shape, np.promote_types(p.dtype, "f4")) for p in self.parameters)
        self.moments = tuple(tuple(tensor(each) for _ in self.moment_names) for each in zeros)

    def numbers(self, t: Value, **settings: Value) -> Values:
        """What `rule` needs, in float64. `t` says which update each parameter is at, from 1."""
        raise NotImplementedError

    def rule(self, w: Value, g: Value, moments: Values, numbers: Values) -> Values:
        """A parameter's new values, and then its new moments."""
        raise NotImplementedError

    @trusted
    @no_grad()
    def step(self) -> None:
        """Update each parameter that has a gradient."""
        gradients: list[Value] = [p.grad for p in self.parameters]
        numbers = self.numbers(self.counts + 1, **self.settings)
        table = ops.stack([number + np.zeros(len(gradients)) for number in numbers], 1)
        for p, g, moments, row in zip(self.parameters, gradients, self.moments, table):
            if g is not None:
                w, g, row = (ops.astype(x, moments[0].dtype) for x in (p, g, row))
                for x, values in zip([p, *moments], self.rule(w, g, moments, (*row,))):
                    x.assign(values)
        self.counts.assign(self.counts + [g is not None for g in gradients])

    def zero_grad(self) -> None:
        """Forget the gradients, to which `backward` would otherwise add."""
        for p in self.parameters:
            p.grad = None

    def state_dict(self) -> dict[str, Array]:
        """A copy of the settings, counts and moments. `mg.save` writes it to a file."""
        state = {name: np.array(getattr(self, name)) for name in self.setting_names}
        return state | {key: x.numpy().copy() for key, x in self._progress().items()}

    def load_state_dict(self, arrays: Mapping[str, Value], prefix: str = "") -> None:
        """Carry on from a `state_dict`. If it does not fit, nothing changes."""
        state = matched(arrays, self.state_dict(), type(self).__name__, prefix)
        for name in self.setting_names:
            setattr(self, name, state[name].tolist())
        for key, x in self._progress().items():
            x.assign(state[key])

    def _progress(self) -> dict[str, Tensor]:
        found = {"counts": self.counts}
        for i, moments in enumerate(self.moments):
            found |= {f"{i}.{name}": x for name, x in zip(self.moment_names, moments)}
        return found


class SGD(Optimizer):
    """w ← w − lr · g, or with momentum μ: v ← μ v + g and w ← w − lr · v.

    >>> w = mg.tensor(1.0, requires_grad=True)
    >>> (w * w).backward()
    >>> SGD([w], lr=0.25).step()
    >>> w.item()
    0.5
    """

    moment_names = ("velocity",)
    momentum, dampening = Setting(), Setting()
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

    def numbers(self, t: Value, **settings: Value) -> Values:
        mu = settings["momentum"]
        gain = 1 - settings["dampening"] * ((mu > 0) & (t > 1))
        return settings["lr"], settings["weight_decay"], mu, gain

    def rule(self, w: Value, g: Value, moments: Values, numbers: Values) -> Values:
        (v,), (lr, decay, mu, gain) = moments, numbers
        g = g + decay * w
        v = mu * v + gain * g
        return w - lr * (g + mu * v if self.nesterov else v), v


class Adam(Optimizer):
    """w ← w − lr · m̂ / (√v̂ + eps), where m̂ and v̂ are running means of g and g²."""

    moment_names = ("mean", "square")
    decoupled = False
    betas, eps = Setting(), Setting()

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

    def numbers(self, t: Value, **settings: Value) -> Values:
        lr, (beta1, beta2), decay = settings["lr"], settings["betas"], settings["weight_decay"]
        decays = (0, 1 - lr * decay) if self.decoupled else (decay, 1)
        # The means start at 0, and so fall short by 1 − βᵗ. Scaling lr and eps makes up for it.
        root = ops.sqrt(1 - beta2**t)
        lr = lr * root / (1 - beta1**t)
        return lr, *decays, 1 - beta1, 1 - beta2, settings["eps"] * root

    def rule(self, w: Value, g: Value, moments: Values, numbers: Values) -> Values:
        (m, v), (lr, decay, shrink, rate1, rate2, eps) = moments, numbers
        g = g + decay * w
        m = m + rate1 * (g - m)
        v = v + rate2 * (g * g - v)
        return shrink * w - lr * m / (ops.sqrt(v) + eps), m, v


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
    alpha, eps, momentum = Setting(), Setting(), Setting()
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

    def numbers(self, t: Value, **settings: Value) -> Values:
        lr, decay, rate = settings["lr"], settings["weight_decay"], 1 - settings["alpha"]
        return lr, decay, rate, settings["momentum"], settings["eps"]

    def rule(self, w: Value, g: Value, moments: Values, numbers: Values) -> Values:
        (square, mean, v), (lr, decay, rate, mu, eps) = moments, numbers
        g = g + decay * w
        square = square + rate * (g * g - square)
        if self.centered:
            mean = mean + rate * (g - mean)
        variance = ops.relu(square - mean * mean)  # rounding may go below 0
        v = mu * v + g / (ops.sqrt(variance) + eps)
        return w - lr * v, square, mean, v
