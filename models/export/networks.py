"""Chooses how a model is translated, by its class."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.models.export import ready
from minigrad.models.export.graph import Graph, Wire
from minigrad.models.export.layer import Takes, behaves_as, whole_layer
from minigrad.models.module import Module, parts_of
from minigrad.models.ready.classifier import SequenceClassifier
from minigrad.models.ready.language import LanguageModel
from minigrad.models.ready.regressor import SequenceRegressor
from minigrad.models.recurrent import Recurrent

BUILDERS: dict[type[Module], Callable[[Graph, Any, Takes], list[Wire]]] = {
    Recurrent: whole_layer,
    LanguageModel: ready.language_model,
    SequenceClassifier: ready.classifier,
    SequenceRegressor: ready.regressor,
}


def graph_of(model: Module, state: bool, lengths: bool) -> Graph:
    g = Graph(type(model).__name__)
    build = next((BUILDERS[kind] for kind in BUILDERS if behaves_as(model, kind)), None)
    if build is None:
        raise TypeError(
            "export_onnx takes a Recurrent layer, such as LSTM or Recurrent(YourCell, ...), or a "
            f"ready model, with its forward unchanged; this {g.name} is neither. "
            "If it holds such a layer, export that"
        )
    if isinstance(model, LanguageModel | ready.Summarizing):
        model.require_fitted()
    with _inference(model):
        for i, part in enumerate(build(g, model, Takes(state, lengths))):
            g.output(f"final_state_{i}", part)
    return g


@contextmanager
def _inference(model: Module) -> Iterator[None]:
    """Switch dropout off, and afterwards put each module back as it was."""
    before = [(part, part.training) for _, part in parts_of(model) if isinstance(part, Module)]
    try:
        for part, _ in before:
            part.training = False
        with mg.no_grad(), np.errstate(all="ignore"):
            yield
    finally:
        for part, training in before:
            part.training = training
