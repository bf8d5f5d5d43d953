"""A finished figure, and how Graphviz paints it."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

FORMATS = ("svg", "png", "pdf", "dot")
PNG_DPI = 144


class Figure:
    """A drawing of a graph. `source` is its DOT. It shows itself in Jupyter."""

    def __init__(self, source: str) -> None:
        self.source = source

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .svg, .png, .pdf or .dot file."""
        path = Path(path)
        kind = path.suffix.lower().removeprefix(".")
        if kind not in FORMATS:
            raise ValueError(f"expected a name that ends in .svg, .png, .pdf or .dot, not {path}")
        if kind in ("png", "pdf"):
            path.write_bytes(self._render(kind))
        else:
            path.write_bytes((self.svg() if kind == "svg" else self.source).encode())

    def svg(self) -> str:
        """An `<svg>` element, to stand in a page or a file. Tooltips are its `<title>`s."""
        markup = self._render("svg").decode()
        # Graphviz puts its own names in titles, comments and ids, and tooltips on links.
        markup = re.sub(r"<title>.*?</title>\n|<!--.*?-->\n", "", markup[markup.index("<svg") :])
        markup = re.sub(r'<g id="[^"]*"', "<g", markup)
        markup = re.sub(r'<g><a xlink:title="([^"]*)">', r"<title>\1</title>", markup)
        # Browsers shift a baseline too far, or not at all.
        markup = markup.replace('baseline-shift="sub"', 'dy="0.2em"')
        markup = markup.replace('baseline-shift="super"', 'dy="-0.4em"')
        return markup.replace("</a>\n</g>\n", "")

    def _repr_svg_(self) -> str:
        return self.svg()

    def _render(self, kind: str) -> bytes:
        source = self.source
        if kind == "png":  # Cairo cannot paint more than 32,767 pixels across
            source = source.replace("{", f'{{ dpi={PNG_DPI} size="200,200"', 1)
        if dot := shutil.which("dot"):
            done = subprocess.run([dot, f"-T{kind}"], input=source.encode(), capture_output=True)
            if done.returncode:
                raise OSError(f"{dot} failed: {done.stderr.decode(errors='replace').strip()}")
            return done.stdout
        try:
            import pygraphviz
        except ImportError as error:
            raise ImportError(
                f"painting a figure needs Graphviz, and pygraphviz did not load ({error}). "
                "Install the system's (apt install graphviz, brew install graphviz), or save a .dot"
            ) from error
        _load_fonts_quietly(pygraphviz)
        graph = pygraphviz.AGraph(string=source)
        graph.has_layout = graph.graph_attr.get("layout") == "nop2"
        return bytes(graph.draw(format=kind, prog=None if graph.has_layout else "dot"))


@functools.cache
def _load_fonts_quietly(pygraphviz: Any) -> None:
    """The wheel's old Fontconfig warns of newer settings, once, straight to descriptor 2."""
    if sys.platform == "linux" and sys.__stderr__:
        with open(os.dup(2), "wb") as saved, open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            try:
                pygraphviz.AGraph(string="graph { a }").draw(format="svg", prog="dot")
            finally:
                os.dup2(saved.fileno(), 2)
