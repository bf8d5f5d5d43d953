"""Notices when a step changes something outside itself.

Compiled code runs a step's Python only once, so a counter would stop counting and noise would
freeze. Before the recording, this notes the contents of everything that the step can reach. It
compares them afterwards.
"""

from __future__ import annotations

import collections
import functools
import io
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.graph import Op
from minigrad.seeding import generator
from minigrad.tensors import Tensor

_INERT = {Tensor, Op, int, float, bool, str, bytes, type(None), range, slice, np.ufunc}
_LIBRARIES = sys.stdlib_module_names | {"numpy", "minigrad"}
_FRESH_ENTROPY = {"default_rng", "RandomState", "SystemRandom", "Random", "urandom"}
_MOST_ITEMS = 256  # of a longer container, this many are looked into at each end
_MOST_ELEMENTS = 1 << 16  # and of a larger array, this many
_RANDOM = "it draws random numbers"

Reader = Callable[[Any], Any]


class Surroundings:
    """What a function can reach, as it is now."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._seen: set[int] = set()
        self._noted: list[tuple[str, Reader, Any, Any]] = []
        self._certain: str | None = None
        self._note(_RANDOM, _shared_generators, None)
        self._pending: list[tuple[str, Any]] = [("self", function)]
        while self._pending:
            name, thing = self._pending.pop()
            if type(thing) not in _INERT and id(thing) not in self._seen:
                self._seen.add(id(thing))
                self._visit(name, thing)

    def change(self) -> str | None:
        """What has happened since, in words that complete "the step is impure because"."""
        for name, read, thing, before in self._noted:
            now = read(thing)
            if type(now) is list:
                same = len(now) == len(before) and all(map(operator.is_, now, before))
            else:
                same = now == before
            if not same:
                return name if name is _RANDOM else f"it changes {name}, which it closes over"
        return self._certain

    def _note(self, name: str, read: Reader, thing: Any) -> Any:
        contents = read(thing)
        self._noted.append((name, read, thing, contents))
        return contents

    def _visit(self, name: str, thing: Any) -> None:
        if isinstance(thing, types.FunctionType):
            self._visit_function(thing)
        elif isinstance(thing, types.MethodType):
            self._pending += [(name, thing.__self__), (name, thing.__func__)]
        elif isinstance(thing, types.BuiltinMethodType):
            self._pending.append((name, thing.__self__))
        elif isinstance(thing, functools.partial):
            self._pending += [(name, part) for part in (thing.func, thing.args, thing.keywords)]
        elif isinstance(thing, types.ModuleType):
            pass  # a function's visit looks at the attributes that it names
        elif isinstance(thing, np.ndarray):
            self._note(name, _bytes, thing)
        elif isinstance(thing, dict | list | tuple | set | collections.deque):
            self._pending += [(name, item) for item in self._note(name, _items, thing)]
        elif isinstance(thing, np.random.Generator | np.random.RandomState | random.Random):
            self._note(_RANDOM, _generator_state, thing)
        elif isinstance(thing, Iterator) and not isinstance(thing, io.IOBase):
            self._certain = f"it closes over the iterator {name}"
        elif isinstance(thing, type):
            if not _from_library(thing.__module__):
                self._visit_attributes(name, thing)
                self._pending += [(name, base) for base in thing.__bases__]
        else:
            self._visit_attributes(name, thing)
            self._pending.append((name, type(thing)))

    def _visit_attributes(self, name: str, thing: Any) -> None:
        if hasattr(thing, "__dict__"):
            self._note(f"an attribute of {name}", _items, vars(thing))
            self._pending += [item for item in vars(thing).items() if item[0] != "__annotations__"]
        elif hasattr(thing, "__slots__"):
            self._pending += zip(thing.__slots__, self._note(name, _slots, thing))

    def _visit_function(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._pending += [(name, value) for value in self._note(name, _cell, cell)]
        if _from_library(function.__module__):
            return
        names = _names(function.__code__)
        if not _FRESH_ENTROPY.isdisjoint(names) and function.__name__ != "__init__":
            self._certain = _RANDOM
        self._visit_attributes(function.__name__, function)
        self._pending += [
            ("a default", function.__defaults__),
            ("a default", function.__kwdefaults__),
        ]
        self._visit_globals(function.__globals__, names)

    def _visit_globals(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        used = [name for name in names if name in namespace]
        self._note("a global variable", lambda _: [*map(namespace.get, names)], None)
        for name in used:
            value = namespace[name]
            if not isinstance(value, types.ModuleType):
                self._pending.append((name, value))
            elif not _from_library(value.__name__) and id(value) not in self._seen:
                self._seen.add(id(value))
                self._visit_globals(vars(value), names)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that a function, or one inside it, mentions."""
    inner = (_names(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return tuple(set(code.co_names).union(*inner))


def _from_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _items(container: Any) -> list[Any]:
    return [*container.values()] if hasattr(container, "values") else [*container]


def _slots(thing: Any) -> list[Any]:
    return [getattr(thing, name, None) for name in thing.__slots__]


def _cell(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # the variable has no value yet
        return []


def _bytes(array: np.ndarray[Any, Any]) -> bytes:
    if array.size <= 2 * _MOST_ELEMENTS:
        return array.tobytes()
    return array.flat[:_MOST_ELEMENTS].tobytes() + array.flat[-_MOST_ELEMENTS:].tobytes()


def _generator_state(source: Any) -> Any:
    if isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, np.random.RandomState):
        _, key, *position = source.get_state()
        return key[:2].tobytes(), *position
    state = source.bit_generator.state
    return state if state["bit_generator"] == "PCG64" else repr(state)


def _shared_generators(_: None) -> Any:
    _, key, *position = np.random.get_state()
    return random.getstate(), key[:2].tobytes(), *position, _generator_state(generator())
