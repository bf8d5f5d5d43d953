"""The words of a figure, as Graphviz's HTML-like text. A user's name is always escaped."""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.ops import Each
from minigrad.tensors import Shape, Value
from minigrad.viz.common import visible
from minigrad.viz.figures.flow import Flow
from minigrad.viz.figures.parts import SMALL, TINY, Part, Sample

# Labels are measured for DejaVu Sans, which is wider than these and often a machine's only font.
FONT = "Arial,Liberation Sans,Helvetica,sans-serif"
INK, FAINT, BACKWARD, WIRE = "#1e293b", "#57657a", "#9d17b8", "#334155"
LONGEST_NAME = 40

INFIX = {"add": "+", "subtract": "−", "multiply": "×", "divide": "÷", "matmul": "@", "power": "^"}
INFIX |= {"less": "&lt;", "less_equal": "≤", "equal": "=", "not_equal": "≠"}
WORDS = {"sigmoid": "σ", "cross_entropy": "cross-entropy", "maximum": "max", "minimum": "min"}
WORDS |= {"log_sigmoid": "log σ", "negative": "× −1", "uniform": "random"}


class Line(NamedTuple):
    markup: str
    size: float = 13
    colour: str = INK

    @property
    def width(self) -> float:
        """A generous guess, since the font is only known to whoever paints the figure."""
        small = "".join(re.findall(r"<su[bp]>(.*?)</su[bp]>", self.markup))
        text = html.unescape(re.sub(r"<[^>]*>", "", self.markup))
        ems = sum(map(_ems, text)) - 0.15 * sum(map(_ems, small))
        return ems * self.size * (1.14 if "<b>" in self.markup else 1)


def _ems(letter: str) -> float:
    if unicodedata.east_asian_width(letter) in "WF" or letter in "mMW@%■□…":
        return 1.0
    widths = (0.32, "ilj.,:; "), (0.41, "tfr()[]-/"), (0.84, "w+−×÷=≤≠<>^#⊗←→")
    return next((ems for ems, its in widths if letter in its), 0.76 if letter.isupper() else 0.64)


def table(lines: Sequence[Line]) -> str:
    """Centred lines, one under another, as a label."""
    rows = []
    for markup, size, colour in lines:
        markup = re.sub(
            r"<(su[bp])>.*?</\1>", rf'<font point-size="{size * 0.8:.1f}">\g<0></font>', markup
        )
        if not re.sub(r"<[^>]*>", "", markup):  # Graphviz takes empty tags for a syntax error
            markup = " "
        rows.append(f'<tr><td><font point-size="{size}" color="{colour}">{markup}</font></td></tr>')
    return f'<<table border="0" cellspacing="0" cellpadding="0">{"".join(rows)}</table>>'


def escaped(text: str) -> str:
    """Text that Graphviz shows as typed. It gives a meaning to backslashes as well as to tags."""
    text = "\n".join(map(visible, text.split("\n")))
    return html.escape(text, quote=False).replace("\\", "\\\\")


def symbol(name: str, step: str = "", above: str = "") -> str:
    """W_f as a symbol with a subscript, and any other name as it is. A step is a subscript too."""
    name = name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…"
    markup, below = escaped(" ".join(name.splitlines())), [step] if step else []
    if match := re.fullmatch(r"([A-Za-zα-ωΓ-Ω])(?:_([A-Za-z0-9]{1,3}))?", name):
        markup, below = f"<i>{match[1]}</i>", [*filter(None, [match[2]]), *below]
    return (
        markup + f"<sub>{','.join(below)}</sub>" * bool(below) + f"<sup>{above}</sup>" * bool(above)
    )


def word(op: str) -> str:
    return WORDS.get(op) or symbol(op)


def formula(part: Part, call: Callable[[Part], str | None], nested: bool = False) -> str:
    """A part as an expression, down to the parts for which `call` has something to say."""
    if (known := call(part)) is not None:
        return known
    tight = part.op in INFIX or part.op in ("negative", "transpose", "index") or not part.op
    operands = [formula(x, call, tight) for x in part.inputs]
    first, settings = "".join(operands[:1]), part.settings
    if "lag" in settings:
        return f"{first}[{lag_text(settings['lag'])}]"
    if part.op == "identity":
        return first
    if "exponent" in settings:
        return f"{first}<sup>{number(settings['exponent'])}</sup>"
    if part.op in INFIX:
        text = f" {sign_of(part)} ".join(operands)
        return f"({text})" if nested else text
    if part.op == "negative":
        return f"(−{first})" if nested else f"−{first}"
    rank = len(settings.get("axes", ()))
    if part.op == "transpose" and settings["axes"] == (*range(rank - 2), rank - 1, rank - 2):
        return f"{first}<sup>T</sup>"
    if part.op == "index":
        return f"{first}[{key_text(settings['key'], operands[1:])}]"
    if "of" in settings:
        return f"{first}[{settings['number'] - 1}]"
    return f"{word(part.op)}({', '.join(operands)})"


def sign_of(part: Part) -> str:
    return str(part.settings.get("sign", INFIX[part.op]))


def lag_text(lag: int) -> str:
    return "<i>t</i>" + (f"{-lag:+}".replace("-", "−") if lag else "")


def key_text(key: Sequence[Any], arrays: Sequence[str] = ()) -> str:
    rest = iter(arrays)

    def item(k: Any) -> str:
        if type(k) is tuple:
            return ":".join("" if n is None else str(n) for n in k[: 2 if k[2] is None else 3])
        if type(k) is Each:
            return "row"
        return "…" if k is ... else next(rest, "·") if type(k) is str else str(k)

    return ", ".join(map(item, key))


def number(x: Value) -> str:
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{float(x):.3g}").replace("-", "−")


def size_text(size: float) -> str:
    return number(float(f"{size:.2g}"))


def amount(value: Value, signed: bool = False) -> str | None:
    """A few numbers on one line, with two decimals where those say enough."""
    if value is None or not 0 < np.size(value) <= TINY:
        return None
    if np.size(value) > 1:
        rows = [amount(row, signed) or "" for row in np.squeeze(value)]
        return f"[{', '.join(rows)}]"
    x = float(f"{np.asarray(value).item():.6g}") + 0.0  # without rounding errors, or −0
    digits = f"{x:.2f}".replace("-", "−") if 0.1 <= abs(x) < 1000 and x % 1 else number(x)
    return "+" * (signed and x > 0) + digits


def values_text(value: Value) -> str | None:
    if value is None or not 0 < np.size(value) <= SMALL:
        return None
    digits: Any = {"float_kind": lambda x: f"{x:.4g}"}
    text = np.array2string(np.asarray(value), 60, separator=", ", formatter=digits)
    return re.sub(r"\n+", "\n", text)


def tooltip(title: str, shape: Shape, sample: Sample, flow: Flow | None) -> str:
    facts = [title, f"shape {shape}"]
    if sample.value is not None and (text := values_text(np.asarray(sample.value)[sample.pick])):
        facts.append(f"value {text}")
    if flow and (gradient := flow.of(sample)) is not None:
        facts += [f"gradient {text}"] if (text := values_text(gradient)) else []
        facts.append(f"gradient norm {flow.size(sample):.3g}")
    return "\n".join(facts)


def hint(text: str) -> str:
    """A tooltip. Graphviz reads its backslashes twice."""
    return escaped(text).replace("\\", "\\\\").replace("\n", "\\n").replace('"', "&quot;")
