"""Takes out what a paper would not draw: changes of shape, and what boxes and draws hold.

before   × ← (index[…, None] ← f, reshape ← C)          after   × ← (f, C)
"""

from __future__ import annotations

import collections
import math

import numpy as np

from minigrad.tracing.axes import WHOLE
from minigrad.viz.common import in_order
from minigrad.viz.figures.parts import Panel, Part

PLUMBING = {"astype", "border", "broadcast_to", "identity", "require", "reshape"}


def tidy(panel: Panel, detail: str) -> None:
    if detail == "gates":
        _close_boxes(panel.parts())
    parts = panel.parts()
    uses = collections.Counter(x for part in parts for x in part.inputs)
    sources: dict[Part, Part] = {}
    for part in parts:
        part.inputs = [sources.get(x, x) for x in part.inputs]
        if part.op == "border" or (detail == "gates" and _is_plumbing(part)):
            (source,) = part.inputs
            # A name moves back to the op before, if that makes nothing else.
            takes_name = uses[source] == 1 and not source.name and source.kind in ("op", "piece")
            if source.fixed == part.fixed and (takes_name or not part.name or part.op == "border"):
                source.name, sources[part] = source.name or part.name, source
                uses[source] += uses[part] - 1
        elif detail == "gates" and (root := _guarded_root(part)):
            part.op, part.settings, part.inputs = root.op, root.settings, root.inputs[0].inputs[2:]
        elif detail == "gates" and _is_noise(part) and all(uses[x] == 1 for x in part.wired):
            part.op, part.settings, part.inputs = "uniform", {}, []
        elif part.op == "multiply" and len(part.wired) == 2:
            outer = all(math.prod(x.shape) < math.prod(part.shape) for x in part.inputs)
            part.settings = {"sign": "⊗"} if outer else {}


def _is_plumbing(part: Part) -> bool:
    if part.op == "index":
        return all(k in (None, ..., WHOLE) for k in part.settings["key"])
    return part.op in PLUMBING


def _is_noise(part: Part) -> bool:
    """Whether it is made of random numbers and fixed ones alone, as a normal draw or a mask is."""
    drawn = [x for x in part.inputs if x.op == "uniform" and not x.name]
    numbers = [x for x in part.inputs if x.kind == "constant" and not x.name and not x.shape]
    return part.kind == "op" and bool(drawn) and len(drawn + numbers) == len(part.inputs)


def _guarded_root(part: Part) -> Part | None:
    """`norm` takes its root as where(v = 0, 0, √where(v = 0, 1, v)), for the gradient at 0."""
    if part.op != "where" or (root := part.inputs[2]).op not in ("sqrt", "power"):
        return None
    condition, inner = part.inputs[0], root.inputs[0]
    guarded = inner.op == "where" and inner.inputs[0] is condition and condition.op == "equal"
    ends = [part.inputs[1], *condition.inputs[1:]]
    at_zero = all(x.kind == "constant" and not np.any(x.at(0).value) for x in ends)
    return root if guarded and at_zero and len(root.inputs) == 1 else None


def _close_boxes(parts: list[Part]) -> None:
    """What leaves a box becomes its result. Several results of one call are its pieces."""
    calls: dict[Part, list[tuple[Part, list[Part]]]] = collections.defaultdict(list)
    first_result: dict[Part, Part] = {}  # of the call that each argument entered
    for end in (part for part in parts if part.settings.get("leaving") and not part.fixed):
        entries, given = _inputs_of_box(end)
        first = next((first_result[x] for x in entries if x in first_result), end)
        first_result |= dict.fromkeys(entries, first)
        calls[first].append((end, given))
        end.name = end.name or end.inputs[0].name

    for first, results in calls.items():
        inputs = [*dict.fromkeys(x for _, given in results for x in given)] or first.inputs
        whole = first if len(results) == 1 else Part("op", loop=first.loop)
        whole.kind, whole.op, whole.family, whole.inputs = "box", "box", None, inputs
        whole.settings = {"label": first.settings["label"]}
        for i, (end, _) in enumerate(results if whole is not first else ()):
            end.kind, end.op, end.family, end.inputs = "piece", "", None, [whole]
            end.settings = {"number": i + 1, "of": len(results)}


def _inputs_of_box(end: Part) -> tuple[list[Part], list[Part]]:
    """Where the arguments behind one result entered, and all that it reads from outside."""
    entry = {"label": end.settings["label"], "leaving": False}
    behind = in_order(end.inputs, lambda x: [] if x.settings == entry else x.inputs)
    entries = [x for x in behind if x.settings == entry and not x.fixed]
    inside = dict.fromkeys(entries)
    for x in behind:
        if any(source in inside for source in x.inputs):
            inside[x] = None
    return entries, [y for x in inside for y in x.inputs if y not in inside]
