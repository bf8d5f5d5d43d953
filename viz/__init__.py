"""Figures, charts and the tour."""

from minigrad.viz.charts import Chart, bptt_terms, gates, gradient_flow, training_curves

__all__ = ["Chart", "bptt_terms", "gates", "gradient_flow", "training_curves"]
