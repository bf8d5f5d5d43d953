"""A ready model's options. However one is given, it passes through `set_params`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict
from difflib import get_close_matches
from numbers import Real
from typing import Any, Self

import numpy as np

from minigrad.models.cells import Cell, GRUCell, LSTMCell, RNNCell
from minigrad.models.module import Module, check_probabilities, check_sizes
from minigrad.models.ready.training import FitOptions

CellKind = str | Callable[..., Cell]
CELLS: dict[str, Callable[..., Cell]] = {"rnn": RNNCell, "lstm": LSTMCell, "gru": GRUCell}

LIVE = {"dropout": 0.0, "recurrent_dropout": 0.0, "checkpoint": False}  # no weight depends on these
FIT = asdict(FitOptions()) | {"seed": None, "progress": True}
DEFAULTS: dict[str, Any] = {"bidirectional": False, "dtype": None, **LIVE, **FIT}

LARGEST = {
    "num_layers": 100,
    "hidden_size": 16_384,
    "embedding_size": 16_384,
    "window": 100_000,
    "batch_size": 100_000,
}

# What other libraries call our options.
SYNONYMS = {
    "epochs": "steps",
    "max_iter": "steps",
    "learning_rate": "lr",
    "random_state": "seed (or mg.manual_seed)",
    "verbose": "progress",
    "batch_first": "a list of sequences, each (steps, features)",
    "hidden": "hidden_size",
    "units": "hidden_size",
    "layers": "num_layers",
}


class Configurable(Module):
    """Keeps its options in `params`, just as given, and shows each as an attribute."""

    def __init__(self, options: dict[str, Any], **own: Any) -> None:
        """`own` are the options that the subclass names, and `options` its other keywords."""
        self._own_names = [*own]
        self.params = DEFAULTS | own
        self.set_params(**options)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The options, from which the constructor makes a model like this one, but unfitted."""
        return dict(self.params)

    def set_params(self, **changes: Any) -> Self:
        """Change some options, from the next `fit` on."""
        self._check(self.params | changes)
        self.params = self.params | changes
        return self

    def __getattr__(self, name: str) -> Any:
        params = vars(self).get("params", {})
        return params[name] if name in params else object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "params" in vars(self) and not hasattr(type(self), name):
            names = {*self.params, *self._option_names(self.params["cell"])}
            misspelt = isinstance(value, str | Real) and _meant(name, names, likeness=0.8)
            if name in names or misspelt:
                self.set_params(**{name: value})
                return
        super().__setattr__(name, value)

    def _option_names(self, cell: CellKind) -> list[str]:
        of_cell = [*inspect.signature(cell_class(cell)).parameters][2:]  # after the two sizes
        return [*dict.fromkeys([*self._own_names, *of_cell, *DEFAULTS])]

    def _check(self, params: dict[str, Any]) -> None:
        """Raise at a wrong name or value. The cell judges the values of its own options."""
        cell = cell_class(params["cell"])
        if not inspect.getfullargspec(cell).varkw:
            check_names(type(self).__name__, params, self._option_names(cell))
        for name, default in DEFAULTS.items():
            if default is not None and not isinstance(params[name], Real | np.bool_):
                raise TypeError(f"{name} takes a value such as {default}, not {params[name]!r}")
        for name in LARGEST.keys() & params.keys():
            check_sizes(**{name: params[name]})
            if params[name] > LARGEST[name]:
                raise ValueError(f"{name} can be at most {LARGEST[name]:,}, not {params[name]:,}")
        if int(params["num_layers"]) * int(params["hidden_size"]) ** 2 > 2**28:
            raise ValueError("num_layers × hidden_size² can be at most 2²⁸, or a billion weights")
        check_sizes(0, seed=0 if params["seed"] is None else params["seed"])
        check_probabilities(**{name: params[name] for name in ("dropout", "recurrent_dropout")})
        FitOptions.among(params)


def cell_class(cell: CellKind) -> Callable[..., Cell]:
    if isinstance(cell, Module) or not (callable(cell) or cell in [*CELLS]):
        raise ValueError(f"cell is one of {[*CELLS]} or a Cell class, not {cell!r}")
    return CELLS[cell] if isinstance(cell, str) else cell


def normalized(params: dict[str, Any]) -> dict[str, Any]:
    """With a built-in cell and a dtype by name, so that equal options compare equal."""
    names = {kind: name for name, kind in CELLS.items()}
    cell, dtype = params["cell"], params["dtype"]
    dtype = None if dtype is None else np.dtype(dtype).name
    return params | {"cell": names.get(cell, cell), "dtype": dtype}


def check_names(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            meant = _meant(name, known, likeness=0.65)
            advice = f"use {meant}" if meant else f"its options are {', '.join(known)}"
            raise TypeError(f"{owner} has no option {name!r}; {advice}")


def _meant(name: str, known: Iterable[str], likeness: float) -> str | None:
    closest = get_close_matches(name, [*known, *SYNONYMS], 1, likeness)
    return SYNONYMS.get(closest[0], closest[0]) if closest else None
