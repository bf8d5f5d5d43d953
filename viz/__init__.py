"""Figures, charts and the tour."""

from minigrad.viz.charts import Chart, bptt_terms, gates, gradient_flow, training_curves
from minigrad.viz.figures.figure import Figure, draw

__all__ = ["Chart", "Figure", "bptt_terms", "draw", "gates", "gradient_flow", "training_curves"]
