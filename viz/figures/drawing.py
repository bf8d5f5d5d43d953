"""`draw`: unrolls a graph's loops if it truthfully can, and else draws the graph op by op."""

from __future__ import annotations

from typing import Literal

from minigrad.graph import history
from minigrad.loops.finding import loops_in
from minigrad.loops.loop import Irregular
from minigrad.loops.opening import Opened, ends_only
from minigrad.tensors import Value
from minigrad.viz.common import tensors_in
from minigrad.viz.figures.figure import Figure
from minigrad.viz.figures.flow import Flow
from minigrad.viz.figures.general import general
from minigrad.viz.figures.painting.scene import Scene
from minigrad.viz.figures.painting.tiling import tiled
from minigrad.viz.figures.painting.weights import worked
from minigrad.viz.figures.reading.panels import read_panels

MOST_STEPS_SHOWN = 40
MOST_NODES = 60_000  # a larger graph is not searched for steps


def draw(
    output: Value,
    gradients: bool = False,
    detail: Literal["gates", "ops"] = "gates",
    *,
    most_steps: int = 6,
    values: bool = False,
) -> Figure:
    """The graph behind a tensor, or behind a tuple, list or dict of them, with its loops unrolled.

    `gradients` adds the backward flow of the output's sum, and leaves `.grad` alone. At
    `detail="ops"` each op is drawn by itself. A run of more than `most_steps` steps shows the
    first and the last two, and `most_steps=1` the general step. `values` makes a worked example:
    it writes out small values, and with `gradients`, each weight's gradient term by term.

    >>> from minigrad.models import LSTM
    >>> y, state = LSTM(3, 4)(np.ones((1000, 1, 3)))
    >>> "997 more" in draw(y).source
    True
    """
    if detail not in ("gates", "ops"):
        raise ValueError(f"detail must be 'gates' or 'ops', not {detail!r}")
    if not 1 <= most_steps <= MOST_STEPS_SHOWN:
        raise ValueError(f"most_steps is from 1 to {MOST_STEPS_SHOWN}, not {most_steps}")
    outputs = tensors_in(output, "draw needs a tensor, such as a model's output or loss")
    if not outputs:
        raise ValueError("draw needs at least one tensor, such as the loss")
    nodes, note = history(outputs), ""
    try:
        graph = Opened(outputs, ends_only) if len(nodes) <= MOST_NODES else None
        if graph and (loops := loops_in(graph, with_followers=True)):
            if most_steps == 1 and (values or gradients):  # a general step has no numbers
                most_steps = 2
            panels = read_panels(graph.outputs, loops, most_steps)
            samples = [sample for panel in panels for sample in panel.samples()]
            weights = [(x, p) for p in panels for x in p.parts() if values and x.is_weight]
            tensors = [weight.at(0).tensor for weight, _ in weights]
            flow = Flow(graph.outputs, samples, tensors) if gradients else None
            scenes = [Scene(panel, detail, flow, values) for panel in panels]
            return Figure(tiled(scenes, flow, worked(weights, loops, flow)))
    except Irregular as reason:
        note = f"This graph is not unrolled, because {reason}."
    return Figure(general(outputs, nodes, gradients, note))
