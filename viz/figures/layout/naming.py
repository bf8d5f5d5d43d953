"""Gives the textbook's letters to the states, inputs, outputs and constants that have no name."""

from __future__ import annotations

import itertools
import re

import numpy as np

from minigrad.viz.common import in_order
from minigrad.viz.figures.layout import folding
from minigrad.viz.figures.parts import Panel, Part


def name_everything(panel: Panel) -> set[str | None]:
    """Returns all the names that are in use."""
    parts = panel.parts()
    taken = {part.name for part in parts}

    def give(part: Part, *names: str) -> None:
        joint = "_" if len(names[0]) == 1 else " #"
        numbered = (f"{names[0]}{joint}{n}" for n in itertools.count(2))
        part.name = part.name or next(n for n in itertools.chain(names, numbered) if n not in taken)
        taken.add(part.name)

    for part in parts:  # a Linear that is kept as W_q has the weight W_q and the bias b_q
        if part.is_weight and part.name:
            short = re.sub(r"^([A-Zw](_\w+)?)\.weight$", r"\1", part.name)
            short = re.sub(r"^[WwUV](_\w+|)\.bias$", r"b\1", short)
            part.name = part.name if short in taken else short
            taken.add(short)
    for state in panel.states:
        give(state.before, *["total"] if state.total else "srqp")
        state.after.name = state.before.name
    carried = {state.after.inputs[0]: state.before.name for state in panel.states}
    recurrent = {*in_order(carried)}
    scalars = [end for end in panel.results if not end.shape]
    targets = set()

    for part in parts:
        if part.kind not in ("input", "constant"):
            continue
        users = {user.op for user in parts if part in user.inputs}
        if part.is_weight:
            give(part, "W" if len(part.shape) > 1 else "w" if users == {"multiply"} else "b")
        elif part.shared:
            give(part, "M")
        elif part.fixed and not part.shape:
            pass  # a number speaks for itself
        elif users <= {"subtract", "cross_entropy"} and (part not in recurrent or not part.fixed):
            give(part, "y")
            targets.add(part)
        elif users <= {"multiply", "where"} and _is_mask(part):
            give(part, "mask")
        else:
            give(part, *"c" if part.fixed else "xuvw")
    for output in panel.outputs.values():
        inside = folding.contents(output.inputs[0])
        is_loss = scalars and any(not x.shape or targets.intersection(x.inputs) for x in inside)
        output.name = output.name or carried.get(output.inputs[0]) or ("L" if is_loss else None)
        give(output, *"oz")
    for (_, step), port in panel.ports.items():
        if step is None and (name := port.inputs[0].name):
            port.name = f"{name}_t" if len(name) == 1 else name
    for end in panel.results:
        end.name = end.name or ("L" if scalars == [end] else "result")
    return taken


def _is_mask(part: Part) -> bool:
    """Whether it holds only 0 and one other number, as a dropout mask does."""
    value = part.at(0).value
    if not getattr(value, "size", 0):
        return False
    levels = np.isin(value, [0, value.max()]).all()
    return bool(value.dtype == bool or (value.min() == 0 < value.max() and levels))
