"""The command line. Each subcommand is a module with a `SUMMARY`, `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence

import minigrad as mg
from minigrad.cli import draw, equations, sample, tour, train


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status. A user's mistake gets one line, no traceback."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # Windows gives a pipe a code page of 256 letters
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="minigrad", description="Draw, explore and train recurrent networks."
    )
    parser.add_argument("--version", action="version", version=f"minigrad {mg.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in tour, draw, equations, train, sample:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    parser.set_defaults(run=lambda arguments: parser.print_help())
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
        return 0
    except KeyboardInterrupt:
        mg.parallel.fail()
        return 130
    except (ValueError, OSError, FloatingPointError, ImportError, MemoryError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        mg.parallel.fail(f"minigrad: {message}")  # prints it, and ends any other ranks
        return 1
