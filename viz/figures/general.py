"""A graph with no steps to tile: a box for each op and leaf, which Graphviz lays out."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

import graphviz
import numpy as np

from minigrad.graph import Node
from minigrad.loops.compiled import call_op
from minigrad.tensors import Tensor, Value
from minigrad.viz.common import operands
from minigrad.viz.figures.flow import Flow
from minigrad.viz.figures.painting import labels, looks
from minigrad.viz.figures.painting.labels import BACKWARD, FAINT, FONT, WIRE, Line, hint
from minigrad.viz.figures.parts import Part, Sample

# A layout cannot be interrupted, so it must be quick. Of a larger graph, only a few ops are drawn.
MOST_OPS, MOST_SPAN = 250, 1200
FEW_OPS, FEW_INPUTS = 20, 4
_EITHER_ORDER = {"add", "multiply", "maximum", "minimum", "compiled"}


def general(outputs: Sequence[Tensor], nodes: list[Node], gradients: bool, note: str) -> str:
    """The DOT of the ops nearest to the outputs. Any others are folded into one box."""
    whole = len(outputs) <= MOST_OPS and _is_quick(nodes)
    drawn = dict.fromkeys(nodes if whole else _nearest(outputs))
    samples = {y.key: Sample(y, y.numpy()) for y in outputs[: None if whole else FEW_OPS]}
    for node in drawn:
        for i, x in _wired(node)[: None if whole else FEW_INPUTS]:
            samples[x.key] = Sample(x, node.values[i])
    flow = Flow(outputs, [*samples.values()]) if gradients else None

    notes = [note] if note else []
    dot = graphviz.Digraph(
        "minigrad",
        graph_attr={"rankdir": "LR", "fontname": FONT, "pad": "0.1", "ranksep": "0.35"},
        node_attr={"fontname": FONT, "shape": "box", "style": "rounded,filled", "height": "0.4"},
        edge_attr={"fontname": FONT, "fontsize": "10", "color": WIRE, "arrowsize": "0.7"},
    )
    boxes: dict[Hashable, list[Sample]] = {node: [] for node in drawn}
    for sample in samples.values():
        boxes.setdefault(sample.tensor.node or sample.tensor, []).append(sample)
    shown = [key for key in boxes if key in drawn or isinstance(key, Tensor)]
    names = {key: f"n{i}" for i, key in enumerate(shown)}
    for key in shown:
        dot.node(names[key], **_box(key, boxes[key], flow, roomy=len(shown) <= 40))

    edges: dict[Hashable, tuple[str, str, dict[str, str]]] = {}
    for node in drawn:
        wired = _wired(node)
        for i, x in wired:
            tail = names.get(x.node or x, "folded")
            style = {} if tail == "folded" else _line(samples.get(x.key, Sample(x)), flow)
            if len(wired) > 1 and node.op.name not in _EITHER_ORDER and tail != "folded":
                style |= {"headlabel": str(i + 1), "labeldistance": "1.7", "labelangle": "30"}
            edges[node, i if whole else tail] = tail, names[node], style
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


def _wired(node: Node) -> list[tuple[int, Tensor]]:
    inputs = enumerate(operands(node.op, node.inputs))
    return [(i, x) for i, x in inputs if isinstance(x, Tensor)]


def _is_quick(nodes: list[Node]) -> bool:
    """The layout's work grows with the number of ranks that the edges span in all."""
    if len(nodes) > MOST_OPS:
        return False
    ranks: dict[Hashable, int] = collections.defaultdict(int)
    edges = [(x.node or x, n) for n in reversed(nodes) for _, x in _wired(n)]
    for source, node in edges:
        ranks[source] = max(ranks[source], ranks[node] + 1)
    return len(edges) <= 2 * MOST_OPS and sum(ranks[a] - ranks[b] for a, b in edges) <= MOST_SPAN


def _nearest(outputs: Sequence[Tensor]) -> list[Node]:
    drawn: list[Node] = []
    queue = collections.deque(y.node for y in outputs)
    while queue and len(drawn) < FEW_OPS:
        if (node := queue.popleft()) is not None and node not in drawn:
            drawn.append(node)
            queue += (x.node for _, x in _wired(node)[:FEW_INPUTS])
    return drawn


def _box(key: Hashable, samples: list[Sample], flow: Flow | None, roomy: bool) -> dict[str, str]:
    """An op and those of its results that are used, or a leaf. A crowd spells out only scalars."""
    lines, hints, op = [], [], key.op.name if isinstance(key, Node) else ""
    if isinstance(key, Node):
        lines.append(Line(f"<b>{_action(key)}</b>"))
    for sample in samples[:4]:
        x, value, _ = sample
        lines += [Line(labels.symbol(x.name), 14)] if x.name else []
        lines += [Line(str(np.shape(value)), 10, FAINT)] if np.ndim(value) else []
        spell = labels.values_text if roomy or np.size(value) == 1 else lambda _: None
        lines += [Line(row, 11) for row in (spell(value) or "").splitlines()]
        if flow and (size := flow.size(sample)) is not None:
            text = f"gradient {spell(flow.of(sample)) or f'norm {labels.size_text(size)}'}"
            lines += [Line(row, 11, BACKWARD) for row in text.splitlines()]
        hints.append(labels.tooltip(x.name or op or "leaf", np.shape(value), sample, flow))
    lines += [Line(f"and {len(samples) - 4} more results", 10, FAINT)] if len(samples) > 4 else []
    weight = isinstance(key, Tensor) and key.requires_grad
    fill, border = looks.PLAIN if op else looks.WEIGHTED if weight else looks.INPUT
    about = {"tooltip": hint("\n".join(hints)), "ops": hint(op)}
    return {"label": labels.table(lines), "fillcolor": fill, "color": border, **about}


def _action(node: Node) -> str:
    """An op's name, or its formula where that holds a number."""
    if node.op is call_op:
        instructions = node.settings["function"].program.instructions
        steps = {f"{each.get('steps'):,}": None for each in instructions if each.get("scan")}
        return f"scan of {' and '.join(steps)} steps" if steps else "compiled"
    numbers = not all(isinstance(x, Tensor) for x in node.inputs)
    if not numbers and not {"exponent", "key"} & {*node.settings}:
        return labels.symbol(node.op.name)
    texts = {Part("constant"): _operand(x) for x in node.inputs}
    part = Part("op", inputs=[*texts], op=node.op.name, settings=node.settings)
    return labels.formula(part, texts.get)


def _operand(x: Value) -> str:
    return labels.symbol(x.name or "(·)") if isinstance(x, Tensor) else labels.number(x)


def _line(sample: Sample, flow: Flow | None) -> dict[str, str]:
    if flow is None or (size := flow.size(sample)) is None:
        return {}
    width = 0.6 + 3 * flow.weight(size)
    return {"penwidth": f"{width:.1f}", "color": BACKWARD, "class": "backward"}
