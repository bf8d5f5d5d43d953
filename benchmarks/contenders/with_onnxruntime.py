"""ONNX Runtime's fused LSTM op, with constant weights."""

import os

import numpy as np
import onnxruntime
from equations import Trial, summary
from onnx import TensorProto, helper, numpy_helper


def inference(row):
    def in_onnx_order(array):  # input, output, forget, candidate
        return np.concatenate([np.split(array, 4)[i] for i in (0, 3, 1, 2)])[None]

    W, R, *biases = map(in_onnx_order, row.torch_state().values())
    weights = {"W": W, "R": R, "B": np.concatenate(biases, 1)}
    x = row.data()[1]
    graph = helper.make_graph(
        [helper.make_node("LSTM", ["x", *weights], ["y"], hidden_size=row.hidden)],
        "lstm",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Trial(lambda: session.run(None, {"x": x})[0], lambda y: summary((y**2).mean()))
