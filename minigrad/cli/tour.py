"""`minigrad tour`: write the tour to a file."""

from __future__ import annotations

import argparse
import webbrowser
from pathlib import Path
from typing import Any

from minigrad.cli.limits import check_range
from minigrad.files import check_writable, write_atomically


def add_to(commands: Any) -> None:
    summary = "write a page that shows why an RNN forgets and how an LSTM remembers"
    parser = commands.add_parser("tour", help=summary, description=summary)
    parser.add_argument(
        "-o", "--output", type=Path, default="tour.html", help="the file (default: %(default)s)"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="decides all weights and data (default: %(default)s)"
    )
    parser.add_argument("--open", action="store_true", help="then show the page in a browser")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from minigrad.viz import tour

    path: Path = arguments.output
    check_range("--seed", arguments.seed, 0)
    check_writable(path)
    write_atomically(path, tour.page(arguments.seed, progress=True).encode())
    print(f"Wrote {path}. Open it in a browser.")
    if arguments.open:
        webbrowser.open(path.resolve().as_uri())
