"""A model that forecasts a series, or gives each sequence a number."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import minigrad as mg
from minigrad.models.module import check_sizes
from minigrad.models.ready.encoding import Scale
from minigrad.models.ready.options import CellKind
from minigrad.models.ready.reading import column_names, numbers
from minigrad.models.ready.summary import Sequences, SummaryModel
from minigrad.models.ready.training import FitOptions, Task
from minigrad.tensors import Array, Value


class SequenceRegressor(SummaryModel):
    """`fit(series)` learns each value from the `window` before it. `fit(sequences, targets)`
    learns a number, or a vector, for each sequence. Both scale the data, and undo that on the way
    out; losses are mean squared errors in the scaled units. Other options are the layer's, or
    those of `fit`.

    >>> model = SequenceRegressor(hidden_size=8, window=4)
    >>> model.fit([0, 10] * 30, steps=100, progress=False).forecast([10, 0] * 2, 3).round() + 0
    array([10.,  0., 10.])
    """

    _estimator_type = "regressor"

    def __init__(
        self,
        cell: CellKind = "lstm",
        hidden_size: int = 32,
        num_layers: int = 1,
        window: int = 24,
        **options: Any,
    ) -> None:
        sizes = {"hidden_size": hidden_size, "num_layers": num_layers}
        super().__init__(options, cell=cell, **sizes, window=window)

    def _check(self, params: dict[str, Any]) -> None:
        check_sizes(2, window=params["window"])
        super()._check(params)

    def _build(self) -> None:
        self.of_series, self.scalar = self.facts["series"], self.facts["scalar"]
        self._build_reader(len(self.facts["target_scale"].mean))

    def fit(self, data: Sequences, targets: Sequences | None = None, **options: Any) -> Self:
        """Train, holding out a series' end or random sequences. Options: as `LanguageModel.fit`."""
        return self._fit(partial(self._task, data, targets), **options)

    def _task(
        self,
        data: Sequences,
        targets: Sequences | None,
        options: FitOptions,
        rng: np.random.Generator,
    ) -> Task:
        if targets is None:
            inputs, rows, held_out = self._study_series(data, options.validation)
        else:
            rows = self._targets(targets)
            held_out = rng.permutation(len(rows))[: int(options.validation * len(rows))]
            facts = {"target_scale": Scale.of(rows), "target_names": column_names(targets)}
            inputs = self._study(data, rows, series=False, scalar=np.ndim(targets) == 1, **facts)
        wanted = self.facts["target_scale"].encode(rows).astype(self.recurrent.dtype)
        blind_loss = 1 + float(np.square(np.delete(wanted, held_out, axis=0)).max())
        return self._supervised(inputs, wanted, held_out, mg.mse_loss, blind_loss, options)

    def _study_series(self, series: Sequences, validation: float) -> tuple[Any, Array, Array]:
        """Adopt a series' facts. Gives its encoded windows, the changes, and those held out."""
        windows, nexts = self._windows(series)
        cut = len(windows) - int(validation * len(windows))
        # Each window is measured from its own mean, so a trend never leaves the range it learnt.
        levels = windows.mean(axis=1)
        changes = nexts - levels
        centred = np.concatenate([changes[:cut], -changes[:cut]])
        scale = Scale.of(centred, np.concatenate([windows[0], nexts[:cut]]))
        facts = {"scalar": np.ndim(series) == 1, "feature_names": column_names(series)}
        self._adopt(series=True, scale=scale, target_scale=scale, **facts)
        inputs = self.facts["scale"].encode(windows - levels[:, None])
        return inputs, changes, np.arange(cut, len(windows))

    def _windows(self, series: Sequences) -> tuple[Array, Array]:
        """All the windows, as (count, window, features), and the value that follows each."""
        if self.facts and not self.of_series:
            raise ValueError("this model came from fit(sequences, targets), so it needs targets")
        _check_single(series)
        (rows,), window = self._histories([series], spare=2), self.settings["window"]
        return sliding_window_view(rows[:-1], window, axis=0).swapaxes(1, 2), rows[window:]

    def _histories(self, sequences: list[Any], spare: int = 0) -> list[Array]:
        arrays, window = self._measurements(sequences, evenly=True), self.settings["window"]
        if (steps := min(map(len, arrays))) < window + spare:
            raise ValueError(
                f"a series has {steps} steps, and window={window} needs at least {window + spare}"
            )
        return arrays

    def _targets(self, targets: Sequences) -> Array:
        if self.facts and self.of_series:
            raise ValueError("this model came from fit(series), so it takes no targets")
        width = len(self.facts["target_scale"].mean) if self.facts else None
        return numbers(targets, "targets", self.facts.get("target_names"), width)

    def predict(self, sequences: Sequences) -> Array:
        """Each sequence's target or, after `fit(series)`, the value that comes next in each."""
        self.require_fitted()
        if not self.of_series:
            return np.asarray(self._decode(self._outputs(self._encode(sequences))))
        histories, window = self._histories(self._listed(sequences)), self.settings["window"]
        windows = np.stack([rows[-window:] for rows in histories])
        return np.asarray(self._as_given(self._next(windows, self._outputs)))

    def forecast(self, history: Sequences, steps: int = 1) -> Array:
        """The next `steps` values after `history`, each predicted from the predictions before."""
        self.require_fitted()
        check_sizes(0, steps=steps)
        if not self.of_series:
            raise ValueError("forecast needs a model from fit(series); this one only has predict")
        (rows,), window = self._histories([history]), self.settings["window"]
        rows = np.pad(rows[-window:], ((0, steps), (0, 0)))
        for t in range(steps):
            rows[t + window] = self._next(rows[None, t : t + window], self._outputs)[0]
        return np.asarray(self._as_given(rows[window:]))

    def score(self, data: Sequences, targets: Sequences | None = None) -> float:
        """R², averaged over the outputs. On a series, each value is predicted from its window."""
        self.require_fitted()
        if targets is None:
            windows, true = self._windows(data)
            predicted = self._next(windows, self._outputs)
        else:
            true = self._targets(targets)
            self._listed(data, true)
            predicted = self.predict(data).reshape(true.shape)
        error, variance = np.square(predicted - true).mean(axis=0), true.var(axis=0)
        steady = np.ptp(true, axis=0) == 0  # which scores 1 if it is met, and else 0
        return float(1 - np.divide(error, variance, out=np.sign(error), where=~steady).mean())

    def answer(self, x: Value, state: Any = None, lengths: Value = None) -> tuple[Value, Any]:
        if not self.of_series:
            return super().answer(x, state, lengths)
        window = self.settings["window"]
        if state is not None or lengths is not None:
            raise ValueError(
                f"a model of a series reads the last {window} steps afresh each time, so it takes "
                "no state or lengths; pad shorter series at the front"
            )
        windows = x[:, np.arange(-window, 0)].astype(float)
        return self._as_given(self._next(windows, lambda rows: self(rows.swapaxes(0, 1)))), ()

    def _decode(self, outputs: Value) -> Value:
        return self._as_given(self.facts["target_scale"].decode(outputs))

    def _next(self, windows: Value, network: Callable[[Value], Value]) -> Value:
        """From (batch, window, features) to (batch, features)."""
        levels = windows.mean(axis=1)
        outputs = network(self.facts["scale"].encode(windows - levels[:, None]))
        return levels + self.facts["target_scale"].decode(outputs)

    def _as_given(self, rows: Value) -> Value:
        return rows[:, 0] if self.scalar else rows


def _check_single(series: Any) -> None:
    """Refuse a list whose items are whole series, and not the steps of one."""
    is_list = isinstance(series, list | tuple) or getattr(series, "dtype", None) == "object"
    parts = [part for part in series if np.ndim(part)] if is_list else []
    if parts and (
        hasattr(parts[0], "to_numpy")  # a column or a table
        or len({len(part) for part in parts}) > 1
        or len(parts[0]) > len(parts)
    ):
        raise ValueError(
            f"expected one series, but this looks like a list of several series ({len(parts)}). "
            "Make them the columns of one array (steps, features), or give a target for each"
        )
