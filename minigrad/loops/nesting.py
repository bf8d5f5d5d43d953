"""States, inputs and outputs may be tuples and dicts. The loops see flat lists."""

from collections.abc import Iterator, Sequence
from typing import Any

from minigrad.tensors import Tensor, Value, as_tensor

Nesting = Any  # None, LEAF, or (a tuple's type or a dict's keys, its items' nestings)
LEAF = "tensor"


def flatten(nest: Value, like: Nesting = None) -> tuple[list[Tensor], Nesting]:
    """The tensors in `nest`, and how they were arranged. A dict is read in the order of `like`."""
    if isinstance(nest, Tensor):
        return [nest], LEAF
    if nest is None:
        return [], None
    kind, models = like if type(like) is tuple else (None, ())
    if isinstance(nest, dict):
        kind = kind if type(kind) is tuple and set(kind) == nest.keys() else tuple(nest)
        nest = [nest[key] for key in kind]
    elif isinstance(nest, tuple):
        kind = type(nest)
    else:
        return [_leaf(nest)], LEAF
    leaves, nestings = [], []
    for item, model in zip(nest, (*models, *[None] * len(nest))):
        found, nesting = ([item], LEAF) if isinstance(item, Tensor) else flatten(item, model)
        leaves += found
        nestings.append(nesting)
    return leaves, (kind, tuple(nestings))


def _leaf(data: Value) -> Tensor:
    try:
        return as_tensor(data)
    except TypeError as error:
        if not isinstance(data, list):
            raise
        raise TypeError(
            "expected a tensor or a tuple of them, not this list; hold several parts in a tuple "
            "or a dict, or join the steps of a sequence with mg.stack"
        ) from error


def unflatten(leaves: Sequence[Value], nesting: Nesting) -> Value:
    return leaves[0] if nesting is LEAF else _rebuild(iter(leaves), nesting)


def _rebuild(leaves: Iterator[Value], nesting: Nesting) -> Value:
    if nesting is None:
        return None
    kind, items = nesting
    parts = [next(leaves) if item is LEAF else _rebuild(leaves, item) for item in items]
    return dict(zip(kind, parts)) if type(kind) is tuple else tuple.__new__(kind, parts)


def describe(nesting: Nesting) -> str:
    """Such as "(tensor, tensor)"."""
    if not isinstance(nesting, tuple):
        return str(nesting)
    kind, items = nesting
    if type(kind) is tuple:
        return f"{{{', '.join(f'{key!r}: {describe(item)}' for key, item in zip(kind, items))}}}"
    return f"({', '.join(map(describe, items))})"
