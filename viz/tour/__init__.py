"""The tour: one HTML page that tells why an RNN forgets and how an LSTM remembers.

Each section of page.html has a program of its own name. In the section, `{{code}}` is that program,
`{{name.png}}` a file that it saved, and `{{label}}` what it printed after "label:" or "label =".
"""

from __future__ import annotations

import contextlib
import functools
import html
import io
import re
import string
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import minigrad as mg
from minigrad.viz.tour import markup

SECTION = r'<section id="(\w+)">(.*?)</section>'


def page(seed: int = 0, progress: bool = False) -> str:
    """Run every program and return the page. This calls `mg.manual_seed`."""
    template = _read("page.html")
    hidden = None if progress else True  # None hides the bar only where there is no terminal
    sections = re.findall(SECTION, template, re.S)
    contents = "".join(
        f'<li><a href="#{name}">{title}</a></li>'
        for name, title in re.findall(r'<section id="(\w+)">\s*<h2>(.*?)</h2>', template)
    )
    parts = {"style": _read("page.css"), "script": _read("page.js"), "contents": contents}
    text = string.Template(template).substitute(parts, seed=seed, version=mg.__version__)
    for name, section in tqdm(sections, "Experiments", leave=False, disable=hidden):
        if "{{code}}" in section:
            source = _read(f"programs/{name}.py")
            blanks = _run(re.sub(r"(manual_seed|default_rng)\(0\)", rf"\1({seed})", source))
            text = text.replace(
                section, re.sub("{{(.*?)}}", functools.partial(_fill, blanks), section)
            )
    return text


def _read(name: str) -> str:
    return (resources.files(__name__) / name).read_text("utf-8")


def _fill(blanks: dict[str, str], blank: re.Match[str]) -> str:
    return blanks[blank[1]]


def _run(source: str) -> dict[str, str]:
    """The HTML of a program, and of all that it prints and saves."""
    names: dict[str, Any] = {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), np.errstate():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(source, names)
        blanks = {path.name: markup.address(path.read_bytes()) for path in Path().glob("*.png")}
        blanks |= {path.name: path.read_text("utf-8") for path in Path().glob("*.svg")}
    if chart := names.get("chart"):  # laid out again for phones, so that its text keeps its size
        chart.set_size_inches(3.9, 0.9 * chart.get_figheight())
        chart.save(png := io.BytesIO())
        blanks["narrow"] = markup.address(png.getvalue())
    for line in printed.getvalue().splitlines():
        if match := re.fullmatch(r"(\S+) = .*", line):
            blanks[match[1]] = markup.equation(line)
        elif match := re.fullmatch("(.*?): (.*)", line):
            blanks[match[1]] = markup.numbers(html.escape(match[2]))
    return blanks | {"code": markup.program(source, printed.getvalue())}
