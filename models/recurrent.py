"""Recurrent layers: any cell, run over sequences, stacked and in both directions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad.loops.body import Step
from minigrad.loops.jit import trusted
from minigrad.loops.nesting import Nesting, describe, flatten, unflatten
from minigrad.models import pytorch
from minigrad.models.cells import Cell, GRUCell, LSTMCell, RNNCell, is_built_in
from minigrad.models.layers import Dropout, dropout_mask, features
from minigrad.models.module import Module, check_probabilities, check_sizes
from minigrad.models.recurrent_dropout import with_mask
from minigrad.tensors import Array, Shape, Tensor, Value, as_tensor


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
            weight._replace(weight.numpy().astype(dtype))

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
        cell, x = self.cells[-1], Tensor(np.zeros((7, self._top_input_size), self.dtype))
        try:
            with mg.no_grad(), np.errstate(all="ignore"):
                width = cell.step(unflatten(*initial_state_of(cell, 7, x.dtype)), x)[1].shape[-1]
        except (ValueError, IndexError):  # as when it takes a tuple, whose other parts are unknown
            width = getattr(cell, "output_size", self.hidden_size)
        return int(width) * self.directions

    def forward(self, x: Value, state: Any = None, lengths: Value = None) -> tuple[Tensor, Any]:
        if not all(map(is_built_in, self.cells)):
            return self._forward(x, state, lengths)
        x = x if type(x) in (np.ndarray, tuple) else as_tensor(x)
        return _compiled_forward(self, x, state, None if lengths is None else as_tensor(lengths))

    def _forward(self, x: Value, state: Any, lengths: Value) -> tuple[Tensor, Any]:
        x, *others = x if is_several(x) else [x]
        xs = [features(self, x, self.input_size, self.dtype), *map(self._beside, others)]
        rank = xs[0].ndim
        if rank not in (2, 3):
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"x must be ({axes}, features) or (steps, features), not {xs[0].shape}"
            )
        if any(other.shape[: rank - 1] != xs[0].shape[:-1] for other in xs):
            raise ValueError(
                f"each part of x needs the same steps and batch as the first, {xs[0].shape[:-1]}, "
                f"but their shapes are {[part.shape for part in xs]}"
            )
        if rank == 2:
            xs = [part[:, None] for part in xs]
            lengths = None if lengths is None else mg.reshape(lengths, -1)
        elif self.batch_first:
            xs = [part.swapaxes(0, 1) for part in xs]

        rows = xs[0].shape[1:2] if rank == 3 else ()  # the state's batch axis, if it has one
        y, state = self._run(xs, state, lengths, rows)
        if rank == 2:
            return y[:, 0], state
        return y.swapaxes(0, 1) if self.batch_first else y, state

    def _beside(self, part: Value) -> Tensor:
        part = as_tensor(part)
        return as_tensor(part.astype(self.dtype) if part.dtype.kind == "f" else part)

    def _run(self, xs: list[Tensor], state: Any, lengths: Value, rows: Shape) -> tuple[Value, Any]:
        """Run each cell over x, which is (steps, batch, features), and whatever is beside it."""
        (y, *others), ends, count = xs, [], len(self.cells)
        for index, cell in enumerate(self.cells):
            start, nesting = initial_state_of(cell, y.shape[1], xs[0].dtype)
            if state is not None:
                start = _share_of(state, index, (count, *rows), start, nesting)
            step: Step = cell.step
            if self.recurrent_dropout and self.training:
                mask = dropout_mask(start[0].shape, self.recurrent_dropout, start[0].dtype)
                step = with_mask(step, mask)

            reverse = self.bidirectional and index % 2 == 1
            if not reverse:  # a new layer, which reads the one below
                x = Dropout(self.dropout)(y) if index and self.dropout and self.training else y
            last, outputs = mg.scan(
                step,
                unflatten(start, nesting),
                (x, *others) if others else x,
                reverse=reverse,
                lengths=lengths,
                checkpoint=self.checkpoint,
            )
            y = mg.concat([y, outputs], -1) if reverse else outputs
            ends.append(flatten(last, nesting)[0])

        final = []
        for parts in zip(*ends):
            whole = parts[0] if count == 1 else mg.stack(parts)
            final.append(mg.reshape(whole, (count, *rows, *parts[0].shape[1:])))
        return y, unflatten(final, nesting)

    def torch_state(self) -> dict[str, Array]:
        """The weights under PyTorch's keys, such as weight_ih_l0."""
        return pytorch.to_torch(self.cells, self.directions)

    def load_torch_state(self, arrays: Mapping[str, Value], prefix: str = "") -> None:
        """Take the weights from a PyTorch `state_dict()`, in which they may have a `prefix`."""
        pytorch.from_torch(self.cells, self.directions, arrays, prefix)


_compiled_forward = trusted(Recurrent._forward)


def is_several(x: Value) -> bool:
    """Whether x is a tuple such as (x, dt), and not one of numbers or of steps."""
    return type(x) is tuple and len(x) > 0 and getattr(x[0], "ndim", 0) >= 2


def _check_cell_class(cell: Any) -> None:
    if isinstance(cell, Cell):
        raise TypeError(f"each layer makes its own cell, so pass the class {type(cell).__name__}")
    if isinstance(cell, type) and issubclass(cell, Recurrent):
        raise TypeError(f"{cell.__name__} is a whole layer; pass a cell, such as LSTMCell")


def initial_state_of(cell: Cell, batch: int, dtype: DTypeLike) -> tuple[list[Tensor], Nesting]:
    parts, nesting = flatten(cell.initial_state(batch))
    for i, part in enumerate(parts):
        if part.dtype != dtype and part.dtype.kind == "f":
            parts[i] = part.astype(dtype)
    return parts, nesting


def _share_of(
    state: Any, index: int, leading: Shape, examples: list[Tensor], nesting: Nesting
) -> list[Tensor]:
    """One cell's part of a caller's state, which must be `examples` under the `leading` axes."""
    state = tuple(state) if type(state) is list and len(examples) > 1 else state
    parts = flatten(state, nesting)[0]
    share = []
    for part, example in zip(parts, examples):
        shape, dtype = example.shape, example.dtype
        if part.shape == leading + shape[1:]:
            own = mg.reshape(part if leading[0] == 1 else part[index], shape)
            share.append(own.astype(dtype))
    if not len(share) == len(parts) == len(examples):
        expected = " and ".join(str(leading + example.shape[1:]) for example in examples)
        raise ValueError(
            f"expected the state as {describe(nesting)} of shape {expected}, which is "
            f"(layers × directions, {'batch, ' if leading[1:] else ''}size), "
            f"but got {' and '.join(str(part.shape) for part in parts)}"
        )
    return share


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
