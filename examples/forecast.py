"""Forecast a year of a monthly series that has a trend, a season and noise."""

import numpy as np

import minigrad as mg
from minigrad.models import SequenceRegressor

months = np.arange(240)
noise = np.random.default_rng(0).normal(size=len(months))
series = 100 + months + 20 * np.sin(2 * np.pi * months / 12) + noise
past, future = series[:-12], series[-12:]

mg.manual_seed(0)
model = SequenceRegressor(hidden_size=16, window=12).fit(past, steps=200, progress=False)

error = np.abs(model.forecast(past, steps=12) - future).mean()
naive_error = np.abs(past[-12:] - future).mean()
print(f"mean error {error:.1f}, against {naive_error:.1f} for repeating last year")
