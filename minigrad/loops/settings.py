"""The settings near a step, which may switch on what leaves no mark on its trace."""

import types
from collections.abc import Hashable
from enum import Enum
from typing import Any

from minigrad.loops.snapshot import contents, names_in
from minigrad.tensors import NUMBERS

DEPTH, MOST_ITEMS = 4, 100  # further off or in anything larger, a value is data and no setting


class Settings:
    """The `outline` has the step's code, flags, words, and whether each thing is 0 or None.

    The `numbers` are those that its code mentions.
    """

    def __init__(self, step: Any) -> None:
        self.numbers: list[float] = []
        self.outline = self._outline(step, frozenset(), DEPTH)

    def _outline(self, thing: Any, names: frozenset[str], depth: int) -> Hashable:
        """`names` say where to look further."""
        kind: Any = type(thing)
        if kind in NUMBERS:
            self.numbers.append(thing)
            return bool(thing)
        if kind is str:
            return thing.isalpha() and str(thing)
        if issubclass(kind, Enum):
            return str(thing.name)
        if kind is types.FunctionType and depth:
            code, near = thing.__code__, [*map(contents, thing.__closure__ or ())]
            used = map(thing.__globals__.get, code.co_names)
            near += [x for x in used if type(x) is not kind or x.__globals__ is thing.__globals__]
            return code, *[self._outline(each, names_in(code), depth - 1) for each in near]
        if kind is types.MethodType and type(function := thing.__func__) is types.FunctionType:
            own = self._outline(thing.__self__, names_in(function.__code__), depth)
            return own, self._outline(function, names, depth)
        if kind in (list, tuple) and len(thing) <= MOST_ITEMS:
            self.numbers += [x for x in thing if type(x) in NUMBERS]
        held = thing if kind is dict else getattr(thing, "__dict__", None)
        if not depth or type(held) is not dict or len(held) > MOST_ITEMS:
            return (kind,)
        return kind, *[
            self._outline(x, names, depth - 1) if key in names else x is True or x is None
            for key, x in held.items()
        ]
