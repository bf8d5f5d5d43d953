"""States, inputs and outputs may be tuples. The loops see flat lists."""

from collections.abc import Iterator, Sequence
from typing import Any

from minigrad.tensors import Tensor, Value, as_tensor

Nesting = Any  # None, LEAF, or (the container's type, its items' nestings)
LEAF = "tensor"
_ONLY_TENSORS = {Tensor}


def flatten(nest: Value) -> tuple[list[Tensor], Nesting]:
    """The tensors in `nest`, and how they were arranged."""
    if isinstance(nest, Tensor):
        return [nest], LEAF
    if nest is None:
        return [], None
    if not isinstance(nest, tuple):
        return [_leaf(nest)], LEAF
    if _ONLY_TENSORS.issuperset(map(type, nest)):
        return [*nest], (type(nest), (LEAF,) * len(nest))
    leaves, nestings = [], []
    for item in nest:
        found, nesting = flatten(item)
        leaves += found
        nestings.append(nesting)
    return leaves, (type(nest), tuple(nestings))


def _leaf(data: Value) -> Tensor:
    try:
        return as_tensor(data)
    except TypeError as error:
        if not isinstance(data, list | dict):
            raise
        raise TypeError(
            f"expected a tensor or a tuple of them, not this {type(data).__name__}; hold several "
            "parts in a tuple or a named tuple, or join the steps of a sequence with mg.stack"
        ) from error


def unflatten(leaves: Sequence[Value], nesting: Nesting) -> Value:
    if nesting is LEAF:
        return leaves[0]
    if nesting == (tuple, (LEAF,) * len(leaves)):
        return tuple(leaves)
    return _rebuild(iter(leaves), nesting)


def _rebuild(leaves: Iterator[Value], nesting: Nesting) -> Value:
    if nesting is None:
        return None
    kind, items = nesting
    parts = [next(leaves) if item is LEAF else _rebuild(leaves, item) for item in items]
    return tuple.__new__(kind, parts)


def describe(nesting: Nesting) -> str:
    """Such as "(tensor, tensor)"."""
    if isinstance(nesting, tuple):
        return f"({', '.join(map(describe, nesting[1]))})"
    return str(nesting)
