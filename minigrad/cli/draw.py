"""`minigrad draw`: the unrolled figure of a built-in cell, a saved model, or a cell of your own."""

from __future__ import annotations

import argparse
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.cli.limits import check_range
from minigrad.files import check_writable
from minigrad.tensors import Value

SUMMARY = "draw a recurrent network, unrolled through time"
MOST = {"steps": 100_000, "layers": 8, "input_size": 100_000, "hidden_size": 4096}
NOT_THE_USERS = {"minigrad", "numpy", *sys.stdlib_module_names}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_what(parser)
    add("-o", "--output", metavar="FILE", help="an .svg, .png, .pdf or .dot file (NAME.svg)")
    add("--steps", type=int, default=3, help="how many steps to run (3)")
    add("--most-steps", type=int, default=6, metavar="N", help="elide more (6); 1 is a step t")
    add("--detail", choices=["gates", "ops"], default="gates", help="whole gates, or every op")
    add("--gradients", action="store_true", help="add the backward flow from the last output")
    add("--values", action="store_true", help="write out values of up to four elements")
    cells = parser.add_argument_group("for a cell").add_argument
    cells("--layers", type=int, default=1, help="how many layers to stack (1)")
    cells("--bidirectional", action="store_true", help="run each layer both ways")
    cells("--loss", action="store_true", help="add a linear head and a squared loss to each step")


def add_what(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("what", help="rnn, lstm, gru, a saved model's file, or your own cell as file.py:Name")
    add("--input-size", type=int, default=3, metavar="N", help="the width of a cell's x (3)")
    add("--hidden-size", type=int, default=4, metavar="N", help="the width of a cell's state (4)")


def run(arguments: argparse.Namespace) -> None:
    from minigrad import viz

    if arguments.output:
        check_writable(arguments.output)
    name, output = run_what(arguments)
    if arguments.gradients and output.ndim == 3:
        output = output[-1]

    path = arguments.output or f"{name}.svg"
    options = {"most_steps": arguments.most_steps, "values": arguments.values}
    viz.draw(output, arguments.gradients, arguments.detail, **options).save(path)
    print(f"wrote {path}")


def run_what(arguments: argparse.Namespace) -> tuple[str, Value]:
    """The name of the cell or model that was asked for, and its output on made-up inputs."""
    from minigrad.models.ready.options import CELLS

    what = arguments.what
    for name, most in MOST.items():
        check_range(f"--{name.replace('_', '-')}", getattr(arguments, name), 1, most)
    mg.manual_seed(0)
    file, _, name = what.rpartition(":")
    if what.lower() in CELLS:
        return what.lower(), _run_cell(CELLS[what.lower()], arguments)
    if file.endswith(".py"):
        with _running(Path(file)):
            return name, _run_cell(_own_cell(Path(file), name), arguments)
    if Path(what).is_file() and not what.endswith(".py"):
        return Path(what).stem, _run_model(what, arguments)
    raise ValueError(f"expected rnn, lstm, gru, a model's file or file.py:Name, not {what!r}")


def _noise(*shape: int) -> Value:
    return np.random.default_rng(0).normal(size=shape)


def _run_cell(cell: Any, arguments: argparse.Namespace) -> Value:
    from minigrad.models import Linear, Recurrent

    sizes = arguments.input_size, arguments.hidden_size, arguments.layers
    # In float64 a vanishing gradient is still a number after a thousand steps.
    layer = Recurrent(cell, *sizes, bidirectional=arguments.bidirectional, dtype=np.float64)
    x = _noise(arguments.steps, 1, arguments.input_size)
    y, _ = layer(mg.tensor(x, requires_grad=True, name="x"))
    if not arguments.loss:
        return y
    head = Linear(y.shape[-1], 1, dtype=np.float64)
    head.weight.named("W_o"), head.bias.named("b_2")  # type: ignore[union-attr]
    error = mg.tensor(_noise(arguments.steps, 1, 1), name="Y") - head(y).named("O")
    return (0.5 * (error**2).sum((1, 2))).named("L").sum()


@contextmanager
def _running(file: Path) -> Iterator[None]:
    """Around a user's code. An error shows their lines of the traceback, and none of ours."""
    sys.path.insert(0, str(file.parent))  # as for a script, its neighbours can be imported
    try:
        yield
    except Exception as error:
        lines = traceback.StackSummary.extract(
            (frame, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in NOT_THE_USERS
        ).format()
        if not lines and isinstance(error, ValueError | OSError):
            raise
        story = "".join(lines + traceback.format_exception_only(error)).rstrip()
        raise ValueError(f"running {file} failed\n{story}") from error
    finally:
        sys.path.remove(str(file.parent))


def _own_cell(file: Path, name: str) -> Any:
    defined = runpy.run_path(str(file))
    cells = [key for key, x in defined.items() if isinstance(x, type) and hasattr(x, "step")]
    if name not in cells:
        raise ValueError(f"{file} has no cell named {name!r}; its classes with a step are {cells}")
    return defined[name]


def _run_model(path: str, arguments: argparse.Namespace) -> Value:
    from minigrad import files, models

    if arguments.layers != 1 or arguments.bidirectional or arguments.loss:
        raise ValueError("--layers, --bidirectional and --loss are for a cell, not a saved model")
    kinds = models.LanguageModel, models.SequenceClassifier, models.SequenceRegressor
    saved = files.read(path)[1].get("model")
    model: Any = next((kind for kind in kinds if kind.__name__ == saved), kinds[0]).load(path)
    if model.embedding is None:
        return model(_noise(arguments.steps, 1, model.recurrent.input_size)).named("answer")
    tokens = np.arange(arguments.steps)[:, None] % len(model.vocabulary)
    if isinstance(model, models.LanguageModel):
        return model(tokens)[0].named("logits")
    return model(tokens).named("answer")
