"""What surrounds a cell's step: the loop, the layer, and the ready models."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeGuard, TypeVar

import numpy as np

import minigrad as mg
from minigrad.models.export.graph import Graph, Wire
from minigrad.models.export.step import Step
from minigrad.models.export.translations import flip, sliced, stack, where
from minigrad.models.layers import Embedding, Linear
from minigrad.models.module import Module, parts_of
from minigrad.models.ready.classifier import SequenceClassifier
from minigrad.models.ready.language import LanguageModel
from minigrad.models.ready.regressor import SequenceRegressor
from minigrad.models.recurrent import Recurrent

Summarizing = SequenceClassifier | SequenceRegressor
M = TypeVar("M", bound=Module)


def graph_of(model: Module, state: bool, lengths: bool) -> Graph:
    network = _Network(type(model).__name__, state, lengths)
    with _inference(model):
        if _behaves_as(model, Recurrent):
            network.layer(model)
        elif _behaves_as(model, LanguageModel):
            network.language_model(model)
        elif _behaves_as(model, SequenceClassifier):
            network.classifier(model)
        elif _behaves_as(model, SequenceRegressor):
            network.regressor(model)
        else:
            raise TypeError(
                "export_onnx takes a Recurrent layer, such as LSTM or Recurrent(YourCell, ...), or "
                f"a ready model, with its forward unchanged; this {type(model).__name__} is neither"
            )
    return network.g


def _behaves_as(model: object, kind: type[M]) -> TypeGuard[M]:
    return isinstance(model, kind) and type(model).forward is kind.forward


def _require(part: object, kind: type[M]) -> M:
    if not _behaves_as(part, kind):
        raise TypeError(f"export_onnx cannot take a {type(part).__name__} for the {kind.__name__}")
    return part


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


class _Network:
    """Builds the graph of one model. Inside it, sequences are always (steps, batch, ...)."""

    def __init__(self, name: str, state: bool, lengths: bool) -> None:
        self.g, self.takes_state, self.takes_lengths = Graph(name), state, lengths
        self.lengths: Wire | None = None

    def layer(self, layer: Recurrent) -> None:
        axes = ("batch", "steps") if layer.batch_first else ("steps", "batch")
        turn = self._swapped if layer.batch_first else lambda x: x
        x = self.g.input("input", layer.dtype, (*axes, layer.input_size))
        ys, state = self._recurrent(layer, turn(x))
        for i, y in enumerate(ys):
            self.g.output(f"output_{i}" if i else "output", turn(y))
        self._give_state(state)

    def language_model(self, model: LanguageModel) -> None:
        model.require_fitted()
        ids = self.g.input("input", np.int64, ("steps", "batch"))
        (y,), state = self._recurrent(model.recurrent, self._embedded(model, ids))
        self.g.output("logits", self._linear(model.head, y))
        self._give_state(state)

    def classifier(self, model: SequenceClassifier) -> None:
        scores, state = self._answer(model, self._encoded(model))
        self.g.output("probabilities", self.g.op("Softmax", scores).shaped(*scores.shape))
        self._give_state(state if self.takes_state else [])
        self.g.metadata["classes"] = json.dumps(model.classes)

    def regressor(self, model: SequenceRegressor) -> None:
        model.require_fitted()
        g, scale = self.g, model.target_scale
        x, level = self._window(model) if model.facts["series"] else (self._encoded(model), None)
        answer, state = self._answer(model, x)
        y = g.op("Add", g.op("Mul", g.wire(answer, float), scale.spread), scale.mean)
        y = g.wire(y if level is None else g.op("Add", y, level), answer.dtype)
        scalar = model.facts["scalar"]
        y = g.op("Squeeze", y, [1]).shaped("batch") if scalar else y.shaped(*answer.shape)
        g.output("prediction", y)
        self._give_state(state if self.takes_state else [])

    # The layer

    def _recurrent(self, layer: Recurrent, x: Wire) -> tuple[list[Wire], list[Wire]]:
        """The outputs and the final state, as `Recurrent` computes them."""
        _require(layer, Recurrent)
        g, count = self.g, len(layer.cells)
        first = Step(g, layer.cells[0], x, layer.dtype)
        given = [
            g.input(f"state_{i}", dtype, (count, *axes))
            for i, (dtype, axes) in enumerate(first.state_specs if self.takes_state else [])
        ]
        if self.takes_lengths:
            self.lengths = g.input("lengths", np.int64, ("batch",))

        ends, ys = [], [x]
        for index, cell in enumerate(layer.cells):
            reverse = layer.bidirectional and index % 2 == 1
            if not reverse:
                (x,) = ys
            step = Step(g, cell, x, layer.dtype) if index else first
            start = [g.op("Gather", part, index).shaped(*part.shape[1:]) for part in given]
            last, outputs = self._scan(step, start or step.initial_state(), x, reverse)
            ys = [*map(self._joined, ys, outputs)] if reverse else outputs
            ends.append(last)
        return ys, [stack(g, *parts, axis=0).shaped(count, *parts[0].shape) for parts in zip(*ends)]

    def _scan(
        self, step: Step, start: list[Wire], xs: Wire, reverse: bool
    ) -> tuple[list[Wire], list[Wire]]:
        g, steps, count = self.g, self.g.size(xs, 0), len(start)
        if self.lengths is not None:
            xs = self._without_padding(xs, self.lengths)

        def body(i: Wire, *state: Wire) -> list[Wire]:
            time = g.op("Sub", g.op("Sub", steps, 1), i) if reverse else i
            results = step(*state, g.op("Gather", xs, time).shaped(*xs.shape[1:]))
            if self.lengths is None:
                return results
            live = g.op("Less", time, self.lengths, dtype=bool).shaped("batch")
            otherwise: list[Wire | int] = [*state, *[0] * len(results)]
            return [self._rows_where(live, new, old) for new, old in zip(results, otherwise)]

        results, ys = g.loop(steps, start, body), []
        for y in results[count:]:
            # After no steps, a Loop does not know the batch size of its outputs.
            shape = g.ints(steps, step.batch, *map(int, y.shape[1:]))
            whole = g.op("Reshape", y, shape, allowzero=1)
            whole = flip(g, whole, (0,)) if reverse else whole
            ys.append(whole.shaped("steps", *y.shape))
        return results[:count], ys

    def _without_padding(self, xs: Wire, lengths: Wire) -> Wire:
        """xs, with real data in place of the padding, as `scan` shows it to a step."""
        g = self.g
        times = g.op("Unsqueeze", g.op("Range", 0, g.size(xs, 0), 1), [1])
        live = g.op("Less", times, lengths, dtype=bool).shaped("steps", "batch")
        xs = self._rows_where(live, xs, 0)
        # Slices and the extra 0 keep this working with no steps, or no rows.
        longest = g.op("ArgMax", g.op("Concat", lengths, [0], axis=0), keepdims=0)
        real = sliced(g, sliced(g, xs, 0, 0, 1), 1, longest, g.op("Add", longest, 1))
        return self._rows_where(live, xs, real)

    def _rows_where(self, live: Wire, chosen: Wire, otherwise: Wire | int) -> Wire:
        new_axes = range(len(live.shape), len(chosen.shape))
        live = self.g.op("Unsqueeze", live, self.g.ints(*new_axes)) if new_axes else live
        return where(self.g, live, chosen, otherwise)

    def _joined(self, a: Wire, b: Wire) -> Wire:
        width = int(a.shape[-1]) + int(b.shape[-1])
        return self.g.op("Concat", a, b, axis=-1).shaped(*a.shape[:-1], width)

    def _swapped(self, x: Wire) -> Wire:
        order = [1, 0, *range(2, len(x.shape))]
        return self.g.op("Transpose", x, perm=order).shaped(*(x.shape[i] for i in order))

    def _give_state(self, state: Sequence[Wire]) -> None:
        for i, part in enumerate(state):
            self.g.output(f"final_state_{i}", part)

    # Around the layer, in the ready models

    def _embedded(self, model: LanguageModel | Summarizing, ids: Wire) -> Wire:
        table = _require(model.embedding, Embedding).weight.value
        self.g.metadata["tokens"] = json.dumps(model.vocabulary.tokens)
        return self.g.op("Gather", table, ids).shaped(*ids.shape, table.shape[1])

    def _linear(self, head: Linear, x: Wire) -> Wire:
        g, weight = self.g, _require(head, Linear).weight.value
        y = g.op("MatMul", g.wire(x, weight.dtype), weight.T)
        y = y if head.bias is None else g.op("Add", y, head.bias.value)
        return y.shaped(*x.shape[:-1], len(weight))

    def _encoded(self, model: Summarizing) -> Wire:
        """Sequences as `predict` takes them, made ready for the layer."""
        model.require_fitted()
        if model.embedding is None:
            return self._scaled(model, self._measurements(model))
        ids = self.g.input("input", np.int64, ("batch", "steps"))
        return self._embedded(model, self._swapped(ids))

    def _window(self, model: SequenceRegressor) -> tuple[Wire, Wire]:
        """The end of each series, measured from its own mean, and that mean."""
        g, window = self.g, model.settings["window"]
        if self.takes_state or self.takes_lengths:
            raise ValueError(
                f"a model of a series reads the last {window} steps afresh each time, so it takes "
                "no state or lengths; pad shorter series at the front"
            )
        recent = g.op("Gather", self._measurements(model), np.arange(-window, 0))
        level = g.op("ReduceMean", recent, [0], keepdims=0)
        return self._scaled(model, g.op("Sub", recent, level)), level

    def _measurements(self, model: Summarizing) -> Wire:
        layer = model.recurrent
        x = self.g.input("input", layer.dtype, ("batch", "steps", layer.input_size))
        return self.g.wire(self._swapped(x), float)

    def _scaled(self, model: Summarizing, x: Wire) -> Wire:
        g, layer = self.g, model.recurrent
        x = g.op("Div", g.op("Sub", x, model.scale.mean), model.scale.spread)
        return g.wire(x, layer.dtype).shaped("steps", "batch", layer.input_size)

    def _answer(self, model: Summarizing, x: Wire) -> tuple[Wire, list[Wire]]:
        """The head's outputs for whole sequences, as `SummaryModel` computes them."""
        g = self.g
        (y,), state = self._recurrent(model.recurrent, x)
        if self.lengths is None:
            summary = g.op("Gather", y, -1)
        else:
            rows = g.op("Range", 0, g.size(y, 1), 1)
            summary = g.op("GatherND", y, stack(g, g.op("Sub", self.lengths, 1), rows, axis=1))
        if model.recurrent.bidirectional:
            half = int(y.shape[-1]) // 2
            backward = sliced(g, g.op("Gather", y, 0), 1, half, None)
            summary = g.op("Concat", sliced(g, summary, 1, None, half), backward, axis=1)
        return self._linear(model.head, summary.shaped(*y.shape[1:])), state
