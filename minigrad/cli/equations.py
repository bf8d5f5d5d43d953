"""`minigrad equations`: print the equations of whatever `minigrad draw` can draw."""

from __future__ import annotations

import argparse

from minigrad.cli import draw

SUMMARY = "print a cell's equations, and its backpropagation through time"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    draw.add_what(parser)
    parser.add_argument("--gradients", action="store_true", help="add the backward equations")
    parser.add_argument("--latex", action="store_true", help="print LaTeX instead of plain text")
    parser.set_defaults(steps=3, layers=1, bidirectional=False, loss=False)


def run(arguments: argparse.Namespace) -> None:
    from minigrad import viz

    found = viz.equations(draw.run_what(arguments)[1], arguments.gradients)
    print(found.latex if arguments.latex else found)
