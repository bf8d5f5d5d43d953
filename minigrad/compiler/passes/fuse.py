"""Decide when each statement runs, and merge element-wise statements into loops.

    p = x @ Wx                  for each chunk of steps:
    q = h @ Wh                      p = x @ Wx                  (all the chunk's rows at once)
    a = p + q           →           for each step:
    h = tanh(a)                         q = h @ Wh
                                        for each vector:  h = tanh(p + q)

A product that does not need the state runs before the chunk's steps, and one that the state does
not need runs after them. Inside a loop, values pass in registers: `a` is never stored.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from minigrad.compiler.memory import Assign, Buffer, Outer, Place, Product, Statement, View
from minigrad.compiler.passes.lower import Lowered
from minigrad.tensors import Shape


@dataclass(eq=False)
class Map:
    """Assignments of one shape, run in one loop. Only those in `stored` write to memory."""

    assignments: list[Assign]
    stored: set[Assign] = field(default_factory=set)

    def in_memory(self) -> list[View]:
        """What the loop loads and stores."""
        made = {a.target for a in self.assignments if not a.serial}
        loaded = [view for a in self.assignments for view in a.sources if view not in made]
        stored = [a.target for a in self.assignments if a in self.stored]
        return [v for v in dict.fromkeys(loaded + stored) if v.buffer.place is not Place.LITERAL]


Work = Map | Product | Outer


class Stages(NamedTuple):
    enter: list[Work]
    before: list[Work]
    step: list[Work]
    after: list[Work]
    leave: list[Work]


def fuse(lowered: Lowered) -> Stages:
    """Also moves each buffer that is used outside the step to `Place.CHUNK`."""
    waits_for = _dependencies(lowered.step)
    before, step, after = _by_stage(lowered.step, waits_for)
    for statement in before + after:
        for view in touched(statement):
            if view.buffer.place is Place.STEP:
                view.buffer.place = Place.CHUNK

    parts = lowered.enter, before, step, after, lowered.leave
    stages = Stages(*(_grouped(part, waits_for) for part in parts))
    _mark_stores([work for stage in stages for work in stage], waits_for)
    return stages


def touched(statement: Statement) -> list[View]:
    return [*statement.sources, *([statement.target] if statement.target else [])]


Dependencies = dict[Statement, list[Statement]]


def _dependencies(statements: list[Statement]) -> Dependencies:
    """For each statement, the earlier ones that it may not overtake."""
    waits_for: Dependencies = defaultdict(list)
    uses: dict[Buffer, list[tuple[Statement, View, bool]]] = defaultdict(list)
    for statement in statements:
        own = [(statement, view, view is statement.target) for view in touched(statement)]
        for _, view, writes in own:
            waits_for[statement] += [
                other
                for other, place, wrote in uses[view.buffer]
                if (writes or wrote) and view.overlaps(place)
            ]
        for use in own:
            uses[use[1].buffer].append(use)
    return waits_for


def _by_stage(
    statements: list[Statement], waits_for: Dependencies
) -> tuple[list[Statement], list[Statement], list[Statement]]:
    def downstream(seeds: set[Statement]) -> set[Statement]:
        for statement in statements:
            if not seeds.isdisjoint(waits_for[statement]):
                seeds.add(statement)
        return seeds

    def upstream(seeds: set[Statement]) -> set[Statement]:
        for statement in reversed(statements):
            if statement in seeds:
                seeds.update(waits_for[statement])
        return seeds

    carrying = {s for s in statements if any(v.buffer.place is Place.CARRY for v in touched(s))}
    products: set[Statement] = {s for s in statements if isinstance(s, Product)}
    outers: set[Statement] = {s for s in statements if isinstance(s, Outer)}
    before = upstream(products - downstream(set(carrying)))
    after = downstream((products - upstream(carrying) - before) | outers)
    return (
        [s for s in statements if s in before],
        [s for s in statements if s not in before and s not in after],
        [s for s in statements if s in after],
    )


def _grouped(statements: list[Statement], waits_for: Dependencies) -> list[Work]:
    """Each assignment joins the latest loop of its shape, if all that it needs is ready there."""
    work: list[Work] = []
    position: dict[Statement, int] = {}
    latest: dict[Shape, tuple[int, Map]] = {}

    def is_ready(statement: Statement, at: int) -> bool:
        places = ((other, position.get(other, -1)) for other in waits_for[statement])
        return all(n < at or (n == at and _hands_over(other, statement)) for other, n in places)

    for statement in statements:
        position[statement] = len(work)
        if not isinstance(statement, Assign):
            work.append(statement)
        elif statement.serial:
            work.append(Map([statement]))
        else:
            shape = statement.target.shape
            if shape not in latest or not is_ready(statement, latest[shape][0]):
                latest[shape] = len(work), Map([])
                work.append(latest[shape][1])
            position[statement], loop = latest[shape]
            loop.assignments.append(statement)
    return work


def _hands_over(first: Statement, second: Statement) -> bool:
    """Whether `second` only reads what `first` writes, each element as it is made."""
    if not isinstance(first, Assign) or first.fold or second.target is None:
        return False
    clash = any(second.target.overlaps(view) for view in touched(first))
    return not clash and all(v == first.target for v in second.sources if v.overlaps(first.target))


def _mark_stores(work: list[Work], waits_for: Dependencies) -> None:
    loops = [each for each in work if isinstance(each, Map)]
    loop_of: dict[Statement, Map] = {a: loop for loop in loops for a in loop.assignments}
    needed_elsewhere = {
        earlier
        for statement, earlier_ones in waits_for.items()
        for earlier in earlier_ones
        if loop_of.get(earlier) is not loop_of.get(statement)
        and earlier.target
        and any(map(earlier.target.overlaps, touched(statement)))
    }
    for loop in loops:
        for each in loop.assignments:
            lasting = each.target.buffer.place not in (Place.STEP, Place.CHUNK)
            if lasting or each.fold or each in needed_elsewhere:
                loop.stored.add(each)
