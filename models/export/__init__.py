"""Export to ONNX: a module's forward is traced at several sizes, and the programs are translated.

interface     the file's inputs and outputs, and the function between them
sampling      traces that function at each size
lowering      rewrites each program in the few ops that ONNX needs; `fusion` finds built-in cells
primitives    the ONNX form of those ops
translation   makes one graph of the programs, by finding how their numbers follow the sizes
graph         collects nodes and weights; nothing else uses the `onnx` package
"""

import importlib.util

from minigrad.files import FilePath, write_atomically
from minigrad.models.module import Module
from minigrad.tensors import Value


def export_onnx(
    model: Module,
    path: FilePath,
    *,
    example: Value = None,
    state: bool = False,
    lengths: bool = False,
) -> None:
    """Write a module as an ONNX file, for any length and batch size.

    `example` is an input of its forward; a `Recurrent` layer or a ready model needs none. The
    file's first input is "input". A layer's outputs are "output", then "final_state_0" and so on.
    `state` adds the inputs "state_0" and so on, and `lengths` the input "lengths". Dropout is off.
    The write is all or nothing.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError(
            "export_onnx needs the onnx package: pip install onnx", name="onnx"
        )
    from minigrad.models.export.interface import serialized

    if not {type(state), type(lengths)} <= {bool}:
        raise TypeError(
            "state and lengths are True or False, and say which inputs the file has; "
            "their values are given when it is run"
        )
    write_atomically(path, serialized(model, example, state, lengths))
