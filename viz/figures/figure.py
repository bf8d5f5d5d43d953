"""`draw`, and the figure that it returns."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Literal

from minigrad.graph import history
from minigrad.tensors import Tensor, Value
from minigrad.viz.figures.general import general
from minigrad.viz.figures.parts import Untileable
from minigrad.viz.figures.reading import find_loops, read_panels
from minigrad.viz.figures.tiling import unrolled

FORMATS = ("svg", "png", "pdf", "dot")
PNG_DPI, MOST_STEPS_SHOWN = 144, 40


def draw(
    output: Value,
    gradients: bool = False,
    detail: Literal["gates", "ops"] = "gates",
    *,
    most_steps: int = 6,
) -> Figure:
    """The graph behind a tensor, or behind a tuple or list of them, with its loops unrolled.

    `gradients` adds the backward flow of the output's sum, and leaves `.grad` alone. At
    `detail="ops"` each op is drawn by itself. A run of more than `most_steps` steps shows the
    first and the last two.

    >>> from minigrad.models import LSTM
    >>> y, state = LSTM(3, 4)(np.ones((1000, 1, 3)))
    >>> "997 more" in draw(y).source
    True
    """
    if detail not in ("gates", "ops"):
        raise ValueError(f"detail must be 'gates' or 'ops', not {detail!r}")
    if not 1 <= most_steps <= MOST_STEPS_SHOWN:
        raise ValueError(f"most_steps is from 1 to {MOST_STEPS_SHOWN}, not {most_steps}")
    outputs = _tensors(output)
    if not outputs:
        raise ValueError("draw needs at least one tensor, such as the loss")
    nodes, note = history(outputs), ""
    try:
        if loops := find_loops(nodes, gradients):
            return Figure(
                unrolled(outputs, read_panels(outputs, loops, most_steps), detail, gradients)
            )
    except Untileable as reason:
        note = f"This graph is not unrolled, because {reason}."
    return Figure(general(outputs, nodes, gradients, note))


def _tensors(output: Value) -> list[Tensor]:
    if isinstance(output, tuple | list):
        return [x for item in output if item is not None for x in _tensors(item)]
    if not isinstance(output, Tensor):
        raise TypeError(
            f"draw needs a tensor, such as a model's output or loss, not {type(output).__name__}; "
            "run the model, and draw what it returns"
        )
    return [output]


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
        graph = pygraphviz.AGraph(string=source)
        graph.has_layout = graph.graph_attr.get("layout") == "nop2"
        return bytes(graph.draw(format=kind, prog=None if graph.has_layout else "dot"))
