"""The equations of any loop, forward and backward, read off its step's program.

derivation    which values get a line
translating   an instruction as a term
terms         the algebra of vectors and matrices
symbols       a letter for each name
printing      a term as text or LaTeX
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

import minigrad as mg
from minigrad.loops.arguments import mapped
from minigrad.loops.finding import loops_in
from minigrad.loops.loop import Irregular
from minigrad.loops.nesting import unflatten
from minigrad.loops.opening import Opened, ends_only
from minigrad.models import Cell
from minigrad.models.recurrent import initial_state_of
from minigrad.random import advance
from minigrad.tensors import Value
from minigrad.tracing.tracer import CannotTrace
from minigrad.viz.common import tensors_in, visible
from minigrad.viz.equations.derivation import Derivation, Line
from minigrad.viz.equations.printing import Printer, as_latex, as_latex_text

GAP = " \\\\[1em]\n"


@dataclass(frozen=True, repr=False)
class Equations:
    """`str()` gives plain text, and `latex` an `aligned` environment. Jupyter typesets it."""

    text: str
    latex: str

    def __repr__(self) -> str:
        return self.text

    def _repr_latex_(self) -> str:
        return f"$${self.latex}$$"


def equations(output: Value, gradients: bool = False) -> Equations:
    """The equations of each loop behind a tensor, or a tuple of them; or those of a cell.

    `gradients` adds backpropagation through time, for the inputs that require a gradient.

    >>> y, S = mg.models.RNN(3, 4)(np.ones((5, 1, 3)))
    >>> equations(y)
    S_t = tanh(W_x x_t + W_s S_{t−1} + b_1)
    """
    output = mapped(lambda x: _two_steps(x) if isinstance(x, Cell) else x, output)
    graph = Opened(tensors_in(output, "equations needs a tensor or a cell"), ends_only)
    try:
        derivations = [Derivation(loop.scan, loop.inputs, gradients) for loop in loops_in(graph)]
    except Irregular as error:
        raise ValueError(f"this loop has no general equations, because {error}") from None
    except CannotTrace as error:
        advice = "write the rules of your own ops in minigrad's, or leave out the gradients"
        raise ValueError(f"a derivative cannot be printed, because {error}; {advice}") from None
    if not derivations:
        raise ValueError(
            "there is no loop behind this output. Run a layer, a scan or a loop of your own, "
            "outside no_grad and with a weight that requires a gradient"
        )
    found: dict[tuple[str, str], list[str]] = {}  # loops that read alike, as layers do, show once
    for number, derivation in enumerate(derivations, 1):
        found.setdefault((_text(derivation), _latex(derivation)), []).append(str(number))

    texts, rows = [], []
    for (text, latex), numbers in found.items():
        title = f"Loop{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
        texts.append(f"{title}\n{text}" if len(found) > 1 else text)
        rows.append(rf"&\textbf{{{title}}} \\ {latex}" if len(found) > 1 else latex)
    return Equations("\n\n".join(texts), f"\\begin{{aligned}}\n{GAP.join(rows)}\n\\end{{aligned}}")


@mg.eager()
@np.errstate(all="ignore")
def _two_steps(cell: Cell) -> Value:
    """A cell does not say how wide its input is, so its weights' sizes are tried."""
    sizes = {n for _, weight in cell.named_tensors() for n in weight.shape}
    widths = sizes | {abs(a - b) for a, b in itertools.combinations(sizes, 2)} | {1}
    errors, counter = [], advance(0)
    for width in sorted(widths, reverse=True):
        try:
            start, nesting = initial_state_of(cell, 1, float)
            return mg.scan(cell.step, unflatten(start, nesting), np.zeros((2, 1, width)))
        except (ValueError, IndexError) as error:
            errors.append(error)
        finally:
            advance(int(counter - advance(0)))  # looking at a cell uses up no random numbers
    advice = "run it, and pass what it returns"
    raise ValueError(f"found no input that {type(cell).__name__} takes; {advice}") from errors[0]


def _paragraphs(derivation: Derivation, latex: bool) -> Iterator[list[tuple[str, str]]]:
    """The forward lines, the backward lines, and the key, each as pairs."""
    printer = Printer(derivation.letters, -1 if derivation.scan.reverse else 1, latex)

    def written(lines: Sequence[Line]) -> list[tuple[str, str]]:
        return [(symbol.at(), printer.definition(symbol, x)) for symbol, x in lines]

    yield written(derivation.forward)
    yield (backward := written(derivation.backward))
    key = [*derivation.symbols.key.items()]
    if derivation.blocks:
        key.append((", ".join(map(" = ".join, written(derivation.blocks))), "blocks of columns"))
    legend = [
        ("δ", "the gradient of the loss L, along all paths"),
        ("∂L_t", "the part of it that comes in through the outputs of step t"),
        (printer.later(1).time(), "at the end, the final state's gradient replaces these terms"),
    ]
    key += [entry for entry in legend if any(entry[0] in right for _, right in backward)]
    yield key


def _text(derivation: Derivation) -> str:
    *lines, key = _paragraphs(derivation, latex=False)
    parts = ["\n".join(map(" = ".join, part)) for part in lines]
    parts.append("\n".join(f"{symbol}: {visible(words)}" for symbol, words in key))
    return "\n\n".join(filter(None, parts))


def _latex(derivation: Derivation) -> str:
    *lines, key = _paragraphs(derivation, latex=True)
    parts = [[f"{as_latex(left)} &= {as_latex(right)}" for left, right in part] for part in lines]
    parts.append([rf"&{as_latex(x)}{as_latex_text(': ' + visible(words))}" for x, words in key])
    return GAP.join(" \\\\\n".join(part) for part in parts if part)
