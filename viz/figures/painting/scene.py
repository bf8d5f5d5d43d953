"""A panel, folded and placed, and what there is to say of each part at each step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from minigrad.viz.figures.flow import Flow
from minigrad.viz.figures.layout import folding, naming, placing
from minigrad.viz.figures.painting import labels, looks
from minigrad.viz.figures.painting.labels import BACKWARD, Line, hint
from minigrad.viz.figures.parts import CUTTING, Panel, Part, State, in_order

TOP_RAIL, BOTTOM_RAIL = "#c2410c", "#1d4ed8"


class Scene:
    def __init__(self, panel: Panel, detail: str, flow: Flow | None) -> None:
        self.panel, self.states, self.shown, self.flow = panel, panel.states, panel.shown, flow
        self.size_of_gradient = functools.cache(self._size_of_gradient)
        self.about = functools.cache(self._about)

        parts = panel.parts()
        for state in self.states:
            state.total = _is_total(state, parts)
        carried = in_order([s.after for s in self.states if not s.total])
        sums = {state.after.inputs[0] for state in self.states if state.total}
        folding.fold(parts, {part for part in carried if part.loop} | sums, detail)
        naming.name_everything(panel)
        self.cells, self.bands = placing.place_step(self.states, panel.outputs.values())
        self.tail = placing.place_tail([*panel.ports.values()], panel.results)
        self.parts = [*self.cells, *self.tail]

        ends = [part for part in self.parts if part.kind in ("next", "output")]
        self._said = {x for end in ends for x in end.wires if x.name == end.name}
        rails = {state: way for band in self.bands for state, way in band.rails.items()}
        self.thick = {wire for way in rails.values() for wire in itertools.pairwise(way)}
        self.colours = {x: BOTTOM_RAIL for s in self.states for x in (s.before, *s.after.wires)}
        self.colours |= {part: TOP_RAIL for way in rails.values() for part in way}

    def _size_of_gradient(self, part: Part, time: int) -> float | None:
        return self.flow.size(self.panel.sample(part, time)) if self.flow else None

    def size_line(self, part: Part, time: int) -> Line | None:
        size = self.size_of_gradient(part, time)
        return None if size is None else Line(labels.size_text(size), 12, BACKWARD)

    def look(self, part: Part, time: int) -> looks.Look:
        look = looks.look_of(part, None if part in self.tail else time, self._said)
        if part.kind in ("gate", "input", "output") and (line := self.size_line(part, time)):
            look.lines.append(line)
        return look

    def state_name(self, part: Part, time: int) -> Line:
        """Such as h₂, with its layer and direction where other states have the same name."""
        state = self.panel.state_of(part)
        step = time + 1 - (part is state.before) * state.heading
        band = next(band for band in self.bands if state in band.states)
        twins = [b for b in self.bands for s in b.states if s.before.name == state.before.name]
        above = f"({band.layer})" * (len({twin.layer for twin in twins}) > 1)
        if len({twin.states[0].reverse for twin in twins}) > 1:
            above += "←" if state.reverse else "→"
        name = labels.symbol(state.before.name or "", step, above)
        if state.origin and step in (0, self.panel.steps + 1):
            name += f" = {labels.symbol(state.origin)}"
        return Line(name, 19, self.colours[state.before])

    def _about(self, part: Part, time: int) -> dict[str, str]:
        """The class and the tooltip of a part, and of the wires that leave it."""
        title, when = part.name or part.op or part.kind, "tail"
        if part not in self.tail:
            title += f" {'entering' if part.kind == 'state' else 'at'} step {time + 1}"
            when = f"step-{time + 1}"
        if part.kind not in ("bundle", "port") and part.op not in CUTTING:
            title = labels.tooltip(title, part.shape, self.panel.sample(part, time), self.flow)
        return {"class": when, "tooltip": hint(title)}

    def notes(self) -> Iterator[str]:
        """The legend: only what this scene needs."""
        kinds = {part.kind for part in self.parts}
        if "join" in kinds:
            yield "■ concatenation"
        if "bundle" in kinds:
            yield "□ inputs side by side, not joined"
        if "gate" in kinds:
            yield "yellow: activation(weights · inputs + bias), the same weights at every step"
        elif any(part.op == "matmul" and folding.tags(part) for part in self.parts):
            yield "yellow: a product with weights, the same at every step"
        if any(x.unrecorded is not None for part in self.parts for x in folding.contents(part)):
            yield "dashed: not on record at this step, where it needed no gradient"
        yield from self.panel.notes


def _is_total(state: State, parts: list[Part]) -> bool:
    made = state.after.inputs[0]
    users = [part for part in parts if state.before in part.inputs]
    states = [part for part in in_order([made]) if part.kind == "state"]
    others = [part for part in parts if made in part.inputs and part.kind not in ("next", "output")]
    return made.op == "add" and users == [made] and len(states) > 1 and not others
