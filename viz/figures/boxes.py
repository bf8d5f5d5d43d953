"""`box`: marks where values enter and leave a function, so that it can be drawn as one part."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from minigrad import ops
from minigrad.graph import Kind, Op
from minigrad.loops.arguments import mapped
from minigrad.tensors import Tensor

P = ParamSpec("P")
R = TypeVar("R")

border_op = Op(
    "border",
    Kind.ELEMENTWISE,
    lambda x, **_: x,
    lambda g, y, x, **_: g,
    in_ops=lambda x, **_: ops.identity(x),
    passes_nan=True,
)


def box(function: Callable[P, R], name: str | None = None) -> Callable[P, R]:
    """A function or module that computes the same, and that `draw` shows as one named box.

    >>> squash = box(lambda x: x / (1 + abs(x)), "squash")
    >>> w = mg.tensor(0.5, requires_grad=True)
    >>> final, _ = mg.scan(lambda s, x: (squash(w * s + x), None), 0.0, np.ones(3))
    >>> from minigrad.viz import draw
    >>> "squash" in draw(final).source
    True
    """
    label = name or getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function, updated=())
    def marked(*arguments: P.args, **options: P.kwargs) -> R:
        arguments, options = _crossing((arguments, options), label, False)
        result: R = _crossing(function(*arguments, **options), label, True)
        return result

    return marked


def _crossing(nest: Any, label: str, leaving: bool) -> Any:
    border = functools.partial(border_op, label=label, leaving=leaving)
    return mapped(lambda x: border(x) if isinstance(x, Tensor) else x, nest)
