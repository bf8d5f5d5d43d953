"""`minigrad train`: learn a text file, character by character."""

from __future__ import annotations

import argparse
import itertools
import sys
import unicodedata
from pathlib import Path
from typing import Any

import minigrad as mg
from minigrad.cli.limits import check_range
from minigrad.files import check_writable

SUMMARY = "train a character-level language model on a text file"

# Each is (keyword, flag, type, help). The defaults are LanguageModel's.
MODEL_OPTIONS = [
    ("cell", "--cell", str, "lstm (the default), gru or rnn"),
    ("hidden_size", "--hidden", int, "units in each layer (256)"),
    ("num_layers", "--layers", int, "recurrent layers (1)"),
    ("embedding_size", "--embedding", int, "numbers for each character (32)"),
    ("window", "--window", int, "steps that gradients flow back through (64)"),
    ("dropout", "--dropout", float, "dropout after each layer (0)"),
]
RUN_OPTIONS = [
    ("steps", "--steps", int, "updates in all (from 200 to 3000, to suit the text)"),
    ("batch_size", "--batch", int, "windows in each update (32)"),
    ("lr", "--lr", float, "the highest learning rate (0.01)"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="the text (by default, Python's reference manual)")
    add("-o", "--output", type=Path, metavar="MODEL", help="where to save (a new file, here)")
    add("--encoding", default="utf-8", help="the text's encoding (utf-8)")
    add("--seed", type=int, help="makes the run repeat")
    precisions = ["float32", "bfloat16"]
    add("--precision", choices=precisions, default="float32", help="of products (float32)")
    add("--quiet", action="store_true", help="show no progress bar")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="carry on the run saved in MODEL")
    existing.add_argument("--force", action="store_true", help="overwrite MODEL")
    for keyword, flag, kind, meaning in MODEL_OPTIONS + RUN_OPTIONS:
        add(flag, dest=keyword, type=kind, metavar=flag[2:].upper(), help=meaning)


def run(arguments: argparse.Namespace) -> None:
    from minigrad.models import LanguageModel
    from minigrad.models.ready.options import LARGEST

    def given(options: list[Any]) -> dict[str, Any]:
        values = {keyword: getattr(arguments, keyword) for keyword, *_ in options}
        return {keyword: value for keyword, value in values.items() if value is not None}

    for keyword, flag, *_ in MODEL_OPTIONS + RUN_OPTIONS:
        if keyword in LARGEST:
            check_range(flag, getattr(arguments, keyword), 1, LARGEST[keyword])
    check_range("--seed", arguments.seed, 0)
    first = mg.parallel.rank() == 0  # under mpiexec, it alone prints and saves
    text = _read(arguments.file, arguments.encoding)
    path = mg.parallel.broadcast(_destination(arguments) if first else Path())
    if arguments.seed is not None:
        mg.manual_seed(arguments.seed)
    if arguments.resume:
        model = LanguageModel.load(path)
        saved = {"cell": model.cell_name, "dropout": 0, **model.settings}
        for keyword, value in given(MODEL_OPTIONS).items():
            if value != saved[keyword]:
                raise ValueError(f"{path} has {keyword} {saved[keyword]}, and cannot take {value}")
    else:
        model = LanguageModel(**given(MODEL_OPTIONS))

    try:
        options = {"path": path, "resume": arguments.resume, "progress": not arguments.quiet}
        with mg.precision(arguments.precision):
            model.fit(text, **options, **given(RUN_OPTIONS))
    except KeyboardInterrupt:
        if first and model.run is not None and path.exists():
            print(f"stopped and saved {path}; add --resume to carry on", file=sys.stderr)
        raise
    if first:
        print(f"saved {path}")
        if model.validation_loss is not None:  # a run from Python may have held nothing out
            print(f"validation loss {model.validation_loss:.3f}")


def _read(file: Path | None, encoding: str) -> str:
    if file is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    advice = "name its encoding, as in --encoding utf-16, cp1252 or gb18030"
    try:
        text = file.read_text(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except LookupError as error:
        raise ValueError(f"there is no text encoding called {encoding!r}") from error
    except UnicodeError as error:
        raise ValueError(f"{file} is not {encoding} text ({error}); {advice}") from error
    if "\0" in text:
        raise ValueError(f"{file} holds NUL bytes, so it is not {encoding} text; {advice}")
    return unicodedata.normalize("NFC", text)  # é is one character, however it was typed


def _destination(arguments: argparse.Namespace) -> Path:
    """The model's file. Whatever is wrong with it is found now, and not after the training."""
    path: Path | None = arguments.output
    if path is None:
        stem = arguments.file.stem if arguments.file else "python"
        path = newest = Path(f"{stem}.safetensors")
        for number in itertools.count(2):
            if not path.exists():
                break
            newest, path = path, Path(f"{stem}-{number}.safetensors")
        path = newest if arguments.resume else path
    check_writable(path)
    if path.exists() and arguments.file and path.samefile(arguments.file):
        raise ValueError(f"{path} is the text itself; give -o another name")
    if path.exists() and not (arguments.resume or arguments.force):
        raise ValueError(f"{path} exists; add --resume to carry on, or --force to overwrite it")
    return path
