"""Writes a term as text or as LaTeX, with no bracket that it does not need."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from minigrad.viz.equations import terms
from minigrad.viz.equations.symbols import GREEK, TILDE, Symbol
from minigrad.viz.equations.terms import Term

RELATION, SUM, QUOTIENT, HADAMARD, PRODUCT, POWER, ATOM = range(7)  # how tightly each binds

RELATIONS = {"less": "<", "less_equal": "≤", "equal": "=", "not_equal": "≠"}
RELATIONS |= {"and": "∧", "or": "∨"}
FUNCTIONS = {"sigmoid": "σ", "not": "¬", "sqrt": "√", "maximum": "max", "minimum": "min"}

LATEX = {c: "\\" + unicodedata.name(c).split()[-1].replace("LAMDA", "LAMBDA") for c in GREEK + "δσ"}
LATEX = {c: (word.title() if c.isupper() else word.lower()) + " " for c, word in LATEX.items()}
LATEX |= {"⊙": r"\odot", "ᵀ": r"^\top ", "²": "^2", "−": "-", "∂": r"\partial ", "Σ": r"\sum"}
LATEX |= {"≤": r"\le", "≠": r"\ne", "∧": r"\land", "∨": r"\lor", "¬": r"\neg", "∞": r"\infty "}
LATEX |= {"𝟎": r"\mathbf{0}", "𝟏": r"\mathbf{1}", "×": r"\times ", ":": "{:}"}
ESCAPES = {c: "\\" + c for c in "_$%&#{}"} | {c: c for c in "<>|"}
ESCAPES |= {"\\": r"\backslash ", "^": r"\hat{\ }", "~": r"\sim "} | {c: LATEX[c] for c in GREEK}
WIDEST = 60  # characters, after which a sum goes on in LaTeX's next row


@dataclass(frozen=True)
class Printer:
    """`letters` stand in for their terms. `direction` is −1 in a loop that runs from the end."""

    letters: Mapping[Term, Symbol]
    direction: int
    latex: bool
    step: int = 0

    def text(self, x: Term, least: int = RELATION) -> str:
        """In brackets, if it binds less tightly than `least`."""
        if x.op == "shifted":
            return self.later(x.detail[1]).text(x.detail[0], least)
        if x in self.letters:
            return self.letters[x].at(self.time())
        return _bracketed(*self.written(x), least)

    def definition(self, symbol: Symbol, x: Term) -> str:
        if self.letters.get(x) != symbol:
            return self.text(x, SUM)
        return _bracketed(*self.written(x), SUM)

    def later(self, steps: int) -> Printer:
        return replace(self, step=self.step + steps)

    def written(self, x: Term) -> tuple[str, int]:
        text, args = self.text, x.args
        match x.op:
            case "symbol":
                return x.detail.at(self.time()), ATOM
            case "number":
                return _number(x)
            case "spread":
                inner = terms.aligned(args[0], x.detail, x.shape)
                if inner.shape != x.shape:
                    inner = terms.term("multiply", [inner, terms.number(1, x.shape)], x.shape)
                return self.written(inner)
            case "add":
                return " + ".join(text(y, SUM) for y in args).replace("+ −", "− "), SUM
            case "negative":
                return "−" + text(args[0], QUOTIENT), SUM
            case "multiply":
                return self._product(x)
            case "dot":
                a, b = args
                right = text(b, PRODUCT if b.op == "dot" else POWER)
                return f"{text(a, PRODUCT)} {right}", PRODUCT
            case "divide" if self.latex:
                return rf"\frac{{{text(args[0])}}}{{{text(args[1])}}}", POWER
            case "divide":
                return f"{text(args[0], HADAMARD)} / {text(args[1], POWER)}", QUOTIENT
            case "transposed":
                return text(args[0], ATOM) + "ᵀ", POWER
            case "power":
                base, above = text(args[0], ATOM), f"^{{{text(args[1])}}}".replace("^{2}", "²")
                if args[0].op in ("tanh", "sin", "cos") and above == "²" and "(" in base:
                    return base.replace("(", "²(", 1), POWER
                return base + above, POWER
            case "sqrt" if self.latex:
                return rf"\sqrt{{{text(args[0])}}}", ATOM
            case "abs":
                return f"|{text(args[0])}|", ATOM
            case "vector":
                return f"[{', '.join(map(text, args))}]", ATOM
            case "index":
                return f"{text(args[0], ATOM)}[{x.detail.format(*map(text, args[1:]))}]", ATOM
            case "scatter":
                return f"scatter({text(args[0])}, {x.detail.format(*map(text, args[1:]))})", ATOM
            case "total":
                return "Σ_t " + text(args[0], QUOTIENT), SUM
            case op if op in RELATIONS:
                return f" {RELATIONS[op]} ".join(text(y, SUM) for y in args), RELATION
        name = FUNCTIONS.get(x.op) or re.sub(r"[^A-Za-z0-9]", "_", x.op)
        return f"{name}({', '.join([*map(text, args), *filter(None, [x.detail])])})", ATOM

    def time(self) -> str:
        return f"t{self.step * self.direction:+}".removesuffix("+0").replace("-", "−")

    def _product(self, x: Term) -> tuple[str, int]:
        """Numbers first, then other scalars, and ⊙ between the rest."""
        factors = [*self._factors(x)]
        numbers = [y for y in factors if y.op == "number" and not y.shape]
        scalars = [terms.number(math.prod(y.detail for y in numbers))] if numbers else []
        scalars += [y for y in factors if not y.shape and y not in numbers]
        arrays = [y for y in factors if y.shape]
        words = [self.text(y, POWER) for y in scalars]
        if arrays:
            words.append(" ⊙ ".join(self.text(y, POWER if arrays[1:] else PRODUCT) for y in arrays))
        return " ".join(words), HADAMARD if arrays[1:] else PRODUCT

    def _factors(self, x: Term) -> Iterator[Term]:
        for y in x.args:
            yield from self._factors(y) if y.op == "multiply" and y not in self.letters else [y]


def _bracketed(text: str, binding: int, least: int) -> str:
    return text if binding >= least else f"({text})"


def _number(x: Term) -> tuple[str, int]:
    text = re.sub(r"e\+?(-?)0*(\d+)", r" × 10^{\1\2}", f"{x.detail:g}").removeprefix("1 × ")
    text = text.replace("-", "−").replace("inf", "∞")
    if x.shape:
        size = f"_{{{'×'.join(map(str, x.shape))}}}"
        text = {"0": "𝟎", "1": "𝟏"}.get(text, f"{text} 𝟏") + re.sub(r"{(\d+)}", r"\1", size)
    return text, PRODUCT if " " in text or "^" in text else ATOM


def as_latex(text: str) -> str:
    """What a `Printer` wrote, with LaTeX's spelling of each sign, and a long sum in rows."""
    rows, depth = [""], 0
    for word in text.split(" "):
        if word in ("+", "−") and not depth and len(rows[-1]) > WIDEST:
            rows.append("")
        rows[-1] += f" {word}"
        depth += sum(map(word.count, "([{")) - sum(map(word.count, ")]}"))
    text = r" \\ &\quad".join(rows).strip()
    text = re.sub(r"(?<![\\\w])[A-Za-z][A-Za-z0-9_]+(?=²?\()|None|axis", _upright, text)
    text = re.sub(r"(?<!\\)_([A-Za-z0-9]{2,})", r"_{\1}", text)
    text = re.sub(f"(.){TILDE}", r"\\tilde{\1}", text)
    text = re.sub(r"(∂L(?:_t)?)/(∂\S+)", r"\\frac{\1}{\2}", text)
    return re.sub(" +", " ", text.translate(str.maketrans(LATEX)))


def _upright(match: re.Match[str]) -> str:
    return r"\operatorname{" + match[0].replace("_", r"\_") + "}"


def as_latex_text(words: str) -> str:
    """Words as typed. MathJax reads no escapes inside \\text, so those signs stand outside it."""
    runs = re.split(f"([{re.escape(''.join(ESCAPES))}])", words)
    return "".join(ESCAPES.get(run, rf"\text{{{run}}}") for run in runs if run)
