"""A picture of all that a function can reach. Two that differ show a side effect.

Objects are followed whole, by the garbage collector's own links. Namespaces (globals, modules and
classes) lead to everything, so there only the names that the user's code mentions are. The
attributes of the user's objects that it does not mention, such as a data set, get a short look.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import io
import itertools
import os
import random
import sys
import sysconfig
import types
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from minigrad.graph import Op
from minigrad.tensors import Tensor
from minigrad.tracing.blame import place

T = TypeVar("T")
MOST_UNMENTIONED = 20_000  # things
_ATOMS = {int, float, complex, bool, str, bytes, type(None)}
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_DRAWS = "it draws random numbers that are not mg.random's"
_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_SHOWN: Any = np.ndarray, np.dtype, np.ufunc, types.BuiltinFunctionType, types.MethodType, set


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals, attributes and keys that a function mentions, or its inner functions."""
    inner = (part for part in code.co_consts if isinstance(part, types.CodeType))
    strings = (part for part in code.co_consts if isinstance(part, str))
    return frozenset(code.co_names).union(strings, *map(names_in, inner))


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def side_effect_of(
    function: Any, run: Callable[[], T], briefly: bool = False
) -> tuple[T, str | None]:
    """The result of `run`, which calls `function`, and what else that did, if anything.

    Looking `briefly` leaves out the attributes that no code mentions.
    """
    unmentioned = 0 if briefly else MOST_UNMENTIONED
    before, heard = Snapshot(function, unmentioned), []

    def listen(frame: types.FrameType, event: str, called: Any) -> None:
        if event == "c_call" and _acts_unseen(called) and not _is_ours(frame.f_globals):
            heard.append(f"it prints, or uses a file or the like, by {called.__name__}(){place()}")

    profiler = sys.getprofile()
    try:
        if profiler is None:
            sys.setprofile(listen)
        result = run()
    finally:
        if profiler is None:
            sys.setprofile(None)
    return result, next(iter(heard), None) or before.difference(Snapshot(function, unmentioned))


def _acts_unseen(function: Any) -> bool:
    """Whether a native function may change what no snapshot shows. A lock ends as it began."""
    owner = function.__self__
    if function is print or isinstance(owner, io.IOBase) or function.__module__ == os.name:
        return True
    kind: Any = type(owner)
    if kind.__module__ in ("builtins", "_thread") or hasattr(kind, "__copy__"):
        return False
    try:
        return kind.__reduce_ex__ is object.__reduce_ex__ and not owner.__reduce_ex__(2)
    except TypeError:  # it keeps its state to itself, as a connection does
        return True


class Snapshot:
    """For each thing that was reached, the nearest variable's name and a fact that would change."""

    def __init__(self, root: Any, unmentioned: int) -> None:
        self.facts: list[tuple[str, Any]] = []
        self.things: list[tuple[str, Any]] = [("something", root)]
        self._mentioned = {"forward"}  # which is what calling a module means
        self._namespaces: dict[int, tuple[Mapping[str, Any], set[str]]] = {}
        self._seen: dict[int, int] = {}
        self._set_aside: list[tuple[str, Any]] | None = []
        self._walk(sys.maxsize)
        self.things += self._set_aside or ()
        self._set_aside = None
        self._walk(len(self.facts) + unmentioned)

    def _walk(self, most: int) -> None:
        while fresh := self.things[len(self.facts) : most]:
            for name, thing in fresh:
                if type(thing) in _ATOMS:
                    fact = thing if thing == thing else "NaN"
                elif (first := self._seen.setdefault(id(thing), len(self.facts))) < len(self.facts):
                    fact = first
                else:
                    fact = self._look(name, thing)
                self.facts.append((name, fact))
            for namespace, followed in self._namespaces.values():
                names = sorted(self._mentioned.intersection(namespace) - followed)
                self.things += [(name, namespace[name]) for name in names]
                followed.update(names)

    def difference(self, later: Snapshot) -> str | None:
        ended = "something", object()
        for (name, old), (_, new) in itertools.zip_longest(
            self.facts, later.facts, fillvalue=ended
        ):
            if old != new:
                return _DRAWS if name is _DRAWS else f"it changes {name}, which it closes over"
        return None

    def _look(self, name: str, thing: Any) -> Any:
        """A fact about the thing. What is inside it joins the queue."""
        kind = type(thing)
        if issubclass(kind, Tensor | Op | types.CodeType | types.FrameType):
            return id(thing)  # a trace shows all that is done with a tensor
        if kind is np.ndarray and not thing.dtype.hasobject:
            return _checksum(thing)
        if kind in (list, tuple, dict):  # a data set has millions of these, or of their items
            items = gc.get_referents(thing)
            others = [x for x in items if type(x) not in _ATOMS and not _is_dead(x)]
            self.things += [(name, x) for x in others]
            return len(others), [x if x == x else "NaN" for x in items if type(x) in _ATOMS]
        if kind is types.FunctionType:
            self._function(name, thing)
        elif issubclass(kind, type):
            for base in thing.__mro__:
                if is_the_users(home_of(base)):
                    self._mentioned.update(filter(_is_operator, vars(base)))
                    self._namespace(base, vars(base))
        elif issubclass(kind, types.ModuleType):
            if not _is_minigrad(vars(thing)):  # a library may keep the generator that it draws from
                self._namespace(thing, vars(thing))
                self.things += [
                    pair for pair in [*vars(thing).items()] if _is_native(type(pair[1]))
                ]
        else:
            name = _DRAWS if issubclass(kind, _GENERATORS) else name
            attributes = attributes_of(thing)
            own = name is not _DRAWS and bool(attributes) and is_the_users(home_of(kind))
            state = _state(thing)  # first, because it gives a generator a link to its frame
            parts = [part for part in gc.get_referents(thing) if part is not attributes]
            if own and self._set_aside is not None:
                self._namespace(thing, attributes)
                self._set_aside += attributes.items()
            else:
                self.things += [(key if own else name, part) for key, part in attributes.items()]
            self.things += [(name, part) for part in (kind, *parts, *state)]
            return len(parts), len(attributes), _checksum(thing)
        return id(thing)

    def _function(self, name: str, function: types.FunctionType) -> None:
        code = function.__code__
        self.things += zip(code.co_freevars, map(contents, function.__closure__ or ()))
        if is_the_users(function.__globals__):
            extras = function.__defaults__, function.__kwdefaults__, function.__dict__
            self.things += [(name, each) for each in extras]
            self._mentioned |= names_in(code)
            self._namespace(function.__globals__, function.__globals__)

    def _namespace(self, owner: Any, namespace: Mapping[str, Any]) -> None:
        self._namespaces.setdefault(id(owner), (namespace, set()))


def _is_dead(thing: Any) -> bool:
    """pandas keeps a weak reference to each view that it has made."""
    return type(thing) is weakref.ref and thing() is None


def home_of(kind: type) -> Mapping[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def _is_minigrad(module: Mapping[str, Any]) -> bool:
    return str(module.get("__name__")).partition(".")[0] == "minigrad"


def _is_ours(module: Mapping[str, Any]) -> bool:
    return _is_minigrad(module) or str(module.get("__name__")).startswith("numpy.")


def is_the_users(module: Mapping[str, Any]) -> bool:
    """A library's caches are no side effect. A module that imports minigrad is no such library."""
    if _is_minigrad(module) or module.get("__name__") in sys.builtin_module_names:
        return False
    is_installed = str(module.get("__file__")).startswith(_INSTALLED)
    imports = (vars(x) for x in module.values() if type(x) is types.ModuleType)
    return not is_installed or any(map(_is_minigrad, imports))


def _is_operator(name: str) -> bool:
    """Python looks these up, though no code mentions them."""
    return name[:2] == "__" and name not in ("__init__", "__annotations__", "__slotnames__")


def attributes_of(thing: Any) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _is_native(kind: Any) -> bool:
    """Whether its instances may have a state that no link shows, but that pickling would."""
    return kind.__reduce__ is not object.__reduce__ and not issubclass(kind, (*_SHOWN, type))


def _state(thing: Any) -> list[Any]:
    if type(thing) is np.ndarray and thing.dtype.hasobject:
        return [thing.tolist()]
    if type(thing) is weakref.ref:
        return [thing()]
    if type(thing) is types.GeneratorType and thing.gi_frame:
        return [thing.gi_frame.f_lasti]
    if isinstance(thing, Iterator):  # few can be pickled, but their own fields say where they are
        return [ctypes.string_at(id(thing), type(thing).__basicsize__)[object.__basicsize__ :]]
    try:
        return [thing.__reduce__()[1:3]] if _is_native(type(thing)) else []
    except Exception:  # it cannot be pickled
        return []


def _checksum(thing: Any) -> int | None:
    if isinstance(thing, np.ndarray):
        if not thing.flags.writeable or thing.dtype.hasobject:
            return None
        thing = thing.ravel().view("u1")
    elif hasattr(type(thing), "__dlpack__"):  # another library's array
        with contextlib.suppress(Exception):
            thing = np.from_dlpack(thing).tobytes()
    try:
        return zlib.crc32(thing)
    except (TypeError, BufferError, ValueError):
        return None
