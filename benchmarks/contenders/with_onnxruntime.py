"""ONNX Runtime's fused LSTM op, with constant weights."""

import os

import numpy as np
import onnxruntime
from equations import Trial, summary
from onnx import TensorProto, helper, numpy_helper


def _session(row, inputs, outputs):
    """`inputs` has the shape of x, and may have those of h and c. An output of "" is left out."""

    def in_onnx_order(array):  # input, output, forget, candidate
        return np.concatenate([np.split(array, 4)[i] for i in (0, 3, 1, 2)])[None]

    W, R, *biases = map(in_onnx_order, row.torch_state().values())
    weights = {"W": W, "R": R, "B": np.concatenate(biases, 1)}
    x, *state = inputs
    node = helper.make_node("LSTM", [x, *weights, "", *state], outputs, hidden_size=row.hidden)
    graph = helper.make_graph(
        [node],
        "lstm",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, inputs[name]) for name in inputs],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs if name],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def inference(row):
    x = row.data()[1]
    session = _session(row, {"x": x.shape}, ["y"])
    return Trial(lambda: session.run(None, {"x": x})[0], lambda y: summary((y**2).mean()))


def stream(row):
    xs, start = [*row.data()[1][:, None]], row.zeros()[0][None]
    shapes = {"x": xs[0].shape, "h": start.shape, "c": start.shape}
    outputs = ["next h", "next c"]
    session = _session(row, shapes, ["", *outputs])

    def run():
        h = c = start
        for x in xs:
            h, c = session.run(outputs, {"x": x, "h": h, "c": c})
        return h

    return Trial(run, lambda y: summary((y**2).mean()))
