"""Figures, charts and the tour."""

import importlib
from typing import TYPE_CHECKING, Any

from minigrad.viz.equations import Equations, equations
from minigrad.viz.figures.boxes import box
from minigrad.viz.figures.drawing import draw
from minigrad.viz.figures.figure import Figure

if TYPE_CHECKING:
    from minigrad.viz.charts import Chart, bptt_terms, gates, gradient_flow, training_curves

__all__ = [
    "Chart",
    "Equations",
    "Figure",
    "box",
    "bptt_terms",
    "draw",
    "equations",
    "gates",
    "gradient_flow",
    "training_curves",
]


def __getattr__(name: str) -> Any:
    """Charts load when first used, because matplotlib is slow to import and `draw` needs none."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("minigrad.viz.charts"), name)


def __dir__() -> list[str]:
    return __all__
