"""Cells: one step of a recurrent network, written as its equations.

Rows are the batch, so the textbook's W [h, x] reads `hx @ W.T`. Without biases, each b is just 0.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad.loops.jit import trusted
from minigrad.loops.nesting import flatten, unflatten
from minigrad.models import pytorch
from minigrad.models.module import Module, check_sizes, uniform
from minigrad.modes import mode
from minigrad.random import generator
from minigrad.tensors import Array, Tensor, Value, as_tensor

NONLINEARITIES: dict[str, Any] = {"tanh": mg.tanh, "relu": mg.relu, "identity": lambda a: a}


class Cell(Module):
    """Write `__init__(input_size, hidden_size)`, `initial_state` and `step`.

    `Recurrent` then makes a whole layer of it, and compiles it.
    """

    saves_floats = True  # a time step or a leak is as much a part of the equations as a weight
    # The gates in PyTorch's order, as (weights, biases). Of two names, the first is the one for x.
    torch_gates: tuple[tuple[str, str], ...] = ()

    def initial_state(self, batch: int) -> Any:
        """The state before the first step: a tensor, or a tuple of them, with `batch` rows."""
        raise NotImplementedError(f"{type(self).__name__} needs an initial_state(batch) method")

    def step(self, state: Any, x: Value) -> tuple[Any, Value]:
        """The next state and the output, given x of shape (batch, input_size)."""
        raise NotImplementedError(f"{type(self).__name__} needs a step(state, x) method")

    def forward(self, x: Value, state: Any = None) -> Any:
        """The state after one step, as PyTorch's cells return it."""
        if mode.named is not None or not is_built_in(self):  # a plain loop collects the names
            return self._forward(x, state)
        return _compiled_forward(self, x if type(x) is np.ndarray else as_tensor(x), state)

    def _forward(self, x: Value, state: Any) -> Any:
        x = as_tensor(x)
        floats = (leaf for _, leaf in self.named_tensors() if leaf.dtype.kind == "f")
        for weight in (self.parameters() or [*floats])[:1]:  # all may be frozen
            x = x.astype(weight.dtype)
        if state is None:
            if x.ndim != 2:
                raise ValueError(f"x must be (batch, input_size), not {x.shape}; try x[None]")
            state = self.initial_state(len(x))
        elif type(state) is list and all(hasattr(part, "shape") for part in state):
            state = tuple(state)  # such as [h, C]
        parts, nesting = flatten(state)
        parts = [p.astype(x.dtype) if p.dtype.kind == x.dtype.kind == "f" else p for p in parts]
        return self.step(unflatten(parts, nesting), x)[0]

    def _repr_latex_(self) -> str | None:
        """In a notebook, a cell shows its equations."""
        from minigrad import viz  # the one import from a layer above, which pyproject.toml allows

        with contextlib.suppress(ValueError, NotImplementedError):
            return viz.equations(self)._repr_latex_()
        return None

    def torch_state(self) -> dict[str, Array]:
        """The weights under the keys of PyTorch's cell of this kind, such as weight_ih."""
        return pytorch.cell_to_torch(self) if self.torch_gates else super().torch_state()

    def load_torch_state(self, arrays: Mapping[str, Value], prefix: str = "") -> None:
        """Take the `state_dict()` of PyTorch's cell of this kind."""
        if self.torch_gates:
            pytorch.cell_from_torch(self, arrays, prefix)
        else:
            super().load_torch_state(arrays, prefix)


_compiled_forward = trusted(Cell._forward)


def is_built_in(cell: Cell) -> bool:
    """Only minigrad's own cells are known to be pure, and need not be traced on every call."""
    return type(cell) in (RNNCell, LSTMCell, GRUCell) and "step" not in vars(cell)


class RNNCell(Cell):
    """S_t = φ(W_x X_t + W_s S_{t-1} + b_1), where φ is "tanh", "relu" or "identity".

    >>> RNNCell(3, 4)(np.ones((2, 3))).shape
    (2, 4)
    """

    torch_gates = (("W_x W_s", "b_1"),)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        if nonlinearity not in NONLINEARITIES:
            raise ValueError(f"nonlinearity is one of {[*NONLINEARITIES]}, not {nonlinearity!r}")
        self.nonlinearity = nonlinearity
        self.W_x = uniform((hidden_size, input_size), hidden_size, dtype)
        self.W_s = uniform((hidden_size, hidden_size), hidden_size, dtype)
        self.b_1 = _bias(bias, hidden_size, dtype)

    def initial_state(self, batch: int) -> Tensor:
        return _zeros(batch, self.W_s)

    def step(self, S: Value, x: Value) -> tuple[Value, Value]:
        phi = NONLINEARITIES[self.nonlinearity]
        S = phi(x @ self.W_x.T + S @ self.W_s.T + self.b_1).named("S")
        return S, S


class LSTMCell(Cell):
    """The LSTM. Its state is (h, C), and each W is d_c × (d_h + d_x), with the part for h first.

    `forget_bias` is where b_f starts. `chrono=T` instead spreads the units' memories over up to T
    steps, with b_f = log U(1, T − 1) and b_i = −b_f (Tallec and Ollivier, 2018).

    >>> h, C = LSTMCell(3, 4, proj_size=2)(np.ones((5, 3)))
    >>> h.shape, C.shape
    ((5, 2), (5, 4))
    """

    torch_gates = ("W_i", "b_i"), ("W_f", "b_f"), ("W_c", "b_c"), ("W_o", "b_o")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        proj_size: int = 0,
        dtype: DTypeLike = np.float32,
        *,
        forget_bias: float = 1.0,
        chrono: int | None = None,
    ) -> None:
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        check_sizes(0, proj_size=proj_size)
        if not bias and (chrono is not None or forget_bias not in (0, 1)):
            raise ValueError("chrono and forget_bias set the biases, so they need bias=True")
        shape = hidden_size, (proj_size or hidden_size) + input_size
        self.W_f, self.b_f = uniform(shape, hidden_size, dtype), _bias(bias, hidden_size, dtype)
        self.W_i, self.b_i = uniform(shape, hidden_size, dtype), _bias(bias, hidden_size, dtype)
        self.W_c, self.b_c = uniform(shape, hidden_size, dtype), _bias(bias, hidden_size, dtype)
        self.W_o, self.b_o = uniform(shape, hidden_size, dtype), _bias(bias, hidden_size, dtype)
        self.W_p = uniform((proj_size, hidden_size), hidden_size, dtype) if proj_size else None
        if chrono is not None:
            check_sizes(2, chrono=chrono)
            self.b_f.assign(np.log(generator().uniform(1, chrono - 1, hidden_size)))
            self.b_i.assign(-self.b_f.numpy())
        elif bias:
            self.b_f.assign(np.full(hidden_size, forget_bias))

    def initial_state(self, batch: int) -> tuple[Tensor, Tensor]:
        return _zeros(batch, self.W_o if self.W_p is None else self.W_p), _zeros(batch, self.W_c)

    def step(self, state: tuple[Value, Value], x: Value) -> tuple[tuple[Value, Value], Value]:
        h, C = state
        hx = mg.concat([h, x], -1)
        f = mg.sigmoid(hx @ self.W_f.T + self.b_f).named("forget")
        i = mg.sigmoid(hx @ self.W_i.T + self.b_i).named("input")
        candidate = mg.tanh(hx @ self.W_c.T + self.b_c).named("candidate")
        C = (f * C + i * candidate).named("C")
        o = mg.sigmoid(hx @ self.W_o.T + self.b_o).named("output")
        h = o * mg.tanh(C)
        if self.W_p is not None:
            h = h @ self.W_p.T
        return (h.named("h"), C), h


class GRUCell(Cell):
    """The GRU in PyTorch's form, where the reset gate acts after the product with h.

    >>> GRUCell(3, 4)(np.ones((2, 3))).shape
    (2, 4)
    """

    torch_gates = ("W_r", "b_r"), ("W_z", "b_z"), ("W_nx W_nh", "b_nx b_nh")

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, dtype: DTypeLike = np.float32
    ) -> None:
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        d_x, d_h = input_size, hidden_size
        self.W_r, self.b_r = uniform((d_h, d_h + d_x), d_h, dtype), _bias(bias, d_h, dtype)
        self.W_z, self.b_z = uniform((d_h, d_h + d_x), d_h, dtype), _bias(bias, d_h, dtype)
        self.W_nx, self.b_nx = uniform((d_h, d_x), d_h, dtype), _bias(bias, d_h, dtype)
        self.W_nh, self.b_nh = uniform((d_h, d_h), d_h, dtype), _bias(bias, d_h, dtype)

    def initial_state(self, batch: int) -> Tensor:
        return _zeros(batch, self.W_nh)

    def step(self, h: Value, x: Value) -> tuple[Value, Value]:
        hx = mg.concat([h, x], -1)
        r = mg.sigmoid(hx @ self.W_r.T + self.b_r).named("reset")
        z = mg.sigmoid(hx @ self.W_z.T + self.b_z).named("update")
        n = mg.tanh(x @ self.W_nx.T + self.b_nx + r * (h @ self.W_nh.T + self.b_nh))
        h = ((1 - z) * n.named("candidate") + z * h).named("h")
        return h, h


def _bias(wanted: bool, size: int, dtype: DTypeLike) -> Value:
    return uniform(size, size, dtype) if wanted else 0


def _zeros(batch: int, weight: Tensor) -> Tensor:
    """A state as wide as what `weight` produces."""
    return Tensor(np.zeros((batch, weight.shape[0]), weight.dtype))
