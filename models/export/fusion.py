"""Finds the scans whose step is a built-in cell's, op for op, and gives them to ONNX's own op."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.loops.nesting import flatten
from minigrad.models.cells import GRUCell, LSTMCell, RNNCell
from minigrad.models.export.graph import Graph, Wire
from minigrad.tensors import Tensor, Value, as_tensor
from minigrad.tracing.program import ScanSpec, Spec
from minigrad.tracing.tracer import Direct, Tracer, record

# ONNX's order of each cell's `torch_gates`.
GATES: dict[Any, list[int]] = {RNNCell: [0], GRUCell: [1, 0, 2], LSTMCell: [0, 3, 1, 2]}
ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu", "identity": "LeakyRelu"}  # with a slope of 1


def _infer(x: Spec, W: Spec, R: Spec, *_: Spec, kind: str, **options: Any) -> tuple[Spec, ...]:
    state = Spec((x.shape[1], R.shape[2]), x.dtype)
    return *[state] * (1 + (kind == "LSTM")), Spec((x.shape[0], *state.shape), x.dtype)


fused_op = Direct("fused", lambda: None, _infer)  # (xs, W, R, B, *lengths, *states if not zeros)


def fusable(parts: Sequence[Any]) -> list[tuple[Any, Any, list[Tensor]]]:
    """Each built-in cell, its class, and ONNX's W, R and B for it. ONNX has no projection."""
    found = []
    for cell, kind in ((part, kind) for part in parts for kind in GATES if isinstance(part, kind)):
        with suppress(ValueError, AttributeError):  # a subclass may have other weights
            gates = [[names.split() for names in kind.torch_gates[i]] for i in GATES[kind]]
            W = np.stack([np.hstack(_arrays(cell, names)[::-1]) for names, _ in gates])  # h's first
            size, biases = W.shape[1], zip(*([*_arrays(cell, b), 0][:2] for _, b in gates))
            B = np.hstack([np.broadcast_to(b, size) for side in biases for b in side])
            packed = np.concat(W[..., size:]), np.concat(W[..., :size]), B
            found.append((cell, kind, [Tensor(np.float32(array[None])) for array in packed]))
    return [each for each in found if getattr(each[0], "W_p", None) is None]


def _arrays(cell: Any, names: list[str]) -> list[Any]:
    return [as_tensor(getattr(cell, name)).numpy() for name in names]


def fused(scan: ScanSpec, operands: list[Value], cell: Any, kind: Any, weights: Any) -> Value:
    """The scan's results, or None if it is not this cell's. ONNX Runtime takes float32 only."""
    states, xs, constants, lengths = scan.given(operands)
    specs = scan.step.specs_of(scan.step.inputs[: len(states + xs)])
    forms = [(len(spec.shape), spec.dtype.name) for spec in specs]
    if len(xs) != 1 or forms != [(2, "float32")] * (3 if kind is LSTMCell else 2):
        return None

    def step(*given: Value) -> list[Tensor]:
        return flatten(kind.step(cell, given[:2] if kind is LSTMCell else given[0], given[-1]))[0]

    try:
        own, used = record(step, specs)
    except ValueError:  # it takes other widths
        return None
    same = all(a is b or (type(a) is type(b) is int and a == b) for a, b in zip(used, constants))
    if own != scan.step or not same:
        return None
    options: dict[str, Any] = {"linear_before_reset": 1} if kind is GRUCell else {}
    if kind is RNNCell:
        options = {"activations": (ACTIVATIONS[cell.nonlinearity],), "activation_alpha": (1.0,)}
    options |= {"kind": kind.__name__[:-4], "direction": "reverse" if scan.reverse else "forward"}
    are_zeros = not any(type(s) is Tracer or s.numpy().any() for s in states)
    first = [] if are_zeros else [s[None] for s in states]
    counts = [each.astype(np.int32) for each in lengths]
    *last, y = fused_op(*xs, *weights, *counts, *first, **options)
    if lengths:  # ONNX Runtime forgets the state of a row with no steps
        last = [ops.where(lengths[0][:, None] > 0, *pair) for pair in zip(last, states)]
    return [*last, y]


def fused_node(g: Graph, x: Wire, *rest: Wire, kind: str, **options: Any) -> list[Wire]:
    """ONNX Runtime aborts on an empty x, so an If keeps that from it."""
    first, size = [each for each in rest[3:] if each.dtype.kind == "f"], rest[1].shape[2]
    like = [Wire("", x.dtype, (None,) * rank) for rank in [4, 3, 3][: 2 + (kind == "LSTM")]]
    inputs = [x, *rest[:3], rest[3] if len(rest) > 3 + len(first) else Wire(""), *first]

    def skip() -> list[Wire]:
        inner = g.node("Identity", [x], [x])[0]  # so that nothing is computed unless it is needed
        sizes: list[Any] = [g.size(inner, 0), 1, g.size(inner, 1), size]
        y, zeros = (g.op("Expand", np.float32(0), g.ints(*sizes[start:])) for start in (0, 1))
        made = y, *(first or [zeros] * 2)
        return [old._replace(name=new.name) for old, new in zip(like, made)]

    run = g.body(lambda: g.node(kind, inputs, like, hidden_size=size, **options))
    empty = g.op("Equal", g.op("Size", x), 0)
    y, *last = g.node("If", [empty], like, then_branch=g.body(skip), else_branch=run)
    return [*(g.op("Squeeze", state, [0]) for state in last), g.op("Squeeze", y, [1])]
