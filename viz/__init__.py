"""Figures, charts and the tour."""
