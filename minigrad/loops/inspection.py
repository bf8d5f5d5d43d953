"""What can be told of a function's code, or of a class, without running it."""

import dis
import functools
import sys
import types
from typing import Any, NamedTuple

# What these do depends on their arguments alone, random numbers aside.
TRUSTED = {"minigrad", "numpy", "math", "builtins", "operator", "_operator", "functools", "typing"}
LIBRARIES = sys.stdlib_module_names | TRUSTED

_NEW_GENERATORS = {"default_rng", "RandomState", "SystemRandom", "Random", "urandom"}
_WAYS_OUT = {
    *("open", "input", "print", "getattr", "globals", "vars", "eval", "exec", "id", "__import__"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "datetime64"),
    *("value", "grad", "requires_grad", "name"),  # of a tensor
}


class Code(NamedTuple):
    identity: object
    names: frozenset[str]  # the globals and attributes that it, or a function inside it, mentions
    globals: tuple[str, ...]
    from_library: bool
    makes_generator: bool
    transparent: bool  # it reads nothing but its variables, and what they lead to


@functools.lru_cache(maxsize=1024)
def read_code(code: types.CodeType, module: str | None) -> Code:
    blocks = [code]
    for block in blocks:
        blocks += [part for part in block.co_consts if isinstance(part, types.CodeType)]
    names = frozenset[str]().union(*(block.co_names for block in blocks))
    if package_of(module) in LIBRARIES:
        return Code(object(), names, (), True, False, package_of(module) in TRUSTED)
    steps = [step for block in blocks for step in dis.get_instructions(block)]
    used = tuple(sorted({step.argval for step in steps if step.opname.endswith("_GLOBAL")}))
    transparent = _WAYS_OUT.isdisjoint(names) and all(s.opname != "IMPORT_NAME" for s in steps)
    return Code(object(), names, used, False, not _NEW_GENERATORS.isdisjoint(names), transparent)


@functools.lru_cache(maxsize=256)
def lineage(kind: Any) -> tuple[tuple[type, ...], bool]:
    """The user's own classes among its bases, and whether instances hide nothing from `vars`."""
    own = tuple(base for base in kind.__mro__ if package_of(base.__module__) not in LIBRARIES)
    others = {package_of(base.__module__) for base in kind.__mro__ if base not in own}
    no_slots = not any(vars(base).get("__slots__") for base in own)
    return own, no_slots and others <= TRUSTED | {"types", "abc"}


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0]
