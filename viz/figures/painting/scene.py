"""A panel, folded and placed, and what there is to say of each part at each step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from minigrad.loops.loop import Irregular
from minigrad.viz.common import in_order
from minigrad.viz.figures.flow import Flow, norm
from minigrad.viz.figures.layout import folding, naming, placing, tidying
from minigrad.viz.figures.painting import labels, looks
from minigrad.viz.figures.painting.labels import BACKWARD, Line, hint
from minigrad.viz.figures.parts import CUTTING, Panel, Part

TOP_RAIL, BOTTOM_RAIL = "#c2410c", "#1d4ed8"
MOST_PARTS = 600


class Scene:
    def __init__(self, panel: Panel, detail: str, flow: Flow | None, values: bool) -> None:
        self.panel, self.states, self.shown, self.flow = panel, panel.states, panel.shown, flow
        self.values = values
        self.about = functools.cache(self._about)

        tidying.tidy(panel, detail)
        parts = panel.parts()
        if len(parts) > MOST_PARTS:
            raise Irregular(f"one step has more than {MOST_PARTS} parts")
        carried = in_order([s.after for s in self.states if not s.total])
        sums = {state.after.inputs[0] for state in self.states if state.total}
        folding.fold(parts, {part for part in carried if part.loop} | sums, detail)
        self._taken = naming.name_everything(panel)
        self.spots, self.bands = placing.place_step(self.states, panel.outputs.values())
        self.tail = placing.place_tail([*panel.ports.values()], panel.results)
        self.parts = [*self.spots, *self.tail]

        ends = [part for part in self.parts if part.kind in ("next", "output")]
        self._said = {x for end in ends for x in end.wires if x.name == end.name}
        rails = {state: way for band in self.bands for state, way in band.rails.items()}
        self.thick = {wire for way in rails.values() for wire in itertools.pairwise(way)}
        self.colours = {x: BOTTOM_RAIL for s in self.states for x in (s.before, *s.after.wires)}
        self.colours |= {part: TOP_RAIL for way in rails.values() for part in way}

    def _step(self, step: int) -> str:
        """Steps count from 1, so the first state is at step 0."""
        return labels.lag_text(self.panel.steps - step) if self.panel.general else str(step)

    def _equals(self, part: Part, time: int) -> str:
        """Such as " = 0.46", in a worked example."""
        _, value, pick = self.panel.sample(part, time)
        text = labels.amount(np.asarray(value)[pick]) if self.values and value is not None else None
        return f" = {text}" if text else ""

    def gradient_line(self, part: Part, time: int, name: str = "") -> Line | None:
        """It always says what it is, so that nobody takes it for a value."""
        gradient = self.flow.of(self.panel.sample(part, time)) if self.flow else None
        if gradient is None:
            return None
        signed = labels.amount(gradient, True) if self.values or np.size(gradient) == 1 else None
        what = f"∂L/∂{name}" if self.values and name else "∇"
        text = f"{what} = {signed}" if signed else f"‖{what}‖ = {labels.size_text(norm(gradient))}"
        return Line(text if self.values else text.replace(" =", ""), 12, BACKWARD)

    def look(self, part: Part, time: int) -> looks.Look:
        step = "" if part in self.tail else self._step(time + 1)
        look = looks.look_of(part, step, self._said, self._taken)
        if self.values and (spelt := looks.spelt_out(part)):
            look.lines = [*(line for line in look.lines if line.colour != spelt.colour), spelt]
        is_end, value = part.kind in ("input", "output"), self._equals(part, time)
        name = look.lines[0].markup if is_end else ""
        if is_end:
            look.lines[0] = look.lines[0]._replace(markup=name + value)
        elif value and look.lines and part not in self._said:
            look.lines.append(Line(value.strip()))
        shown = is_end or (part.kind in ("gate", "box") or (value and look.lines))
        if shown and not (self.values and part in self._said):
            look.lines += filter(None, [self.gradient_line(part, time, name)])
        return look

    def state_lines(self, part: Part, time: int) -> tuple[Line, Line | None]:
        """What stands above a rail between two steps, and what under it."""
        name = self._state_name(part, time)
        colour = self.colours[self.panel.state_of(part).before]
        above = Line(name + self._equals(part, time), 17 if self.values else 19, colour)
        return above, self.gradient_line(part, time, name.partition(" = ")[0])

    def _state_name(self, part: Part, time: int) -> str:
        """Such as h₂, with its layer and direction where other states have the same name."""
        state = self.panel.state_of(part)
        step = time + 1 - (part is state.before) * state.heading
        band = next(band for band in self.bands if state in band.states)
        twins = [b for b in self.bands for s in b.states if s.before.name == state.before.name]
        above = f"({band.layer})" * (len({twin.layer for twin in twins}) > 1)
        if len({twin.states[0].reverse for twin in twins}) > 1:
            above += "←" if state.reverse else "→"
        name = labels.symbol(state.before.name or "", self._step(step), above)
        if state.origin and not self.panel.general and step in (0, self.panel.steps + 1):
            name += f" = {labels.symbol(state.origin)}"
        return name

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
        if any(x.settings.get("sign") for part in self.parts for x in folding.contents(part)):
            yield "⊗ outer product"
        if "gate" in kinds:
            shared = "" if self.panel.general else ", the same weights at every step"
            yield f"yellow: activation(weights · inputs + bias){shared}"
        elif any(part.op == "matmul" and folding.tags(part) for part in self.parts):
            yield "yellow: a product with weights, the same at every step"
        if any(x.unrecorded is not None for part in self.parts for x in folding.contents(part)):
            yield "dashed: not on record at this step, where it needed no gradient"
        yield from self.panel.notes
