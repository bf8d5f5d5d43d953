"""Finds the scans that ONNX's LSTM, GRU and RNN ops can run, which is many times faster.

A scan is one if its step is a built-in cell's, op for op and weight for weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from minigrad.loops.nesting import flatten
from minigrad.models.cells import GRUCell, LSTMCell, RNNCell
from minigrad.models.module import Module
from minigrad.tensors import Tensor, Value, as_tensor
from minigrad.tracing.program import ScanSpec, Spec
from minigrad.tracing.tracer import Direct, record

# ONNX's op, and its gates as places in `torch_gates`.
KINDS = {RNNCell: ("RNN", [0]), GRUCell: ("GRU", [1, 0, 2]), LSTMCell: ("LSTM", [0, 3, 1, 2])}


def _infer(x: Spec, W: Spec, R: Spec, B: Spec, *rest: Spec, **_: Any) -> tuple[Spec, ...]:
    states = [spec for spec in rest if spec.kind == "f"]
    return *states, Spec((x.shape[0], *states[0].shape), x.dtype)


fused_op = Direct("fused", NotImplemented, _infer)  # (xs, W, R, B, *states, *lengths)


class Fusable(NamedTuple):
    """A cell, the built-in class that it is one of, and ONNX's W, R and B for it."""

    cell: Any
    kind: Any
    weights: list[Tensor]

    def run(self, scan: ScanSpec, operands: Sequence[Value]) -> Value:
        """The scan's results, or None if it is not this cell's."""
        states, xs, constants, lengths = scan.given(operands)
        specs = scan.step.specs_of(scan.step.inputs[: len(states + xs)])
        _, R, _ = self.weights
        if {(len(spec.shape), spec.dtype) for spec in specs} != {(2, R.dtype)}:
            return None

        def step(*arguments: Value) -> list[Tensor]:
            *state, x = arguments
            return flatten(self.kind.step(self.cell, state if state[1:] else state[0], x))[0]

        with suppress(ValueError, TypeError, IndexError):  # it cannot even take these arguments
            own, weights = record(step, specs)
            if own == scan.step and len(xs) == 1 and all(map(_is_same, weights, constants)):
                settings = {"kind": KINDS[self.kind][0], "reverse": scan.reverse}
                settings["activation"] = getattr(self.cell, "nonlinearity", None)
                return fused_op(*xs, *self.weights, *states, *lengths, **settings)
        return None


def _is_same(a: Value, b: Value) -> bool:
    return a is b or (type(a) is type(b) is int and a == b)


def fusable(parts: Sequence[Module]) -> list[Fusable]:
    """ONNX has no projection, and ONNX Runtime runs these ops in float32 only."""
    found = []
    for cell in parts:
        for kind in KINDS:
            if isinstance(cell, kind) and getattr(cell, "W_p", None) is None:
                with suppress(ValueError, AttributeError):  # a subclass may have other weights
                    found.append(Fusable(cell, kind, _packed(cell, kind)))
    return [each for each in found if all(w.dtype == np.float32 for w in each.weights)]


def _packed(cell: Module, kind: Any) -> list[Tensor]:
    def arrays(names: str) -> list[Any]:
        return [as_tensor(getattr(cell, name)).numpy() for name in names.split()]

    gates = [kind.torch_gates[i] for i in KINDS[kind][1]]
    W = np.stack([np.hstack(arrays(weights)[::-1]) for weights, _ in gates])  # h's part first
    size = W.shape[1]
    biases = zip(*([*arrays(names), 0][:2] for _, names in gates))  # x's, and then h's
    B = np.concatenate([np.broadcast_to(b, size) for side in biases for b in side], dtype=W.dtype)
    W = W.reshape(1, -1, W.shape[2])
    return [*map(Tensor, (W[..., size:], W[..., :size], B[None]))]
