"""What each drawn part is called, what it says, and its shape and colour."""

from __future__ import annotations

import itertools
import string
from dataclasses import dataclass, field

import numpy as np

from minigrad.viz.common import in_order
from minigrad.viz.figures.layout import folding
from minigrad.viz.figures.painting.labels import (
    FAINT,
    INFIX,
    WIRE,
    Line,
    formula,
    key_text,
    lag_text,
    number,
    sign_of,
    symbol,
    word,
)
from minigrad.viz.figures.parts import CUTTING, Part

WEIGHTED = "#fde68a", "#a16207"  # the fill and the border
PLAIN = "#fcdde5", "#be123c"
INPUT = "#dbeafe", "#1d4ed8"
OUTPUT = "#dcfce7", "#15803d"
BOX = "#e0e7ff", "#4338ca"
JOIN, BUNDLE = (WIRE, WIRE), ("#ffffff", WIRE)
MOST_TAGS = 6


@dataclass
class Look:
    lines: list[Line]
    colours: tuple[str, str]
    marks: dict[Part, str] = field(default_factory=dict)  # what is written beside a wire's arrow

    @property
    def size(self) -> tuple[float, float]:
        if not self.lines:
            return 13, 13
        width = max(line.width for line in self.lines)
        height = sum(line.size * (1.4 if "<su" in line.markup else 1.25) for line in self.lines)
        if len(self.lines) == 1 and width < 31:
            return (28, 28) if self.colours is PLAIN and width < 21 else (38, 38)
        return max(width + 10, 48 if self.colours is WEIGHTED else 0), max(height + 8, 26)


def tag(constant: Part) -> str:
    return formula(constant, _constant_text)


def _whole(constant: Part) -> Part:
    """A gate leaves out which way round a matrix is, and which piece of it is used."""
    views = "transpose", *CUTTING
    while not constant.name and (constant.kind == "piece" or constant.op in views):
        constant = constant.inputs[0]
    return constant


def _constant_text(part: Part) -> str | None:
    if part.name:
        return symbol(part.name)
    return number(part.at(0).value) if part.kind == "constant" else None


def look_of(part: Part, step: str, said: set[Part], taken: set[str | None]) -> Look:
    """`said` are the parts whose names are on a rail or an output. `taken` are all the names."""
    if part.kind in ("join", "bundle"):
        return Look([], JOIN if part.kind == "join" else BUNDLE)
    if part.kind in ("input", "output"):
        name = symbol(part.name or "", "" if part.shared else step)
        return Look([Line(name, 17)], INPUT if part.kind == "input" else OUTPUT)
    if part.kind == "box":
        names = [x.name for x in in_order(folding.tags(part)) if x.is_weight and x.name]
        tags = [*map(symbol, names[:MOST_TAGS]), *["…"] * (len(names) > MOST_TAGS)]
        title = Line(f"<b>{symbol(part.settings['label'])}</b>")
        look = Look([title, *(Line(text, 13, FAINT) for text in _wrapped(tags))], BOX)
    else:
        look = _weighted(part) if _has_weights(part) else _plain(part, taken)
    if part.name and part not in said:
        look.lines.insert(0, Line(symbol(part.name)))
    return look


def _has_weights(part: Part) -> bool:
    weighed = part.op == "matmul" and any(x.fixed for x in part.inputs)
    looked_up = part.op == "index" and part.inputs[0].fixed and len(part.wires) == 1
    alone = len(folding.contents(part)) == 1
    return part.kind in ("gate", "norm") or (alone and (weighed or looked_up))


def _weighted(part: Part) -> Look:
    inside = folding.contents(part)
    if part.kind == "op":
        action = "lookup" if part.op == "index" else part.op
    else:
        action = word(part.op) if folding.is_activation(part) else "linear"
    normed = [x.settings["label"] for x in inside if x.kind == "norm" and x.settings]
    action = normed[0] if part.kind == "norm" else action
    lines = [Line(f"<b>{action}</b>", 16 if len(action) < 5 else 13)]
    lines += [Line(f"of {normed[0]}", 10)] if normed and part.kind == "gate" else []
    if lags := sorted(x.settings["lag"] for x in inside if x.op == "delay"):
        lines.append(Line(f"over {lag_text(lags[-1])} … {lag_text(lags[0])}", 10))

    # A norm's own numbers, and the 0 that stands for no bias, would only be noise.
    constants = [x for x in folding.tags(part) if x.name or x.shape or not (normed or _is_zero(x))]
    constants.sort(key=lambda x: -len(x.shape))
    texts = [*map(tag, constants if part.kind == "op" else dict.fromkeys(map(_whole, constants)))]
    lines += [Line(text, 13, FAINT) for text in _wrapped(texts)]
    cuts = {_cut_text(x): None for x in inside if "of" in x.settings or "key" in x.settings}
    lines += [Line(text, 10, FAINT) for text in cuts if part.kind == "gate"]
    return Look(lines, WEIGHTED, dict.fromkeys(folding.added(part) if not normed else [], "+"))


def spelt_out(gate: Part) -> Line | None:
    """Such as "(w × x) + (u × S)", which says which weight goes with which input."""
    if gate.kind != "gate" or not all(x.name and not x.shape for x in gate.wires):
        return None
    total = gate.inputs[0] if folding.is_activation(gate) else gate
    return Line(formula(total, lambda x: _constant_text(x) if x is not gate else None), 13, FAINT)


def _is_zero(constant: Part) -> bool:
    return constant.kind == "constant" and not np.any(constant.at(0).value)


def _cut_text(part: Part) -> str:
    if "key" in part.settings:
        return f"[{key_text(part.settings['key'])}]"
    return "part {number} of {of}".format(**part.settings)


def _wrapped(texts: list[str]) -> list[str]:
    lines = texts[:1]
    for text in texts[1:]:
        if Line(longer := f"{lines[-1]}, {text}").width < 84:
            lines[-1] = longer
        else:
            lines.append(text)
    return lines


def _plain(part: Part, taken: set[str | None]) -> Look:
    inside = folding.contents(part)
    wires = [*dict.fromkeys(x for x in in_order(part.wires, _bundled) if x.kind != "bundle")]
    if part.kind == "piece":
        return Look([Line(_cut_text(part), 10)], PLAIN)
    if len(inside) == 1 and (text := _short_form(part, wires)):
        return Look([Line(text, 20 if len(text) == 1 and text != "σ" else 13)], PLAIN)

    # A wire is called by its name if it has one, and else by a letter beside its arrow.
    names = [x.name for x in wires]
    calls = {x: symbol(x.name) for x in wires if x.name and names.count(x.name) == 1}
    calls = {x: name for x, name in calls.items() if x.kind != "state"}
    rest = [x for x in wires if x not in calls]
    numbered = (f"a_{n}" for n in itertools.count(1))
    letters = (x for x in itertools.chain(string.ascii_lowercase, numbered) if x not in taken)
    marks = dict(zip(rest, map(symbol, letters)))
    calls |= marks

    def call(x: Part) -> str | None:
        return tag(x) if x.fixed and x.op not in INFIX else calls.get(x)

    return Look([Line(formula(part, call))], PLAIN, marks if len(wires) > 1 else {})


def _bundled(part: Part) -> list[Part]:
    return part.wires if part.kind == "bundle" else []


def _short_form(part: Part, wires: list[Part]) -> str | None:
    """Such as "×", "1 −", "+ b" or "tanh", where the wires leave no doubt about the rest."""
    fixed = [x for x in part.inputs if x.fixed]
    if len(part.wired) != len(wires) or {"exponent", "key", "lag"} & {*part.settings}:
        return None
    if part.op in INFIX and len(fixed) == 1:
        sign, constant = INFIX[part.op], formula(fixed[0], _constant_text, nested=True)
        leads = part.inputs[0].fixed and part.op not in ("add", "multiply")
        return f"{constant} {sign}" if leads else f"{sign} {constant}"
    if part.op in ("add", "multiply"):
        return sign_of(part)
    either_order = part.op in ("maximum", "minimum", "stack", "cross_entropy")
    return word(part.op) if not fixed and (len(wires) <= 1 or either_order) else None
