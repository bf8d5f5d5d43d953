"""Converts the built-in cells' weights to and from PyTorch's layout. PyTorch is not imported.

PyTorch stacks the gates in one matrix for x (weight_ih) and one for h (weight_hh), each with a
bias. Where a gate has one bias here, loading adds the two, and saving puts it all in bias_ih.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from minigrad.files.matching import as_array, matched
from minigrad.tensors import Array, Tensor, Value

if TYPE_CHECKING:
    from minigrad.models.cells import Cell


def cell_to_torch(cell: Cell) -> dict[str, Array]:
    return _pack(cell) | {path: as_array(leaf) for path, leaf in _extras(cell).items()}


def cell_from_torch(cell: Cell, arrays: Mapping[str, Value], prefix: str) -> None:
    arrays = matched(arrays, cell_to_torch(cell), type(cell).__name__, prefix)
    for path, leaf in _extras(cell).items():
        leaf.assign(arrays.pop(path))
    _unpack(cell, arrays)


def to_torch(cells: Sequence[Cell], directions: int) -> dict[str, Array]:
    return {
        key + _suffix(index, directions): array
        for index, cell in enumerate(cells)
        for key, array in _pack(cell).items()
    }


def from_torch(
    cells: Sequence[Cell], directions: int, arrays: Mapping[str, Value], prefix: str
) -> None:
    arrays = matched(arrays, to_torch(cells, directions), "layer", prefix)
    for index, cell in enumerate(cells):
        _unpack(cell, {key: arrays[key + _suffix(index, directions)] for key in _pack(cell)})


def _suffix(index: int, directions: int) -> str:
    layer, reverse = divmod(index, directions)
    return f"_l{layer}_reverse" if reverse else f"_l{layer}"


def _pack(cell: Cell) -> dict[str, Array]:
    h = cell.initial_state(0)
    d_h = (h[0] if isinstance(h, tuple) else h).shape[1]
    rows = []
    for weights, biases in _gates(cell):
        W, b = [w.numpy() for w in weights], [bias.numpy() for bias in biases]
        if len(W) == 1:
            W = [W[0][:, d_h:], W[0][:, :d_h]]
        if len(b) == 1:
            b.append(np.zeros_like(b[0]))
        rows.append(W + b)
    keys = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    arrays = dict(zip(keys, map(np.concatenate, zip(*rows))))
    if (projection := _projection(cell)) is not None:
        arrays["weight_hr"] = as_array(projection)
    return arrays


def _unpack(cell: Cell, arrays: dict[str, Array]) -> None:
    if (projection := _projection(cell)) is not None:
        projection.assign(arrays.pop("weight_hr"))
    gates = _gates(cell)
    rows = zip(*(np.split(array, len(gates)) for array in arrays.values()))
    for (weights, biases), (W_x, W_h, *b) in zip(gates, rows):
        W = [np.hstack([W_h, W_x])] if len(weights) == 1 else [W_x, W_h]
        if len(biases) == 1:
            b = [np.add(*b, dtype=np.float64)]
        for parameter, values in zip(weights + biases, W + b, strict=True):
            parameter.assign(values)


def _gates(cell: Cell) -> list[tuple[list[Tensor], list[Tensor]]]:
    def tensors(names: str) -> list[Tensor]:
        found = (getattr(cell, name) for name in names.split())
        return [value for value in found if isinstance(value, Tensor)]

    if not cell.torch_gates:
        raise TypeError(
            f"PyTorch has no layer like {type(cell).__name__}; use state_dict and load_state_dict"
        )
    return [(tensors(weights), tensors(biases)) for weights, biases in cell.torch_gates]


def _projection(cell: Cell) -> Tensor | None:
    """Only the LSTM, with its four gates, may have one."""
    return getattr(cell, "W_p", None) if len(cell.torch_gates) == 4 else None


def _extras(cell: Cell) -> dict[str, Tensor]:
    """What a subclass has added, such as peepholes. These keep their own names."""
    packed = {_projection(cell), *(leaf for W, b in _gates(cell) for leaf in W + b)}
    return {path: leaf for path, leaf in cell.named_tensors() if leaf not in packed}
