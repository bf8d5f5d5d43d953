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


class Wire(NamedTuple):
    """A value in the graph, `depth` bodies deep. In `shape`, a free axis is a name, or None."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] = ()
    depth: int = 0


ABSENT = Wire("", np.dtype(bool))  # an optional input that is left out


class Graph:
    """Its methods take wires, and arrays or numbers, which become constants."""

    def __init__(self) -> None:
        self.metadata: dict[str, str] = {}
        self.inputs: list[Wire] = []
        self._outputs: list[Wire] = []
        self._constants: dict[Any, Wire] = {}
        self._weights: list[Any] = []
        self._nodes: list[list[Any]] = [[]]  # the graph's own, then those of each open body
        self._serials = itertools.count()

    def output(self, name: str, x: Wire) -> None:
        self._nodes[0].append(helper.make_node("Identity", [x.name], [name]))
        self._outputs.append(x._replace(name=name))

    def op(
        self, kind: str, *inputs: Value, dtype: DTypeLike | None = None, **settings: Any
    ) -> Wire:
        """Add a node. Its result has the first input's dtype, unless `dtype` says otherwise."""
        wires = [*map(self.wire, inputs)]
        # What does not change from step to step is computed once, before the loop.
        depth = max(x.depth for x in wires)
        like = Wire("", wires[0].dtype if dtype is None else np.dtype(dtype))
        return self.node(kind, wires, [like], depth, **settings)[0]

    def node(
        self, kind: str, inputs: Sequence[Value], like: Sequence[Wire], depth: int = -1, **more: Any
    ) -> list[Wire]:
        """Add a node with results like these, by default to the innermost body."""
        results = [self._fresh(x, depth) for x in like]
        names = [self.wire(x).name for x in inputs], [x.name for x in results]
        self._nodes[depth].append(helper.make_node(kind, *names, **more))
        return results

    def body(self, function: Callable[..., Sequence[Wire]], like: Sequence[Wire] = ()) -> Any:
        """The body of a Loop or an If: `function`, given wires like these."""
        self._nodes.append([])
        given = [self._fresh(x) for x in like]
        # Each output needs a node of its own in the body, even one that is passed through.
        made = [self.node("Identity", [x], [x])[0] for x in function(*given)]
        return helper.make_graph(self._nodes.pop(), "body", _declared(given), _declared(made))

    def wire(self, x: Value, dtype: DTypeLike | None = None) -> Wire:
        """x as a wire, of `dtype` if that is given. Equal constants are stored once."""
        if isinstance(x, Wire):
            if dtype is None or x.dtype == dtype:
                return x
            return self.op("Cast", x, dtype=dtype, to=_element_type(dtype))._replace(shape=x.shape)
        array = np.asarray(x) if dtype is None else np.asarray(x).astype(dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            constant = self._constants[key] = self._fresh(Wire("", array.dtype, array.shape), 0)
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

    def serialized(self) -> bytes:
        if (size := sum(len(weight.raw_data) for weight in self._weights)) > MOST_BYTES:
            raise ValueError(
                f"the weights take {size:,} bytes, and one ONNX file holds {MOST_BYTES:,}"
            )
        inputs, outputs = _declared(self.inputs), _declared(self._outputs)
        model = helper.make_model(
            helper.make_graph(self._nodes[0], "model", inputs, outputs, self._weights),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="minigrad",
        )
        helper.set_model_props(model, self.metadata)
        return bytes(model.SerializeToString())

    def _fresh(self, like: Wire, depth: int = -1) -> Wire:
        return like._replace(name=f"v{next(self._serials)}", depth=depth % len(self._nodes))


def _element_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _declared(wires: Sequence[Wire]) -> list[Any]:
    return [helper.make_tensor_value_info(x.name, _element_type(x.dtype), x.shape) for x in wires]
