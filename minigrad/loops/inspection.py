"""What can be told of a module, a function's code or a class, without running it."""

import collections
import dis
import functools
import inspect
import sys
import types
from enum import Enum, auto
from typing import Any, NamedTuple

_TRUSTED = {"minigrad", "numpy", "math", "builtins", "operator", "_operator", "functools", "typing"}

_BY_STRING = {"getattr", "hasattr", "setattr", "vars", "__dict__", "attrgetter", "methodcaller"}
NEW_GENERATORS = {"default_rng", "RandomState", "SystemRandom", "Random", "urandom"}
# Names that lead to something that no snapshot shows.
WAYS_OUT = {
    *_BY_STRING,
    *NEW_GENERATORS,
    *("random", "open", "input", "print", "globals", "eval", "exec", "id", "__import__"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "memmap", "save", "savetxt", "datetime64"),
    *("value", "grad", "requires_grad", "name"),  # of a tensor
}

# Instances of these hold nothing but their items and attributes.
_OPEN_CLASSES = {object, dict, list, tuple, set, frozenset, types.SimpleNamespace}
_OPEN_CLASSES |= {collections.deque, collections.OrderedDict, collections.defaultdict}
_OPEN_PACKAGES = {"minigrad", "abc", "typing", "argparse"}


class Origin(Enum):
    USER = auto()  # its code is read
    TRUSTED = auto()  # what it does depends on its arguments alone
    FOREIGN = auto()  # any other library: too large to read, and it may do anything


@functools.lru_cache(maxsize=1024)
def origin_of(module: str | None) -> Origin:
    """An installed module counts as the user's if it uses minigrad, as a package of cells does."""
    if _package(module) in _TRUSTED:
        return Origin.FOREIGN if str(module).startswith("numpy.random") else Origin.TRUSTED
    if _package(module) in sys.stdlib_module_names:
        return Origin.FOREIGN
    members = getattr(sys.modules.get(str(module)), "__dict__", {})
    installed = "-packages" in str(members.get("__file__"))
    if installed and not any(map(_is_from_minigrad, members.values())):
        return Origin.FOREIGN
    return Origin.USER


class Code(NamedTuple):
    identity: object
    origin: Origin
    names: frozenset[str]  # the globals and attributes that it, or a function inside it, mentions
    globals: tuple[str, ...]
    contained: bool  # it touches nothing but its variables, and what they lead to


@functools.lru_cache(maxsize=1024)
def read_code(code: types.CodeType, module: str | None) -> Code:
    blocks, origin = [code], origin_of(module)
    for block in blocks:
        blocks += [part for part in block.co_consts if isinstance(part, types.CodeType)]
    names = frozenset(name for block in blocks for name in block.co_names)
    if origin is not Origin.USER:
        return Code(object(), origin, names, (), origin is Origin.TRUSTED)

    instructions = [each for block in blocks for each in dis.get_instructions(block)]
    used = {each.argval for each in instructions if each.opname.endswith("_GLOBAL")}
    if not _BY_STRING.isdisjoint(names):  # as in getattr(self, "count", 0)
        names |= {each.argval for each in instructions if type(each.argval) is str}
    unread = any(each.opname in ("IMPORT_NAME", "MATCH_CLASS") for each in instructions)
    contained = WAYS_OUT.isdisjoint(names) and not unread
    return Code(object(), origin, names, tuple(sorted(used)), contained)


class Lineage(NamedTuple):
    own: tuple[type, ...]  # the user's classes
    inherited: tuple[type, ...]  # minigrad's
    slots: tuple[str, ...]
    open: bool  # an instance's items, attributes and slots are all that there is to it


@functools.lru_cache(maxsize=256)
def lineage_of(kind: Any) -> Lineage:
    own = [base for base in kind.__mro__ if origin_of(base.__module__) is Origin.USER]
    others = [base for base in kind.__mro__ if base not in own]
    members = [member for base in own for member in vars(base).values()]
    return Lineage(
        own=tuple(own),
        inherited=tuple(filter(_is_from_minigrad, others)),
        slots=tuple(m.__name__ for m in members if isinstance(m, types.MemberDescriptorType)),
        open=all(b in _OPEN_CLASSES or _package(b.__module__) in _OPEN_PACKAGES for b in others),
    )


@functools.lru_cache(maxsize=256)
def all_mentioned(
    mentions: tuple[frozenset[str], ...], inherited: tuple[type, ...]
) -> frozenset[str]:
    """These names, and those in each inherited method that they lead to."""
    names = [*frozenset[str]().union(*mentions)]
    for name in names:
        for member in [vars(base)[name] for base in inherited if name in vars(base)]:
            method = inspect.unwrap(getattr(member, "fget", member))
            if code := getattr(method, "__code__", None):
                names += read_code(code, "minigrad").names.difference(names)
    return frozenset(names)


def _is_from_minigrad(thing: Any) -> bool:
    kind = type(thing)
    if kind is types.ModuleType:
        return _package(thing.__name__) == "minigrad"
    maker = thing if issubclass(kind, type | types.FunctionType) else kind
    return _package(maker.__module__) == "minigrad"


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]
