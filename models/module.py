"""The base class of everything that has weights."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ParamSpec, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from minigrad.files.matching import as_array, matched
from minigrad.random import generator
from minigrad.tensors import Array, Shape, Tensor, Value, Watched, tensor

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class _HasForward(Protocol[P, R]):
    """Tells an editor that calling a module is calling its `forward`."""

    def forward(self, *args: P.args, **options: P.kwargs) -> R: ...


class Module(Watched):
    """Keep tensors and modules in attributes, or in lists and dicts there, and write `forward`.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.factor = mg.tensor(2.0, requires_grad=True)
    ...
    ...     def forward(self, x):
    ...         return self.factor * x
    >>> Scale().parameters()
    [tensor(2., name='factor', requires_grad=True)]
    """

    training = True
    saves_floats = False  # whether float attributes are in the `state_dict`, as a cell's are

    def __call__(self: _HasForward[P, R], *args: P.args, **options: P.kwargs) -> R:
        return self.forward(*args, **options)

    def forward(self, *args: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a forward method")

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_leaf(value) and value.name is None:
            value.named(name)  # figures and errors show it
        elif isinstance(value, Module) and (name[:1].isupper() or hasattr(self, "step")):
            # A figure of a cell, or of W_q and W_k, then tells one "weight" from another.
            for path in ("weight", "bias"):
                if isinstance(leaf := getattr(value, path, None), Tensor) and leaf.name == path:
                    leaf.named(f"{name}.{path}")
        super().__setattr__(name, value)

    def named_tensors(self) -> list[tuple[str, Tensor]]:
        """Each leaf tensor with its path, frozen ones too. A tied one comes under each path."""
        return [(path, part) for path, part in parts_of(self) if _is_leaf(part)]

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """Each tensor that learns, once, with its path, such as "cells.0.W_f"."""
        first_paths: dict[Tensor, str] = {}
        for path, leaf in self.named_tensors():
            first_paths.setdefault(leaf, path)
        return [(path, leaf) for leaf, path in first_paths.items() if leaf.requires_grad]

    def parameters(self) -> list[Tensor]:
        """Each tensor that learns, once."""
        return [parameter for _, parameter in self.named_parameters()]

    def zero_grad(self) -> None:
        for _, leaf in self.named_tensors():
            leaf.grad = None

    def train(self, mode: bool = True) -> Self:
        """Switch dropout on, here and in every module inside."""
        for _, part in parts_of(self):
            if isinstance(part, Module):
                part.training = mode
        return self

    def eval(self) -> Self:
        """Switch dropout off."""
        return self.train(False)

    def state_dict(self) -> dict[str, Array]:
        """A copy of each tensor, NumPy array and cell's float, by path. `mg.save` writes it."""
        arrays = {path: as_array(part) for path, part in parts_of(self) if _is_saved(part)}
        return arrays | {path: np.array(getattr(*place)) for path, place in _floats(self).items()}

    def load_state_dict(self, arrays: Mapping[str, Value], prefix: str = "") -> None:
        """Take the values whose keys start with `prefix`. If any does not fit, nothing changes."""
        saved = {path: part for path, part in parts_of(self) if _is_saved(part)}
        floats = {path: place for path, place in _floats(self).items() if prefix + path in arrays}
        expected = saved | dict.fromkeys(floats, np.zeros(()))
        arrays = matched(arrays, expected, type(self).__name__, prefix)
        first_paths: dict[int, str] = {}
        for path, part in saved.items():
            first = first_paths.setdefault(id(part), path)
            if first != path and not np.array_equal(arrays[first], arrays[path], equal_nan=True):
                raise ValueError(
                    f"{first} and {path} are tied, but their saved values differ; "
                    "load them first and tie them afterwards"
                )
        # An array is replaced and not written to: it may be read-only, or another model's too.
        replacements = {}
        for identity, path in first_paths.items():
            if _is_leaf(saved[path]):
                saved[path].assign(arrays[path])
            else:
                replacements[identity] = arrays[path].astype(saved[path].dtype)
        if replacements:
            _replace(self, replacements)
        for path, (cell, name) in floats.items():
            setattr(cell, name, type(getattr(cell, name))(arrays[path]))

    def torch_state(self) -> dict[str, Array]:
        """The `state_dict` of the same model in PyTorch, whose recurrent layers have other keys."""
        layers, own = _converting(self), self.state_dict()
        arrays = {key: array for key, array in own.items() if not key.startswith(tuple(layers))}
        for path, layer in layers.items():
            arrays |= {path + key: array for key, array in layer.torch_state().items()}
        return arrays

    def load_torch_state(self, arrays: Mapping[str, Value], prefix: str = "") -> None:
        """Take the `state_dict()` of a PyTorch model whose attributes have the same names."""
        arrays = matched(arrays, self.torch_state(), type(self).__name__, prefix)
        self.load_state_dict({key: arrays.get(key, a) for key, a in self.state_dict().items()})
        for path, layer in _converting(self).items():
            layer.load_torch_state(arrays, path)

    def __repr__(self) -> str:
        count = sum(parameter.size for parameter in self.parameters())
        return f"<{type(self).__name__} with {count:,} weights>"


def _is_leaf(thing: Any) -> bool:
    return type(thing) is Tensor and thing.node is None


def _is_saved(thing: Any) -> bool:
    return _is_leaf(thing) or (isinstance(thing, np.ndarray) and thing.dtype.kind in "biuf")


def _floats(module: Module) -> dict[str, tuple[Module, str]]:
    """The owner and the name of each float that is saved, by path."""
    return {
        f"{path}.{name}" if path else name: (part, name)
        for path, part in parts_of(module)
        if isinstance(part, Module) and part.saves_floats
        for name, value in vars(part).items()
        if isinstance(value, float | np.floating)
    }


def _converting(module: Module) -> dict[str, Module]:
    """The outermost parts that have a `torch_state` of their own, by the prefix of their keys."""
    found: dict[str, Module] = {}
    for path, part in parts_of(module):
        own = isinstance(part, Module) and type(part).torch_state is not Module.torch_state
        if path and own and not path.startswith(tuple(found)):
            found[f"{path}."] = part
    return found


def parts_of(thing: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """`thing` and all that it holds, with paths. A link back to an owner is not followed."""
    if id(thing) in above:
        return
    yield path, thing
    for key, part in _contents(thing):
        if not isinstance(part, str | int | float):
            yield from parts_of(part, f"{path}.{key}" if path else f"{key}", (*above, id(thing)))


def _contents(thing: Any) -> Iterable[tuple[Any, Any]]:
    held = vars(thing) if isinstance(thing, Module) else thing
    if isinstance(held, dict):
        return held.items()
    return enumerate(held) if isinstance(held, list | tuple) else ()


def _replace(module: Module, replacements: dict[int, Any]) -> None:
    """Swap the parts that have these ids, from the inside out, so that tuples can be remade."""
    for _, owner in reversed([*parts_of(module)]):
        new = {key: replacements[id(p)] for key, p in _contents(owner) if id(p) in replacements}
        if new and isinstance(owner, tuple):
            make = getattr(owner, "_make", tuple)  # a named tuple keeps its names
            replacements[id(owner)] = make(new.get(i, part) for i, part in enumerate(owner))
        else:
            for key, part in new.items():
                (setattr if isinstance(owner, Module) else operator.setitem)(owner, key, part)


def uniform(shape: int | Shape, fan: int, dtype: DTypeLike = np.float32) -> Tensor:
    """A new parameter, drawn evenly from ±1/√fan as in PyTorch. `mg.manual_seed` repeats it."""
    bound = 1 / math.sqrt(fan)
    return tensor(generator().uniform(-bound, bound, shape), requires_grad=True, dtype=dtype)


def orthogonal(shape: Shape, gain: float = 1.0, dtype: DTypeLike = np.float32) -> Tensor:
    """A new parameter whose rows, or columns if those are fewer, are orthonormal, times `gain`.

    With more than two axes it is a stack of such matrices, such as one for each head.
    """
    if np.size(shape) < 2:
        raise ValueError(f"orthogonal needs the shape of a matrix, (rows, columns), not {shape}")
    *stack, rows, columns = shape
    q, r = np.linalg.qr(generator().normal(size=(*stack, max(rows, columns), min(rows, columns))))
    q *= np.sign(r.diagonal(0, -2, -1))[..., None, :]  # or QR's own signs would bias the draw
    return tensor(gain * (q.mT if rows < columns else q), requires_grad=True, dtype=dtype)


def check_sizes(least: int = 1, **sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {size!r}")


def check_probabilities(**probabilities: float) -> None:
    for name, p in probabilities.items():
        if not 0 <= p <= 1:
            raise ValueError(f"{name} is a probability, from 0 to 1, not {p!r}")
