"""Lays out one step of each panel, and paints it once for each time on show."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from minigrad.tensors import Array, Tensor
from minigrad.viz.figures import folding, labels, looks, placing, routing
from minigrad.viz.figures.canvas import Canvas, hint
from minigrad.viz.figures.flow import Flow
from minigrad.viz.figures.labels import BACKWARD, FAINT, Line
from minigrad.viz.figures.parts import Part, Sample, State, in_order
from minigrad.viz.figures.reading import Reader
from minigrad.viz.figures.routing import Plan, Point

WIRE, TOP_RAIL, BOTTOM_RAIL, GLOW = "#334155", "#c2410c", "#1d4ed8", "#e9c2f5"
THIN, THICK = 1.5, 3.2
ELISION, LANE = 96, 26  # the room for "997 more steps", and between the steps and the tail


def unrolled(outputs: Sequence[Tensor], panels: list[Reader], detail: str, gradients: bool) -> str:
    """The DOT of all the panels, each above those that feed it."""
    tilings = [Tiling(panel, detail) for panel in panels]
    flow = None
    if gradients:
        samples = [sample for tiling in tilings for sample in tiling.samples()]
        flow = Flow(outputs, samples, [loop for panel in panels for loop in panel.loops])
    canvas, floor = Canvas(), 0.0
    for tiling in tilings:
        tiling.paint(canvas, floor, flow)
        floor = canvas.bounds[1][1] + 2 * LANE

    notes = [*dict.fromkeys(Line(note, 13, FAINT) for each in tilings for note in each.notes())]
    if len(panels) > 1:
        notes.append(Line("a capital letter carries a value up to a later loop", 13, FAINT))
    if gradients:
        total = "" if [y.size for y in outputs] == [1] else ", where L is the sum of the output"
        notes.append(Line(f"purple: ‖∂L/∂value‖, by number and by width{total}", 13, BACKWARD))
    _legend(canvas, notes)
    return canvas.source()


def _legend(canvas: Canvas, notes: list[Line]) -> None:
    (left, bottom), (right, _) = canvas.bounds
    rows: list[list[Line]] = [[]]
    for note in notes:
        if rows[-1] and sum(n.width + 22 for n in [*rows[-1], note]) > max(right - left, 300):
            rows.append([])
        rows[-1].append(note)
    for i, row in enumerate(filter(None, rows)):
        x = (left + right - sum(note.width + 22 for note in row)) / 2
        for note in row:
            canvas.text(
                (x + note.width / 2 + 11, bottom - 20 - 19 * i), [note], **{"class": "legend"}
            )
            x += note.width + 22


class Tiling:
    def __init__(self, panel: Reader, detail: str) -> None:
        self.panel, self.states, self.shown = panel, panel.states, panel.shown
        recurrent = in_order([state.after for state in self.states], lambda part: part.inputs)
        folding.fold(panel.parts(), {part for part in recurrent if part.loop}, detail)
        looks.name_everything(panel)
        self.cells, self.bands = placing.place_step(self.states, panel.outputs.values())
        self.tail = placing.place_tail([*panel.ports.values()], panel.results)

        ends = [part for part in [*self.cells, *self.tail] if part.kind in ("next", "output")]
        self.said = {x for end in ends for x in end.wires if x.name == end.name}
        self.rails = {state: way for band in self.bands for state, way in band.rails.items()}
        self.colours: dict[Part, str] = {}
        for state in sorted(self.states, key=lambda state: state in self.rails):
            carriers = self.rails.get(state, [state.before, *state.after.wires])
            self.colours |= dict.fromkeys(
                carriers, TOP_RAIL if state in self.rails else BOTTOM_RAIL
            )
        self.thick = {wire for way in self.rails.values() for wire in itertools.pairwise(way)}

    # What there is to say

    def _sample(self, part: Part, time: int) -> Sample:
        """A state that enters a step is the value that the step before made."""
        for state in self.states:
            earlier = time + (1 if state.reverse else -1)
            if part is state.before and 0 <= earlier < self.panel.steps:
                made = state.after.inputs[0]
                return part.at(time) if made.kind == "state" else made.at(earlier)
        return part.at(time)

    def samples(self) -> list[Sample]:
        parts = [*self.cells, *self.tail]
        return [self._sample(part, time) for part in parts for time in self.shown]

    def _gradient(self, part: Part, time: int) -> Array | None:
        return self.flow.of(self._sample(part, time)) if self.flow else None

    def _size_line(self, part: Part, time: int) -> Line | None:
        gradient = self._gradient(part, time)
        if gradient is None:
            return None
        return Line(labels.size_text(labels.size_of(gradient)), 12, BACKWARD)

    def _look(self, part: Part, time: int) -> looks.Look:
        look = looks.look_of(part, None if part in self.tail else time, self.said)
        size = self._size_line(part, time) if part.kind in ("gate", "input", "output") else None
        return look.plus(size) if size else look

    def _state_step(self, state: State, part: Part, time: int) -> int:
        """The subscript of a state, as it enters or leaves the step at `time`."""
        return time + 1 + (part is state.before) * (1 if state.reverse else -1)

    def _state_name(self, state: State, step: int) -> Line:
        band = next(band for band in self.bands if state in band.states)
        twins = [b for b in self.bands for s in b.states if s.before.name == state.before.name]
        above = f"({band.layer})" * (len({twin.layer for twin in twins}) > 1)
        if len({twin.states[0].reverse for twin in twins}) > 1:
            above += "←" if state.reverse else "→"
        name = labels.symbol(state.before.name or "", step, above)
        if state.origin and step in (0, self.panel.steps + 1):
            name += f" = {labels.symbol(state.origin)}"
        return Line(name, 19, self.colours[state.before])

    def _about(self, part: Part, time: int, backward: bool = False) -> dict[str, str]:
        """The classes and the tooltip of a part, and of the wires that leave it."""
        _, value, pick = self._sample(part, time)
        name = part.name or part.op or part.kind
        if part in self.tail:
            title, when = name, "tail"
        else:
            entering = " entering" if part.kind == "state" else " at"
            title, when = f"{name}{entering} step {time + 1}", f"step-{time + 1}"
        if part.kind == "bundle":
            text = "several inputs side by side"
        elif part.op in ("split", "unstack"):
            text = title
        else:
            value = None if value is None else np.asarray(value)[pick]
            text = labels.tooltip(title, part.shape, value, self._gradient(part, time))
        return {"class": when + " backward" * backward, "tooltip": hint(text)}

    def notes(self) -> Iterator[str]:
        drawn = [*self.cells, *self.tail]
        kinds = {part.kind for part in drawn}
        if "join" in kinds:
            yield "■ concatenation"
        if "bundle" in kinds:
            yield "□ inputs side by side, not joined"
        if "gate" in kinds:
            yield "yellow: activation(weights · inputs + bias), the same weights at every step"
        elif any(part.op == "matmul" and folding.tags(part) for part in drawn):
            yield "yellow: a product with weights, the same at every step"
        if any(x.unrecorded is not None for part in drawn for x in folding.contents(part)):
            yield "dashed: not on record at this step, where it needed no gradient"
        if any(loop.lengths is not None for loop in self.panel.loops):
            yield "past its length, a row keeps its state and outputs 0"
        if count := self.panel.undrawn:
            yield f"not drawn: {count:,} earlier op{'s' * (count > 1)} behind inputs or weights"

    # Painting

    def _sizes(self, parts: Sequence[Part]) -> dict[Part, Point]:
        """The largest that each part gets at any step. The ends of rails make room for labels."""
        sizes: dict[Part, Point] = {}
        ends = (0, *self.shown, self.panel.steps + 1)
        names = [self._state_name(state, step).width for state in self.states for step in ends]
        self.gap = max([46 if self.flow else 28, *names]) + 8
        for part in parts:
            if part.kind in ("state", "next", "port"):
                sizes[part] = self.gap * (part.kind != "port"), 26 + 12 * bool(self.flow)
            else:
                widths, heights = zip(*(self._look(part, time).size for time in self.shown))
                sizes[part] = max(widths), max(heights)
        gates = [part for part in parts if part.kind == "gate" and part in self.cells]
        for gate in gates:  # those that stand side by side are alike
            row = [sizes[other] for other in gates if self.cells[other][1] == self.cells[gate][1]]
            sizes[gate] = min(max(w for w, _ in row), sizes[gate][0] + 24), max(h for _, h in row)
        return sizes

    def paint(self, canvas: Canvas, floor: float, flow: Flow | None) -> None:
        self.canvas, self.flow = canvas, flow
        self.sizes = self._sizes([*self.cells, *self.tail])
        plan = routing.plan(self.cells, self.sizes, [r for band in self.bands for r in band.edges])
        pitch = plan.size[0] + (-self.gap if self.states else LANE)
        self.names: dict[tuple[Part, int], str] = {}  # of the nodes in the DOT
        origins, left = {}, 0.0
        for time in self.shown:
            if skipped := time - 1 - max(origins, default=-1):
                lines = [Line("· · ·", 20), Line(f"{skipped:,} more"), Line("steps")]
                middle = left + (self.gap + ELISION) / 2, floor + plan.size[1] / 2
                canvas.text(middle, [line._replace(colour=FAINT) for line in lines])
                left += ELISION + self.gap / 2
            origins[time] = origin = left, floor
            left += pitch
            for band in (band for band in self.bands if band.boxed):
                low, high = (plan.rows[row] + floor for row in band.edges)
                about = {"class": f"step-{time + 1}", "tooltip": f"step {time + 1}"}
                canvas.box((origin[0] + self.gap, low), (left, high), **about)
            self._paint_plan(plan, origin, time)
        if self.tail:
            self._paint_tail(plan, origins)

    def _paint_plan(self, plan: Plan, origin: Point, time: int) -> None:
        def moved(point: Point) -> Point:
            return point[0] + origin[0], point[1] + origin[1]

        absent = {part for part in plan.centres if part.only is not None and time not in part.only}
        for part, centre in plan.centres.items():
            if part not in absent:
                self.names[part, time] = self._paint_part(part, moved(centre), time)
        ways = {
            wire: [*map(moved, way)] for wire, way in plan.ways.items() if wire[1] not in absent
        }
        for source, points in plan.forks.items():
            own = [way for wire, way in ways.items() if wire[0] is source]
            forks = [point for point in map(moved, points) if _forks_at(point, own)]
            for point in forks:
                self.canvas.point(
                    point, self.colours.get(source, WIRE), **self._about(source, time)
                )
            for (start, target), way in ways.items():
                if start is source:
                    self._paint_wire(source, target, way, (time, time), forks)

    def _paint_part(self, part: Part, centre: Point, time: int) -> str:
        if part.kind == "port":
            return self.canvas.point(centre, kind="port")
        if part.kind in ("state", "next"):
            return self._paint_state(part, centre, time)
        inside = folding.contents(part)
        dashed = any(x.unrecorded == time for x in inside)
        facts = {"kind": part.kind, "ops": hint(" ".join(x.op for x in inside if x.op))}
        look = self._look(part, time)
        return self.canvas.part(
            centre, self.sizes[part], look, dashed, **facts, **self._about(part, time)
        )

    def _paint_state(self, part: Part, centre: Point, time: int) -> str:
        """The place between two steps where a state passes. They share it."""
        state = next(state for state in self.states if part in (state.before, state.after))
        other = state.after if part is state.before else state.before
        if (other, time - 1) in self.names and (part is state.before) != state.reverse:
            return self.names[other, time - 1]
        (x, y), about = centre, self._about(part, time)
        name = self._state_name(state, self._state_step(state, part, time))
        self.canvas.text((x, y + 18), [name], **about)
        if size := self._size_line(part, time):
            about = self._about(part, time, backward=True)
            way = [(x + 19, y - 13), (x - 19, y - 13)][:: -1 if state.reverse else 1]
            self._paint_flow(part, time, way, (0.6, 5), arrow=True, color=BACKWARD)
            self.canvas.text((x, y - 29), [size], **about)
        return self.canvas.point(centre, kind="state")

    def _paint_wire(
        self,
        source: Part,
        target: Part,
        way: list[Point],
        times: tuple[int, int],
        forks: Sequence[Point] = (),
    ) -> None:
        time, arrow, mark = times[0], target.kind != "port", None
        if target.kind == "next":  # an arrowhead, only where the rail stops
            reverse = next(state.reverse for state in self.states if state.after is target)
            arrow = time + (-1 if reverse else 1) not in self.shown
        elif arrow:
            mark = self._look(target, time).marks.get(source)
        ends = self.names[source, time], self.names[target, times[1]]
        width, colour = (
            THICK if (source, target) in self.thick else THIN,
            self.colours.get(source, WIRE),
        )
        about = self._about(source, time) if source.kind != "port" else {"class": "tail"}
        self.canvas.wire(ends, way, width, arrow, forks, mark, color=colour, **about)
        self._paint_flow(source, time, way[::-1], (width + 0.5, width + 8), arrow=False, color=GLOW)

    def _paint_flow(
        self, part: Part, time: int, way: list[Point], widths: Point, arrow: bool, color: str
    ) -> None:
        gradient, ground = self._gradient(part, time), self.canvas.ground
        if self.flow and gradient is not None and gradient.any():
            width = widths[0] + (widths[1] - widths[0]) * self.flow.weight(gradient)
            about = self._about(part, time, backward=True)
            self.canvas.wire((ground, ground), way, width, arrow, color=color, **about)  # type: ignore[arg-type]

    def _paint_tail(self, step: Plan, origins: dict[int, Point]) -> None:
        """Outputs rise to a lane above the steps, which takes them to the ops that follow."""
        plan = routing.plan(self.tail, self.sizes)
        tops = {
            (port, time): (
                x + step.centres[output][0],
                y + step.centres[output][1] + self.sizes[output][1] / 2,
            )
            for (_, only), port in self.panel.ports.items()
            for output in port.wires
            for time, (x, y) in origins.items()
            if only in (None, time)
        }
        origin = max(x for x, _ in tops.values()) + 12, origins[0][1] + step.size[1] + 8
        self._paint_plan(plan, origin, 0)
        for (port, time), (x, y) in tops.items():
            end = origin[0] + plan.centres[port][0], origin[1] + plan.centres[port][1]
            joins = [(x, end[1])] if any(p is port and t < time for p, t in tops) else []
            for point in joins:
                self.canvas.point(point, WIRE, **self._about(port.wires[0], time))
            self._paint_wire(port.wires[0], port, [(x, y), (x, end[1]), end], (time, 0), joins)


def _forks_at(point: Point, ways: list[list[Point]]) -> bool:
    """Whether the ways that pass through a point leave it in more than one direction."""
    onward = {
        (np.sign(b[0] - a[0]), np.sign(b[1] - a[1]))
        for way in ways
        for a, b in itertools.pairwise(way)
        if point != b and all(min(a[i], b[i]) <= point[i] <= max(a[i], b[i]) for i in (0, 1))
    }
    return len(onward) > 1
