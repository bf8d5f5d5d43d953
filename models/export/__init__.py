"""Export to ONNX. No cell has code of its own here: its recorded step is translated.

networks       chooses between the next two
ready          the ready models, around their layer
layer          a layer, with a loop for each cell
loop           scan, as an ONNX Loop
step           records a cell's step, and finds what in it depends on the batch size
translations   the ONNX form of each op
graph          collects nodes and weights; nothing else uses the `onnx` package
"""

import importlib.util

from minigrad.files import FilePath, write_atomically
from minigrad.models.module import Module


def export_onnx(
    model: Module, path: FilePath, *, state: bool = False, lengths: bool = False
) -> None:
    """Write a `Recurrent` layer or a ready model as an ONNX file, for any length and batch size.

    The file's first input is "input". A layer's outputs are "output", then "final_state_0" and so
    on. `state` adds the inputs "state_0" and so on, and `lengths` the input "lengths". Dropout is
    off. The write is all or nothing.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError(
            "export_onnx needs the onnx package: pip install onnx",
            name="onnx",
        )
    from minigrad.models.export.networks import graph_of

    if not {type(state), type(lengths)} <= {bool}:
        raise TypeError(
            "state and lengths are True or False, and say which inputs the file has; "
            "their values are given when it is run"
        )
    write_atomically(path, graph_of(model, state, lengths).serialized())
