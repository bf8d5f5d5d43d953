"""`gradcheck`: the rules' derivatives against central finite differences.

One backward pass from random output weights u gives the gradient of u·f. Each input's elements are
then nudged a group at a time, in a random direction. A group that disagrees is halved until one
element is left, so a large input costs a few dozen calls of f and still gets a precise report.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad import ops
from minigrad.derivatives import pull_back
from minigrad.graph import history
from minigrad.modes import switched
from minigrad.tensors import Array, Tensor, Value, as_tensor, wrap

Labelled = list[tuple[str, Tensor]]

GROUPS = 16  # an input with no more elements than this is nudged one element at a time
STEPS = (1e-5, 1e-7, 1e-3)  # the best in general, one to dodge a kink, one to rise above rounding
ROUNDING = 16 * float(np.finfo(float).eps)


class GradcheckError(AssertionError):
    """The rules and the finite differences disagree."""


def gradcheck(
    f: Callable[..., Any], inputs: Any, order: int = 1, *, rtol: float = 1e-6, atol: float = 1e-9
) -> bool:
    """True if the derivatives of `f` up to `order` are right at `inputs`. Raises if they are not.

    `inputs` holds arrays, tensors and modules, in a dict if errors are to name them. `f` is called
    with as many as it takes, and may close over the rest. If `f` is a module, its parameters are
    checked too. Integers, and tensors that need no gradient, are held fixed. All is computed in
    float64, and put back afterwards.

    >>> mg.gradcheck(lambda W, x: mg.tanh(W @ x), [np.eye(2), np.ones(2)], order=2)
    True
    """
    if order < 1:
        raise ValueError(f"order must be 1 or more, not {order}")
    alone = isinstance(inputs, Tensor | np.ndarray | np.generic | float) or _is_module(inputs)
    if not isinstance(inputs, dict):
        inputs = {f"input {i}": x for i, x in enumerate([inputs] if alone else inputs)}
    given = list(inputs.values())
    own = [_as_leaf(x) for x in given]
    arguments = _arguments(f, given, own)
    leaves = _leaves(f, dict(zip(inputs, own)))
    checked = [(label, x) for label, x in leaves if x.requires_grad] or leaves
    if not checked:
        raise ValueError("gradcheck needs an input of floats, and got none; write 1.0 for 1")

    def function() -> Labelled:
        return list(_outputs("output", f(*arguments)))

    with ExitStack() as restore, switched("grad", True):
        for _, x in leaves:
            widen(x, restore)
        for _, x in checked:
            x.requires_grad = True
        # A float32 layer that f closes over would round the nudges away.
        for node in history(y for _, y in function()):
            for x in node.inputs:
                if isinstance(x, Tensor) and x.node is None and x.dtype in (np.float16, np.float32):
                    widen(x, restore)
        check = _Check(function, checked, 1, rtol, atol)
        for _ in range(order - 1):
            check = check.run().of_gradients()
        check.run()
    return True


class _Nudge(NamedTuple):
    """How far an input's elements moved, and how far the outputs did, both per unit of step."""

    inputs: Array
    outputs: Array
    rounding: float  # how much of the outputs' move may be noise


@dataclass
class _Check:
    """The first derivatives of `function`, which reads `leaves` and takes no arguments."""

    function: Callable[[], Labelled]
    leaves: Labelled
    order: int
    rtol: float
    atol: float

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.order)
        self.outputs = self.function()
        self.y = _joined(self.outputs)
        if np.isnan(self.y._value).any():
            label = _element(self.outputs, int(np.isnan(self.y._value).argmax()))
            raise GradcheckError(f"{label} is NaN; choose inputs inside the function's domain")
        self.weights = self._direction(self.y.size) * np.isfinite(self.y._value)

    def run(self) -> _Check:
        gradients = pull_back(self.y, [x for _, x in self.leaves], self.weights)
        for (label, x), gradient in zip(self.leaves, gradients):
            g = gradient._value.reshape(-1)
            # Gradients of like size go together, so that a large one cannot hide a small one.
            groups = np.array_split(np.argsort(np.abs(g)), GROUPS)[::-1]
            while groups:
                group = groups.pop()
                if not group.size or any(self._agrees(g[group], n) for n in self._nudges(x, group)):
                    continue
                if group.size == 1:
                    raise self._failure(label, x, group)
                groups += np.array_split(group, 2)
        return self

    def of_gradients(self) -> _Check:
        """The check of the next order. The weights join the inputs: a rule must record g too."""
        weights = wrap(self.weights, True)

        def gradients() -> Labelled:
            labels, leaves = zip(*self.leaves)
            found = pull_back(_joined(self.function()), leaves, weights, create_graph=True)
            return [(f"the gradient of {label}", g) for label, g in zip(labels, found)]

        leaves = [*self.leaves, ("the incoming gradient", weights)]
        try:
            return _Check(gradients, leaves, self.order + 1, self.rtol, self.atol)
        except TypeError as error:  # a rule in NumPy's functions, which now gets tensors
            raise GradcheckError(f"{_right_up_to(self.order)}. {error}") from error

    def _direction(self, size: int) -> Array:
        return np.copysign(self.random.uniform(0.5, 1.5, size), self.random.normal(size=size))

    def _nudges(self, x: Tensor, group: Array) -> Iterator[_Nudge]:
        """Central differences along one random direction, with each size of step in turn."""
        sizes = np.abs(np.nan_to_num(x._value.flat[group], posinf=0, neginf=0))
        direction = self._direction(group.size)
        steps = [step * np.maximum(sizes, 1) for step in STEPS]
        if 0 < sizes.min() < 1e-3:  # near a pole, as for log(1e-9)
            steps.append(STEPS[0] * sizes)
        for step in steps:
            above, below = (self._at(x, group, sign * step * direction) for sign in (1, -1))
            moved = np.isfinite(self.y._value) & (above != below)
            unit = step.max()
            if moved.any() or step.min() >= min(STEPS):  # or else the step was rounded away
                change = np.subtract(above, below, out=np.zeros(moved.shape), where=moved)
                noise = ROUNDING * np.abs(self.y._value[moved]).max(initial=0) * moved.sum() ** 0.5
                yield _Nudge(direction * step / unit, change / (2 * unit), noise / steps[0].max())

    def _at(self, x: Tensor, group: Array, shift: Array) -> Array:
        before, nudged = x._value, x._value.copy()
        nudged.flat[group] += shift
        try:
            x._replace(nudged)
            with np.errstate(all="ignore"):
                return _joined(self.function())._value
        finally:
            x._replace(before)

    def _agrees(self, g: Array, nudge: _Nudge) -> bool:
        allowed = self.atol + self.rtol * np.abs(g * nudge.inputs).max() + nudge.rounding
        return bool(abs(g @ nudge.inputs - self.weights @ nudge.outputs) <= allowed < np.inf)

    def _failure(self, label: str, x: Tensor, place: Array) -> GradcheckError:
        """Halve the outputs too, down to one entry of the Jacobian."""
        nudge = next(self._nudges(x, place))
        column = nudge.outputs / nudge.inputs

        def by_rules(rows: Array) -> float:
            weights = np.zeros_like(self.weights)
            weights[rows] = self.weights[rows]
            return float(pull_back(self.y, [x], weights)[0]._value.flat[int(place[0])])

        def error(rows: Array) -> float:
            gap = by_rules(rows) - self.weights[rows] @ column[rows]
            return np.inf if np.isnan(gap) else float(abs(gap))

        rows = np.flatnonzero(self.weights)
        while rows.size > 1:
            rows = max(np.array_split(rows, 2), key=error)
        row = int(rows[0])
        return GradcheckError(
            f"wrong derivative{'' if self.order == 1 else f' of order {self.order}'} of "
            f"{_element(self.outputs, row)} with respect to {_element([(label, x)], place[0])}, "
            f"at {x._value.flat[int(place[0])]:.8g}: the rules give "
            f"{by_rules(rows) / self.weights[row]:.8g} and finite differences give "
            f"{column[row]:.8g}. {self._advice()}"
        )

    def _advice(self) -> str:
        if not np.array_equal(_joined(self.function())._value, self.y._value):
            return "f changes from call to call: turn off dropout, or seed its random numbers in f"
        if any(y.dtype != np.float64 for _, y in self.outputs):
            return "f rounds to a narrower float, which spoils finite differences: remove the cast"
        if self.order > 1:
            return _right_up_to(self.order - 1)
        return "A rule is wrong, a gradient is cut (.detach(), .numpy()), or f has a kink here"


def _right_up_to(order: int) -> str:
    return (
        f"The rules are right up to order {order} only; if that is enough, pass order={order}. "
        "One may leave the graph: write it in operators and minigrad's ops"
    )


def _is_module(x: Value) -> bool:
    return callable(getattr(x, "parameters", None))


def _as_leaf(x: Value) -> Value:
    """Floats become leaves. A leaf stays itself, because f may close over it."""
    if isinstance(x, Tensor):
        return x if x.node is None else wrap(x._value, x.requires_grad)
    if type(x) in (tuple, list) and any(isinstance(part, Tensor | np.ndarray) for part in x):
        parts = [_as_leaf(part) for part in x]  # such as an LSTM's state
        return x if all(map(operator.is_, parts, x)) else type(x)(parts)
    if isinstance(x, np.ndarray | np.generic | list | float):
        leaf = as_tensor(x)
        return wrap(leaf._value, True) if leaf.dtype.kind == "f" else x
    return x


def _arguments(f: Callable[..., Any], given: Sequence[Value], own: Sequence[Value]) -> list[Value]:
    """The inputs that f takes: all but the modules, or else all, or else the first few."""
    inside = {id(x) for x in [f, *f.parameters()]} if hasattr(f, "parameters") else set()
    offered = [i for i, x in enumerate(given) if id(x) not in inside]
    plain = [i for i in offered if not _is_module(given[i])]
    for taken in [plain, offered, *(plain[:count] for count in reversed(range(len(plain))))]:
        try:
            inspect.signature(f).bind(*taken)
        except TypeError:
            continue
        except ValueError:  # a built-in function, which does not tell
            pass
        if all(own[i] is given[i] for i in offered if i not in taken):
            return [own[i] for i in taken]
    raise TypeError(
        f"f{inspect.signature(f)} does not fit the {len(given)} inputs; it must take each as an "
        "argument, but for modules and leaf tensors, which it may close over"
    )


def _leaves(f: Any, inputs: dict[str, Value]) -> Labelled:
    """Each float tensor among the inputs and their parameters, once, with what to call it."""
    found: dict[Tensor, str] = {}
    for owner, x in [*inputs.items(), ("f", f)]:
        if isinstance(x, Tensor):
            found.setdefault(x, owner)
        elif _is_module(x) or type(x) in (tuple, list):
            kind, parts = ("parameter", x.parameters()) if _is_module(x) else ("part", x)
            for i, part in enumerate(parts):
                if isinstance(part, Tensor):
                    found.setdefault(part, f"{kind} {i} of {owner}")
    return [
        (label if x.name in (None, label) else f"{label} ({x.name})", x)
        for x, label in found.items()
        if x.dtype.kind == "f"
    ]


def widen(x: Tensor, restore: ExitStack) -> None:
    """Make x float64 until `restore` gives back the very array, which older graphs rely on."""
    restore.callback(setattr, x, "requires_grad", x.requires_grad)
    restore.callback(x._replace, x._value)
    x._replace(x._value.astype(np.float64))


def _outputs(label: str, result: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(result, tuple | list | dict):
        for key, part in result.items() if isinstance(result, dict) else enumerate(result):
            yield from _outputs(f"{label} {key}", part)
    elif result is not None and (y := as_tensor(result)).dtype.kind == "f":
        yield label, y


def _joined(outputs: Labelled) -> Tensor:
    if not outputs:
        raise ValueError("f returned no floats, so there is no derivative to check")
    return as_tensor(ops.concat([y for _, y in outputs], axis=None).astype(np.float64))


def _element(tensors: Labelled, position: int) -> str:
    """Such as "input 0[1, 2]", for a position in the tensors laid end to end."""
    for label, x in tensors:
        if position < x.size:
            index = [int(i) for i in np.unravel_index(position, x.shape)]
            return f"{label}, element {index}" if index else label
        position -= x.size
    raise IndexError(position)
