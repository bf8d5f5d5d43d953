"""`minigrad tour`: write the tour to a file."""

from __future__ import annotations

import argparse
import webbrowser
from pathlib import Path

from minigrad.cli.limits import check_range
from minigrad.files import check_writable, write_atomically

SUMMARY = "write a page that shows why an RNN forgets and how an LSTM remembers"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, default="tour.html", help="the file (tour.html)")
    add("--seed", type=int, default=0, help="decides all weights and data (0)")
    add("--open", action="store_true", help="then show the page in a browser")


def run(arguments: argparse.Namespace) -> None:
    from minigrad.viz import tour

    path: Path = arguments.output
    check_range("--seed", arguments.seed, 0)
    check_writable(path)
    write_atomically(path, tour.page(arguments.seed, progress=True).encode())
    print(f"Wrote {path}. Open it in a browser.")
    if arguments.open:
        webbrowser.open(path.resolve().as_uri())
