"""A snapshot of all that a step can reach: its closure, its globals, `self`, and so on down.

It has two uses. If a snapshot after the step differs from one before, the step has a side effect,
which compiled code would not repeat. And if a later call finds the same snapshot, the step would
only do the same again, so its recording can be reused. Tensors count by shape and dtype alone:
new weights change nothing.
"""

from __future__ import annotations

import collections
import dis
import functools
import io
import itertools
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from minigrad.graph import Op
from minigrad.tensors import Tensor

Named = Iterable[tuple[Any, Any]]
Seen = tuple[Any, Named]  # a fact about a thing, and what can be reached through it

DRAWS = "it draws random numbers"
_PLAIN_VALUES = {int, bool, str, bytes, type(None), type(...), range, Op, np.ufunc}
_TRUSTED = {"minigrad", "numpy", "math", "builtins", "operator", "_operator", "functools", "typing"}
_LIBRARIES = sys.stdlib_module_names | _TRUSTED
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_NEW_GENERATORS = {"default_rng", "RandomState", "SystemRandom", "Random", "urandom"}
# Code that mentions one of these may depend on something that a snapshot does not show.
_WAYS_OUT = {
    *("open", "input", "print", "getattr", "globals", "vars", "eval", "exec", "id", "__import__"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "datetime64"),
    *("value", "grad", "requires_grad", "name"),
}
_CALLED_UNSEEN = {
    "forward",
    *(f"__{n}__" for n in ["call", "getattr", "getitem", "iter", "len", "bool", "get"]),
}
_MOST_THINGS, _MOST_ITEMS, _MOST_ELEMENTS = 5000, 64, 4096


class Surroundings:
    """`facts` are pairs of a name and what it holds. They tell all only if `complete`."""

    complete = True
    suspicion: str | None = None  # a side effect that no comparison would show

    def __init__(self, function: Callable[..., Any]) -> None:
        facts: list[tuple[Any, Any]] = []
        self.facts = facts
        self.tensors: list[Tensor] = []
        self._mentioned = _CALLED_UNSEEN  # the names in all the code that was reached
        self._unmentioned: list[tuple[str, Any]] = []  # methods, and members of modules

        seen: dict[int, int] = {}
        pending: list[tuple[Any, Any]] = [("the step", function)]
        for name, thing in pending:  # which grows on the way
            kind = type(thing)
            if kind in _PLAIN_VALUES:
                facts.append((name, (kind, thing)))
            elif (earlier := seen.setdefault(id(thing), len(facts))) < len(facts):
                facts.append((name, earlier))
            elif kind is Tensor:
                self.tensors.append(thing)
                facts.append((name, (thing.value.shape, thing.value.dtype)))
            elif len(facts) < _MOST_THINGS:
                fact, inside = (_LOOKS.get(kind) or _look_for(kind))(self, name, thing)
                facts.append((name, fact))
                pending += inside
            else:
                self.complete = False
                break
            if self._unmentioned and len(facts) == len(pending):
                pending += self._newly_mentioned()
        self._keep_alive = pending  # so that no id comes round twice

    def change_in(self, later: Surroundings) -> str | None:
        """What the step did in between, in words that follow "because"."""
        for (name, before), (_, after) in zip(self.facts, later.facts):
            if before != after:
                return DRAWS if name is DRAWS else f"it changes {name}, which it closes over"
        same_tensors = all(map(operator.is_, self.tensors, later.tensors))
        if not same_tensors or len(self.facts) != len(later.facts):
            return "it changes something that it closes over"
        return self.suspicion

    def _newly_mentioned(self) -> Named:
        waiting, mentioned = self._unmentioned, self._mentioned
        self._unmentioned = [pair for pair in waiting if pair[0] not in mentioned]
        return [pair for pair in waiting if pair[0] in mentioned]

    def _function(self, name: str, function: types.FunctionType) -> Seen:
        code = _read(function.__code__, function.__module__)
        self._mentioned = self._mentioned | code.names
        self.complete &= code.transparent
        inside: list[tuple[Any, Any]] = []
        if function.__closure__:
            inside += zip(function.__code__.co_freevars, map(_contents, function.__closure__))
        if code.from_library:
            return code.identity, inside
        if code.makes_generator:
            self.suspicion = DRAWS
        if "random" in code.names:
            inside += [(DRAWS, random), (DRAWS, np.random)]
        space = function.__globals__
        inside += zip(code.globals, map(space.get, code.globals))
        if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            extras = function.__defaults__, function.__kwdefaults__, function.__dict__
            inside += [(f"a default or attribute of {function.__name__}", x) for x in extras]
        return code.identity, inside

    def _method(self, name: str, method: Any) -> Seen:
        return None, [("self", method.__self__), (name, method.__func__)]

    def _builtin(self, name: str, builtin: Any) -> Seen:
        return builtin.__qualname__, [(name, builtin.__self__)]

    def _wrapper(self, name: str, wrapper: Any) -> Seen:
        parts = ("func", "args", "keywords", "fget", "__func__")
        return type(wrapper), [(name, getattr(wrapper, part, None)) for part in parts]

    def _module(self, name: str, module: types.ModuleType) -> Seen:
        package = module.__name__.partition(".")[0]
        if module is random or module is np.random:
            self.complete = False
            return self._generator(name, module)
        if package not in _LIBRARIES:
            self._unmentioned += vars(module).items()
        elif package not in _TRUSTED:
            self.complete = False
        return module, ()

    def _class(self, name: str, kind: type) -> Seen:
        inside = []
        for owner in self._own_classes(kind):
            for key, member in vars(owner).items():
                if type(member) is not types.FunctionType:
                    if key[:2] != "__":
                        inside.append((key, member))
                elif key == "__init__" and name != "__class__":  # the step may make an instance
                    inside.append((key, member))
                else:
                    self._unmentioned.append((key, member))
        return kind, inside

    def _own_classes(self, kind: type) -> tuple[type, ...]:
        own, trusted = _lineage(kind)
        self.complete &= trusted
        return own

    def _container(self, name: str, container: Any) -> Seen:
        is_dict = isinstance(container, dict)
        items = [*container.values()] if is_dict else [*container]
        if len(items) > _MOST_ITEMS:
            self.complete = False
            ends = items[: _MOST_ITEMS // 2] + items[-_MOST_ITEMS // 2 :]
            return len(items), zip(itertools.repeat(name), ends)
        if type(container) not in (dict, list, tuple):
            items += [type(container), getattr(container, "__dict__", None)]
        keys = tuple(container) if is_dict else len(items)
        if is_dict and not _PLAIN_VALUES.issuperset(map(type, container)):
            self.complete, keys = False, len(items)
        return (type(container), keys), zip(itertools.repeat(name), items)

    def _array(self, name: str, array: Any) -> Seen:
        if array.size > _MOST_ELEMENTS or array.dtype.hasobject or type(array) is not np.ndarray:
            self.complete = False
            flat = np.asarray(array).flat
            return flat[:_MOST_ELEMENTS].tobytes() + flat[-_MOST_ELEMENTS:].tobytes(), ()
        return (array.shape, array.dtype, array.tobytes()), ()

    def _spelt_out(self, name: str, thing: Any) -> Seen:
        """Unlike ==, this tells 0.0 from −0.0, and finds NaN the same as NaN."""
        return (type(thing), repr(thing)), ()

    def _generator(self, name: str, source: Any) -> Seen:
        if isinstance(source, random.SystemRandom):
            self.suspicion = DRAWS
            return None, ()
        if isinstance(source, np.random.Generator):
            state = source.bit_generator.state
        else:
            state = source.getstate() if hasattr(source, "getstate") else source.get_state(False)
        return None, [(DRAWS, pickle.dumps(state))]

    def _iterator(self, name: str, iterator: Any) -> Seen:
        self.suspicion = f"it closes over the iterator {name}"
        return None, ()

    def _instance(self, name: str, thing: Any) -> Seen:
        kind = type(thing)
        if hasattr(thing, "__dict__"):
            inside = [*vars(thing).items()]
        else:
            self.complete = False
            inside = [(slot, getattr(thing, slot, None)) for slot in getattr(kind, "__slots__", ())]
        fact = kind, len(inside)
        return fact, [*inside, ("__class__", kind)] if self._own_classes(kind) else inside

    def _opaque(self, name: str, thing: Any) -> Seen:
        self.complete = False
        return id(thing), ()


_Look = Callable[[Surroundings, Any, Any], Seen]
_LOOKS: dict[type, _Look] = {
    types.FunctionType: Surroundings._function,
    types.MethodType: Surroundings._method,
    types.BuiltinFunctionType: Surroundings._builtin,
    types.ModuleType: Surroundings._module,
}


@functools.lru_cache(maxsize=256)
def _look_for(kind: Any) -> _Look:
    choices: list[tuple[Any, _Look]] = [
        (float | np.generic | np.dtype | slice, Surroundings._spelt_out),
        (type, Surroundings._class),
        (dict | list | tuple | set | frozenset | collections.deque, Surroundings._container),
        (np.ndarray, Surroundings._array),
        (functools.partial | property | staticmethod | classmethod, Surroundings._wrapper),
        (_GENERATORS, Surroundings._generator),
        (Tensor | io.IOBase, Surroundings._opaque),
        (Iterator, Surroundings._iterator),
        (object, Surroundings._instance),
    ]
    return next(look for kinds, look in choices if issubclass(kind, kinds))


class _Code(NamedTuple):
    identity: Any
    names: frozenset[str]  # the globals and attributes that it, or a function inside it, mentions
    globals: tuple[str, ...]
    from_library: bool
    makes_generator: bool
    transparent: bool


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType, module: str | None) -> _Code:
    blocks = [code]
    for block in blocks:
        blocks += [part for part in block.co_consts if isinstance(part, types.CodeType)]
    steps = [step for block in blocks for step in dis.get_instructions(block)]
    names = frozenset().union(*(block.co_names for block in blocks))
    used = tuple(sorted({step.argval for step in steps if step.opname.endswith("_GLOBAL")}))
    package = (module or "").partition(".")[0]
    if package in _LIBRARIES:
        return _Code(object(), names, used, True, False, package in _TRUSTED)
    transparent = _WAYS_OUT.isdisjoint(names) and all(s.opname != "IMPORT_NAME" for s in steps)
    return _Code(object(), names, used, False, not _NEW_GENERATORS.isdisjoint(names), transparent)


@functools.lru_cache(maxsize=256)
def _lineage(kind: type) -> tuple[tuple[type, ...], bool]:
    """The user's own classes among these bases, and whether the rest hold nothing hidden."""
    packages = {base: str(base.__module__).partition(".")[0] for base in kind.__mro__}
    own = tuple(base for base, package in packages.items() if package not in _LIBRARIES)
    plain = all(
        (base in own and "__slots__" not in vars(base)) or package in _TRUSTED | {"types", "abc"}
        for base, package in packages.items()
    )
    return own, plain


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None
