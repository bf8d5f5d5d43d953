"""The file's inputs and outputs, and the function between them."""

import json
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import models
from minigrad.loops.nesting import flatten, unflatten
from minigrad.models.export.fusion import fusable
from minigrad.models.export.lowering import Traced, lowered
from minigrad.models.export.sampling import sampled, traced
from minigrad.models.export.translation import Translation
from minigrad.models.module import parts_of
from minigrad.tensors import Array, Tensor, Value, as_tensor
from minigrad.tracing.tracer import CannotTrace

OUTPUTS: dict[Any, str] = {
    models.Recurrent: "output",
    models.LanguageModel: "logits",
    models.SequenceClassifier: "probabilities",
    models.SequenceRegressor: "prediction",
}


def serialized(model: Any, example: Value, state: bool, lengths: bool) -> bytes:
    parts = [part for _, part in parts_of(model) if isinstance(part, models.Module)]
    with mg.no_grad(), mg.eager(), np.errstate(all="ignore"), ExitStack() as afterwards:
        for part in parts:
            afterwards.callback(setattr, part, "training", part.training)
            part.training = False
        try:
            return _serialized(model, parts, example, state, lengths)
        except CannotTrace as error:
            cells = {type(part).__name__ for part in parts[1:] if isinstance(part, models.Cell)}
            name = type(model).__name__ + f" (with {', '.join(sorted(cells))})" * bool(cells)
            raise ValueError(f"{name} cannot be exported: {error}") from error


def _serialized(model: Any, parts: list[Any], example: Value, state: bool, lengths: bool) -> bytes:
    known = (k for k in OUTPUTS if isinstance(model, k) and type(model).forward is k.forward)
    kind, facts, cells = next(known, None), {}, fusable(parts)
    if kind not in (None, models.Recurrent):
        model.require_fitted()
        facts = model.facts
    answers = kind in (models.SequenceClassifier, models.SequenceRegressor)
    batch_first = answers or any(getattr(part, "batch_first", False) for part in parts)
    axes = ("batch", "steps") if batch_first else ("steps", "batch")
    example = _example(model, kind, facts, axes) if example is None else as_tensor(example).numpy()
    results: dict[int, Any] = {}  # by batch size: the file takes a state like the one that it gives

    def forward(nesting: Any, x: Value, *rest: Value) -> tuple[Any, Any]:
        options = {"state": unflatten(rest, nesting)} if nesting else {}
        options |= {"lengths": rest[-1]} if lengths else {}
        result = model.answer(x, **options) if answers else model(x, **options)
        if (state or kind) and (type(result) is not tuple or len(result) != 2):
            raise TypeError("with state=True, forward takes state= and returns (y, state)")
        y, last = result if state or kind else (result, None)
        if answers:
            return y.astype(model.recurrent.dtype), last if state else None
        return tuple(y) if type(y) is list else y, last

    def trace(x: Array) -> Traced:
        steps, batch = ((*x.shape, 1)[axes.index(axis)] for axis in ("steps", "batch"))
        counts = [Tensor(np.full(batch, steps))] if lengths else []
        if not results or (state and batch not in results):
            results[batch] = forward(None, Tensor(x), *counts)
        first, nesting = flatten(results[batch][1] if state else None)
        return lowered(*traced(partial(forward, nesting), [x, *first, *counts]), cells)

    translation = Translation(sampled(trace, example, axes), axes)
    ys, finals = (range(len(flatten(each)[0])) for each in results.popitem()[1])
    inputs = ["input", *[f"state_{i}" for i in finals] * state, *["lengths"] * lengths]
    name = OUTPUTS.get(kind, "output")
    outputs = [f"{name}_{i}" if i else name for i in ys] + [f"final_state_{i}" for i in finals]
    metadata = {key: json.dumps(facts[key]) for key in ("tokens", "classes") if key in facts}
    return translation.serialized(inputs, outputs, metadata)


def _example(model: Any, kind: Any, facts: dict[str, Any], axes: tuple[str, str]) -> Array:
    if kind is None:
        raise TypeError(
            "export_onnx needs example=, an input of the module, unless that is a Recurrent layer "
            f"or a ready model with its forward unchanged; this {type(model).__name__} is neither"
        )
    layer = model.recurrent if facts else model
    steps = model.settings["window"] if facts.get("series") else 3
    sizes = [steps if axis == "steps" else 2 for axis in axes]
    if "tokens" in facts:
        return np.zeros(sizes, np.int64)
    return np.zeros((*sizes, layer.input_size), layer.dtype)
