"""Hypothesis strategies and ready properties, for your own ops and cells. Needs `hypothesis`.

>>> from minigrad.testing import check_op
>>> sinh = mg.defop("sinh", np.sinh, lambda g, y, x: g * mg.sqrt(1 + y * y))
>>> check_op(sinh, reference=np.sinh)
"""

from minigrad.testing.cells import check_cell
from minigrad.testing.properties import check_call, check_op
from minigrad.testing.strategies import (
    arrays,
    axes,
    broadcastable_arrays,
    broadcastable_shapes,
    keys,
    shapes,
)

__all__ = [
    "arrays",
    "axes",
    "broadcastable_arrays",
    "broadcastable_shapes",
    "check_call",
    "check_cell",
    "check_op",
    "keys",
    "shapes",
]
