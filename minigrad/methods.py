"""Other spellings of the ops: `x.sum()` for `mg.sum(x)`, and `a + b` for `mg.add(a, b)`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import DTypeLike

import minigrad as mg  # the ops are built on Tensor, so each is looked up when it is called

if TYPE_CHECKING:
    from minigrad.tensors import Axes, Tensor, Value


def _method(name: str) -> Callable[..., Tensor]:
    return lambda self, *args, **options: getattr(mg.ops, name)(self, *args, **options)


def _operator(name: str) -> Callable[[Value, Value], Tensor]:
    return lambda self, other: getattr(mg.ops, name)(self, other)


def _reflected(name: str) -> Callable[[Value, Value], Tensor]:
    return lambda self, other: getattr(mg.ops, name)(other, self)


class OpMethods:
    """The base of `Tensor`. It holds nothing, and only passes each call on to an op."""

    __slots__ = ()

    @property
    def T(self) -> Tensor:
        return mg.transpose(self)

    @property
    def mT(self) -> Tensor:
        return mg.swapaxes(self, -1, -2)

    def transpose(self, *axes: Any) -> Tensor:
        return mg.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self, first: int, second: int) -> Tensor:
        return mg.swapaxes(self, first, second)

    def reshape(self, *shape: Any) -> Tensor:
        return mg.reshape(self, shape[0] if len(shape) == 1 else shape)

    def squeeze(self, axis: Axes = None) -> Tensor:
        return mg.squeeze(self, axis)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return mg.astype(self, dtype)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return mg.sum(self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return mg.mean(self, axis, keepdims)

    def var(self, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Tensor:
        return mg.var(self, axis, keepdims, ddof)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return mg.max(self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return mg.min(self, axis, keepdims)

    def std(self, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Tensor:
        return mg.std(self, axis, keepdims, ddof)

    def cumsum(self, axis: int | None = None) -> Tensor:
        return mg.cumsum(self, axis)

    def clip(self, min: Value = None, max: Value = None) -> Tensor:
        return mg.clip(self, min, max)

    def ravel(self) -> Tensor:
        return mg.reshape(self, -1)

    flatten = ravel
    tanh, sigmoid, relu = _method("tanh"), _method("sigmoid"), _method("relu")
    exp, log, sqrt, abs = _method("exp"), _method("log"), _method("sqrt"), _method("abs")
    softmax, log_softmax, dot = _method("softmax"), _method("log_softmax"), _method("dot")
    argmax, argmin = _method("argmax"), _method("argmin")
    cumprod, repeat = _method("cumprod"), _method("repeat")

    def any(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return mg.sum(self != 0, axis, keepdims) > 0

    def all(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return mg.sum(self == 0, axis, keepdims) == 0

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _operator("power"), _reflected("power")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _reflected("less"), _reflected("less_equal")
    __getitem__ = _operator("getitem")
    __hash__ = object.__hash__

    def __eq__(self, other: Value) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else mg.ops.equal(self, other)

    def __ne__(self, other: Value) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else mg.ops.not_equal(self, other)

    def __neg__(self) -> Tensor:
        return mg.negative(self)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Tensor:
        return mg.abs(self)

    def __invert__(self) -> Tensor:
        return mg.ops.invert(self)
