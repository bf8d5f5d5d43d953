"""Evaluates printed equations, as a reader would. It knows nothing of how they were made."""

import functools
import re
import unicodedata

import numpy as np

SYMBOL = r"(?:∂L(?:_t)?/∂|δ)?\w\u0303?(?:_(?:{[^}]*}|[A-Za-z0-9]+))?"
TOKEN = re.compile(
    rf"axis=(?:\d+|\(.*?\))|\([\d, ]*,[\d ]*\)(?=\)|, \[)|None|[a-zσ¬√][a-z1_]*²?\((?<!_t\()"
    rf"|[0-9.]+(?: × 10\^{{.*?}})?|[²ᵀ]|\^{{| \[|{SYMBOL}|\S"
)
LEVELS = [
    {"<": np.less, "≤": np.less_equal, "=": np.equal, "≠": np.not_equal}
    | {"∧": np.logical_and, "∨": np.logical_or},
    {"+": np.add, "−": np.subtract},
    {"⊙": np.multiply, "/": np.divide},
]


def logsumexp(x, axis=None, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def scatter(x, shape, key):
    zeros = np.zeros(shape)
    np.add.at(zeros, key, np.reshape(x, zeros[key].shape))
    return zeros


FUNCTIONS = {
    "σ": lambda x: 1 / (1 + np.exp(-x)),
    "¬": np.logical_not,
    "√": np.sqrt,
    "relu": lambda x: np.maximum(x, 0),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "softmax": lambda x, axis=None: np.exp(x - logsumexp(x, axis, True)),
    "log_softmax": lambda x, axis=None: x - logsumexp(x, axis, True),
    "logsumexp": logsumexp,
    "max": lambda *x, **axis: np.maximum(*x) if x[1:] else np.max(*x, **axis),
    "min": lambda *x, **axis: np.minimum(*x) if x[1:] else np.min(*x, **axis),
    "stack": lambda *x, axis: np.stack(x, axis),
    "concat": lambda *x, axis: np.concatenate(x, axis),
    "detach": lambda x: x,
    "scatter": scatter,
    "bitwise_and": lambda a, b: np.int64(a) & np.int64(b),
    "swish": lambda x, k: x / (1 + np.exp(-k * x)),
}
SIGNS = {r"^\top": "ᵀ", "^2": "²", r"\odot": "⊙", r"\partial ": "∂", r"\delta ": "δ", "-": "−"}
SIGNS |= {r"\le": "≤", r"\neg": "¬", r"\ne": "≠", r"\land": "∧", r"\lor": "∨", r"\sum": "Σ"}
SIGNS |= {r"\mathbf{0}": "𝟎", r"\mathbf{1}": "𝟏", r"\times": "×", r"\infty": "∞", "{:}": ":"}
SIGNS |= {r"\sigma ": "σ", r" \\ &\quad": "", r"\_": "_", "&": ""}
BRACED = r"{((?:[^{}]|{(?:[^{}]|{(?:[^{}]|{[^{}]*})*})*})*)}"


def side_by_side(a, b):
    if not np.ndim(a) or not np.ndim(b):
        return a * b
    product = np.reshape(a, (len(a), -1)) @ np.reshape(b, (len(b), -1))
    return product.squeeze() if product.shape[1] == 1 else product


class Expression:
    """A recursive descent over one right-hand side. `look_up` gives a symbol's value."""

    def __init__(self, text, look_up):
        self.tokens, self.look_up = ["", *TOKEN.findall(" " + text)[::-1]], look_up
        self.value = self.level()
        assert self.tokens == [""], text

    def take(self, *wanted):
        return self.tokens[-1] in wanted and self.tokens.pop()

    def level(self, n=0):
        if n == len(LEVELS):
            x = self.factor()
            while self.tokens[-1] not in "".join([*")]},:", *self.closing, *"<≤=≠∧∨+−⊙/"]):
                x = side_by_side(x, self.factor())
            return x
        x = -self.level(2) if n == 1 and self.take("−") else self.level(n + 1)
        while sign := self.take(*LEVELS[n]):
            y = self.level(n + 1)
            assert np.shape(x) == np.shape(y) or 0 in (np.ndim(x), np.ndim(y)) or self.numpy(x, y)
            x = 1.0 * LEVELS[n][sign](x, y)
        return x

    closing = ""

    def numpy(self, x, y):
        """Only arrays of three axes or more broadcast."""
        return min(np.ndim(x), np.ndim(y)) > 2

    def until(self, end, item=None):
        items, before = [], self.closing
        self.closing = end
        while not (items and self.take(end)):
            items.append((item or self.level)())
            self.take(",")
        self.closing = before
        return items

    def factor(self):
        x = self.atom()
        while mark := self.take("²", "ᵀ", "^{", "["):
            if mark == "[":
                key = self.key()
                x = np.asarray(x)[key]
                x = (
                    x
                    if all(k is None or k == slice(None) for k in key if np.ndim(k) == 0)
                    and not any(map(np.ndim, key))
                    else np.squeeze(x)
                )
                continue
            if mark == "ᵀ":
                x = x.T if x.ndim == 2 else x[None]
            else:
                x = x ** (2 if mark == "²" else self.until("}")[0])
            assert not self.take("²", "ᵀ", "^{"), "a double superscript"
        return x

    def key(self):
        def item():
            if self.take("None"):
                return None
            if self.tokens[-1] != ":" and self.tokens[-2] != ":":
                return np.asarray(self.level()).astype(int)
            text = ""
            while self.tokens[-1] not in ",]":
                text += self.tokens.pop()
            return slice(*(int(n) if n else None for n in text.replace("−", "-").split(":")))

        return tuple(self.until("]", item))

    def argument(self, function):
        token = self.tokens[-1]
        if token.startswith("axis=") or re.fullmatch(r"\(.*\)", token):
            setting = eval(self.tokens.pop().removeprefix("axis="))
            return {"axis": setting} if token[0] == "a" else setting
        if function == "scatter" and isinstance(self.last, tuple) and self.take(" ["):
            return self.key()
        return self.level()

    def atom(self):
        token = self.tokens.pop()
        if token in ("[", " ["):
            return np.hstack(self.until("]"))
        if token in ("(", "|"):
            (x,) = self.until(")" if token == "(" else "|")
            return x if token == "(" else abs(x)
        if token.endswith("("):
            name, self.last = token.rstrip("²("), None

            def item():
                self.last = self.argument(name)
                return self.last

            args = self.until(")", item)
            settings = args.pop() if isinstance(args[-1], dict) else {}
            x = 1.0 * np.squeeze((FUNCTIONS.get(name) or getattr(np, name))(*args, **settings))
            return x**2 if "²" in token else x
        if token[0] in "𝟎𝟏":
            return np.full([*map(int, re.findall("[0-9]+", token))], float(token[0] == "𝟏"))
        if token[0].isdigit() or token == "∞":
            return np.float64(
                re.sub(r" × 10\^{(.*)}", r"e\1", token).replace("−", "-").replace("∞", "inf")
            )
        return self.look_up(token)


class Sheet:
    """Printed equations. `given` holds constants by symbol, and what changes by (symbol, t).

    At the last of the `times`, the `final` gradient of a state replaces the terms of the next step.
    """

    def __init__(self, text, given, times, final):
        self.given, self.times, self.final = given, times, final
        self.next = f"t{times.step:+}".replace("-", "−")
        blocks = re.findall(r"\S+ = \S+\[:, [\d:]+\](?=.*: blocks)", text)
        lines = [line for line in text.splitlines() if " = " in line and ": blocks" not in line]
        pairs = [line.split(" = ", 1) for line in lines + blocks]
        self.lines = {self.split(left)[0]: right for left, right in pairs}
        assert len(self.lines) == len(pairs), "a symbol has two meanings"
        self.value = functools.cache(self.value)

    @staticmethod
    def split(symbol):
        """Its name without the step, and how far from t it is."""
        match = re.fullmatch(r"(.*?)(?:_t|_{t([+−]1)}|_{(\w+),t([+−]1)?})", symbol)
        if not match:
            return symbol, None
        name = f"{match[1]}_{match[3]}" if match[3] else match[1]
        return name, int((match[2] or match[4] or "0").replace("−", "-"))

    def value(self, name, t=None):
        for key in name, (name, t):
            if key in self.given:
                return np.squeeze(self.given[key]) * 1.0
        right = self.lines[name]
        if right.startswith("Σ_t "):
            first, *after = summands(right[4:])  # Σ reaches only as far as the next + or −
            assert not after, right
            return sum(self.at(first, t) for t in self.times)
        if t == self.times[-1] and name in self.final:
            own = [x for x in summands(right) if self.next not in x]
            return sum((self.at(x, t) for x in own), self.final[name].squeeze())
        return self.at(right, t)

    def at(self, text, t):
        def look_up(symbol):
            name, offset = self.split(symbol)
            return self.value(name, None if offset is None else t + offset)

        return Expression(text, look_up).value


def summands(text):
    found, depth = [""], 0
    for word in text.split(" "):
        if word in "+−" and not depth:
            found.append("")
        found[-1] += f" {word}"
        depth += sum(map(word.count, "([{")) - sum(map(word.count, ")]}"))
    return [x.removeprefix(" +") for x in found]


def from_latex(latex):
    """The rows of an `aligned` environment, as plain text that says the same."""
    text = "\n".join(row.removesuffix("[1em]").removesuffix(r" \\") for row in latex.splitlines())
    for command, sign in SIGNS.items():
        text = text.replace(command, sign)
    text = re.sub(r"\\(?:operatorname|text){(.*?)}", r"\1", text)
    text = re.sub(rf"\\frac{{(∂L(?:_t)?)}}{BRACED}", r"\1/\2", text)
    for pattern, plain in [
        (rf"\\frac{BRACED * 2}", r"((\1) / (\2))"),
        (rf"\\sqrt{BRACED}", r"√(\1)"),
    ]:
        while re.search(pattern, text):
            text = re.sub(pattern, plain, text)
    text = re.sub(r"\\(?!begin|end)([a-z]+) ?", _greek, text)
    text = re.sub(r"(?<=\d)× ", "×", text)
    text = re.sub(r"_{(\w+)}", r"_\1", text)
    return "\n".join(" ".join(row.split()) for row in text.splitlines())


def _greek(match):
    return unicodedata.lookup(f"GREEK SMALL LETTER {match[1]}")
