"""The ready models. Each function gives a graph its inputs and outputs, and returns the state."""

from __future__ import annotations

import json

import numpy as np

from minigrad.models.export.graph import Graph, Wire
from minigrad.models.export.layer import Takes, recurrent, require, swapped
from minigrad.models.export.translations import sliced, stack
from minigrad.models.layers import Embedding, Linear
from minigrad.models.ready.classifier import SequenceClassifier
from minigrad.models.ready.language import LanguageModel
from minigrad.models.ready.regressor import SequenceRegressor

Summarizing = SequenceClassifier | SequenceRegressor


def language_model(g: Graph, model: LanguageModel, takes: Takes) -> list[Wire]:
    ids = g.input("input", np.int64, ("steps", "batch"))
    (y,), state, _ = recurrent(g, model.recurrent, _embedded(g, model, ids), takes)
    g.output("logits", _linear(g, model.head, y))
    return state


def classifier(g: Graph, model: SequenceClassifier, takes: Takes) -> list[Wire]:
    scores, state = _answer(g, model, _encoded(g, model), takes)
    g.output("probabilities", g.op("Softmax", scores).shaped(*scores.shape))
    g.metadata["classes"] = json.dumps(model.classes)
    return state


def regressor(g: Graph, model: SequenceRegressor, takes: Takes) -> list[Wire]:
    scale = model.facts["target_scale"]
    x, level = _window(g, model, takes) if model.facts["series"] else (_encoded(g, model), None)
    answer, state = _answer(g, model, x, takes)
    y = g.op("Add", g.op("Mul", g.wire(answer, float), scale.spread), scale.mean)
    y = g.op("Min", g.op("Max", y, scale.low), scale.high)
    y = g.wire(y if level is None else g.op("Add", y, level), answer.dtype)
    scalar = model.facts["scalar"]
    y = g.op("Squeeze", y, [1]).shaped("batch") if scalar else y.shaped(*answer.shape)
    g.output("prediction", y)
    return state


def _embedded(g: Graph, model: LanguageModel | Summarizing, ids: Wire) -> Wire:
    table = require(model.embedding, Embedding).weight.numpy()
    g.metadata["tokens"] = json.dumps(model.vocabulary.tokens)
    return g.op("Gather", table, ids).shaped(*ids.shape, table.shape[1])


def _linear(g: Graph, head: Linear, x: Wire) -> Wire:
    weight = require(head, Linear).weight.numpy()
    y = g.op("MatMul", g.wire(x, weight.dtype), weight.T)
    y = y if head.bias is None else g.op("Add", y, head.bias.numpy())
    return y.shaped(*x.shape[:-1], len(weight))


def _encoded(g: Graph, model: Summarizing) -> Wire:
    """Sequences as `predict` takes them, made ready for the layer."""
    if model.embedding is None:
        return _scaled(g, model, _measurements(g, model))
    ids = g.input("input", np.int64, ("batch", "steps"))
    return _embedded(g, model, swapped(g, ids))


def _window(g: Graph, model: SequenceRegressor, takes: Takes) -> tuple[Wire, Wire]:
    """The end of each series, measured from its own mean, and that mean."""
    window = model.settings["window"]
    if takes.state or takes.lengths:
        raise ValueError(
            f"a model of a series reads the last {window} steps afresh each time, so it takes "
            "no state or lengths; pad shorter series at the front"
        )
    recent = g.op("Gather", _measurements(g, model), np.arange(-window, 0))
    level = g.op("ReduceMean", recent, [0], keepdims=0)
    return _scaled(g, model, g.op("Sub", recent, level)), level


def _measurements(g: Graph, model: Summarizing) -> Wire:
    layer = model.recurrent
    x = g.input("input", layer.dtype, ("batch", "steps", layer.input_size))
    return g.wire(swapped(g, x), float)


def _scaled(g: Graph, model: Summarizing, x: Wire) -> Wire:
    layer, scale = model.recurrent, model.facts["scale"]
    stray = g.op("Or", g.op("Less", x, scale.low), g.op("Greater", x, scale.high))
    x = g.op("Where", stray, scale.mean, x)
    x = g.op("Div", g.op("Sub", x, scale.mean), scale.spread)
    return g.wire(x, layer.dtype).shaped("steps", "batch", layer.input_size)


def _answer(g: Graph, model: Summarizing, x: Wire, takes: Takes) -> tuple[Wire, list[Wire]]:
    """The head's outputs for whole sequences, as `SummaryModel` computes them."""
    (y,), state, lengths = recurrent(g, model.recurrent, x, takes)
    if lengths is None:
        summary = g.op("Gather", y, -1)
    else:
        rows = g.op("Range", 0, g.size(y, 1), 1)
        summary = g.op("GatherND", y, stack(g, g.op("Sub", lengths, 1), rows, axis=1))
    if model.recurrent.bidirectional:
        half = int(y.shape[-1]) // 2
        backward = sliced(g, g.op("Gather", y, 0), 1, half, None)
        summary = g.op("Concat", sliced(g, summary, 1, None, half), backward, axis=1)
    return _linear(g, model.head, summary.shaped(*y.shape[1:])), state if takes.state else []
