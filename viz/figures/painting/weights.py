"""The lines under a worked example: each weight's value, and its gradient term by term."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from minigrad.loops.loop import Loop
from minigrad.loops.sweeps import gradient_of
from minigrad.loops.timelines import terms_of
from minigrad.viz.figures.flow import Flow, norm
from minigrad.viz.figures.painting.labels import BACKWARD, FAINT, Line, amount, symbol
from minigrad.viz.figures.parts import Panel, Part


def worked(
    weight: Part, loops: list[Loop], panels: list[Panel], flow: Flow | None
) -> Iterator[Line]:
    """Such as "w = 0.50" and "∂L/∂w = −0.55 (step 1) + 2.30 (step 2) = +1.75"."""
    x, name = weight.at(0).tensor, symbol(weight.name or "")
    text = amount(x.numpy())
    yield Line(f"{name} = {text}" if text else f"{name} of shape {x.shape}", 14)
    if flow is None:
        return
    total = gradient_of(x, flow.found)
    panel = next(panel for panel in panels if weight in panel.parts())
    each_step = sum(
        terms_of(x, loop, loops, flow.found) for loop in loops if loop.steps == panel.steps
    )
    terms = {f"step {t + 1}": np.asarray(each_step)[t] for t in panel.shown if np.any(each_step)}
    rest = total - sum(terms.values())
    rounding = 100 * np.finfo(x.dtype).eps * max(map(norm, [total, *terms.values()]))
    if terms and (len(terms) < panel.steps or norm(rest) > rounding):
        terms["the rest"] = rest

    written = [
        f'{amount(term) or amount(norm(term))} <font color="{FAINT}">({when})</font>'
        for when, term in terms.items()
    ]
    if text:
        sides = f"∂L/∂{name}", " + ".join(written).replace("+ −", "− "), amount(total, signed=True)
        yield Line(" = ".join(filter(None, sides)), 14, BACKWARD)
    else:
        parts = f", from terms of norm {', '.join(written)}" * bool(written)
        yield Line(f"‖∂L/∂{name}‖ = {amount(norm(total))}{parts}", 14, BACKWARD)
