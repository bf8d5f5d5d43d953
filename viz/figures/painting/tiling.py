"""Routes one step of each scene, and paints it once for each time on show."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from minigrad.viz.figures.flow import Flow
from minigrad.viz.figures.layout import folding, routing
from minigrad.viz.figures.layout.placing import Band
from minigrad.viz.figures.layout.routing import Plan, Point, Wire
from minigrad.viz.figures.painting.canvas import Canvas, Pen
from minigrad.viz.figures.painting.labels import BACKWARD, FAINT, WIRE, Line, hint
from minigrad.viz.figures.painting.scene import Scene
from minigrad.viz.figures.parts import Part

GLOW = "#e9c2f5"
THIN, THICK = 1.6, 3.4
ELISION, SPACE = 90, 26  # the room for "997 more steps", and between things that do not touch


def tiled(scenes: Sequence[Scene], flow: Flow | None, weights: list[list[Line]]) -> str:
    """The DOT of all the scenes, each above those that feed it, and all above the `weights`."""
    notes = [Line(note, 13, FAINT) for scene in scenes for note in scene.notes()]
    if flow:
        total = ", where L is the sum of the output" if flow.is_of_sum else ""
        notes.append(
            Line(f"purple: ∇ is ∂L/∂value, and wider lines carry more{total}", 13, BACKWARD)
        )

    canvas, floor = Canvas(), 0.0
    for scene in scenes:
        Painter(scene, canvas).paint(floor)
        floor = canvas.bounds[1][1] + SPACE
    for row in [*weights, [*dict.fromkeys(notes)]]:
        canvas.legend(row)
    return canvas.source()


class Painter:
    def __init__(self, scene: Scene, canvas: Canvas) -> None:
        self.scene, self.canvas = scene, canvas
        self.nodes: dict[tuple[Part, int], str] = {}  # the names in the DOT
        ends = [part for part in scene.spots if part.kind in ("state", "next")]
        lines = [x for part in ends for time in scene.shown for x in scene.state_lines(part, time)]
        widths = [line.width for line in lines if line]
        self.gap = max([46 if scene.flow else 28, *widths]) + 8  # between the boxes of two steps
        self.sizes = {part: self._size(part) for part in scene.parts}
        gates = [part for part in scene.spots if part.kind == "gate"]
        for gate in gates:  # those that stand side by side are alike, or nearly
            row = [self.sizes[x] for x in gates if scene.spots[x][1] == scene.spots[gate][1]]
            width, height = map(max, zip(*row))
            self.sizes[gate] = min(width, self._size(gate)[0] + 24), height

    def _size(self, part: Part) -> Point:
        """The largest that a part gets at any step. The end of a rail makes room for labels."""
        if part.kind in routing.UNSEEN:
            return self.gap * (part.kind != "port"), 50 if self.scene.flow else 26
        width, height = map(max, zip(*(self.scene.look(part, t).size for t in self.scene.shown)))
        return width, height

    def paint(self, floor: float) -> None:
        scene = self.scene
        plan = routing.plan(scene.spots, self.sizes, [r for b in scene.bands for r in b.edges])
        steps: dict[int, Plan] = {}
        left = 0.0
        for time in scene.shown:
            if skipped := time - 1 - max(steps, default=scene.shown[0] - 1):
                words = ("· · ·", 20), (f"{skipped:,} more", 14), ("steps", 14)
                middle = left + (self.gap + ELISION) / 2 + self.gap / 4, floor + plan.size[1] / 2
                self.canvas.text(middle, [Line(*word, FAINT) for word in words])
                left += ELISION + self.gap / 2
            steps[time] = plan.moved(left, floor)
            left += plan.size[0] + (-self.gap if scene.states else SPACE)
            for band in scene.bands:
                self._paint_box(band, steps[time], time)
            self._paint_plan(steps[time], time)
        if scene.tail:
            self._paint_tail(steps, floor + plan.size[1])

    def _paint_box(self, band: Band, plan: Plan, time: int) -> None:
        low, high = (plan.rows[row] for row in band.edges)
        xs = [
            plan.centres[part][0] + side * self.sizes[part][0] / 2
            for part in band.parts
            for side in (-1, 1)
        ]
        xs += [x for way in plan.ways.values() for x, y in way[1:-1] if low < y < high]
        if band.boxed and band.parts:
            about = {"class": f"step-{time + 1}", "tooltip": f"step {time + 1}"}
            self.canvas.box((min(xs) - 11, low), (max(xs) + 11, high), about)

    def _paint_plan(self, plan: Plan, time: int) -> None:
        present = [part for part in plan.centres if part.only is None or time in part.only]
        for part in present:
            self.nodes[part, time] = self._paint_part(part, plan.centres[part], time)
        for source in present:
            ways = {w: way for w, way in plan.ways.items() if w[0] is source and w[1] in present}
            forks = _forks([*ways.values()])
            self._paint_dots(source, forks, time)
            for wire, way in ways.items():
                self._paint_wire(wire, way, forks, time, time)

    def _paint_part(self, part: Part, centre: Point, time: int) -> str:
        if part.kind == "port":
            return self.canvas.point(centre, {"kind": "port"})
        if part.kind in ("state", "next"):
            return self._paint_state(part, centre, time)
        inside = folding.contents(part)
        facts = {"kind": part.kind, "ops": hint(" ".join(x.op for x in inside if x.op))}
        dashed = any(x.unrecorded == time for x in inside)
        look, about = self.scene.look(part, time), self.scene.about(part, time)
        return self.canvas.part(centre, self.sizes[part], look, dashed, facts | about)

    def _paint_state(self, part: Part, centre: Point, time: int) -> str:
        """The place where a state passes from one step to the next. The two share it."""
        state, (x, y) = self.scene.panel.state_of(part), centre
        left, right = (state.before, state.after)[:: state.heading]
        if part is left and (right, time - 1) in self.nodes:
            return self.nodes[right, time - 1]
        about = self.scene.about(part, time)
        name, size = self.scene.state_lines(part, time)
        self.canvas.text((x, y + 18), [name], about)
        if size:
            way = [(x + 19, y - 15), (x - 19, y - 15)][:: state.heading]
            self._paint_flow(part, time, way, Pen(BACKWARD, 0.6, arrow=True), growth=4)
            self.canvas.text((x, y - 31), [size], _backward(about))
        return self.canvas.point(centre, {"kind": "state"})

    def _paint_dots(self, source: Part, points: Sequence[Point], time: int) -> None:
        for point in points:
            colour = self.scene.colours.get(source, WIRE)
            self.canvas.point(point, self.scene.about(source, time), colour)

    def _paint_wire(
        self, wire: Wire, way: list[Point], forks: Sequence[Point], time: int, target_time: int
    ) -> None:
        scene, (source, target) = self.scene, wire
        arrow, mark = target.kind != "port", None
        if target.kind == "next":  # an arrowhead only where the rail stops
            arrow = time + scene.panel.state_of(target).heading not in scene.shown
        elif arrow:
            mark = scene.look(target, time).marks.get(source)
        pen = Pen(scene.colours.get(source, WIRE), THICK if wire in scene.thick else THIN, arrow)
        ends = self.nodes[source, time], self.nodes[target, target_time]
        self.canvas.wire(ends, way, pen, scene.about(source, time), forks, mark)
        self._paint_flow(source, time, way[::-1], Pen(GLOW, pen.width + 0.5), growth=7.5)

    def _paint_flow(self, part: Part, time: int, way: list[Point], pen: Pen, growth: float) -> None:
        flow = self.scene.flow
        if flow and (size := flow.size(self.scene.panel.sample(part, time))):
            pen = pen._replace(width=pen.width + growth * flow.weight(size))
            self.canvas.wire(None, way, pen, _backward(self.scene.about(part, time)))

    def _paint_tail(self, steps: dict[int, Plan], top: float) -> None:
        """Outputs rise to a lane above the steps, which takes them to the ops that follow."""
        feeds = {
            port: {t: step.centres[port.wires[0]] for t, step in steps.items() if only in (None, t)}
            for (_, only), port in self.scene.panel.ports.items()
        }
        right = max(x for feed in feeds.values() for x, _ in feed.values())
        plan = routing.plan(self.scene.tail, self.sizes).moved(right + 12, top + 4)
        self._paint_plan(plan, 0)
        for port, feed in feeds.items():
            output, end = port.wires[0], plan.centres[port]
            for time, (x, y) in feed.items():
                joins = [(x, end[1])] if time > min(feed) else []
                way = [(x, y + self.sizes[output][1] / 2), (x, end[1]), end]
                self._paint_dots(output, joins, time)
                self._paint_wire((output, port), way, joins, time, 0)


def _backward(about: dict[str, str]) -> dict[str, str]:
    return about | {"class": f"{about['class']} backward"}


def _forks(ways: list[list[Point]]) -> list[Point]:
    """The corners from which the ways go on in more than one direction."""

    def onward(point: Point) -> set[tuple[int, ...]]:
        return {
            tuple(np.sign(np.subtract(b, a)))
            for way in ways
            for a, b in itertools.pairwise(way)
            if point != b and all(min(a[i], b[i]) <= point[i] <= max(a[i], b[i]) for i in (0, 1))
        }

    return [p for p in sorted({p for way in ways for p in way[1:-1]}) if len(onward(p)) > 1]
