"""Recurrent layers: any cell, run over sequences, stacked and in both directions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad.loops.nesting import Nesting, describe, flatten, unflatten
from minigrad.models import pytorch
from minigrad.models.cells import Cell, GRUCell, LSTMCell, RNNCell
from minigrad.models.layers import dropout_mask, features
from minigrad.models.module import Module, check_probabilities, check_sizes
from minigrad.models.steps import KnownSteps, with_recurrent_dropout
from minigrad.ops import reshaping
from minigrad.tensors import Array, Shape, Tensor, Value

FlatState = tuple[list[Tensor], Nesting]  # one cell's state, and how its parts were arranged


class Recurrent(Module):
    """A layer of `cell(input_size, hidden_size, **cell_options)`, with PyTorch's shapes.

    `y, state = layer(x, state=None, lengths=None)`, where

    - x is (steps, batch, input_size), or (batch, steps, input_size) with `batch_first`;
    - y is the top layer's output at each step, with the two directions side by side;
    - each part of the state is (num_layers × directions, batch, ...), in the order of `cells`;
    - `lengths` has each row's number of steps. Past it, the row's state stays and y is 0.

    One sequence may come without the batch axis. `dropout` acts between layers, and
    `recurrent_dropout` on h, with one mask for each sequence. `checkpoint` saves memory by
    computing the steps again in backward. `dtype` is by default that of the cell's weights.

    >>> layer = Recurrent(GRUCell, 3, 8, num_layers=2, bidirectional=True)
    >>> y, h = layer(np.ones((10, 5, 3)), lengths=[10, 7, 7, 2, 0])
    >>> y.shape, h.shape
    ((10, 5, 16), (4, 5, 8))
    """

    def __init__(
        self,
        cell: Callable[..., Cell],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        dtype: DTypeLike | None = None,
        *,
        recurrent_dropout: float = 0.0,
        checkpoint: bool = False,
        **cell_options: Any,
    ) -> None:
        _check_cell_class(cell)
        check_sizes(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        check_probabilities(dropout=dropout, recurrent_dropout=recurrent_dropout)
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self.dropout, self.recurrent_dropout = dropout, recurrent_dropout
        self.checkpoint = checkpoint
        self._steps = KnownSteps()

        self.cells: list[Cell] = []
        for _ in range(num_layers):
            width = self._top_input_size = self.output_size if self.cells else input_size
            self.cells += [cell(width, hidden_size, **cell_options) for _ in range(self.directions)]
            self._cast(dtype)

    def _cast(self, dtype: DTypeLike | None) -> None:
        """Give all the weights one dtype: this one, or else the widest among them."""
        if dtype is not None and np.dtype(dtype).kind != "f":
            raise TypeError(f"dtype must be a float, such as np.float32, not {np.dtype(dtype)}")
        weights = self._weights()
        if dtype is None:
            dtype = np.result_type(np.float32, *(weight.dtype for weight in weights))
        for weight in weights:
            weight.value = weight.value.astype(dtype, copy=False)

    def _weights(self) -> list[Tensor]:
        return [leaf for _, leaf in self.named_tensors() if leaf.dtype.kind == "f"]

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the weights, or of the state if there are none. Inputs are cast to it."""
        for value in vars(self.cells[0]).values():  # the quick answer for most cells
            if type(value) is Tensor and value.requires_grad:
                return value.dtype
        return (self._weights() or flatten(self.cells[0].initial_state(1))[0])[0].dtype

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def output_size(self) -> int:
        """The last axis of y. A cell need not declare its width, so one step is tried."""
        cell, x = self.cells[-1], Tensor(np.zeros((2, self._top_input_size), self.dtype))
        with mg.no_grad(), np.errstate(all="ignore"):
            _, y = cell.step(unflatten(*_initial_state(cell, 2, x.dtype)), x)
        return int(y.shape[-1]) * self.directions

    def forward(self, x: Value, state: Any = None, lengths: Value = None) -> tuple[Value, Any]:
        x = features(self, x, self.input_size, self.dtype)
        rank = x.ndim
        if rank == 2:
            x, lengths = x[:, None], None if lengths is None else np.reshape(lengths, -1)
        elif rank != 3:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(f"x must be ({axes}, features) or (steps, features), not {x.shape}")
        elif self.batch_first:
            x = x.swapaxes(0, 1)

        batch = x.shape[1]
        starts = [_initial_state(cell, batch, x.dtype) for cell in self.cells]
        rows = (batch,) if rank == 3 else ()
        if state is not None:
            starts = self._shared_out(state, *starts[0], rows)
        y, ends = self._run(x, starts, lengths)

        if rank == 2:
            y = y[:, 0]
        elif self.batch_first:
            y = y.swapaxes(0, 1)
        return y, unflatten([_gathered(parts, rows) for parts in zip(*ends)], starts[0][1])

    def _run(
        self, x: Value, starts: list[FlatState], lengths: Value
    ) -> tuple[Value, list[list[Tensor]]]:
        """The top layer's outputs, and each cell's final state."""
        ends: list[list[Tensor]] = []
        ys: list[Value] = []
        for cell, (start, nesting) in zip(self.cells, starts):
            if self.recurrent_dropout and self.training:
                step = with_recurrent_dropout(cell, start[0], self.recurrent_dropout)
            else:
                step = self._steps.of(cell)
            reverse = len(ys) == 1
            state = unflatten(start, nesting)
            state, y = mg.scan(
                step, state, x, reverse=reverse, lengths=lengths, checkpoint=self.checkpoint
            )
            ends.append(flatten(state)[0])
            ys.append(y)
            if reverse or not self.bidirectional:  # this layer is done, and feeds the next
                x, ys = mg.concat(ys, -1) if reverse else y, []
                if self.dropout and self.training and cell is not self.cells[-1]:
                    x = x * dropout_mask(x.shape, self.dropout, x.dtype)
        return x, ends

    def _shared_out(
        self, state: Any, examples: list[Tensor], nesting: Nesting, rows: Shape
    ) -> list[FlatState]:
        """A caller's state, checked against one cell's own, and cut into one for each cell."""
        if type(state) is list and len(examples) > 1:
            state = tuple(state)
        parts, count = flatten(state)[0], len(self.cells)
        expected = [(count, *rows, *example.shape[1:]) for example in examples]
        if [part.shape for part in parts] != expected:
            raise ValueError(
                f"expected the state as {describe(nesting)} of shape {_listed(expected)}, which is "
                f"(layers × directions, {'batch, ' if rows else ''}size), "
                f"but got {_listed([part.shape for part in parts])}"
            )
        pieces = []
        for part, example in zip(parts, examples):
            each = (part,) if count == 1 else mg.unstack(part)
            pieces.append([reshaping(p.astype(example.dtype), shape=example.shape) for p in each])
        return [([*own], nesting) for own in zip(*pieces)]

    def torch_state(self) -> dict[str, Array]:
        """The weights under PyTorch's keys, such as weight_ih_l0."""
        return pytorch.to_torch(self.cells, self.directions)

    def load_torch_state(self, arrays: Mapping[str, Value], prefix: str = "") -> None:
        """Take the weights from a PyTorch `state_dict()`, in which they may have a `prefix`."""
        pytorch.from_torch(self.cells, self.directions, arrays, prefix)


def _check_cell_class(cell: Any) -> None:
    if isinstance(cell, Cell):
        raise TypeError(f"each layer makes its own cell, so pass the class {type(cell).__name__}")
    if isinstance(cell, type) and issubclass(cell, Recurrent):
        raise TypeError(f"{cell.__name__} is a whole layer; pass a cell, such as LSTMCell")


def _initial_state(cell: Cell, batch: int, dtype: DTypeLike) -> FlatState:
    parts, nesting = flatten(cell.initial_state(batch))
    for i, part in enumerate(parts):
        if part.dtype != dtype and part.dtype.kind == "f":
            parts[i] = part.astype(dtype)
    return parts, nesting


def _gathered(parts: tuple[Tensor, ...], rows: Shape) -> Value:
    """One part of the state, from all the cells: (cells, *rows, ...)."""
    whole = parts[0] if len(parts) == 1 else mg.stack(parts)
    return reshaping(whole, shape=(len(parts), *rows, *parts[0].shape[1:]))


def _listed(shapes: list[Shape]) -> str:
    return " and ".join(map(str, shapes))


class RNN(Recurrent):
    """`Recurrent` around `RNNCell`: `y, S = rnn(x)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        dtype: DTypeLike = np.float32,
        **options: Any,
    ) -> None:
        shared = input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, dtype
        super().__init__(RNNCell, *shared, bias=bias, nonlinearity=nonlinearity, **options)


class LSTM(Recurrent):
    """`Recurrent` around `LSTMCell`. The options of both, such as `chrono`, are keywords here.

    >>> y, (h, c) = LSTM(3, 8)(np.ones((10, 5, 3)))
    >>> y.shape, h.shape, c.shape
    ((10, 5, 8), (1, 5, 8), (1, 5, 8))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        dtype: DTypeLike = np.float32,
        **options: Any,
    ) -> None:
        shared = input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, dtype
        super().__init__(LSTMCell, *shared, bias=bias, proj_size=proj_size, **options)


class GRU(Recurrent):
    """`Recurrent` around `GRUCell`: `y, h = gru(x)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        dtype: DTypeLike = np.float32,
        **options: Any,
    ) -> None:
        shared = input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, dtype
        super().__init__(GRUCell, *shared, bias=bias, **options)
