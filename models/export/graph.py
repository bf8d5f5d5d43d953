"""An ONNX graph, built a node at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from minigrad.tensors import Value

# onnx defaults to its newest versions, which ONNX Runtime often cannot load yet.
OPSET, IR_VERSION = 18, 8
MOST_BYTES = 2_000_000_000  # of weights; a protobuf message ends at 2 GiB

Axes = tuple[int | str, ...]  # a free axis has a name, such as "batch"


class Wire(NamedTuple):
    """A value in the graph. `shape` is filled in only where something needs it."""

    name: str
    dtype: np.dtype[Any]
    shape: Axes = ()
    in_loop: bool = False

    def shaped(self, *shape: int | str) -> Wire:
        return self._replace(shape=shape)


class Graph:
    """Its methods take wires, and arrays or numbers, which become constants."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.metadata: dict[str, str] = {}
        self._inputs: list[Wire] = []
        self._outputs: list[Wire] = []
        self._constants: dict[Any, Wire] = {}
        self._weights: list[Any] = []
        self._nodes: list[Any] = []
        self._loop_nodes: list[Any] = []
        self._serials = itertools.count()

    def input(self, name: str, dtype: DTypeLike, shape: Axes) -> Wire:
        self._inputs.append(Wire(name, np.dtype(dtype), shape))
        return self._inputs[-1]

    def output(self, name: str, x: Wire) -> None:
        self._nodes.append(helper.make_node("Identity", [x.name], [name]))
        self._outputs.append(x._replace(name=name))

    def op(
        self, kind: str, *inputs: Value, dtype: DTypeLike | None = None, **settings: Any
    ) -> Wire:
        """Add a node. Its result has the first input's dtype, unless `dtype` says otherwise."""
        wires = [self.wire(x) for x in inputs]
        # What does not change from step to step is computed once, before the loop.
        in_loop = any(x.in_loop for x in wires)
        result = self._fresh(wires[0].dtype if dtype is None else dtype, in_loop=in_loop)
        node = helper.make_node(kind, [x.name for x in wires], [result.name], **settings)
        (self._loop_nodes if in_loop else self._nodes).append(node)
        return result

    def wire(self, x: Value, dtype: DTypeLike | None = None) -> Wire:
        """x as a wire, of `dtype` if that is given. Equal constants are stored once."""
        if isinstance(x, Wire):
            if dtype is None or x.dtype == dtype:
                return x
            return self.op("Cast", x, dtype=dtype, to=_element_type(dtype)).shaped(*x.shape)
        array = np.asarray(x) if dtype is None else np.asarray(x).astype(dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            constant = self._constants[key] = self._fresh(array.dtype, array.shape)
            self._weights.append(numpy_helper.from_array(array, constant.name))
        return self._constants[key]

    def ints(self, *items: int | Wire) -> Wire:
        """A vector, such as a shape, of which some items may be known only when the graph runs."""
        if not any(isinstance(item, Wire) for item in items):
            return self.wire(items, np.int64)
        parts = [self.op("Unsqueeze", self.wire(item, np.int64), [0]) for item in items]
        return self.op("Concat", *parts, axis=0)

    def size(self, x: Wire, axis: int) -> Wire:
        return self.op("Gather", self.op("Shape", x, dtype=np.int64), axis)

    def loop(
        self, count: Wire, states: Sequence[Wire], body: Callable[..., Sequence[Wire]]
    ) -> list[Wire]:
        """Repeat `body(i, *states) -> (*states, *ys)`. Return the last states and the stacked ys.

        ONNX also has Scan, but ONNX Runtime cannot run that for no steps.
        """
        i, going = (self._fresh(dtype, in_loop=True) for dtype in (np.int64, bool))
        carried = [self._fresh(x.dtype, x.shape, in_loop=True) for x in states]
        made = [going, *body(i, *carried)]
        # Each output of a body needs a node of its own in it, even one that is passed through.
        ends = [self._fresh(x.dtype, x.shape) for x in made]
        nodes, self._loop_nodes = self._loop_nodes, []
        nodes += [helper.make_node("Identity", [x.name], [y.name]) for x, y in zip(made, ends)]
        step = helper.make_graph(nodes, "step", _declared([i, going, *carried]), _declared(ends))

        results = [self._fresh(x.dtype, x.shape) for x in ends[1:]]
        given = [x.name for x in (count, self.wire(True), *states)]
        self._nodes.append(helper.make_node("Loop", given, [x.name for x in results], body=step))
        return results

    def serialized(self) -> bytes:
        if (size := sum(len(weight.raw_data) for weight in self._weights)) > MOST_BYTES:
            raise ValueError(
                f"the weights take {size:,} bytes, and one ONNX file holds {MOST_BYTES:,}"
            )
        inputs, outputs = _declared(self._inputs), _declared(self._outputs)
        model = helper.make_model(
            helper.make_graph(self._nodes, self.name, inputs, outputs, self._weights),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="minigrad",
        )
        helper.set_model_props(model, self.metadata)
        return bytes(model.SerializeToString())

    def _fresh(self, dtype: DTypeLike, shape: Axes = (), in_loop: bool = False) -> Wire:
        return Wire(f"v{next(self._serials)}", np.dtype(dtype), shape, in_loop)


def _element_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _declared(wires: Sequence[Wire]) -> list[Any]:
    return [helper.make_tensor_value_info(x.name, _element_type(x.dtype), x.shape) for x in wires]
