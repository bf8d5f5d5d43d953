"""Finds each wire's way on a grid, and then gives the grid its measures.

Between two rows or columns of parts lie a few lanes. A wire takes the cheapest way along them,
and wires from one part share a trunk. A lane that no wire took gets no room.
"""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from minigrad.loops.loop import Irregular
from minigrad.viz.figures.layout.placing import Spot
from minigrad.viz.figures.parts import Part

Point = tuple[float, float]
Wire = tuple[Part, Part]  # from, to

BEND, CROSSING, FORK, WRONG_SIDE = 2.5, 5.0, 1.0, 3.0  # beside 1 for the length of a column
HEADINGS = UP, RIGHT, LEFT, DOWN = (0, 1), (1, 0), (-1, 0), (0, -1)
GAP, ARROW_GAP = 10, 19
UNSEEN = "state", "next", "port"  # wires only pass through these


class Plan(NamedTuple):
    """In points. A wire's way lists its corners, from the edge of one part to that of the other."""

    centres: dict[Part, Point]
    ways: dict[Wire, list[Point]]
    rows: dict[int, float]
    size: Point

    def moved(self, dx: float, dy: float) -> Plan:
        return Plan(
            {part: (x + dx, y + dy) for part, (x, y) in self.centres.items()},
            {wire: [(x + dx, y + dy) for x, y in way] for wire, way in self.ways.items()},
            {row: y + dy for row, y in self.rows.items()},
            self.size,
        )


def plan(spots: dict[Part, Spot], sizes: dict[Part, Point], walls: Iterable[int] = ()) -> Plan:
    """Route and measure. Wires may cross the rows that are `walls`, but not run along them."""
    wires = [(x, part) for part in spots for x in part.wires if x in spots]

    def difficulty(wire: Wire) -> tuple[bool, int]:
        across, up = (abs(a - b) for a, b in zip(spots[wire[0]], spots[wire[1]]))
        return bool(across and up), across + up

    wires.sort(key=difficulty)
    for lanes in range(3, 9):
        grid = _Grid(spots, {*walls}, lanes)
        if (stuck := next((wire for wire in wires if not grid.route(wire)), None)) is None:
            return grid.measure(sizes)
        wires.sort(key=lambda wire: wire is not stuck)
    raise Irregular("the wires of its step are too tangled")


class _Grid:
    def __init__(self, spots: dict[Part, Spot], walls: set[int], fine: int) -> None:
        self.fine, self.walls = fine, {row * fine for row in walls}
        self.points = {part: (column * fine, row * fine) for part, (column, row) in spots.items()}
        self.parts = {point: part for part, point in self.points.items()}
        xs, ys = zip(*self.parts)
        ports = {x for (x, _), part in self.parts.items() if part.kind in UNSEEN}
        self.xs = {*range(min(xs) - fine + 1, max(xs) + fine)} - ports
        self.xs -= {x for x in self.xs if x < min(xs) in ports or x > max(xs) in ports}
        self.ys = range(min(ys) - fine + 1, max(ys) + fine)
        self.ways: dict[Wire, list[Spot]] = {}
        self.trunks: dict[Part, dict[Spot, list[Spot]]] = collections.defaultdict(dict)
        # At each point, the part whose wire runs off in each heading.
        self.links: dict[Spot, dict[Spot, Part]] = collections.defaultdict(dict)

    def route(self, wire: Wire) -> bool:
        """Find the cheapest way by A*, and take it."""
        source, target = wire
        start, goal, trunk = self.points[source], self.points[target], self.trunks[source]
        starts = [p for p in trunk if all(x is source for x in self.links[p].values())]
        waiting = sum((x, source) not in self.ways for x in source.wires if x in self.points)
        if len(self.links[start]) + waiting < 4:
            starts.append(start)
        queue: list[tuple[float, int, float, Spot, Spot | None, tuple[Spot, ...]]] = []
        queue += [(0, i, 0, point, None, ()) for i, point in enumerate(starts)]
        ties, done = itertools.count(len(queue)), set()
        while queue:
            _, _, cost, point, heading, way = heapq.heappop(queue)
            if point == goal:
                way = (*way, goal)
                return self._take(wire, [*trunk.get(way[0], [start])[:-1], *way])
            if (point, heading) in done:
                continue
            done.add((point, heading))
            for onward in HEADINGS:
                x, y = to = point[0] + onward[0], point[1] + onward[1]
                toll = self._toll(point, heading, onward, to, wire)
                if toll is not None and to not in trunk and to not in way[-1:]:
                    rest = (abs(x - goal[0]) + abs(y - goal[1])) / self.fine
                    entry = cost + toll + rest, next(ties), cost + toll, to, onward, (*way, point)
                    heapq.heappush(queue, entry)
        return False

    def _toll(
        self, at: Spot, came: Spot | None, onward: Spot, to: Spot, wire: Wire
    ) -> float | None:
        """The cost of one move, if it may be made."""
        source, target = wire
        turning, here = came is not None and came != onward, self.links.get(at, ())
        if onward in here or (turning and here) or (onward[0] and at[1] in self.walls):
            return None
        lane = at[1 if onward[0] else 0] % self.fine
        toll = (1.05 if lane else 1) / self.fine + BEND * turning
        if came is None and here:  # carrying a trunk straight on from its corner is free
            toll += 2 * FORK if at in self.parts else FORK * ((-onward[0], -onward[1]) not in here)
        if came is None and at in self.parts and source.kind == "gate" and onward != UP:
            toll += WRONG_SIDE / (3 if onward[0] else 1)
        if to in self.parts and target.kind == "output" and onward == DOWN:
            return None  # the way up from an output is for the tail
        if to in self.parts:
            sideways = (target.kind in ("gate", "output") or target.op == "matmul") and onward != UP
            return toll + WRONG_SIDE * sideways if self.parts[to] is target else None
        if to[0] not in self.xs or to[1] not in self.ys:
            return None
        toll += CROSSING * (to[1] in self.walls)  # so that a wire stays in its box
        if others := self.links.get(to):
            across = {(onward[1], onward[0]), (-onward[1], -onward[0])}
            return toll + CROSSING if others.keys() == across else None
        return toll

    def _take(self, wire: Wire, way: list[Spot]) -> bool:
        self.ways[wire] = way
        for i, (a, b) in enumerate(itertools.pairwise(way)):
            self.links[a][b[0] - a[0], b[1] - a[1]] = wire[0]
            self.links[b][a[0] - b[0], a[1] - b[1]] = wire[0]
            if i:
                self.trunks[wire[0]].setdefault(a, way[: i + 1])
        return True

    def measure(self, sizes: dict[Part, Point]) -> Plan:
        corners = {wire: _corners(way) for wire, way in self.ways.items()}
        (xs, width), (ys, height) = (self._spread(axis, sizes, corners) for axis in (0, 1))

        def edge(part: Part, way: list[Spot]) -> Point:
            (x, y), (next_x, next_y) = way[:2]
            reach = (0, 0) if part.kind in UNSEEN else sizes[part]
            return xs[x] + (next_x - x) * reach[0] / 2, ys[y] + (next_y - y) * reach[1] / 2

        ways = {
            wire: [
                edge(wire[0], way),
                *((xs[x], ys[y]) for x, y in corners[wire][1:-1]),
                edge(wire[1], way[::-1]),
            ]
            for wire, way in self.ways.items()
        }
        return Plan(
            {part: (xs[x], ys[y]) for part, (x, y) in self.points.items()},
            ways,
            {y // self.fine: ys[y] for y in self.walls},
            (width, height),
        )

    def _spread(
        self, axis: int, sizes: dict[Part, Point], corners: dict[Wire, list[Spot]]
    ) -> tuple[dict[int, float], float]:
        """Where each line in use lies along one axis, and how far they reach in all."""
        half = {point[axis]: 0.0 for way in corners.values() for point in way}
        half |= dict.fromkeys(self.walls if axis else (), 0.0)
        for part, point in self.points.items():
            half[point[axis]] = max(half.get(point[axis], 0), sizes[part][axis] / 2)
        # An arrowhead needs room on the side of its part from which it comes.
        arrows = {
            (way[-1][axis], way[-1][axis] > way[-2][axis])
            for (_, target), way in corners.items()
            if way[-1][axis] != way[-2][axis] and target.kind != "next"
        }
        lines = sorted(half)
        places = {lines[0]: half[lines[0]]}
        for a, b in itertools.pairwise(lines):
            gap = ARROW_GAP if (b, True) in arrows or (a, False) in arrows else GAP
            places[b] = places[a] + half[a] + gap + half[b]
        return places, places[lines[-1]] + half[lines[-1]]


def _corners(way: list[Spot]) -> list[Spot]:
    turns = [b for a, b, c in zip(way, way[1:], way[2:]) if a[0] != c[0] and a[1] != c[1]]
    return [way[0], *turns, way[-1]]
