"""Gives each value a letter of its own, and keeps the key to those that stand for other names."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

GREEK = "αβγεζηθικλμνξπρτυφχψωΓΔΘΛΞΦΨΩ"
LETTER = f"[A-KM-Za-su-z{GREEK}]"  # L, t, δ, σ and Σ have their meanings already
TILDE = "\N{COMBINING TILDE}"
USUAL = {unicodedata.name(c).split()[-1].lower(): c for c in reversed(GREEK)}
USUAL |= {"lambda": "λ", "t": "τ", "update": "z", "candidate": "n"}


class Symbol(NamedTuple):
    letter: str
    below: str = ""
    timed: bool = False

    def after(self, prefix: str) -> Symbol:
        return self._replace(letter=prefix + self.letter, timed=True)

    def at(self, step: str = "t") -> str:
        below = ",".join(filter(None, [self.below, step * self.timed]))
        below = below if re.fullmatch("[A-Za-z0-9]*", below) else f"{{{below}}}"
        return f"{self.letter}_{below}" if below else self.letter


class Symbols:
    """Those of the `names` that are symbols as they stand are kept for their owners."""

    def __init__(self, names: Iterable[str | None]) -> None:
        self.key: dict[str, str] = {}
        self._names = {*names}
        self._kept = {_as_written(name or "") for name in self._names}
        self._taken: set[Symbol] = set()

    def new(self, name: str | None, letters: str, timed: bool, below: str = "") -> Symbol:
        """A symbol for `name`, or failing that one of the `letters`."""
        symbol = _as_written(name or "")
        if symbol is None or symbol in self._taken:
            plain = (Symbol(c, below) for c in letters)
            numbered = (Symbol(letters[0], f"{below}{n}") for n in itertools.count(2))
            choices = itertools.chain(self._short_for(name or ""), plain, numbered)
            symbol = next(x for x in choices if x not in self._taken and x not in self._kept)
            layers = f"{symbol.at()}.weight", f"{Symbol('W', symbol.below).at()}.bias"
            if name and name not in ("weight", "bias", *layers):  # those need no key
                self.key[symbol.at()] = name
        self._taken.add(symbol)
        return symbol._replace(timed=timed)

    def _short_for(self, name: str) -> Iterator[Symbol]:
        if name == "candidate" and "reset" not in self._names:  # a GRU's is n
            yield from (Symbol(state + TILDE) for state in "Cch" if state in self._names)
        if name in USUAL:
            yield Symbol(USUAL[name])
        owner = re.sub(r"[._]?(weight|bias)$", "", name)  # gate, of gate.weight
        is_bias, prefixed = name.endswith("bias"), re.fullmatch("([WUVwb])(?:_(.*))?", owner)
        if owner == name and not prefixed:
            yield from map(Symbol, re.findall(LETTER, name[:1] + name[:1].upper()))
            return
        if not is_bias and (own := _as_written(owner)) and (prefixed or owner.isupper()):
            yield own
        letter, below = prefixed.groups("") if prefixed else ("W", owner)
        below = re.sub("[^A-Za-z0-9]", "", below)
        yield from (Symbol("b" if is_bias else letter, below[:n]) for n in (1, 2, 3))


def _as_written(name: str) -> Symbol | None:
    """Such as h, W_f, W1 and Wxh."""
    below = r"_(?!t$)[A-Za-z0-9]{1,3}|[0-9]{1,2}|(?<=[WU])[a-z]{1,2}"
    match = re.fullmatch(f"({LETTER}{TILDE}?)({below})?(?:_t)?", name)
    return match and Symbol(match[1], (match[2] or "").lstrip("_"))
