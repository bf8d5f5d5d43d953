"""A picture of all that a function can reach. Two that differ show a side effect.

Objects are followed whole, by the garbage collector's own links. Namespaces (globals, modules and
classes) lead to everything, so there only the names that some code on the way mentions are.
"""

from __future__ import annotations

import gc
import io
import itertools
import sys
import types
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from minigrad.graph import Op
from minigrad.tensors import Tensor

T = TypeVar("T")
_ATOMS = {int, float, complex, bool, str, bytes, type(None)}
# NumPy's functions keep no state, and following their code would lead to the whole interpreter.
_OPAQUE = Op, type(np.sum), types.CodeType, types.FrameType


def names_in(code: types.CodeType) -> set[str]:
    """The globals and attributes that a function's code mentions, its inner functions' too."""
    inner = (part for part in code.co_consts if isinstance(part, types.CodeType))
    return set(code.co_names).union(*map(names_in, inner))


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def side_effect_of(function: Any, run: Callable[[], T]) -> tuple[T, str | None]:
    """The result of `run`, which calls `function`, and what else that did, if anything."""
    before, heard = Snapshot(function), []

    def listen(frame: types.FrameType, event: str, called: Any) -> None:
        if event == "c_call" and (called is print or _writes(called)):
            heard.append("it prints, or writes to a file")

    profiler = sys.getprofile()
    try:
        sys.setprofile(profiler or listen)
        result = run()
    finally:
        if profiler is None:
            sys.setprofile(None)
    return result, next(iter(heard), None) or before.difference(Snapshot(function))


def _writes(method: Any) -> bool:
    return method.__name__ == "write" and isinstance(method.__self__, io.IOBase)


class Snapshot:
    """For each thing that was reached, the nearest variable's name, and a fact that would change."""

    def __init__(self, root: Any) -> None:
        self.facts: list[tuple[str, Any]] = []
        self._things: list[tuple[str, Any]] = [("something", root)]
        self._mentioned: set[str] = set()
        self._namespaces: dict[int, tuple[Mapping[str, Any], set[str]]] = {}
        seen: dict[int, int] = {}
        while len(self.facts) < len(self._things):
            for name, thing in self._things[len(self.facts) :]:
                if type(thing) in _ATOMS:
                    fact = thing if thing == thing else "NaN"
                elif (first := seen.setdefault(id(thing), len(self.facts))) < len(self.facts):
                    fact = first
                else:
                    fact = self._look(name, thing)
                self.facts.append((name, fact))
            for namespace, followed in self._namespaces.values():
                names = sorted(self._mentioned.intersection(namespace) - followed)
                self._things += [(name, namespace[name]) for name in names]
                followed.update(names)
        del self._things

    def difference(self, later: Snapshot) -> str | None:
        for (name, old), (_, new) in itertools.zip_longest(
            self.facts, later.facts, fillvalue=("", 0)
        ):
            if old != new:
                return f"it changes {name or 'something'}, which it closes over"
        return None

    def _look(self, name: str, thing: Any) -> Any:
        """A fact about the thing. What is inside it joins the queue."""
        kind = type(thing)
        if issubclass(kind, Tensor):
            return object.__hash__(thing) if kind is Tensor and thing.tracked else kind
        if issubclass(kind, _OPAQUE):
            return None
        if kind is types.FunctionType:
            self._function(name, thing)
        elif issubclass(kind, type):
            for base in filter(_is_foreign, thing.__mro__):
                self._mentioned.update(key for key in vars(base) if _is_operator(key))
                self._namespace(base, vars(base))
        elif issubclass(kind, types.ModuleType):
            if _is_foreign(thing):  # a library may keep a generator that its built-ins draw from
                self._namespace(thing, vars(thing))
                own = [*vars(thing).items()]
                self._things += [pair for pair in own if _is_native(type(pair[1]))]
        else:
            attributes = _attributes(thing)
            parts = [part for part in gc.get_referents(thing) if part is not attributes]
            self._things += [*attributes.items(), (name, kind)]
            self._things += [(name, part) for part in (*parts, *_state(thing))]
            return len(parts), len(attributes), _checksum(thing)
        return id(thing)

    def _function(self, name: str, function: types.FunctionType) -> None:
        code = function.__code__
        self._things += zip(code.co_freevars, map(contents, function.__closure__ or ()))
        if _is_foreign(sys.modules.get(function.__globals__.get("__name__", ""))):
            extras = function.__defaults__, function.__kwdefaults__, function.__dict__
            self._things += [(name, each) for each in extras]
            self._mentioned |= names_in(code)
            self._namespace(function.__globals__, function.__globals__)

    def _namespace(self, owner: Any, namespace: Mapping[str, Any]) -> None:
        self._namespaces.setdefault(id(owner), (namespace, set()))


def _is_foreign(owner: Any) -> bool:
    """Whether a module or a class is not minigrad's, whose caches are no side effect."""
    module = owner.__module__ if isinstance(owner, type) else getattr(owner, "__name__", "")
    return str(module).partition(".")[0] != "minigrad"


def _is_operator(name: str) -> bool:
    """Python looks these up, though no code mentions them. `forward` is what a module's call is."""
    return name == "forward" or (name[:2] == "__" and name not in ("__init__", "__annotations__"))


def _attributes(thing: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(thing, "__dict__"))
    except AttributeError:
        return {}


def _is_native(kind: type) -> bool:
    """Whether its instances may have a state that no link shows, but that pickling would."""
    return kind.__reduce__ is not object.__reduce__ and not issubclass(kind, _SHOWN)


_SHOWN: Any = (np.ndarray, np.dtype, np.ufunc, types.BuiltinFunctionType, types.MethodType, set)


def _state(thing: Any) -> Iterator[Any]:
    if type(thing) is np.ndarray and thing.dtype.hasobject:
        yield thing.tolist()
    elif isinstance(thing, types.GeneratorType) and thing.gi_frame:
        yield thing.gi_frame.f_lasti
    elif _is_native(type(thing)):
        try:
            with warnings.catch_warnings(action="ignore"):
                yield thing.__reduce__()[1:3]
        except Exception:  # it cannot be pickled, but may say how far it has come
            yield repr(thing) if isinstance(thing, Iterator) else None


def _checksum(thing: Any) -> int | None:
    if isinstance(thing, np.ndarray):
        changeable = thing.flags.writeable and not thing.dtype.hasobject
        return (
            zlib.crc32(np.ascontiguousarray(thing).reshape(-1).view("u1")) if changeable else None
        )
    try:
        return zlib.crc32(thing)
    except (TypeError, BufferError, ValueError):
        return None
