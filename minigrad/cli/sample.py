"""`minigrad sample`: write new text with a trained model."""

from __future__ import annotations

import argparse
import unicodedata

import minigrad as mg
from minigrad.cli.limits import check_range

SUMMARY = "write text with a model from `minigrad train`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="the model's file")
    add("--prompt", default="", help="the text to carry on from")
    add("--length", type=int, default=400, help="how many characters to write (400)")
    add("--temperature", type=float, default=0.8, help="0 is the safest, 1 as learnt (0.8)")
    add("--top-k", type=int, metavar="K", help="choose among the K likeliest characters only")
    add("--seed", type=int, help="makes the text repeat")


def run(arguments: argparse.Namespace) -> None:
    from minigrad.models import LanguageModel

    check_range("--length", arguments.length, 0, 10_000_000)
    check_range("--seed", arguments.seed, 0)
    model = LanguageModel.load(arguments.model)
    if not model.facts["characters"]:
        raise ValueError(f"{arguments.model} learnt a list of tokens; call its generate in Python")
    if arguments.seed is not None:
        mg.manual_seed(arguments.seed)
    prompt = unicodedata.normalize("NFC", arguments.prompt)  # as `train` reads its text
    print(prompt + model.generate(prompt, arguments.length, arguments.temperature, arguments.top_k))
