"""A graph with no steps to tile: a box for each op and leaf, which Graphviz lays out."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

import graphviz
import numpy as np

from minigrad.graph import Node
from minigrad.tensors import Tensor, Value
from minigrad.viz.figures import labels, looks
from minigrad.viz.figures.canvas import FONT, hint
from minigrad.viz.figures.flow import Flow
from minigrad.viz.figures.labels import BACKWARD, FAINT, Line
from minigrad.viz.figures.parts import Part, Sample

MOST_OPS, MOST_EDGES = 120, 300  # the layout cannot be interrupted, so it must be quick
_EITHER_ORDER = {"add", "multiply", "maximum", "minimum", "scan"}


def general(outputs: Sequence[Tensor], nodes: list[Node], gradients: bool, note: str) -> str:
    """The DOT of the ops nearest to the outputs. Any others are folded into one box."""
    drawn = _nearest(outputs)
    samples = {y.key: Sample(y, y.value) for y in outputs}
    for node in drawn:
        for x, value in zip(node.inputs, node.values):
            if isinstance(x, Tensor) and len(node.inputs) <= MOST_EDGES / 3:
                samples[x.key] = Sample(x, value)
    flow = Flow(outputs, [*samples.values()]) if gradients else None

    notes = [note] if note else []
    dot = graphviz.Digraph(
        "minigrad",
        graph_attr={"rankdir": "LR", "fontname": FONT, "pad": "0.1", "ranksep": "0.35"},
        node_attr={"fontname": FONT, "shape": "box", "style": "rounded,filled", "height": "0.4"},
        edge_attr={"fontname": FONT, "fontsize": "10", "color": "#334155", "arrowsize": "0.7"},
    )
    boxes: dict[Hashable, list[Sample]] = {node: [] for node in drawn}
    for sample in samples.values():
        boxes.setdefault(sample.tensor.node or sample.tensor, []).append(sample)
    shown = [key for key in boxes if key in drawn or isinstance(key, Tensor)]
    names = {key: f"n{i}" for i, key in enumerate(shown)}
    for key in shown:
        dot.node(names[key], **_box(key, boxes[key], flow))

    edges: dict[Hashable, tuple[str, str, dict[str, str]]] = {}
    for node in drawn:
        wired = [(i, x) for i, x in enumerate(node.inputs) if isinstance(x, Tensor)]
        for i, x in wired:
            tail = names.get(x.node or x, "folded")
            style = {} if tail == "folded" else _line(samples.get(x.key, Sample(x)), flow)
            if len(wired) > 1 and node.op.name not in _EITHER_ORDER and tail != "folded":
                style["headlabel"] = f" {i + 1} "
            edges[node, tail if tail == "folded" else i] = tail, names[node], style
    if any(tail == "folded" for tail, _, _ in edges.values()):
        count = len(nodes) - len(drawn)
        text = f"{count:,} earlier op{'s' * (count != 1)}" if count else "many inputs"
        dot.node("folded", f"{text}, folded", style="rounded,dashed", fontcolor=FAINT)
    for tail, head, style in edges.values():
        dot.edge(tail, head, **style)

    if not nodes:
        notes.append("No ops are on record: only those that lead from requires_grad=True are.")
    if notes:
        dot.attr(label=labels.table([Line(labels.escaped(text), 11, FAINT) for text in notes]))
    return str(dot.source)


def _nearest(outputs: Sequence[Tensor]) -> dict[Node, None]:
    drawn: dict[Node, None] = {}
    queue, edges = collections.deque(y.node for y in outputs), 0
    while queue and len(drawn) < MOST_OPS and edges < MOST_EDGES:
        if (node := queue.popleft()) is not None and node not in drawn:
            drawn[node] = None
            if len(node.inputs) <= MOST_EDGES / 3:
                edges += len(node.inputs)
                queue += (x.node for x in node.inputs if isinstance(x, Tensor))
    return drawn


def _box(key: Hashable, samples: list[Sample], flow: Flow | None) -> dict[str, str]:
    """An op and those of its results that are used, or a leaf."""
    lines, hints, op = [], [], key.op.name if isinstance(key, Node) else ""
    if isinstance(key, Node):
        lines.append(Line(f"<b>{_action(key)}</b>"))
    for x, value, _ in samples[:4]:
        gradient = flow.of(Sample(x)) if flow else None
        lines += [Line(labels.symbol(x.name), 14)] if x.name else []
        lines += [Line(str(np.shape(value)), 10, FAINT)] if np.ndim(value) else []
        lines += [Line(row, 11) for row in (labels.values_text(value) or "").splitlines()]
        if gradient is not None:
            norm = f"norm {labels.size_text(labels.size_of(gradient))}"
            text = f"gradient {labels.values_text(gradient) or norm}"
            lines += [Line(row, 11, BACKWARD) for row in text.splitlines()]
        hints.append(labels.tooltip(x.name or op or "leaf", np.shape(value), value, gradient))
    lines += [Line(f"and {len(samples) - 4} more results", 10, FAINT)] if len(samples) > 4 else []
    weight = isinstance(key, Tensor) and key.requires_grad
    fill, border = looks.PLAIN if op else looks.WEIGHTED if weight else looks.INPUT
    about = {"tooltip": hint("\n".join(hints)), "ops": hint(op)}
    return {"label": labels.table(lines), "fillcolor": fill, "color": border, **about}


def _action(node: Node) -> str:
    """An op's name, or its formula where that holds a number."""
    if "course" in node.settings:
        return f"scan of {node.settings['course'].steps:,} steps"
    numbers = not all(isinstance(x, Tensor) for x in node.inputs)
    if not numbers and not {"exponent", "key"} & {*node.settings}:
        return labels.symbol(node.op.name)
    operands: dict[Part, Value] = {Part("constant"): x for x in node.inputs}
    texts = {p: "•" if isinstance(x, Tensor) else labels.number(x) for p, x in operands.items()}
    part = Part("op", inputs=[*operands], op=node.op.name, settings=node.settings)
    return labels.formula(part, texts.get)


def _line(sample: Sample, flow: Flow | None) -> dict[str, str]:
    gradient = flow.of(sample) if flow else None
    if flow is None or gradient is None:
        return {}
    return {
        "penwidth": f"{0.6 + 3 * flow.weight(gradient):.1f}",
        "color": BACKWARD,
        "class": "backward",
    }
