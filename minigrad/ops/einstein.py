"""`einsum`, in transposes, reshapes, sums and one product for each operand after the first."""

import functools
import math
import re
import string
from typing import NamedTuple

from minigrad.ops.elementwise import multiply
from minigrad.ops.indexing import Each, getitem
from minigrad.ops.products import matmul
from minigrad.ops.reductions import sum
from minigrad.ops.shapes import moveaxis, reshape, transpose
from minigrad.tensors import Shape, Tensor, Value, shape_of

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
_EXPECTED = "einsum needs subscripts such as '...ij,jk->...ik', not"


class _Term(NamedTuple):
    """An operand, with an index for each axis: a letter, or a digit for an axis of `...`."""

    x: Value
    indices: str

    def arranged(self, groups: list[str], least: int = 0) -> Value:
        """x with one axis for each group of indices, of size 1 if it has none of them.

        Those at the front are left to broadcasting, while `least` axes remain.
        """
        x, sizes = self.x, dict(zip(self.indices, shape_of(self.x)))
        order = tuple(self.indices.index(i) for i in "".join(groups) if i in sizes)
        if order != tuple(sorted(order)):
            x = transpose(x, order)
        while len(groups) > least and groups[0] not in sizes:
            groups = groups[1:]
        return _shaped(x, tuple(math.prod(sizes.get(i, 1) for i in group) for group in groups))

    def only(self, needed: str) -> "_Term":
        """Take the diagonal where an index repeats, and sum over those that are not needed."""
        x, indices = self
        for i in indices:
            if (count := indices.count(i)) > 1:
                x = moveaxis(x, [n for n, j in enumerate(indices) if j == i], range(-count, 0))
                x = getitem(x, (..., *[Each(x.shape[-1])] * count))
                indices = indices.replace(i, "") + i
        axes = tuple(n for n, i in enumerate(indices) if i not in needed)
        return _Term(sum(x, axes) if axes else x, _among(indices, needed))


def einsum(subscripts: str, *operands: Value) -> Tensor:
    """Multiply the operands, from left to right, and sum over the indices that the result lacks.

    >>> mg.einsum("bhd,hde->bhe", mg.tensor(np.ones((5, 2, 3))), np.ones((2, 3, 4))).shape
    (5, 2, 4)
    """
    if not isinstance(subscripts, str):
        raise ValueError(f"{_EXPECTED} {subscripts!r}")
    axes, output = _parse(subscripts, *map(shape_of, operands))
    terms = [_Term(_shaped(x, shape), indices) for x, (shape, indices) in zip(operands, axes)]
    total = terms.pop(0)
    while terms:
        term = terms.pop(0)
        total = _contract(total, term, output + "".join(later.indices for later in terms))
    return total.only(output).arranged([*output])


def _contract(a: _Term, b: _Term, needed: str) -> _Term:
    """The needed indices are never merged or reordered, so a batch axis can still be followed."""
    a, b = a.only(needed + b.indices), b.only(needed + a.indices)
    if needed[:1] not in a.indices:  # the batch goes on the left, and a weight on the right
        a, b = b, a
    kept, summed = _among(a.indices + b.indices, needed), _without(a.indices, needed)
    if not summed:
        return _Term(multiply(a.arranged([*kept]), b.arranged([*kept])), kept)
    row = _without(_among(a.indices, kept)[-1:], b.indices)
    column = _without(b.indices, a.indices)[-1:]
    stack = _without(kept, row + column)
    y = matmul(a.arranged([*stack, row, summed], 2), b.arranged([*stack, summed, column], 2))
    shape = y.shape[:-2] + y.shape[-2:-1] * len(row) + y.shape[-1:] * len(column)
    return _Term(_shaped(y, shape), stack + row + column)


@functools.lru_cache(maxsize=256)
def _parse(subscripts: str, *shapes: Shape) -> tuple[list[tuple[Shape, str]], str]:
    """Each operand's shape and indices, without the axes that broadcast, and the result's."""
    text = subscripts.replace(" ", "")
    if not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text):
        raise ValueError(f"{_EXPECTED} {subscripts!r}")
    inputs, arrow, output = text.partition("->")
    names = inputs.split(",")
    problem = f"einsum cannot take {subscripts!r} with shapes {[*shapes]}:"
    if len(names) != len(shapes):
        raise ValueError(f"{problem} the subscripts are for {len(names)} operands")

    sizes: dict[str, int] = {}
    for n, (name, shape) in enumerate(zip(names, shapes)):
        names[n] = name.replace("...", string.digits[: len(shape) - len(name) + 3][::-1])
        if len(names[n]) != len(shape):
            raise ValueError(f"{problem} {name!r} needs one letter for each axis of {shape}")
        for i, size in zip(names[n], shape):
            if sizes.get(i, 1) == 1:
                sizes[i] = size
            if size not in (1, sizes[i]) or size != shape[names[n].index(i)]:
                raise ValueError(f"{problem} the sizes of {i if i.isalpha() else '...'} differ")

    dots = _among(string.digits[::-1], "".join(sizes))
    once = sorted(i for i in inputs if i.isalpha() and inputs.count(i) == 1)
    output = output.replace("...", dots) if arrow else dots + "".join(once)
    if _among(output, "".join(sizes)) != output or dots not in output:
        raise ValueError(f"{problem} the result takes the operands' indices once, and any '...'")
    axes = []
    for name, shape in zip(names, shapes):
        full = "".join(i for i, size in zip(name, shape) if size == sizes[i])
        axes.append((tuple(sizes[i] for i in full), full))
    return axes, output


@functools.lru_cache(maxsize=1024)
def _among(indices: str, others: str) -> str:
    return "".join(i for i in dict.fromkeys(indices) if i in others)


@functools.lru_cache(maxsize=1024)
def _without(indices: str, others: str) -> str:
    return "".join(i for i in indices if i not in others)


def _shaped(x: Value, shape: Shape) -> Value:
    return x if getattr(x, "shape", None) == shape else reshape(x, shape)
