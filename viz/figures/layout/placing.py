"""Gives each drawn part of one step a column and a row, as a textbook would.

States of one loop share a band, unless one feeds another and gets nothing back: then they are
layers, and stack upwards. In a band, a state that passes through element-wise ops alone runs along
the top, and the others along the bottom. Gates stand in a row, and each op stands above its inputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from minigrad.graph import Kind
from minigrad.viz.common import in_order
from minigrad.viz.figures.parts import Part, State

Spot = tuple[int, int]  # a column and a row


@dataclass
class Band:
    states: list[State]
    parts: list[Part]
    under: list[Part]  # what is drawn between this band and the one below
    layer: int
    boxed: bool
    rails: dict[State, list[Part]] = field(default_factory=dict)  # the ways along the top
    edges: tuple[int, int] = (0, 0)  # the rows of its box's bottom and top


def behind(ends: Iterable[Part]) -> list[Part]:
    return in_order(ends, lambda part: part.wires)


def place_step(states: list[State], outputs: Iterable[Part]) -> tuple[dict[Part, Spot], list[Band]]:
    """The head is all that leads to an output and to no state. It stands above the bands."""
    bands = _bands(states)
    taken = {part for band in bands for part in band.parts + band.under}
    head = [part for part in behind(outputs) if part not in taken and part.kind != "state"]
    inner = [_place_band(band) for band in bands]
    columns = _aligned_columns(bands, inner, head)

    placed: dict[Part, Spot] = {}
    floor = 0
    for band, spots in zip(bands, inner):
        floor = _stack(band.under, columns, floor, placed)
        rows = {row: floor + 1 + i for i, row in enumerate(sorted({r for _, r in spots.values()}))}
        placed |= {part: (columns[part], rows[row]) for part, (_, row) in spots.items()}
        band.edges = floor, floor + len(rows) + 1
        floor = band.edges[1] + 1
    _stack(head, columns, floor, placed)

    inside = [column for part, (column, _) in placed.items() if part.kind not in ("state", "next")]
    left, right = min(inside, default=0) - 1, max(inside, default=0) + 1
    for state in states:
        for part, side in zip((state.before, state.after), (left, right)[:: state.heading]):
            placed[part] = side, placed[part][1]
    return placed, bands


def _aligned_columns(
    bands: list[Band], inner: list[dict[Part, Spot]], head: list[Part]
) -> dict[Part, int]:
    """A reversed band is mirrored. A part in no band stands over its source, or under its user."""
    width = max([column + 1 for spots in inner for column, _ in spots.values()], default=1)
    columns: dict[Part, int] = {}
    exits: dict[Part, int] = {}  # the column in which a wire can rise out of its band
    for band, spots in zip(bands, inner):
        for part, (column, row) in spots.items():
            covered = any(c == column and r > row for c, r in spots.values())
            places = column, max(c for c, _ in spots.values()) + 1 if covered else column
            mirrored = band.states[0].reverse
            columns[part], exits[part] = (width - 1 - c if mirrored else c for c in places)
    loose = [*(part for band in bands for part in band.under), *head]
    sums = [part for band in bands if not band.boxed for part in band.parts]
    for part in loose + sums:
        if below := [exits[x] for x in part.wires if x in exits and x.kind != "state"]:
            columns[part] = exits[part] = below[0]
    for part in reversed(loose):
        users = sorted((user for user in columns if part in user.wires), key=head.__contains__)
        columns.setdefault(part, columns[users[0]] if users else 0)
    return columns


def place_tail(ports: Sequence[Part], results: Sequence[Part]) -> dict[Part, Spot]:
    """Each port enters from the left, in a row of its own, and the ops rise from there."""
    placed = {port: (-1, row) for row, port in enumerate(ports)}
    for part in in_order(results, lambda part: [] if part in ports else part.wires):
        if part not in placed:
            rows = [placed[x][1] + (x not in ports) for x in part.wires]
            column, row = max([0, *(placed[x][0] for x in part.wires)]), max(rows, default=0)
            placed[part] = next(
                (c, row) for c in itertools.count(column) if (c, row) not in placed.values()
            )
    return placed


def _bands(states: list[State]) -> list[Band]:
    sources = {state: behind([state.after]) for state in states}
    needs = {state: {state, *(s for s in states if s.before in sources[state])} for state in states}
    for middle, state in itertools.product(states, states):
        if middle in needs[state]:
            needs[state] |= needs[middle]

    lower = {state: {s for s in needs[state] if state not in needs[s]} for state in states}
    level = {state: (state.before.loop, state.total, lower[state]) for state in states}
    bands: list[Band] = []
    taken = {part for state in states for part in (state.before, state.after)}
    for state in sorted(states, key=lambda state: len(lower[state])):
        if any(state in band.states for band in bands):
            continue
        group = [other for other in states if level[other] == level[state]]
        parts = [part for part in behind(s.after for s in group) if part not in taken]
        taken.update(parts)
        below = [band.layer for band in bands if band.states[0] in needs[state]]
        own = [part for part in parts if part.kind != "input" and _in_loop(part, state, parts)]
        own = own[-1:] if state.total else own
        under = [part for part in parts if part not in own]
        bands.append(Band(group, own, under, max(below, default=0) + 1, boxed=not state.total))
    return bands


def _in_loop(part: Part, state: State, parts: list[Part]) -> bool:
    if part.kind == "bundle":
        return any(_in_loop(user, state, parts) for user in parts if part in user.wires)
    return part.loop is state.before.loop


def _stack(
    parts: list[Part], columns: dict[Part, int], floor: int, placed: dict[Part, Spot]
) -> int:
    """Spot parts that belong to no band, from the row `floor` up. Return the next free row."""
    rows: dict[Part, int] = {}
    # An input that joins in on the way, such as a target, stands beside the op that takes it.
    beside = {
        x: part
        for part in reversed(parts)
        for x in part.wires
        if x.kind == "input" and x in parts and any(w.kind != "input" for w in part.wires)
    }
    for part in parts:
        if part not in beside:
            rows[part] = max([floor, *(rows[x] + 1 for x in part.wires if x in rows)])
    top = max(rows.values(), default=floor - 1)
    rows |= {part: top for part in rows if part.kind == "output"}
    for part, row in (rows | {x: rows[user] for x, user in beside.items()}).items():
        start = placed[beside[part]][0] if part in beside else columns[part]
        near = (start + side * d for d in itertools.count() for side in (-1 if start else 1, 1, -1))
        placed[part] = next((c, row) for c in near if (c, row) not in placed.values())
    return top + 1


def _place_band(band: Band) -> dict[Part, Spot]:
    for state in band.states:
        used = {part for way in band.rails.values() for part in way}
        if (way := _elementwise_way(state, [p for p in band.parts if p not in used])) is not None:
            band.rails[state] = [state.before, *way, state.after]
    rows = _rows(band)
    spots = _columns(band, rows)
    for state in band.states:
        spots[state.before] = spots[state.after] = -1, rows[state.before]
    return spots


def _is_elementwise(part: Part) -> bool:
    return part.kind == "op" and part.family is Kind.ELEMENTWISE


def _is_in_lane(part: Part) -> bool:
    """Joins stand in the lane under the gates. So does an op on a state alone, such as a mask."""
    on_state = _is_elementwise(part) and [x.kind for x in part.wires] == ["state"]
    return on_state or part.kind in ("join", "bundle")


def _elementwise_way(state: State, parts: list[Part]) -> list[Part] | None:
    ways: dict[Part, list[Part]] = {state.before: []}
    for part in filter(_is_elementwise, parts):
        if found := [ways[x] for x in part.wires if x in ways]:
            ways[part] = [*min(found, key=len), part]
    return ways.get(state.after.wires[0])


def _rows(band: Band) -> dict[Part, int]:
    depths = {part: 0 for way in band.rails.values() for part in way}  # how far under the rail
    rows: dict[Part, int] = {}
    top = 1
    for part in (part for part in band.parts if part not in depths):
        hangs = _is_elementwise(part) or part.kind == "norm"
        if hangs and part.wires and all(x in depths for x in part.wires):
            depths[part] = max(depths[x] for x in part.wires) + 1
            top = max(top, depths[part] + 1)
            continue
        rises = not _is_in_lane(part)
        above = (rows[x] + (rises or not _is_in_lane(x)) for x in part.wires if x in rows)
        rows[part] = max([int(rises), *above])
        top = max(top, rows[part] + 1 + max([0, *(depths.get(x, 0) for x in part.wires)]))
    rows |= {part: top - depth for part, depth in depths.items()}
    for i, way in enumerate(band.rails.values()):
        rows |= dict.fromkeys(way, top + i)

    lanes: list[int] = []
    for state in (state for state in band.states if state not in band.rails):
        users = [rows[part] for part in band.parts if state.before in part.wires]
        lanes.append(min([*users, top - 1, *(lane - 1 for lane in lanes)]))
        rows[state.before] = lanes[-1]
    return rows


def _columns(band: Band, rows: dict[Part, int]) -> dict[Part, Spot]:
    """Depth first from the top rail. An op stands over its last input, if nothing else does."""
    on_rail = {part for way in band.rails.values() for part in way}
    from_state = {p for p in band.parts if any(x.kind == "state" for x in behind([p]))}

    def sources(part: Part) -> list[Part]:
        inside = [x for x in part.wires if x in band.parts]
        hanging = {x for x in inside if rows[x] > rows.get(part, 0)}
        late = {x for x in inside if part.op == "add" and x not in from_state}  # W_s S, then W_x X
        return sorted(
            inside, key=lambda x: (x not in on_rail, x in hanging, x.op != "sigmoid", x in late)
        )

    spots: dict[Part, Spot] = {}
    claimed: set[Part] = set()
    ends = [state.after for state in sorted(band.states, key=lambda s: s not in band.rails)]
    for part in (part for part in in_order(ends, sources) if part in band.parts):
        column, row = max([c + 1 for c, _ in spots.values()], default=0), rows[part]
        after = max([-1, *(spots[x][0] for x in sources(part) if rows[x] == row)])
        for x in reversed(sources(part)):
            c, r = spots[x]
            way = [(c, between) for between in range(row, r, 1 if r > row else -1)]
            free = way and not any(spot in spots.values() for spot in way)
            single = x.kind not in ("join", "bundle") or len(band.parts) == 2
            if free and single and c > after and x not in claimed and x not in on_rail:
                column = c
                claimed.add(x)
                break
        spots[part] = column, row
    return spots
