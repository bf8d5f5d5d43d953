"""Turns code, equations and pictures into HTML that needs no other file."""

from __future__ import annotations

import base64
import html
import keyword
import re

# A comment, a string, a number or a word. That is all that the tour's own code needs.
_TOKEN = r'(?P<comment>#.*)|(?P<string>f?"[^"\n]*")|(?P<number>\d[\d.]*(?:e-\d+)?)|\w+|.'


def program(source: str, printed: str) -> str:
    def coloured(token: re.Match[str]) -> str:
        kind = "keyword" if keyword.iskeyword(token[0]) else token.lastgroup
        text = html.escape(token[0])
        return f'<span class="{kind}">{text}</span>' if kind else text

    return (
        '<div class="program"><button type="button" class="copy">Copy</button>'
        f'<pre tabindex="0"><code>{re.sub(_TOKEN, coloured, source)}</code></pre>'
        "<details><summary>What it prints</summary>"
        f'<pre tabindex="0"><samp>{html.escape(printed)}</samp></pre></details></div>'
    )


def equation(line: str) -> str:
    """One line of `viz.equations`, with italics and subscripts."""
    text = re.sub(r"_(?:{(.*?)}|([A-Za-z0-9]+))", r"<sub>\1\2</sub>", html.escape(line))
    text = re.sub("(?<![A-Za-z])[A-Za-z]\N{COMBINING TILDE}?(?![A-Za-z])", r"<i>\g<0></i>", text)
    return text.replace("ᵀ", "<sup>T</sup>")


def numbers(text: str) -> str:
    """With a minus sign and a power of ten, as a textbook has them."""
    text = re.sub(r"(\d)e\+?(-?)0*(\d+)", r"\1&nbsp;×&nbsp;10<sup>\2\3</sup>", text)
    return text.replace("-", "−")


def address(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
