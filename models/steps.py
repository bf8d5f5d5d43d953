"""Turns a cell into the step that a layer gives to `scan`."""

from __future__ import annotations

import inspect
import operator
from typing import Any

from minigrad.loops.body import Step
from minigrad.loops.nesting import flatten, unflatten
from minigrad.loops.scan import FixedStep
from minigrad.models.cells import Cell, GRUCell, LSTMCell, RNNCell
from minigrad.models.layers import dropout_mask
from minigrad.tensors import NUMBERS, Tensor, Value

_PURE_STEPS: dict[type, Any] = {kind: kind.step for kind in (RNNCell, LSTMCell, GRUCell)}
_UNCHANGING = {Tensor, str, type(None), *NUMBERS}


class KnownSteps:
    """Spares the built-in cells a recording at each call, until an attribute is replaced.

    Their steps read nothing but those attributes. A user's step may read anything.
    """

    def __init__(self) -> None:
        self.known: dict[int, tuple[list[Any], Step]] = {}

    def of(self, cell: Cell) -> Step:
        if _PURE_STEPS.get(type(cell)) is not type(cell).step:
            return cell.step
        now = vars(cell).values()
        before, step = self.known.get(id(cell), ((), cell.step))
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            step = FixedStep(cell.step) if _UNCHANGING.issuperset(map(type, now)) else cell.step
            self.known[id(cell)] = [*now], step
        return step

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return KnownSteps, ()  # a copy of a layer has other cells, so it starts afresh


def with_recurrent_dropout(cell: Cell, h: Tensor, p: float) -> Step:
    """The cell's step, with the same units of h hidden at every step (Gal and Ghahramani, 2016).

    h is the first part of the state. A step that takes a `dropout_mask` applies it itself.
    """
    mask = Tensor(dropout_mask(h.shape, p, h.dtype))
    own_step: Any = cell.step
    if "dropout_mask" in inspect.signature(own_step).parameters:
        return lambda state, x: own_step(state, x, dropout_mask=mask)

    def step(state: Any, x: Value) -> Any:
        (h, *rest), nesting = flatten(state)
        return own_step(unflatten([h * mask, *rest], nesting), x)

    return step
