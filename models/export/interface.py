"""The file's inputs and outputs, and the function between them."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.loops.nesting import Nesting, flatten, unflatten
from minigrad.models.cells import Cell
from minigrad.models.export.fusion import fusable
from minigrad.models.export.graph import Graph
from minigrad.models.export.lowering import lowered
from minigrad.models.export.sampling import Sample, sampled, traced
from minigrad.models.export.sizes import Sizes
from minigrad.models.module import Module, parts_of
from minigrad.models.ready.classifier import SequenceClassifier
from minigrad.models.ready.language import LanguageModel
from minigrad.models.ready.regressor import SequenceRegressor
from minigrad.models.ready.summary import SummaryModel
from minigrad.models.recurrent import Recurrent
from minigrad.tensors import Array, Value, as_tensor
from minigrad.tracing.tracer import CannotTrace

OUTPUTS: dict[type[Module], str] = {
    Recurrent: "output",
    LanguageModel: "logits",
    SequenceClassifier: "probabilities",
    SequenceRegressor: "prediction",
}


def graph_of(model: Module, example: Value, state: bool, lengths: bool) -> Graph:
    parts = [part for _, part in parts_of(model) if isinstance(part, Module)]
    modes = [part.training for part in parts]
    try:
        for part in parts:
            part.training = False
        with mg.no_grad(), mg.eager(), np.errstate(all="ignore"):
            return Interface(model, parts, state, lengths).graph(example)
    except CannotTrace as error:
        name, cells = type(model).__name__, {type(p).__name__ for p in parts if isinstance(p, Cell)}
        holding = f" (of {', '.join(sorted(cells))})" if cells - {name} else ""
        raise ValueError(f"{name}{holding} cannot be exported: {error}") from error
    finally:
        for part, training in zip(parts, modes):
            part.training = training


class Interface:
    """`forward` takes x, and `state=` and `lengths=` if the file does. `axes` name those of x."""

    def __init__(self, model: Any, parts: list[Module], state: bool, lengths: bool) -> None:
        self.model, self.state, self.lengths = model, state, lengths
        self.cells, self.metadata = fusable(parts), {}
        self.states: dict[int | None, tuple[list[Array], Nesting]] = {}  # by batch size
        kinds = (kind for kind in OUTPUTS if isinstance(model, kind))
        self.kind = next((kind for kind in kinds if type(model).forward is kind.forward), None)
        self.forward: Callable[..., Any] = model
        self.gives_state = state or self.kind in (Recurrent, LanguageModel)
        batch_first = any(getattr(part, "batch_first", False) for part in parts)
        if self.kind not in (None, Recurrent):
            model.require_fitted()
            facts = {"tokens", "classes"} & model.facts.keys()
            self.metadata = {key: json.dumps(model.facts[key]) for key in sorted(facts)}
            batch_first = isinstance(model, SummaryModel)
            self.forward = self._predict if batch_first else model
        self.axes = ("batch", "steps") if batch_first else ("steps", "batch")

    def _predict(self, x: Value, **options: Any) -> Any:
        y, state = self.model.answer(x, **options)
        y = y.astype(self.model.recurrent.dtype)
        return (y, state) if self.state else y

    def _example(self) -> Array:
        if self.kind is None:
            raise TypeError(
                "export_onnx needs example=, an input of the module's forward, unless it has a "
                "Recurrent layer or a ready model with its forward unchanged; "
                f"this {type(self.model).__name__} is neither"
            )
        layer, steps = getattr(self.model, "recurrent", self.model), 5
        if getattr(self.model, "of_series", False):
            steps = self.model.settings["window"]
            if self.state or self.lengths:
                raise ValueError(
                    f"a model of a series reads the last {steps} steps afresh each time, so it "
                    "takes no state or lengths; pad shorter series at the front"
                )
        sizes = [steps if axis == "steps" else 2 for axis in self.axes]
        if "tokens" in self.metadata:
            return np.zeros(sizes, np.int64)
        return np.zeros((*sizes, layer.input_size), layer.dtype)

    def graph(self, example: Value) -> Graph:
        example = self._example() if example is None else as_tensor(example).numpy()
        samples = sampled(self._trace, example, self.axes)
        sizes = Sizes(g := Graph(), samples, self.axes)
        for name, x in zip(samples[0].outputs, sizes.translated(), strict=True):
            g.output(name, x)
        g.metadata = self.metadata
        return g

    def _trace(self, x: Array) -> Sample:
        """The program for inputs like x."""
        sizes = dict(zip(self.axes, x.shape))
        inputs, nesting = {"input": x}, None
        outputs: list[str] = []
        if self.lengths:
            inputs["lengths"] = np.full(sizes["batch"], sizes["steps"])

        def forward(x: Value, *rest: Value) -> list[Value]:
            options = {"lengths": rest[-1]} if self.lengths else {}
            result = self.forward(
                x, **options | ({"state": unflatten(rest, nesting)} if nesting else {})
            )
            if self.gives_state and (type(result) is not tuple or len(result) != 2):
                raise TypeError("with state=True, forward takes state= and returns (y, state)")
            y, state = result if self.gives_state else (result, None)
            ys, (states, kept) = flatten(tuple(y) if type(y) is list else y)[0], flatten(state)
            self.states[sizes.get("batch")] = [np.zeros(s.shape, s.dtype) for s in states], kept
            first = OUTPUTS[self.kind or Recurrent]
            outputs[:] = [f"{first}_{i}" if i else first for i in range(len(ys))]
            outputs.extend(f"final_state_{i}" for i in range(len(states)))
            return ys + states

        if self.state:  # the state that it takes is like the one that it gives
            if sizes.get("batch") not in self.states:
                traced(forward, [*inputs.values()])
            states, nesting = self.states[sizes.get("batch")]
            inputs = {"input": x} | {f"state_{i}": part for i, part in enumerate(states)} | inputs
        program, constants = traced(forward, [*inputs.values()])
        return Sample(*lowered(program, constants, self.cells), [*inputs], outputs)
