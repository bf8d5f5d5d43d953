"""What stays live under `jit`, beside the arguments and the values of tensors.

That is each attribute of a module or an optimizer that the function was seen to use, the variables
of the user's functions that it leads to, and the attributes of other objects that those mention.
A trace serves while they are what they were.
"""

from __future__ import annotations

import dataclasses
import dis
import operator
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minigrad.loops.arguments import Source, is_data, is_value, same
from minigrad.loops.snapshot import attributes_of, contents, home_of, is_the_users
from minigrad.modes import traced
from minigrad.tensors import Changes, Tensor, Watched

T = TypeVar("T")
MOST_ITEMS = 256  # in a list or a dict whose items are live too; a longer one is data
MOST_BYTES = 4096  # likewise, in an array
MOST_PARTS = 1024  # items in all, however they are nested
MOST_OBJECTS = 100  # of the user's, whose attributes are followed
ABSENT = object()
_BY_ANY_NAME = {"vars", "getattr", "asdict", "astuple", "__dict__"}  # these reach any attribute

Write = tuple[weakref.ref[Watched], str, Any]  # an object, an attribute's name, and its value

_watchers: list[None] = []


def watching_attributes(run: Callable[[], T]) -> T:
    """`run()`, during which the trace hears of each attribute that is read."""

    def noted(thing: Watched, name: str) -> Any:
        traced("attribute", thing, name)
        return object.__getattribute__(thing, name)

    try:  # around `run` nothing is called, so neither Ctrl-C nor another thread can come between
        _watchers[:0] = [None]
        Watched.__getattribute__ = noted  # type: ignore[assignment, method-assign]
        return run()
    finally:
        del _watchers[-1:]
        if not _watchers:  # at other times, reading an attribute should cost nothing
            del Watched.__getattribute__


def set_attributes(writes: list[Write]) -> None:
    for owner, name, value in writes:
        own = attributes_of(owner())
        own[name] = value
        if value is ABSENT:
            del own[name]
        Changes.attributes += 1


def python_function(function: Any) -> types.FunctionType | None:
    """The function that a user wrote, behind a library's decorator, a method or a partial."""
    if isinstance(function, types.FunctionType):
        if hasattr(function, "__wrapped__") and not is_the_users(function.__globals__):
            return python_function(function.__wrapped__)
        return function
    if isinstance(function, types.MethodType | staticmethod | classmethod):
        return python_function(function.__func__)
    if isinstance(function, partial):
        return python_function(function.func)
    method = function.fget if isinstance(function, property) else type(function).__call__
    return method if isinstance(method, types.FunctionType) else None


class Mentions(NamedTuple):
    """The names in some code, by how it uses them."""

    globals: frozenset[str] = frozenset()
    attributes: frozenset[str] = frozenset()
    methods: frozenset[str] = frozenset()

    def __or__(self, other: Mentions) -> Mentions:
        return Mentions(*map(frozenset.union, self, other))


@lru_cache(maxsize=256)
def _mentions(code: types.CodeType) -> Mentions:
    names: dict[str, set[str]] = {kind: set() for kind in Mentions._fields}
    for each in dis.get_instructions(code):
        if "GLOBAL" in each.opname:
            names["globals"].add(each.argval)
        elif each.opname == "LOAD_METHOD" or ("_ATTR" in each.opname and "NULL" in each.argrepr):
            names["methods"].add(each.argval)
        elif "_ATTR" in each.opname:
            names["attributes"].add(each.argval)
    inner = (_mentions(part) for part in code.co_consts if type(part) is types.CodeType)
    return reduce(operator.or_, inner, Mentions(*map(frozenset, names.values())))


class Guards:
    """Made before a function is traced. The trace then adds the attributes."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.functions: set[types.FunctionType] = set()
        self.names = Mentions(methods=frozenset({"__getattr__", "__getitem__"}))  # in their code
        self.objects: dict[int, Any] = {}  # the user's plain ones, of which those names are live
        self.defaults: list[Any] = []
        self.cells: dict[int, tuple[types.CellType, Any]] = {}
        self.variables: dict[tuple[int, str], tuple[Callable[[], Any], Any]] = {}
        # By the owner's id: a reference to it, and what each attribute was when it was first used.
        self.used: dict[int, tuple[weakref.ref[Watched], dict[str, Any]]] = {}
        self.attributes: list[Write] = []
        self.tensors: list[tuple[Tensor, Any]] = []
        for x in roots:
            self._follow(x)

    def _add(self, function: types.FunctionType) -> None:
        self.functions.add(function)
        self.names |= (names := _mentions(function.__code__))
        for thing in [*self.objects.values()]:
            self._watch_object(thing, names)
        for cell in function.__closure__ or ():
            self._follow(self.cells.setdefault(id(cell), (cell, contents(cell)))[1])
        for name in sorted(names.globals & function.__globals__.keys()):
            self._watch(function.__globals__, name, partial(function.__globals__.get, name))
        for value in *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values():
            self.defaults.append(value)
            self._follow(value)

    def _follow(self, value: Any) -> None:
        for x in _parts(value):
            function = python_function(x)
            if function and function not in self.functions and is_the_users(function.__globals__):
                self._add(function)
            if type(x) is types.MethodType:
                self._follow(x.__self__)
            elif type(x) is partial:
                self._watch(x, "arguments", partial(tuple, (x.args, x.keywords)))
            elif len(self.objects) < MOST_OBJECTS and id(x) not in self.objects and _is_plain(x):
                self.objects[id(x)] = x
                self._watch_object(x, self.names)

    def _watch_object(self, thing: Any, names: Mentions) -> None:
        classes = thing.__mro__ if isinstance(thing, type) else type(thing).__mro__
        reads_any = not _BY_ANY_NAME.isdisjoint(names.globals | names.attributes | names.methods)
        for owner in thing, *(each for each in classes if is_the_users(home_of(each))):
            namespace = attributes_of(owner)
            is_open = reads_any and owner is thing and len(namespace) <= MOST_ITEMS
            self._watch(owner, "an object's set of attributes", namespace.__len__)
            for name, value in [*namespace.items()]:
                is_read = name in names.attributes
                is_called = name in names.methods and not (is_value(value) or is_data(value))
                if type(value) is types.MemberDescriptorType:  # one of its __slots__
                    if reads_any or is_read or is_called:
                        self._watch(thing, name, partial(getattr, thing, name, None))
                elif is_open or is_read or is_called:
                    self._watch(owner, name, partial(namespace.get, name))

    def _watch(self, owner: Any, name: str, read: Callable[[], Any]) -> None:
        value = read()
        is_library = type(value) is types.ModuleType and not is_the_users(vars(value))
        if not is_library and (id(owner), name) not in self.variables:
            self.variables[id(owner), name] = read, value
            self._follow(value)

    def note(self, thing: Watched, name: str) -> None:
        if id(thing) not in self.used or self.used[id(thing)][0]() is not thing:
            self.used[id(thing)] = weakref.ref(thing), {}
        own, seen = attributes_of(thing), self.used[id(thing)][1]
        if name not in seen:
            for namespace in own, *map(vars, type(thing).__mro__):  # as far as super() goes
                self._follow(namespace.get(name))
        for each in [*own, name] if name == "__dict__" else [name]:
            seen.setdefault(each, _attribute(own, each))

    def close(self, tensors: Iterable[Tensor]) -> tuple[list[Write], list[Write]]:
        """End the trace. Return the attributes that it has changed, as they were and are."""
        alive = ((owner, seen) for owner, seen in self.used.values() if owner() is not None)
        self.attributes = [(owner, *pair) for owner, seen in alive for pair in seen.items()]
        self.tensors, self.used, self.objects = [(x, _facts(x)) for x in tensors], {}, {}
        old = [each for each in self.attributes if each[1] != "__dict__" and _has_changed(*each)]
        return old, [(ref, name, _attribute(attributes_of(ref()), name)) for ref, name, _ in old]

    def values(self) -> list[Any]:
        everything = *self.cells.values(), *self.variables.values(), *self.attributes
        return [each[-1] for each in everything]

    def reach(self, x: Tensor) -> bool:
        """Whether the function may have come by x in one of these ways."""
        return any(part is x for value in self.values() for part in _parts(value))

    def changed(self) -> str | None:
        """The name of a variable or an attribute that is no longer what it was."""
        names = (name for (_, name), (read, old) in self.variables.items() if not same(read(), old))
        return next(names, None) or next((a[1] for a in self.attributes if _has_changed(*a)), None)

    def hold(self) -> bool:
        """Whether the attributes are the same. They cannot change unless `Changes` counts it."""
        if any(_has_changed(*each) for each in self.attributes):
            return False
        return all(_facts(x) == facts for x, facts in self.tensors)

    def write(self, source: Source) -> None:
        """Add the checks of what can change at any time."""
        for cell, value in self.cells.values():
            source.expect(f"{source.name(contents)}({source.name(cell)})", value)
        for read, value in self.variables.values():
            source.expect(f"{source.name(read)}()", value)
        parts = (part for value in self.values() + self.defaults for part in _parts(value))
        for part in {id(part): part for part in parts}.values():
            _expect_contents(source, part)


def _attribute(own: dict[str, Any], name: str) -> Any:
    return len(own) if name == "__dict__" else own.get(name, ABSENT)


def _has_changed(owner: weakref.ref[Watched], name: str, old: Any) -> bool:
    return (thing := owner()) is not None and not same(_attribute(attributes_of(thing), name), old)


def _facts(x: Tensor) -> Any:
    return x.shape, x.dtype, x.tracked, bool(x.leaf_notes and x.leaf_notes.hooks)


def _items(x: Any) -> list[Any] | None:
    """What a container holds, unless that is so much as to be data."""
    if not isinstance(x, tuple | list | dict | set | deque) or len(x) > MOST_ITEMS:
        return None
    return [*x, *x.values()] if isinstance(x, dict) else [*x]


def _parts(x: Any) -> list[Any]:
    """x and what is in it, the nearest first."""
    found = [x]
    for part in found:
        if len(found) < MOST_PARTS:
            found += _items(part) or ()
    return found


def _still_holds(x: Any, old: list[Any]) -> bool:
    new = _items(x)
    return new is not None and len(new) == len(old) and all(map(same, new, old))


def _is_plain(x: Any) -> bool:
    """Whether x is a record, or a module, a class or an instance that the user wrote."""
    if type(x) is types.ModuleType:
        return is_the_users(vars(x))
    kind = x if isinstance(x, type) else type(x)
    is_record = kind.__name__.endswith("Namespace") or dataclasses.is_dataclass(kind)
    is_own = is_record or is_the_users(home_of(kind))
    return is_own and not isinstance(x, Watched)


def _expect_contents(source: Source, x: Any) -> None:
    if type(x) is np.ndarray and x.flags.writeable and x.nbytes <= MOST_BYTES:
        source.refuse(f"{source.name(x)}.tobytes() != {source.name(x.tobytes())}")
    elif (items := _items(x)) is None or isinstance(x, tuple):
        return
    elif type(x) in (list, dict):  # written out, since every layer has a list of cells
        for variable, item in source.expect_items(source.name(x), x):
            source.expect(variable, item)
    else:
        source.refuse(f"not {source.name(partial(_still_holds, x, items))}()")
