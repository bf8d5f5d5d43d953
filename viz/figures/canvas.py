"""Writes DOT in which everything has its place already, so that Graphviz only paints."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import graphviz

from minigrad.viz.figures.labels import Line, escaped, table
from minigrad.viz.figures.looks import Look
from minigrad.viz.figures.routing import Point

# These have the same widths, and every system has one, so a label stays where it was put.
FONT = "Arial,Liberation Sans,Helvetica,sans-serif"
CORNER, HOP = 5, 4


class Stroke(NamedTuple):
    tail: str
    head: str
    way: list[Point]
    arrow: float  # the size of the arrowhead, or 0
    forks: Sequence[Point]
    attributes: dict[str, str]


def hint(text: str) -> str:
    """A tooltip. Graphviz reads its backslashes twice."""
    return str(
        graphviz.nohtml(
            escaped(text).replace("\\", "\\\\").replace("\n", "\\n").replace('"', "&quot;")
        )
    )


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
        self.ground = self.point((0, 0))

    def _node(self, centre: Point, size: Point, **attributes: str) -> str:
        name = next(self.names)
        width, height = (f"{length / 72:.3f}" for length in size)
        self.dot.node(name, pos=_at(centre), width=width, height=height, **attributes)
        self.reach += [(centre[0] + s * size[0] / 2, centre[1] + s * size[1] / 2) for s in (-1, 1)]
        return name

    def point(self, centre: Point, colour: str | None = None, **attributes: str) -> str:
        """A dot, or with no colour, a place for wires to meet unseen."""
        attributes |= {"color": colour} if colour else {"style": "invis"}
        return self._node(centre, (5.5, 5.5) if colour else (1, 1), shape="point", **attributes)

    def part(self, centre: Point, size: Point, look: Look, dashed: bool, **attributes: str) -> str:
        round_ = size[0] == size[1] and len(look.lines) == 1
        styles = ["filled", *["rounded"] * bool(look.lines and not round_), *["dashed"] * dashed]
        fill, border = look.colours
        attributes |= {"label": table(look.lines)} if look.lines else {}
        attributes |= {"fillcolor": f"{fill}70" if dashed else fill, "color": border}
        shape = "circle" if round_ else "box"
        return self._node(centre, size, shape=shape, style=",".join(styles), **attributes)

    def text(self, centre: Point, lines: Sequence[Line], **attributes: str) -> None:
        size = max(line.width for line in lines), sum(1.25 * line.size for line in lines)
        self._node(centre, size, shape="none", label=table(lines), **attributes)

    def box(self, low: Point, high: Point, **attributes: str) -> None:
        self.reach += [low, high]
        attributes |= {"style": "rounded,filled", "fillcolor": "#f2f7f0", "color": "#b4cba6"}
        with self.dot.subgraph(name=f"cluster_{next(self.names)}") as cluster:
            cluster.attr(bb=f"{_at(low)},{_at(high)}", **attributes)

    def wire(
        self,
        ends: tuple[str, str],
        way: list[Point],
        width: float,
        arrow: bool = True,
        forks: Sequence[Point] = (),
        mark: str | None = None,
        **attributes: str,
    ) -> None:
        size = 0.5 + 0.09 * width if arrow else 0
        attributes |= {"penwidth": f"{width:.1f}"}
        attributes |= {"arrowsize": f"{size:.2f}"} if arrow else {"arrowhead": "none"}
        if mark:
            x, y = _towards(way[-1], way[-2], 8)
            beside = (x + 9, y) if way[-1][0] == way[-2][0] else (x, y + 10)
            attributes |= {"headlabel": table([Line(mark, 11)]), "head_lp": _at(beside)}
        self.strokes.append(Stroke(*ends, way, size, forks, attributes))
        self.reach += way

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
    if stroke.arrow:
        way[-1] = _towards(way[-1], way[-2], 10 * stroke.arrow + 1.5)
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
    tip = [f"e,{_at(stroke.way[-1])}"] if stroke.arrow else []
    return " ".join([*tip, *map(_at, points)])
