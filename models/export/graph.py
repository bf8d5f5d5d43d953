"""An ONNX graph, built a node at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from minigrad.tensors import Value

# onnx defaults to its newest versions, which ONNX Runtime often cannot load yet.
OPSET, IR_VERSION = 18, 8
MOST_BYTES = 2_000_000_000  # of weights; a protobuf message ends at 2 GiB


class Wire(NamedTuple):
    """A value in the graph, `depth` bodies deep. In `shape`, a free axis is a name, or None."""

    name: str
    dtype: Any = None
    shape: tuple[Any, ...] = ()
    depth: int = 0


class Graph:
    """Its methods take wires, and arrays or numbers, which become constants."""

    def __init__(self) -> None:
        self._constants: dict[Any, Wire] = {}
        self._weights: list[Any] = []
        self._nodes: list[list[Any]] = [[]]  # the graph's own, then those of each open body
        self._names = (f"v{serial}" for serial in itertools.count())

    def op(self, kind: str, *inputs: Value, **settings: Any) -> Wire:
        """Add a node. What does not change from step to step is computed once, before the loop."""
        depth = max(self.wire(x).depth for x in inputs)
        return self.node(kind, inputs, [Wire("")], depth, **settings)[0]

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
        given = [*map(self._fresh, like)]
        # Each output needs a node of its own in the body, even one that is passed through.
        made = [self.node("Identity", [x], [x])[0] for x in function(*given)]
        return helper.make_graph(self._nodes.pop(), "body", _declared(given), _declared(made))

    def wire(self, x: Value, dtype: Any = None) -> Wire:
        """x as a wire, of `dtype` if that is given. Equal constants are stored once."""
        if isinstance(x, Wire):
            if dtype is None or x.dtype is np.dtype(dtype):
                return x
            cast = self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
            return cast._replace(dtype=np.dtype(dtype), shape=x.shape)
        array = np.asarray(x) if dtype is None else np.asarray(x).astype(dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = Wire(next(self._names), array.dtype, array.shape)
            self._weights.append(numpy_helper.from_array(array, self._constants[key].name))
        return self._constants[key]

    def ints(self, *items: int | Wire) -> Wire:
        """A vector, such as a shape, of which some items may be known only when the graph runs."""
        if not any(isinstance(item, Wire) for item in items):
            return self.wire(items, np.int64)
        return self.op("Concat", *(self.op("Unsqueeze", item, [0]) for item in items), axis=0)

    def size(self, x: Wire, axis: int) -> Wire:
        return self.op("Gather", self.op("Shape", x), axis)

    def serialized(self, inputs: list[Wire], outputs: dict[str, Wire], metadata: Any) -> bytes:
        if (size := sum(len(weight.raw_data) for weight in self._weights)) > MOST_BYTES:
            raise ValueError(f"the weights take {size:,} bytes; one ONNX file holds {MOST_BYTES:,}")
        ends = [helper.make_node("Identity", [x.name], [name]) for name, x in outputs.items()]
        edges = _declared(inputs), _declared([x._replace(name=name) for name, x in outputs.items()])
        model = helper.make_model(
            helper.make_graph(self._nodes[0] + ends, "model", *edges, self._weights),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="minigrad",
        )
        helper.set_model_props(model, metadata)
        return bytes(model.SerializeToString())

    def _fresh(self, like: Wire, depth: int = -1) -> Wire:
        return like._replace(name=next(self._names), depth=depth % len(self._nodes))


def _declared(wires: Sequence[Wire]) -> list[Any]:
    types = (helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)) for x in wires)
    return [helper.make_tensor_value_info(x.name, kind, x.shape) for x, kind in zip(wires, types)]
