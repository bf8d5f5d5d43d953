"""A finished figure, and how Graphviz paints it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from minigrad.files import write_atomically

FORMATS = ("svg", "png", "pdf", "dot")
PNG_DPI = 144
_ONE_AT_A_TIME = threading.Lock()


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
            write_atomically(path, self._render(kind))
        else:
            write_atomically(path, (self.svg() if kind == "svg" else self.source).encode())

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
            picture, report, failed = done.stdout, done.stderr, done.returncode
        else:
            picture, report, failed = *_render_in_process(source, kind), 0
        if failed or re.search(rb"^Error: ", report, re.M):
            raise OSError(f"Graphviz failed: {report.decode(errors='replace').strip()}")
        return picture


def _render_in_process(source: str, kind: str) -> tuple[bytes, bytes]:
    """The picture, and what Graphviz said. pygraphviz raises nothing for a label that it drops."""
    try:
        import pygraphviz
    except ImportError as error:
        raise ImportError(
            f"painting a figure needs Graphviz, and pygraphviz did not load ({error}). "
            "Install the system's (apt install graphviz, brew install graphviz), or save a .dot"
        ) from error
    with _ONE_AT_A_TIME, tempfile.TemporaryFile(buffering=0) as report:
        with _descriptor_2_to(report):
            graph = pygraphviz.AGraph(string=source)
            graph.has_layout = graph.graph_attr.get("layout") == "nop2"
            picture = graph.draw(format=kind, prog=None if graph.has_layout else "dot")
        report.seek(0)
        return picture, report.read()


@contextmanager
def _descriptor_2_to(file: IO[bytes]) -> Iterator[None]:
    """C libraries write there, and not to `sys.stderr`. A windowed program may have none."""
    with ExitStack() as restore:
        if sys.__stderr__:
            saved = restore.enter_context(open(os.dup(2), "wb"))
            restore.callback(os.dup2, saved.fileno(), 2)
            os.dup2(file.fileno(), 2)
        yield
