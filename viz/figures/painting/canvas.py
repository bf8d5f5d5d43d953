"""Writes DOT in which everything has its place already, so that Graphviz only paints."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import graphviz

from minigrad.viz.figures.layout.routing import Point
from minigrad.viz.figures.painting.labels import FONT, Line, table
from minigrad.viz.figures.painting.looks import Look

CORNER, HOP, NOTE_GAP = 5, 4, 24


Attributes = Mapping[str, str]


class Pen(NamedTuple):
    colour: str
    width: float
    arrow: bool = False

    @property
    def arrow_size(self) -> float:
        return (0.55 + 0.04 * self.width) * self.arrow


class Stroke(NamedTuple):
    tail: str
    head: str
    way: list[Point]
    pen: Pen
    forks: Sequence[Point]
    attributes: Attributes


def _at(point: Point) -> str:
    return f"{point[0]:.1f},{point[1]:.1f}"


def _towards(a: Point, b: Point, distance: float) -> Point:
    share = distance / (math.dist(a, b) or 1)
    return a[0] + (b[0] - a[0]) * share, a[1] + (b[1] - a[1]) * share


class Canvas:
    def __init__(self) -> None:
        self.dot = graphviz.Digraph(
            "minigrad",
            graph_attr={"layout": "nop2", "outputorder": "edgesfirst", "pad": "0.1"},
            node_attr={"fontname": FONT, "fixedsize": "shape", "margin": "0", "label": ""},
            edge_attr={"fontname": FONT},
        )
        self.names = (f"n{i}" for i in itertools.count())
        self.strokes: list[Stroke] = []
        self.reach: list[Point] = []
        # Edges are painted in the order of their tails, so those of the first node lie underneath.
        self.ground = self.point((0, 0), {})

    def _node(self, centre: Point, size: Point, about: Attributes, **style: str) -> str:
        name = next(self.names)
        width, height = (f"{length / 72:.3f}" for length in size)
        self.dot.node(name, pos=_at(centre), width=width, height=height, **style, **about)
        self.reach += [(centre[0] + s * size[0] / 2, centre[1] + s * size[1] / 2) for s in (-1, 1)]
        return name

    def point(self, centre: Point, about: Attributes, colour: str | None = None) -> str:
        """A dot, or with no colour, a place for wires to meet unseen."""
        if colour is None:
            return self._node(centre, (1, 1), about, shape="point", style="invis")
        return self._node(centre, (5.5, 5.5), about, shape="point", color=colour)

    def part(self, centre: Point, size: Point, look: Look, dashed: bool, about: Attributes) -> str:
        circle = size[0] == size[1] and len(look.lines) == 1
        styles = {"filled": True, "rounded": look.lines and not circle, "dashed": dashed}
        fill, border = look.colours
        return self._node(
            centre,
            size,
            about,
            label=table(look.lines) if look.lines else "",
            shape="circle" if circle else "box",
            style=",".join(style for style, wanted in styles.items() if wanted),
            fillcolor=f"{fill}70" if dashed else fill,
            color=border,
        )

    def text(self, centre: Point, lines: Sequence[Line], about: Attributes | None = None) -> None:
        size = max(line.width for line in lines), sum(1.25 * line.size for line in lines)
        self._node(centre, size, about or {}, shape="none", label=table(lines))

    def box(self, low: Point, high: Point, about: Attributes) -> None:
        self.reach += [low, high]
        with self.dot.subgraph(name=f"cluster_{next(self.names)}") as cluster:
            cluster.attr(style="rounded,filled", fillcolor="#f2f7f0", color="#b4cba6")
            cluster.attr(bb=f"{_at(low)},{_at(high)}", **about)

    def wire(
        self,
        ends: tuple[str, str] | None,
        way: list[Point],
        pen: Pen,
        about: Attributes,
        forks: Sequence[Point] = (),
        mark: str | None = None,
    ) -> None:
        """An edge between two nodes, or with no `ends`, a line under all the others."""
        style = {"color": pen.colour, "penwidth": f"{pen.width:.1f}", **about}
        style |= {"arrowsize": f"{pen.arrow_size:.2f}"} if pen.arrow else {"arrowhead": "none"}
        if mark:
            x, y = _towards(way[-1], way[-2], 8)
            beside = (x + 9, y) if way[-1][0] == way[-2][0] else (x, y + 10)
            style |= {"headlabel": table([Line(mark, 12)]), "head_lp": _at(beside)}
        self.strokes.append(Stroke(*(ends or (self.ground, self.ground)), way, pen, forks, style))
        self.reach += way

    def legend(self, notes: Sequence[Line]) -> None:
        """Centre the notes under everything, as many to a row as fit."""
        (left, bottom), (right, _) = self.bounds
        rows: list[list[Line]] = []
        for note in notes:
            if not rows or sum(each.width + NOTE_GAP for each in [*rows[-1], note]) > right - left:
                rows.append([])
            rows[-1].append(note)
        for i, row in enumerate(rows):
            x = (left + right + NOTE_GAP - sum(note.width + NOTE_GAP for note in row)) / 2
            for note in row:
                self.text((x + note.width / 2, bottom - 20 - 19 * i), [note], {"class": "legend"})
                x += note.width + NOTE_GAP

    @property
    def bounds(self) -> tuple[Point, Point]:
        xs, ys = zip(*self.reach)
        return (min(xs), min(ys)), (max(xs), max(ys))

    def source(self) -> str:
        level = {
            (stroke.tail, a[1], min(a[0], b[0]), max(a[0], b[0]))
            for stroke in self.strokes
            for a, b in itertools.pairwise(stroke.way)
            if a[1] == b[1] and stroke.tail != self.ground
        }
        for stroke in self.strokes:
            others = [each[1:] for each in level if stroke.tail not in (each[0], self.ground)]
            self.dot.edge(
                stroke.tail, stroke.head, pos=_spline(stroke, others), **stroke.attributes
            )
        self.dot.attr(bb=",".join(map(_at, self.bounds)))
        return str(self.dot.source)


def _spline(stroke: Stroke, level: list[tuple[float, float, float]]) -> str:
    """A way as Bézier curves: round at its corners, and hopping over the `level` wires."""
    way = [*stroke.way]
    if stroke.pen.arrow:
        way[-1] = _towards(way[-1], way[-2], 10 * stroke.pen.arrow_size)
    points = [way[0]]

    def line_to(point: Point) -> None:
        points.extend([points[-1], point, point])

    for i, (a, b) in enumerate(itertools.pairwise(way)):
        low, high = sorted((a[1], b[1]))
        crossed = {y for y, left, right in level if low < y < high and left < a[0] < right}
        for y in sorted(crossed, reverse=a[1] > b[1]):
            before, after = (_towards((a[0], y), end, HOP) for end in (a, b))
            line_to(before)
            points += [(a[0] + 1.6 * HOP, before[1]), (a[0] + 1.6 * HOP, after[1]), after]
        if i + 2 < len(way) and b not in stroke.forks:
            line_to(_towards(b, a, CORNER))
            points += [b, b, _towards(b, way[i + 2], CORNER)]
        else:
            line_to(b)
    tip = [f"e,{_at(stroke.way[-1])}"] if stroke.pen.arrow else []
    return " ".join([*tip, *map(_at, points)])
