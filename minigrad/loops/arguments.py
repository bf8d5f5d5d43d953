"""The arguments and results of a function under `jit`.

Taking them apart item by item would cost more than a small step does. So, as `dataclasses` does, a
function is written for each arrangement:

    def match(arguments):
        x0, x1, = arguments
        if type(x0) is not c0 or x0.shape != c1 or x0.dtype != c2: return None
        ...
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.tensors import Tensor, Value

ATOMS = {int, float, complex, bool, str, bytes, type(None)}


def items_of(x: Any) -> list[tuple[Any, Any]] | None:
    """The keys and the items of a tuple, a list or a dict."""
    if type(x) is dict:
        return [*x.items()]
    return [*enumerate(x)] if type(x) is list or isinstance(x, tuple) else None


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """x, with the function applied to all in it that is no tuple, list or dict."""
    if (items := items_of(x)) is None:
        return function(x)
    new = [mapped(function, item) for _, item in items]
    if type(x) is dict:
        return dict(zip(x, new))
    return new if type(x) is list else tuple.__new__(type(x), new)


def calling(
    function: Callable[..., Any], given: Any, shown: Any, changed: Callable[[], Any]
) -> Any:
    """Call a function on `shown`, a `mapped` copy of the `given` arguments and options.

    What it does to a list or a dict in the copy is then done to the caller's own.
    """
    pairs = [(own, copy, items_of(copy)) for own, copy in zip(parts(given), parts(shown))]
    try:
        return function(*shown[0], **shown[1])
    finally:
        owns = {id(copy): own for own, copy, _ in pairs}
        for own, copy, before in pairs:
            after = items_of(copy) or []
            if [(key, id(x)) for key, x in before or ()] != [(key, id(x)) for key, x in after]:
                changed()
                items = {key: owns.get(id(x), x) for key, x in after}
                own.clear()
                own.update(items) if type(own) is dict else own.extend(items.values())


def parts(x: Any) -> Iterator[Any]:
    """x and all that is in it."""
    yield x
    for _, item in items_of(x) or ():
        yield from parts(item)


def leaves(x: Any) -> Iterator[Any]:
    return (part for part in parts(x) if items_of(part) is None)


def is_data(x: Any) -> bool:
    if type(x) in (np.ndarray, np.memmap) or isinstance(x, np.number):
        return bool(x.dtype.kind in "biuf" and x.dtype.isnative)
    return isinstance(x, Tensor)


def is_value(x: Any) -> bool:
    """Whether x counts by what it equals. Any other object counts by which one it is."""
    return type(x) in ATOMS or isinstance(x, np.generic | np.dtype | range | slice)


def same(a: Any, b: Any) -> bool:
    """Unlike ==, this tells 1 from 1.0 and 0.0 from −0.0, and NaN is NaN."""
    return a is b or (type(a) is type(b) and is_value(a) and repr(a) == repr(b))


def signature(x: Any) -> Any:
    """Equal for arguments that one trace may serve."""
    if isinstance(x, Tensor):
        return x.shape, x.dtype, x.tracked
    if type(x) is np.ndarray or is_data(x):
        return x.shape, x.dtype, type(x)
    if (items := items_of(x)) is not None:
        return type(x), *[(key, signature(item)) for key, item in items]
    return (type(x), repr(x)) if is_value(x) else id(x)


class Source:
    """The lines of a function, and the constants that they name."""

    def __init__(self, head: str) -> None:
        self.lines = [f"def function({head}):"]
        self.constants: dict[str, Any] = {"same": same}
        self.data: list[str] = []  # the variables that hold tensors and arrays

    def name(self, constant: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = constant
        return name

    def variable(self, expression: str) -> str:
        self.lines.append(f"    {(name := f'x{len(self.lines)}')} = {expression}")
        return name

    def refuse(self, *conditions: str) -> None:
        self.lines.append(f"    if {' or '.join(conditions)}: return None")

    def expect(self, expression: str, value: Any) -> None:
        name = self.name(value)
        self.refuse(f"{expression} is not {name} and not same({expression}, {name})")

    def expect_items(self, x: str, container: Any) -> list[tuple[str, Any]]:
        """Check that x has the keys of `container`. Return a variable for each of its items."""
        self.refuse(
            f"type({x}) is not {self.name(type(container))}", f"len({x}) != {len(container)}"
        )
        if type(container) is dict and container:
            self.refuse(f"[*{x}] != {self.name([*container])}")
        return [
            (self.variable(f"{x}[{self.name(key)}]"), item)
            for key, item in items_of(container) or ()
        ]

    def expect_arguments(self, x: str, example: Any) -> None:
        """Check that x has the signature of `example`, without keeping that alive."""
        if is_data(example):
            self.data.append(x)
            is_tensor = isinstance(example, Tensor)
            kind = self.name(Tensor if is_tensor else type(example))
            self.refuse(f"not isinstance({x}, {kind})" if is_tensor else f"type({x}) is not {kind}")
            array = self.variable(f"{x}._value") if is_tensor else x
            self.refuse(
                f"{array}.shape != {self.name(example.shape)}",
                f"{array}.dtype != {self.name(example.dtype)}",
                *[f"{x}.tracked is not {example.tracked}"] if is_tensor else (),
            )
        elif items_of(example) is not None:
            for pair in self.expect_items(x, example):
                self.expect_arguments(*pair)
        elif is_value(example):
            self.expect(x, example)
        else:
            self.refuse(f"id({x}) != {self.name(id(example))}")

    def built(self, nest: Any, expression_of: Callable[[Any], str]) -> str:
        """An expression that makes `nest` again, with new leaves."""
        if (items := items_of(nest)) is None:
            return expression_of(nest)
        if type(nest) is dict:
            return (
                "{"
                + "".join(f"{self.name(k)}: {self.built(x, expression_of)}, " for k, x in items)
                + "}"
            )
        listed = "".join(f"{self.built(x, expression_of)}, " for _, x in items)
        if type(nest) in (list, tuple):
            return f"[{listed}]" if type(nest) is list else f"({listed})"
        return f"tuple.__new__({self.name(type(nest))}, [{listed}])"

    def returning(self, expression: str) -> Callable[..., Value]:
        exec(_compiled("\n".join([*self.lines, f"    return {expression}"])), self.constants)
        function: Callable[..., Value] = self.constants.pop("function")
        return function


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> Any:
    return compile(text, "<minigrad.jit>", "exec")
