"""What stays live under `jit`, beside the arguments and the values of tensors.

That is the function's own variables, and each attribute of a module or an optimizer that it was
seen to use. A trace serves for as long as they are what they were.
"""

from __future__ import annotations

import dis
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from minigrad.loops.arguments import Source, items_of, leaves, same
from minigrad.loops.snapshot import contents
from minigrad.modes import traced
from minigrad.tensors import Changes, Tensor, Watched

T = TypeVar("T")
MOST_ITEMS = 256  # in a list or a dict whose items are live too; a longer one is data
ABSENT = object()

Write = tuple[dict[str, Any], str, Any]  # an object's attributes, a name among them, and its value

_watchers: list[None] = []


def watching_attributes(run: Callable[[], T]) -> T:
    """`run()`, during which the trace hears of each attribute that is read."""

    def noted(thing: Watched, name: str) -> Any:
        traced("attribute", thing, name)
        return object.__getattribute__(thing, name)

    try:
        _watchers.append(None)
        Watched.__getattribute__ = noted  # type: ignore[assignment, method-assign]
        return run()
    finally:
        del _watchers[-1:]
        if not _watchers:  # at other times, reading an attribute should cost nothing
            del Watched.__getattribute__


def attributes_of(thing: Watched) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(thing, "__dict__")
    return attributes


def set_attributes(writes: list[Write]) -> None:
    for own, name, value in writes:
        own[name] = value
        if value is ABSENT:
            del own[name]
        Changes.attributes += 1


def python_function(function: Any) -> types.FunctionType | None:
    """The function that a user wrote, behind any decorator, method or module."""
    function = inspect.unwrap(function)
    if isinstance(function, types.FunctionType):
        return function
    for name in "__func__", "func", "forward":
        if callable(inner := getattr(function, name, None)):
            return python_function(inner)
    return None


@functools.lru_cache(maxsize=256)
def _globals_read(code: types.CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_read(c) for c in code.co_consts if type(c) is types.CodeType))


class Guards:
    """Made before a function is traced. The trace then adds the attributes."""

    def __init__(self, function: types.FunctionType | None) -> None:
        closure = function.__closure__ if function else None
        self.cells = [(cell, contents(cell)) for cell in closure or ()]
        self.globals = function.__globals__ if function else {}
        names = sorted(_globals_read(function.__code__) & self.globals.keys()) if function else []
        self.names = {name: self.globals[name] for name in names}
        # By the owner's id: a reference to it, and what each attribute was when it was first used.
        self.used: dict[int, tuple[weakref.ref[Watched], dict[str, Any]]] = {}
        self.attributes: list[Write] = []
        self.tensors: list[tuple[Tensor, Any]] = []

    def note(self, thing: Watched, name: str) -> None:
        if id(thing) not in self.used or self.used[id(thing)][0]() is not thing:
            self.used[id(thing)] = weakref.ref(thing), {}
        own, seen = attributes_of(thing), self.used[id(thing)][1]
        for each in [*own, name] if name == "__dict__" else [name]:
            seen.setdefault(each, _attribute(own, each))

    def close(self, tensors: Iterable[Tensor]) -> tuple[list[Write], list[Write]]:
        """End the trace. Return the attributes that it has changed, as they were and are."""
        alive = ((x, seen) for ref, seen in self.used.values() if (x := ref()) is not None)
        self.attributes = [(attributes_of(x), *pair) for x, seen in alive for pair in seen.items()]
        self.tensors, self.used = [(x, _facts(x)) for x in tensors], {}
        old = [
            (own, name, value)
            for own, name, value in self.attributes
            if name != "__dict__" and not same(_attribute(own, name), value)
        ]
        return old, [(own, name, _attribute(own, name)) for own, name, _ in old]

    def values(self) -> list[Any]:
        variables = [*(value for _, value in self.cells), *self.names.values()]
        return variables + [value for _, _, value in self.attributes]

    def reach(self, x: Tensor) -> bool:
        """Whether the function may have come by x in one of these ways."""
        return any(
            leaf is x for value in self.values() if _is_small(value) for leaf in leaves(value)
        )

    def hold(self) -> bool:
        """Whether the attributes are the same. They cannot change unless `Changes` counts it."""
        return all(same(_attribute(own, name), old) for own, name, old in self.attributes) and all(
            _facts(x) == facts for x, facts in self.tensors
        )

    def write(self, source: Source) -> None:
        """Add the checks of what can change at any time."""
        for cell, value in self.cells:
            source.expect(f"{source.name(contents)}({source.name(cell)})", value)
        for name, value in self.names.items():
            source.expect(f"{source.name(self.globals)}.get({name!r})", value)
        containers = {id(x): x for x in self.values() if items_of(x) is not None and _is_small(x)}
        for container in containers.values():
            _expect_contents(source, container)


def _attribute(own: dict[str, Any], name: str) -> Any:
    return len(own) if name == "__dict__" else own.get(name, ABSENT)


def _facts(x: Tensor) -> Any:
    return x.shape, x.dtype, x.tracked, bool(x.leaf_notes and x.leaf_notes.hooks)


def _is_small(x: Any, depth: int = 3) -> bool:
    if not isinstance(x, tuple | list | dict):
        return True
    fits = depth > 0 and len(x) <= MOST_ITEMS
    return fits and all(_is_small(item, depth - 1) for _, item in items_of(x) or ())


def _expect_contents(source: Source, container: Any) -> None:
    if not isinstance(container, tuple):
        for variable, item in source.expect_items(source.name(container), container):
            source.expect(variable, item)
    for _, item in items_of(container) or ():
        if items_of(item) is not None:
            _expect_contents(source, item)
