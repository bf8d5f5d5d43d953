"""A model that forecasts a series, or gives each sequence a number."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import minigrad as mg
from minigrad.models.module import check_sizes
from minigrad.models.ready.encoding import Scale, measurements
from minigrad.models.ready.model import CellKind
from minigrad.models.ready.summary import Sequences, SummaryModel, check_count
from minigrad.models.ready.training import Plan, Task
from minigrad.tensors import Array, Value


class SequenceRegressor(SummaryModel):
    """`fit(series)` learns each value from the `window` before it. `fit(sequences, targets)`
    learns a number, or a vector, for each sequence. Both scale the data, and undo that on the way
    out; losses are mean squared errors in the scaled units. Other options go to the layer.

    >>> model = SequenceRegressor(hidden_size=8, window=4)
    >>> model.fit([0, 10] * 30, steps=100, progress=False).forecast([10, 0] * 2, 3).round() + 0
    array([10.,  0., 10.])
    """

    def __init__(
        self,
        cell: CellKind = "lstm",
        hidden_size: int = 32,
        num_layers: int = 1,
        window: int = 24,
        **options: Any,
    ) -> None:
        check_sizes(2, window=window)
        layer = {"hidden_size": hidden_size, "num_layers": num_layers, **options}
        super().__init__(cell, layer, window=window)

    def _build(self, **facts: Any) -> None:
        self.target_scale = Scale(*facts["target_scale"])
        self._build_reader(facts, len(self.target_scale.mean))

    def fit(self, data: Sequences, targets: Sequences | None = None, **options: Any) -> Self:
        """Train, holding out a series' end or random sequences. Options: as `LanguageModel.fit`."""
        if self.facts and self.facts["series"] != (targets is None):
            raise ValueError("fit(series) and fit(sequences, targets) need a model each")
        if targets is None:
            return self._fit(lambda plan, _: self._series_task(data, plan), **options)
        return self._fit(lambda plan, rng: self._pairs_task(data, targets, plan, rng), **options)

    def _series_task(self, series: Sequences, plan: Plan) -> Task:
        rows, window = measurements(series, "the series"), self.settings["window"]
        if len(rows) < window + 2:
            raise ValueError(
                f"the series has {len(rows)} steps, and window={window} needs at least "
                f"{window + 2}; give more, or a smaller window"
            )
        count = len(rows) - window
        cut = count - int(plan.validation * count)
        # Each window is measured from its own mean, so a trend never leaves the range it learnt.
        windows = sliding_window_view(rows[:-1], window, axis=0).swapaxes(1, 2)
        levels = windows.mean(axis=1)
        changes = rows[window:] - levels
        if not self.facts:
            scale = Scale.of(np.concatenate([changes[:cut], -changes[:cut]]))  # centred on 0
            self._adopt(series=True, scalar=np.ndim(series) == 1, scale=scale, target_scale=scale)
        inputs = self.scale.encode(windows - levels[:, None], "the series")
        return self._least_squares(inputs, changes, np.arange(cut, count), plan)

    def _pairs_task(
        self, sequences: Sequences, targets: Sequences, plan: Plan, rng: np.random.Generator
    ) -> Task:
        check_count(sequences, targets)
        rows = measurements(targets, "targets")
        if not self.facts:
            facts = {"series": False, "scalar": np.ndim(targets) == 1, **self._study(sequences)}
            self._adopt(target_scale=Scale.of(rows), **facts)
        held_out = rng.permutation(len(rows))[: int(plan.validation * len(rows))]
        return self._least_squares(self._encode(sequences), rows, held_out, plan)

    def _least_squares(self, inputs: Sequences, rows: Array, held_out: Array, plan: Plan) -> Task:
        targets = self.target_scale.encode(rows, "each target").astype(self.recurrent.dtype)
        blind_loss = 1 + float(np.square(np.delete(targets, held_out, axis=0)).max())
        return self._supervised(inputs, targets, held_out, mg.mse_loss, blind_loss, plan)

    def predict(self, sequences: Sequences) -> Array:
        """Each sequence's target or, after `fit(series)`, the value that comes next in each."""
        self.require_fitted()
        if self.facts["series"]:
            check_count(sequences)
            windows = [self._last_window(s, f"sequence {i}") for i, s in enumerate(sequences)]
            return self._as_given(self._next(np.stack(windows)))
        return self._as_given(self.target_scale.decode(self._outputs(self._encode(sequences))))

    def forecast(self, history: Sequences, steps: int = 1) -> Array:
        """The next `steps` values after `history`, each predicted from the predictions before."""
        self.require_fitted()
        check_sizes(0, steps=steps)
        if not self.facts["series"]:
            raise ValueError("forecast needs a model from fit(series); this one only has predict")
        recent = self._last_window(history, "the history")
        rows, window = np.pad(recent, ((0, steps), (0, 0))), len(recent)
        for t in range(steps):
            rows[t + window] = self._next(rows[None, t : t + window])[0]
        return self._as_given(rows[window:])

    def _last_window(self, history: Value, what: str) -> Array:
        rows, window = measurements(history, what), self.settings["window"]
        if len(rows) < window:
            raise ValueError(f"{what} has {len(rows)} steps, and the model reads the last {window}")
        return rows[-window:]

    def _next(self, windows: Array) -> Array:
        """From (batch, window, features) to (batch, features)."""
        levels = windows.mean(axis=1)
        inputs = self.scale.encode(windows - levels[:, None], "each step")
        return np.asarray(levels + self.target_scale.decode(self._outputs(inputs)))

    def _as_given(self, rows: Array) -> Array:
        return rows[:, 0] if self.facts["scalar"] else rows
