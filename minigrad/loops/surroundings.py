"""A snapshot of all that a step can reach: its closure, its globals, `self`, and so on down.

It has two uses. If a snapshot after the step differs from one before, the step has a side effect
(effects.py). And if a later call finds the same snapshot, the step would only do the same again, so
its recording can be reused (reuse.py).

An attribute is followed only if some code on the way mentions its name, so a step that says
`self.W` pays nothing for `self.dataset`. Tensors count by shape and dtype alone: new weights change
nothing.
"""

from __future__ import annotations

import collections
import enum
import functools
import io
import itertools
import operator
import pickle
import random
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from minigrad.graph import Op
from minigrad.loops.inspection import (
    WAYS_OUT,
    Lineage,
    Origin,
    all_mentioned,
    lineage_of,
    origin_of,
    read_code,
)
from minigrad.tensors import NUMBERS, Tensor

MOST_THINGS = 2000
MOST_ITEMS = 64  # of a list, a dict or the like
MOST_ELEMENTS = 4096  # of an array
LUCK = "random numbers"  # the name of a generator's state

shape_and_dtype = operator.attrgetter("value.shape", "value.dtype")

# Each of these is its own fact.
_PLAIN = {int, bool, str, bytes, type(None), type(...), range, Op, np.ufunc, type(np.sum)}
_PLAIN |= {types.MemberDescriptorType, type(Lineage.slots)}  # a slot, and a named tuple's field

# Python looks these up though no code mentions them.
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_PROTOCOLS = """
    call wrapped get getattr getattribute getitem setitem missing contains iter next len
    enter exit bool int float index array neg pos abs invert eq ne lt le gt ge
"""
_IMPLIED = frozenset(
    [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")]
    + [f"__{name}__" for name in _PROTOCOLS.split()]
)
_CONSTRUCTORS = "__new__", "__init__"


class Surroundings:
    """The `things` that were reached, and a name and a fact for each."""

    contained = True  # the step has no way to anything else, such as the clock or a file
    abridged = False  # something was too large to look at in full
    iterator: str | None = None  # the name of one, whose progress no fact would show
    _inherited: tuple[type, ...] = ()  # minigrad's classes, from which the user's take methods

    def __init__(self, step: Callable[..., Any]) -> None:
        self.names: list[Any] = ["the step"]
        self.things: list[Any] = [step]
        self.mentions = [_IMPLIED]  # the names in each piece of code that was reached
        # By its owner's id: some attributes, and the names of those that have been reached.
        self._namespaces: dict[int, tuple[Mapping[str, Any], set[str]]] = {}

        facts: list[Any] = []
        tensors: list[Tensor] = []
        seen: dict[int, int] = {}
        while fresh := self.things[len(facts) : MOST_THINGS]:
            for thing in fresh:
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
            if self._namespaces and len(facts) == len(self.things):
                self._follow_mentions()
        self.facts, self.tensors = facts, tensors
        # Whether the step can depend on nothing but what is here.
        self.complete = self.contained and not self.abridged and len(facts) < MOST_THINGS

    def key(self) -> tuple[Any, ...]:
        """Equal for two snapshots in which a pure step does the same."""
        ids = [*map(id, self.tensors)]
        repeats = tuple(map(ids.index, ids)) if len(set(ids)) < len(ids) else None
        kinds = map(type, self.things)  # since 1 == True
        return *self.names, *self.facts, *kinds, *map(shape_and_dtype, self.tensors), repeats

    def _reach(self, names: Iterable[Any], things: Iterable[Any]) -> None:
        self.names += names
        self.things += things

    def _reach_as(self, name: Any, *things: Any) -> None:
        self._reach([name] * len(things), things)

    def _reach_if_mentioned(self, owner: Any, attributes: Mapping[str, Any]) -> None:
        self._namespaces.setdefault(id(owner), (attributes, set()))

    def _reach_members(self, lineage: Lineage) -> None:
        self._inherited += lineage.inherited
        for base in lineage.own:
            self._reach_if_mentioned(base, vars(base))

    def _follow_mentions(self) -> None:
        mentioned = all_mentioned(tuple(self.mentions), self._inherited)
        for attributes, followed in self._namespaces.values():
            if new := mentioned.intersection(attributes) - followed:
                followed |= new
                names = sorted(new)
                self._reach(names, map(attributes.get, names))

    # Each of these returns a fact about one kind of thing, and reaches what is inside it.

    def _function(self, name: str, function: types.FunctionType) -> Any:
        # Not its __module__, which functools.wraps copies from another function.
        code = read_code(function.__code__, function.__globals__.get("__name__"))
        self.mentions.append(code.names)
        self.contained &= code.contained
        if function.__closure__:
            self._reach(function.__code__.co_freevars, map(_contents, function.__closure__))
        if code.origin is Origin.USER:
            self._reach(code.globals, map(function.__globals__.get, code.globals))
            if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
                extras = function.__defaults__, function.__kwdefaults__, function.__dict__
                self._reach_as(f"a default or attribute of {function.__name__}", *extras)
        return code.identity

    def _method(self, name: str, method: Any) -> None:
        self._reach(("self", name), (method.__self__, method.__func__))

    def _builtin(self, name: str, builtin: Any) -> Any:
        self.contained &= builtin.__name__ not in WAYS_OUT
        self._reach_as(name, builtin.__self__)
        return builtin.__qualname__

    def _wrapper(self, name: str, wrapper: Any) -> None:
        parts = "func", "args", "keywords", "fget", "fset", "__func__"
        self._reach_as(name, *(getattr(wrapper, part, None) for part in parts))

    def _module(self, name: str, module: types.ModuleType) -> Any:
        origin = origin_of(module.__name__)
        self.contained &= origin is not Origin.FOREIGN
        if origin is Origin.USER:
            self._reach_if_mentioned(module, vars(module))
        return module

    def _class(self, name: str, kind: type) -> Any:
        lineage = lineage_of(kind)
        self.contained &= lineage.open or origin_of(kind.__module__) is Origin.TRUSTED
        self._reach_members(lineage)
        if name != "__class__":  # that one is for super(); any other may make an instance
            for base in lineage.own:
                self._reach(_CONSTRUCTORS, map(vars(base).get, _CONSTRUCTORS))
        return kind

    def _instance(self, name: str, thing: Any) -> Any:
        kind: Any = type(thing)
        lineage, attributes = lineage_of(kind), getattr(thing, "__dict__", {})
        if lineage.open and not lineage.own:  # such as a built-in layer, whose methods are not read
            self._reach(attributes, attributes.values())
            return len(attributes)
        if lineage.slots:
            attributes = attributes | {slot: getattr(thing, slot, None) for slot in lineage.slots}
        self._reach_members(lineage)
        self._reach_if_mentioned(thing, attributes)
        self.contained &= lineage.open
        return len(attributes) if lineage.open else _tallies(attributes)

    def _container(self, name: str, container: Any) -> Any:
        items = container.values() if isinstance(container, dict) else container
        fact: Any = len(items)
        if type(container) not in (dict, list, tuple):
            self._instance(name, container)
        if len(self.things) > MOST_THINGS:
            return fact
        if len(items) > MOST_ITEMS:
            self.abridged = True
            items = _both_ends(items)
        elif isinstance(container, dict):
            if _PLAIN.issuperset(map(type, container)):
                fact = tuple(container)
            else:
                items = [*items, *container]
        self._reach_as(name, *items)
        return fact

    def _array(self, name: str, array: Any) -> Any:
        if array.size > MOST_ELEMENTS or array.dtype.hasobject or type(array) is not np.ndarray:
            self.abridged = True
            flat = np.asarray(array).flat
            return flat[:MOST_ELEMENTS].tobytes() + flat[-MOST_ELEMENTS:].tobytes()
        return array.shape, array.dtype, array.tobytes()

    def _spelt_out(self, name: str, thing: Any) -> str:
        """Unlike ==, this tells 0.0 from −0.0, and finds NaN the same as NaN."""
        return repr(thing)

    def _generator(self, name: str, source: Any) -> None:
        self._reach_as(LUCK, state_of(source))

    def _iterator(self, name: str, iterator: Any) -> None:
        self.iterator, self.contained = name, False

    def _opaque(self, name: str, thing: Any) -> int:
        self.contained = False
        return id(thing)


@functools.lru_cache(maxsize=256)
def _look_for(kind: Any) -> Any:
    wrappers: Any = functools.partial, functools.partialmethod, functools.cached_property
    choices: list[tuple[Any, Any]] = [
        (types.FunctionType, Surroundings._function),
        (types.MethodType, Surroundings._method),
        (types.BuiltinFunctionType, Surroundings._builtin),
        (types.ModuleType, Surroundings._module),
        (float | np.generic | np.dtype | slice, Surroundings._spelt_out),
        (enum.Enum | enum.EnumType, Surroundings._spelt_out),
        (type, Surroundings._class),
        (dict | list | tuple | set | frozenset | collections.deque, Surroundings._container),
        (np.ndarray, Surroundings._array),
        ((*wrappers, property, staticmethod, classmethod), Surroundings._wrapper),
        (Tensor | io.IOBase | random.SystemRandom, Surroundings._opaque),
        (np.random.Generator | np.random.RandomState | random.Random, Surroundings._generator),
        (Iterator, Surroundings._iterator),
        (object, Surroundings._instance),
    ]
    return next(look for kinds, look in choices if issubclass(kind, kinds))


def state_of(source: Any) -> bytes:
    """Of a random generator, or of `random` or `np.random` themselves."""
    if isinstance(source, np.random.Generator):
        return pickle.dumps(source.bit_generator.state)
    return pickle.dumps(source.getstate() if hasattr(source, "getstate") else source.get_state())


def _tallies(attributes: Mapping[str, Any]) -> tuple[Any, ...]:
    """Where a library's object, such as a progress bar or a queue, shows that it has been used."""
    values = [*attributes.values()]
    numbers = [repr(x) for x in values if type(x) in NUMBERS]
    return *numbers, *(len(x) for x in values if type(x) in (list, collections.deque))


def _both_ends(items: Any) -> list[Any]:
    backwards = () if isinstance(items, set | frozenset) else reversed(items)
    return [item for end in (items, backwards) for item in itertools.islice(end, MOST_ITEMS // 2)]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None
