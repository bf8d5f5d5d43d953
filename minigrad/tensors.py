"""The tensor: an array that never changes, and the node that made it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import minigrad as mg  # for the ops and the backward pass, which are built on this module
from minigrad.methods import OpMethods
from minigrad.modes import mode, traced

if TYPE_CHECKING:
    from minigrad.graph import Node

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = int | tuple[int, ...] | None
Value: TypeAlias = Any  # a tensor, an array or a number: ops give back the kind that they get
Hook: TypeAlias = Callable[[Value], Value | None]

NUMBERS = frozenset({bool, int, float})  # these stay as they are, so as not to widen float32
_NO_ASSIGNMENT = (
    "tensors do not support item assignment; build a new one with mg.where, mg.concat or "
    "mg.stack, or replace a parameter's values with .assign(array)"
)


@dataclass
class Notes:
    """What a user has attached to a value."""

    name: str | None = None
    hooks: list[Hook] = field(default_factory=list)
    keeper: weakref.ref[Tensor] | None = None  # the tensor that called `retain_grad`


@dataclass
class HookHandle:
    hooks: list[Hook]
    hook: Hook

    def remove(self) -> None:
        if self.hook in self.hooks:
            self.hooks.remove(self.hook)


class Changes:
    """Counts the changes that a traced function could depend on, so `jit` sees any at once."""

    values = 0  # of tensors
    attributes = 0


class Watched:
    """The base of modules and optimizers, whose attributes stay live under `jit`."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(getattr(type(self), name, None), "__set__"):
            traced("attribute", self, name)
            Changes.attributes += 1
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        traced("attribute", self, name)
        object.__delattr__(self, name)
        Changes.attributes += 1


class Tensor(OpMethods):
    """An array in a graph. Make one with `mg.tensor`.

    A tensor is output number `index` of its `node`, or a leaf if it has no node. `tracked` and
    `stored_grad` are `requires_grad` and `grad`, without the checks.
    """

    __slots__ = ("__weakref__", "_value", "index", "leaf_notes", "node", "stored_grad", "tracked")

    node: Node | None
    stored_grad: Array | None
    leaf_notes: Notes | None

    def __init__(self, data: ArrayLike, requires_grad: bool = False) -> None:
        self._value, self.tracked, self.node, self.index = to_array(data), False, None, 0
        self.stored_grad = self.leaf_notes = None
        self.requires_grad = requires_grad

    # What it holds

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numpy(self) -> Array:
        """The values, read-only and outside the graph."""
        traced("read", self)
        return read_only(self._value)

    def _hidden(self, *_: Value) -> NoReturn:
        raise AttributeError(
            "a tensor's array cannot be reached or replaced: read it with .numpy() or .item(), "
            "and give a parameter new values with .assign(w.numpy() - lr * w.grad)"
        )

    def _unlabelled(self, *_: Value) -> NoReturn:
        raise AttributeError('a tensor has no label: name it with .named("a"), and read .name')

    value = data = property(_hidden, _hidden)
    label = property(_unlabelled, _unlabelled)

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(
                f"expected one element, but this tensor has shape {self.shape}; "
                "index or reduce it, or use .numpy()"
            )
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def assign(self, data: Value) -> None:
        """Give a parameter new values, of the same shape. Existing graphs keep the old ones."""
        if traced("assign", self, data) is not NotImplemented:
            return
        if self.node is not None:
            raise ValueError(
                f"only a leaf can be assigned to, and this is a result of {self.node.op.name}; "
                "assign to the parameter behind it"
            )
        self._replace(self._fitted(data, "values"))

    def _replace(self, array: Array) -> None:
        Changes.attributes += array.dtype != self.dtype
        self._value = array
        Changes.values += 1

    def _fitted(self, data: Value, what: str) -> Array:
        array = to_array(data.numpy() if isinstance(data, Tensor) else data, self.dtype)
        if array.shape != self.shape:
            raise ValueError(
                f"{self.describe()} cannot be given {what} of shape {array.shape}; reshape to fit"
            )
        return array

    # Its place in the graph

    @property
    def requires_grad(self) -> bool:
        """Whether gradients reach this tensor. Set it on a leaf, before the forward pass."""
        return self.tracked

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted not in (True, False):
            raise TypeError(f"requires_grad is True or False, not {wanted!r}; is dtype= missing?")
        if wanted and self.dtype.kind != "f":
            raise TypeError(
                f"only floats have gradients, and this tensor is {self.dtype}; "
                "write 1.0 for 1, or pass dtype=float"
            )
        if wanted == self.tracked:
            return
        traced("set_requires_grad", self)
        if self.node is not None:
            if self.tracked:
                raise ValueError("only a leaf can stop requiring a gradient; use .detach()")
            self.node, self.index = None, 0  # no gradient goes further back, so it is a leaf
        self.tracked = bool(wanted)
        Changes.attributes += 1

    @property
    def grad(self) -> Array | None:
        """What `backward` has added up here, in this tensor's shape and dtype. None clears it."""
        gradient: Array | None = traced("get_grad", self)
        return self.stored_grad if gradient is NotImplemented else gradient

    @grad.setter
    def grad(self, gradient: Value) -> None:
        if traced("set_grad", self, gradient) is not NotImplemented:
            return
        if gradient is not None and gradient is not self.stored_grad:
            gradient = self._fitted(gradient, "a gradient")
        self.stored_grad = gradient

    @property
    def key(self) -> Hashable:
        """Equal for tensors that stand for the same value in a graph."""
        return self if self.node is None else (self.node, self.index)

    @property
    def notes(self) -> Notes:
        """Kept on the node, so that they outlive this object."""
        if self.node is None:
            self.leaf_notes = self.leaf_notes or Notes()
            return self.leaf_notes
        self.node.notes = self.node.notes or {}
        return self.node.notes.setdefault(self.index, Notes())

    @property
    def name(self) -> str | None:
        notes = self.leaf_notes if self.node is None else (self.node.notes or {}).get(self.index)
        return notes.name if notes else None

    def named(self, name: str) -> Tensor:
        """Name this value for figures, timelines and errors, and return it."""
        self.notes.name = name
        if mode.named is not None:
            mode.named.append((name, self))
        return self

    def detach(self) -> Tensor:
        """The same values, with no way back for gradients."""
        return mg.ops.detach(self)

    def backward(self, gradient: Value = None) -> None:
        """Add this tensor's gradient to `.grad` of each leaf behind it that requires one."""
        mg.derivatives.backward(self, gradient)

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` here too, though this is not a leaf."""
        self._watched("retain_grad").keeper = weakref.ref(self)

    def register_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(gradient)` on the way back. What it returns, if anything, goes on instead."""
        hooks = self._watched("register_hook").hooks
        hooks.append(hook)
        return HookHandle(hooks, hook)

    def _watched(self, method: str) -> Notes:
        traced("set_hook", self)
        Changes.attributes += 1
        if not self.requires_grad:
            raise RuntimeError(
                f"{method} needs a tensor that gets a gradient, and {self.describe()} does not; "
                "compute it from a tensor made with requires_grad=True"
            )
        return self.notes

    # It never changes

    def _in_place(self, other: Value) -> Value:
        """`total += x` rebinds the name. `w -= step` would too, and leave the model's w alone."""
        if type(self) is Tensor and self.node is None and self.requires_grad:
            raise TypeError(
                f"{self.describe()} cannot change in place; "
                "update a parameter with w.assign(w.numpy() - step), or with an optimizer"
            )
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imatmul__ = _in_place
    __ifloordiv__ = __imod__ = _in_place

    def __setitem__(self, key: Any, value: Value) -> NoReturn:
        raise TypeError(_NO_ASSIGNMENT)

    # Python's and NumPy's protocols

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length; use .item() for its value")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(mg.unstack(self) if len(self) else ())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return self.numpy().__index__()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a new leaf with the same values, name and `.grad`, and no hooks."""
        if self.tracked and self.node is not None:
            raise TypeError(
                f"{self.describe()} is part of a graph, and cannot be copied or pickled; "
                "use .numpy() for its values, as in a plot, or .detach()"
            )
        kept = {"stored_grad": self.stored_grad, "leaf_notes": Notes(self.name)}
        return Tensor, (self.numpy(), self.tracked), (None, kept)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(mg.protocols.leave_graph(self, "making an array"), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Value, **options: Any) -> Value:
        if method == "at" and isinstance(args[0], Tensor):  # it writes even to a read-only array
            raise TypeError(_NO_ASSIGNMENT)
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return mg.protocols.call(function, args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Value:
        return mg.protocols.call(function, args, options)

    def __repr__(self) -> str:
        facts = [np.array2string(self.numpy(), separator=", ", prefix="tensor(")]
        if self.size == 0 or self.size > np.get_printoptions()["threshold"]:
            facts.append(f"shape={self.shape}")
        if self.dtype not in (np.float64, np.int64, np.bool_):
            facts.append(f"dtype={self.dtype}")
        if self.name is not None:
            facts.append(f"name={self.name!r}")
        if self.requires_grad:
            facts.append(f"op={self.node.op.name}" if self.node else "requires_grad=True")
        return f"tensor({', '.join(facts)})"

    def describe(self) -> str:
        """How an error message refers to this tensor."""
        subject = "a tensor" if self.name is None else repr(self.name)
        return f"{subject} of shape {self.shape}"


def tensor(
    data: ArrayLike,
    requires_grad: bool = False,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """A leaf that holds a copy of `data`.

    >>> x = mg.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    array([2., 4.])
    """
    if isinstance(data, Tensor) and mode.trace is not None and requires_grad is False:
        leaf: Tensor = mg.astype(data, dtype or data.dtype).detach()
    else:
        leaf = wrap(to_array(data, dtype))
        leaf.requires_grad = requires_grad
    return leaf if name is None else leaf.named(name)


def wrap(value: Value, tracked: bool = False, node: Node | None = None, index: int = 0) -> Tensor:
    """A tensor around an array that nobody else can change. Nothing is copied or checked."""
    made = _new(Tensor)
    made._value, made.tracked, made.node, made.index = value, tracked, node, index
    made.stored_grad = made.leaf_notes = None
    return made


_new = object.__new__


def as_tensor(data: Value) -> Tensor:
    if not isinstance(data, Tensor):
        return wrap(to_array(data))
    if type(data) is Tensor or (twin := traced("as_tensor", data)) is NotImplemented:
        return data
    return cast(Tensor, twin)


def to_array(data: Value, dtype: DTypeLike | None = None) -> Array:
    """A copy of `data` that nobody else can change."""
    if type(data) is not np.ndarray and _is_masked(data):
        raise ValueError(
            "a tensor has no mask, so the masked entries would count as data; choose their "
            "values with array.filled(...), and leave them out with mg.where or lengths="
        )
    try:
        array = np.array(data, dtype, order="C")
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(
            "the list is ragged: its rows differ in length; pad them to one length "
            "(scan and the recurrent layers take lengths= for the true ones)"
        ) from error
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"a tensor holds real numbers or booleans, not {array.dtype} "
            f"(from {type(data).__name__}); convert the data to numbers first"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _is_masked(data: Value) -> bool:
    if type(data) in (list, tuple):
        return not NUMBERS.issuperset(map(type, data)) and any(map(_is_masked, data))
    return isinstance(data, np.ndarray) and bool(np.any(getattr(data, "mask", False)))


def shape_of(x: Value) -> Shape:
    return x.shape if isinstance(x, Tensor) else np.shape(x)


def broadcasts_to(own: Shape, shape: Shape) -> bool:
    return len(own) <= len(shape) and all(n in (1, m) for n, m in zip(own[::-1], shape[::-1]))


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
