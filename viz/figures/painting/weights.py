"""The lines under a worked example: each weight's value, and its gradient term by term."""

from __future__ import annotations

import numpy as np

from minigrad.loops.loop import Loop
from minigrad.loops.sweeps import gradient_of
from minigrad.loops.timelines import terms_of
from minigrad.viz.figures.flow import Flow, norm
from minigrad.viz.figures.painting.labels import BACKWARD, FAINT, Line, amount, symbol
from minigrad.viz.figures.parts import Panel, Part


def worked(
    weights: list[tuple[Part, Panel]], loops: list[Loop], flow: Flow | None
) -> list[list[Line]]:
    """A row for each weight with its gradient, or else one row for them all."""
    if flow is None:
        return [[_value(weight) for weight, _ in weights]]
    return [[_value(weight), _gradient(weight, panel, loops, flow)] for weight, panel in weights]


def _value(weight: Part) -> Line:
    name, text = symbol(weight.name or ""), amount(weight.at(0).value)
    return Line(f"{name} = {text}" if text else f"{name} of shape {weight.shape}", 14)


def _gradient(weight: Part, panel: Panel, loops: list[Loop], flow: Flow) -> Line:
    """Such as "∂L/∂w = −0.55 (step 1) + 2.30 (step 2) = +1.75"."""
    x, name = weight.at(0).tensor, symbol(weight.name or "")
    total = gradient_of(x, flow.found)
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
    if signed := amount(total, signed=True):
        sides = f"∂L/∂{name}", " + ".join(written).replace("+ −", "− "), signed
        return Line(" = ".join(filter(None, sides)), 14, BACKWARD)
    parts = f", from terms of norm {', '.join(written)}" * bool(written)
    return Line(f"‖∂L/∂{name}‖ = {amount(norm(total))}{parts}", 14, BACKWARD)
