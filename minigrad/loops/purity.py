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
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.graph import Op
from minigrad.seeding import generator
from minigrad.tensors import Array, Tensor

_INERT = {Tensor, Op, int, float, bool, str, bytes, type(None), range, slice, np.ufunc}
_LIBRARIES = sys.stdlib_module_names | {"numpy", "minigrad"}
_NEW_GENERATORS = {"default_rng", "RandomState", "SystemRandom", "Random", "urandom"}
_ALWAYS_IN_USE = {"__call__", "__getitem__", "forward"}
_LOOKED_INTO = 256  # items at each end of a long container; all are checked for being replaced
_COMPARED = 1 << 15  # elements at each end of a large array
_DRAWS = "it draws random numbers"


class Surroundings:
    """What a function can reach, as it is now."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._noted: list[tuple[str, Callable[[Any], Any], Any, Any]] = []
        self._suspicion: str | None = None
        self._mentioned = set(_ALWAYS_IN_USE)  # the names in the code that was reached
        self._namespaces: list[Any] = []  # of classes and modules: only those names count there
        self._note(_DRAWS, _generator_state, generator())

        seen: set[int] = set()
        pending: list[tuple[str, Any]] = [("the step", function)]
        while pending:
            for name, thing in pending:  # which grows on the way
                if type(thing) not in _INERT and id(thing) not in seen:
                    seen.add(id(thing))
                    pending += self._inside(name, thing)
            members = (
                (name, space[name])
                for space in self._namespaces
                for name in self._mentioned & space.keys()
            )
            pending = [(n, x) for n, x in members if type(x) not in _INERT and id(x) not in seen]
        for space in self._namespaces:
            self._watch_names(space, self._mentioned)
        # Reading the global generators takes longer than a recording, so it needs a reason.
        if "random" in self._mentioned or id(random) in seen or id(np.random) in seen:
            self._note(_DRAWS, _generator_state, random)
            self._note(_DRAWS, _generator_state, np.random)

    def change(self) -> str | None:
        """What has happened since, in words that complete "the step is impure because"."""
        for name, read, thing, before in self._noted:
            now = read(thing)
            if type(now) is list:
                same = len(now) == len(before) and all(map(operator.is_, now, before))
            else:
                same = now == before
            if not same:
                return name if name is _DRAWS else f"it changes {name}, which it closes over"
        return self._suspicion

    def _note(self, name: str, read: Callable[[Any], Any], thing: Any) -> Any:
        contents = read(thing)
        self._noted.append((name, read, thing, contents))
        return contents

    def _watch_names(self, space: Any, names: Any) -> None:
        self._note("a global or class variable", lambda _: [*map(space.get, names)], None)

    def _inside(self, name: str, thing: Any) -> list[tuple[str, Any]]:
        """Note what `thing` holds, and return what can be reached through it."""
        if isinstance(thing, types.FunctionType):
            return self._inside_function(thing)
        if isinstance(thing, types.MethodType):
            return [("self", thing.__self__), (name, thing.__func__)]
        if isinstance(thing, types.ModuleType | type):
            for owner in getattr(thing, "__mro__", [thing]):
                if not _from_library(getattr(owner, "__module__", owner.__name__)):
                    self._namespaces.append(vars(owner))
        elif isinstance(thing, np.ndarray):
            self._note(name, _bytes, thing)
        elif isinstance(thing, dict | list | tuple | set | collections.deque):
            items = self._note(name, _items, thing)
            return [(name, x) for x in items[:_LOOKED_INTO] + items[_LOOKED_INTO:][-_LOOKED_INTO:]]
        elif isinstance(thing, random.SystemRandom):
            self._suspicion = _DRAWS
        elif isinstance(thing, np.random.Generator | np.random.RandomState | random.Random):
            self._note(_DRAWS, _generator_state, thing)
        elif isinstance(thing, Iterator) and not isinstance(thing, io.IOBase):
            self._suspicion = f"it closes over the iterator {name}"
        elif isinstance(thing, types.BuiltinMethodType):
            return [(name, thing.__self__)]
        elif isinstance(thing, functools.partial):
            return [(name, part) for part in (thing.func, thing.args, thing.keywords)]
        elif isinstance(thing, property | staticmethod | classmethod):
            return [(name, thing.fget if isinstance(thing, property) else thing.__func__)]
        elif not isinstance(thing, Tensor):
            return [*self._attributes(name, thing), (name, type(thing))]
        return []

    def _inside_function(self, function: types.FunctionType) -> list[tuple[str, Any]]:
        found = []
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            found += [(name, value) for value in self._note(name, _contents, cell)]
        if _from_library(function.__module__):
            return found
        names, space = _names(function.__code__), function.__globals__
        if not _NEW_GENERATORS.isdisjoint(names):
            self._suspicion = _DRAWS
        self._mentioned |= names
        self._watch_names(space, names)
        found += [(name, space[name]) for name in names & space.keys()]
        found += [("a default", function.__defaults__), ("a default", function.__kwdefaults__)]
        return found + self._attributes(function.__name__, function)

    def _attributes(self, name: str, thing: Any) -> list[tuple[str, Any]]:
        if hasattr(thing, "__dict__"):
            self._note(f"an attribute of {name}", _items, vars(thing))
            return [*vars(thing).items()]
        return [(name, value) for value in self._note(name, _slots, thing)]


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that a function, or one inside it, mentions."""
    inner = (_names(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _from_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _items(container: Any) -> list[Any]:
    return [*container.values()] if isinstance(container, dict) else [*container]


def _slots(thing: Any) -> list[Any]:
    return [getattr(thing, name, None) for name in getattr(thing, "__slots__", ())]


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # the variable has no value yet
        return []


def _bytes(array: Array) -> bytes:
    if array.size <= 2 * _COMPARED:
        return array.tobytes()
    return array.flat[:_COMPARED].tobytes() + array.flat[-_COMPARED:].tobytes()


def _generator_state(source: Any) -> Any:
    if isinstance(source, np.random.Generator):
        return pickle.dumps(source.bit_generator.state)
    if source is random or isinstance(source, random.Random):
        return source.getstate()
    return pickle.dumps(source.get_state(legacy=False))
