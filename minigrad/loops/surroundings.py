"""A snapshot of all that a step can reach: its closure, its globals, `self`, and so on down.

It has two uses. If a snapshot after the step differs from one before, the step has a side effect,
which compiled code would not repeat. And if a later call finds the same snapshot, the step would
only do the same again, so its recording can be reused. Tensors count by shape and dtype alone:
new weights change nothing.
"""

from __future__ import annotations

import collections
import functools
import io
import operator
import pickle
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from minigrad.graph import Op
from minigrad.loops.inspection import LIBRARIES, TRUSTED, lineage, package_of, read_code
from minigrad.seeding import generator
from minigrad.tensors import Tensor

shape_and_dtype = operator.attrgetter("value.shape", "value.dtype")

_DRAWS = "it draws random numbers"
_PLAIN = {int, bool, str, bytes, type(None), type(...), range, Op, np.ufunc}
_CALLED_UNSEEN = frozenset(
    [
        "forward",
        *(f"__{name}__" for name in ["call", "getattr", "getitem", "iter", "len", "bool", "get"]),
    ]
)
_MOST_THINGS, _MOST_ITEMS, _MOST_ELEMENTS = 5000, 64, 4096


class Surroundings:
    """The `things` that were reached, and a name and a fact for each. If they are `complete`, the
    step can depend on nothing else."""

    complete = True
    suspicion: str | None = None  # a side effect that no comparison would show

    def __init__(self, function: Callable[..., Any]) -> None:
        self.names: list[Any] = ["the step"]
        self.things: list[Any] = [function]
        self._mentioned = [_CALLED_UNSEEN]  # the names in all the code that was reached
        self._unmentioned: list[tuple[str, Any]] = []  # methods, and members of modules

        facts: list[Any] = []
        tensors: list[Tensor] = []
        seen: dict[int, int] = {}
        while len(facts) < len(self.things):
            if len(facts) > _MOST_THINGS:
                self.complete = False
                break
            for thing in self.things[len(facts) :]:
                kind: Any = type(thing)
                if kind is Tensor:
                    facts.append(None)
                    tensors.append(thing)
                elif kind in _PLAIN:
                    facts.append(thing)
                elif id(thing) in seen:
                    facts.append(seen[id(thing)])
                else:
                    position = seen[id(thing)] = len(facts)
                    facts.append(_look_for(kind)(self, self.names[position], thing))
            if self._unmentioned:
                self._follow_mentions()
        self.facts, self.tensors = facts, tensors

    def key(self) -> tuple[Any, ...]:
        """Equal for two snapshots in which a pure step does the same."""
        ids = [*map(id, self.tensors)]
        repeats = tuple(map(ids.index, ids)) if len(set(ids)) < len(ids) else None
        kinds = map(type, self.things)  # since 1 == True
        return *self.names, *self.facts, *kinds, *map(shape_and_dtype, self.tensors), repeats

    def watch(self) -> Callable[[], str | None]:
        """A function that will tell what has happened since, in words that follow "because"."""
        luck = generator().bit_generator.state

        def side_effect() -> str | None:
            if luck != generator().bit_generator.state:
                return _DRAWS
            later = Surroundings(self.things[0])
            for name, before, after in zip(self.names, self.facts, later.facts):
                if before != after:
                    return name if name is _DRAWS else f"it changes {name}, which it closes over"
            if self.key() != later.key() or any(map(operator.is_not, self.tensors, later.tensors)):
                return "it changes something that it closes over"
            return self.suspicion

        return side_effect

    def _reach(self, names: Iterable[Any], things: Iterable[Any]) -> None:
        self.names += names
        self.things += things

    def _reach_all(self, name: Any, *things: Any) -> None:
        self._reach([name] * len(things), things)

    def _follow_mentions(self) -> None:
        waiting, self._unmentioned = self._unmentioned, []
        mentioned = frozenset[str]().union(*self._mentioned)
        for name, member in waiting:
            if name in mentioned:
                self._reach_all(name, member)
            else:
                self._unmentioned.append((name, member))

    # Each of these returns a fact about one kind of thing, and reaches what is inside it.

    def _function(self, name: str, function: types.FunctionType) -> Any:
        code = read_code(function.__code__, function.__module__)
        self._mentioned.append(code.names)
        self.complete &= code.transparent
        if function.__closure__:
            self._reach(function.__code__.co_freevars, map(_contents, function.__closure__))
        if code.from_library:
            return code.identity
        if code.makes_generator:
            self.suspicion = _DRAWS
        if "random" in code.names:
            self._reach_all(_DRAWS, random, np.random)
        self._reach(code.globals, map(function.__globals__.get, code.globals))
        if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            extras = function.__defaults__, function.__kwdefaults__, function.__dict__
            self._reach_all(f"a default or attribute of {function.__name__}", *extras)
        return code.identity

    def _method(self, name: str, method: Any) -> None:
        self._reach(("self", name), (method.__self__, method.__func__))

    def _builtin(self, name: str, builtin: Any) -> Any:
        self._reach_all(name, builtin.__self__)
        return builtin.__qualname__

    def _wrapper(self, name: str, wrapper: Any) -> None:
        parts = ("func", "args", "keywords", "fget", "__func__")
        self._reach_all(name, *(getattr(wrapper, part, None) for part in parts))

    def _module(self, name: str, module: types.ModuleType) -> Any:
        package = package_of(module.__name__)
        if module.__name__ in ("random", "numpy.random"):
            self.complete = False
            self._generator(name, module)
        elif package not in LIBRARIES:
            self._unmentioned += vars(module).items()
        elif package not in TRUSTED:
            self.complete = False
        return module

    def _class(self, name: str, kind: type) -> Any:
        own, transparent = lineage(kind)
        self.complete &= transparent
        for owner in own:
            for key, member in vars(owner).items():
                if type(member) is not types.FunctionType:
                    if key[:2] != "__":
                        self._reach_all(key, member)
                elif key == "__init__" and name != "__class__":  # the step may make an instance
                    self._reach_all(key, member)
                else:
                    self._unmentioned.append((key, member))
        return kind

    def _instance(self, name: str, thing: Any) -> Any:
        kind: Any = type(thing)
        own, transparent = lineage(kind)
        if own:
            self._reach_all("__class__", kind)
        attributes = getattr(thing, "__dict__", None)
        self.complete &= transparent and attributes is not None
        if attributes is None:
            slots = getattr(thing, "__slots__", ())
            attributes = {slot: getattr(thing, slot, None) for slot in slots}
        self._reach(attributes, attributes.values())
        return len(attributes)

    def _container(self, name: str, container: Any) -> Any:
        items = [*container.values()] if isinstance(container, dict) else [*container]
        fact: Any = len(items)
        if len(items) > _MOST_ITEMS:
            self.complete = False
            del items[_MOST_ITEMS // 2 : -_MOST_ITEMS // 2]
        elif isinstance(container, dict):
            if _PLAIN.issuperset(map(type, container)):
                fact = tuple(container)
            else:
                items += container
        if type(container) not in (dict, list, tuple):
            attributes = getattr(container, "__dict__", None)
            self._reach(["__class__", name], [type(container), attributes])
        self._reach_all(name, *items)
        return fact

    def _array(self, name: str, array: Any) -> Any:
        if array.size > _MOST_ELEMENTS or array.dtype.hasobject or type(array) is not np.ndarray:
            self.complete = False
            flat = np.asarray(array).flat
            return flat[:_MOST_ELEMENTS].tobytes() + flat[-_MOST_ELEMENTS:].tobytes()
        return array.shape, array.dtype, array.tobytes()

    def _spelt_out(self, name: str, thing: Any) -> str:
        """Unlike ==, this tells 0.0 from −0.0, and finds NaN the same as NaN."""
        return repr(thing)

    def _generator(self, name: str, source: Any) -> None:
        if isinstance(source, random.SystemRandom):
            self.suspicion = _DRAWS
        elif isinstance(source, np.random.Generator):
            self._reach_all(_DRAWS, pickle.dumps(source.bit_generator.state))
        else:
            state = source.getstate() if hasattr(source, "getstate") else source.get_state(False)
            self._reach_all(_DRAWS, pickle.dumps(state))

    def _iterator(self, name: str, iterator: Any) -> None:
        self.suspicion, self.complete = f"it closes over the iterator {name}", False

    def _opaque(self, name: str, thing: Any) -> int:
        self.complete = False
        return id(thing)


@functools.lru_cache(maxsize=256)
def _look_for(kind: Any) -> Any:
    choices: list[tuple[Any, Any]] = [
        (types.FunctionType, Surroundings._function),
        (types.MethodType, Surroundings._method),
        (types.BuiltinFunctionType, Surroundings._builtin),
        (types.ModuleType, Surroundings._module),
        (type, Surroundings._class),
        (float | np.generic | np.dtype | slice, Surroundings._spelt_out),
        (dict | list | tuple | set | frozenset | collections.deque, Surroundings._container),
        (np.ndarray, Surroundings._array),
        (functools.partial | property | staticmethod | classmethod, Surroundings._wrapper),
        (np.random.Generator | np.random.RandomState | random.Random, Surroundings._generator),
        (Tensor | io.IOBase, Surroundings._opaque),
        (Iterator, Surroundings._iterator),
        (object, Surroundings._instance),
    ]
    return next(look for kinds, look in choices if issubclass(kind, kinds))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None
