"""Turns code, charts and tables into HTML that needs no other file."""

from __future__ import annotations

import base64
import html
import inspect
import io
import keyword
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from minigrad import viz

# A comment, a string, a number or a word. That is all that the tour's own code needs.
_TOKEN = re.compile(
    r'(?P<comment>#.*)|(?P<string>f?"[^"\n]*")|(?P<number>\d[\d.]*(?:e-\d+)?)|\w+|.'
)


def source(thing: Any) -> str:
    """The definition of a class or a function."""
    return textwrap.dedent(inspect.getsource(thing)).strip()


def body(function: Any) -> str:
    """A function's lines as a script: without its `def`, or a `return` of what they have named."""
    lines = textwrap.dedent(source(function).partition(":\n")[2])
    return re.sub(r"^return ([\w, ]+$)?", "", lines, flags=re.MULTILINE).strip()


def code(*pieces: str) -> str:
    def coloured(token: re.Match[str]) -> str:
        kind = "keyword" if keyword.iskeyword(token[0]) else token.lastgroup
        text = html.escape(token[0])
        return f'<span class="{kind}">{text}</span>' if kind else text

    text = _TOKEN.sub(coloured, "\n\n".join(pieces))
    return f'<pre tabindex="0"><code>{text}</code></pre>'


def folded(summary: str, content: str) -> str:
    return f"<details><summary>{html.escape(summary)}</summary>{content}</details>"


def image(chart: viz.Chart, description: str) -> str:
    return f'<img src="{_address(chart)}" alt="{html.escape(description)}">'


def picture(chart: viz.Chart, description: str) -> str:
    """A chart, laid out a second time for phones so that its text keeps its size."""
    wide = image(chart, description)
    chart.set_size_inches(3.9, 0.9 * chart.get_figheight())
    narrow = f'<source media="(max-width: 540px)" srcset="{_address(chart)}">'
    return f"<picture>{narrow}{wide}</picture>"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first cell of each row is its heading."""

    def cells(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    lines = "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>" for row in rows)
    return f"<table><thead><tr>{cells('th', heads)}</tr></thead><tbody>{lines}</tbody></table>"


def number(x: float) -> str:
    """Two significant digits, with a power of ten where a textbook would use one."""
    if x == 0 or 0.001 <= abs(x) < 1000:
        return f"{float(f'{x:.2g}'):g}"
    digits, power = f"{x:.1e}".split("e")
    return f"{digits}&nbsp;×&nbsp;10<sup>{int(power)}</sup>".replace("-", "−")


def _address(chart: viz.Chart) -> str:
    chart.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
