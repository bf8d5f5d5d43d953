"""Merge element-wise statements into loops.

    a = p + q           →       for each vector:  h = tanh(p + q)
    h = tanh(a)

Inside a loop, values pass in registers: `a` is never stored.
"""

from collections import defaultdict
from collections.abc import Sequence

from minigrad.compiler.statements import (
    Assign,
    Buffer,
    Loop,
    Map,
    Place,
    Statement,
    View,
    merged_axes,
)
from minigrad.tensors import Shape

MOST_ASSIGNMENTS = 120  # in a loop; LLVM's time grows faster than a loop does
_PASSING = Place.STEP, Place.CHUNK, Place.WORKSPACE  # only the statements at hand can read these

Dependencies = dict[Statement, set[Statement]]


def settled(statements: list[Statement]) -> list[Statement]:
    """The statements, with each value where it was moved to."""
    for each in statements:
        each.sources = [view.settled() for view in each.sources]
        each.targets = [view.settled() for view in each.targets]
    return statements


def dependencies(statements: Sequence[Statement]) -> Dependencies:
    """For each statement, the earlier ones that it may not overtake."""
    waits_for: Dependencies = {}
    Uses = dict[Buffer, list[tuple[Statement, int, int]]]
    reads: Uses = defaultdict(list)
    writes: Uses = defaultdict(list)
    for statement in statements:
        extents = [*statement.extents()]
        waits_for[statement] = {
            other
            for buffer, low, high, is_write in extents
            for uses in (writes[buffer], reads[buffer] if is_write else ())
            for other, first, last in uses
            if first <= high and low <= last
        }
        for buffer, low, high, is_write in extents:
            (writes if is_write else reads)[buffer].append((statement, low, high))
    return waits_for


def fuse(stages: Sequence[list[Statement]], results: Sequence[View] = ()) -> list[list[Statement]]:
    """Each stage, with its assignments in `Map`s. The `results` are read afterwards."""
    waits_for = dependencies([statement for stage in stages for statement in stage])
    fused = [_grouped(stage, waits_for) for stage in stages]
    maps = [each for stage in fused for each in stage if type(each) is Map]
    home: dict[Statement, Map] = {a: each for each in maps for a in each.assignments}
    needed_elsewhere = {
        earlier
        for statement, earlier_ones in waits_for.items()
        for earlier in earlier_ones
        if home.get(earlier) is not home.get(statement)
    }
    kept = {view.buffer for view in results}
    needed_elsewhere.update(a for a in home if a.target.buffer in kept)
    for each in maps:
        _finish(each, needed_elsewhere)
    for stage in fused:
        for loop in stage:
            if type(loop) is Loop:
                parts = loop.enter, loop.step, loop.leave
                loop.enter, loop.step, loop.leave = fuse(parts, loop.targets)
    return fused


def _grouped(statements: list[Statement], waits_for: Dependencies) -> list[Statement]:
    """Each assignment joins the latest loop of its shape, if all that it needs is ready there.

    A loop whose results nothing has used yet can wait until it is.
    """
    time: dict[Statement, int] = {}  # of each loop or other statement
    home: dict[Statement, Statement] = {}
    used: set[Statement] = set()
    latest: dict[Shape, Map] = {}

    def can_join(statement: Assign, loop: Map) -> bool:
        inside = [other for other in waits_for[statement] if home.get(other) is loop]
        ready = loop not in used or all(time[each] <= time[loop] for each in needs)
        has_room = len(loop.assignments) < MOST_ASSIGNMENTS
        return ready and has_room and all(_hands_over(other, statement) for other in inside)

    for now, statement in enumerate(statements):
        needs = {home[other] for other in waits_for[statement] if other in home}
        work = statement
        if type(statement) is Assign:
            shape = statement.target.shape
            if statement.serial is not None or (statement.indexed and statement.fold):
                work = Map([])
            elif shape in latest and can_join(statement, latest[shape]):
                work = latest[shape]
            else:
                work = latest[shape] = Map([])
            work.assignments.append(statement)
        if work not in time or any(time[each] > time[work] for each in needs):
            time[work] = now
        home[statement] = work
        used.update(needs - {work})
    return sorted(time, key=time.__getitem__)


def _hands_over(first: Statement, second: Assign) -> bool:
    """Whether `second` only reads what `first` writes, each element as it is made."""
    if type(first) is not Assign or first.fold:
        return False
    if second.indexed and second.sources[0].buffer is first.target.buffer:
        return False
    if first.indexed and first.sources[0].buffer is second.target.buffer:
        return False
    clash = any(_overlap(second.target, view) for view in first.sources + first.targets)
    return not clash and all(v == first.target for v in second.sources if _overlap(v, first.target))


def _overlap(a: View, b: View) -> bool:
    return a.buffer is b.buffer and a.span[0] <= b.span[1] and b.span[0] <= a.span[1]


def _finish(loop: Map, needed_elsewhere: set[Statement]) -> None:
    """Give a loop as few axes as it can have, and list what it loads and stores."""
    if loop.assignments[0].serial is None:
        views = [*dict.fromkeys(v for a in loop.assignments for v in a.targets + a.sources)]
        merged = dict(zip(views, merged_axes(views)))
        for each in loop.assignments:
            each.targets = [merged[each.target]]
            each.sources = [merged[view] for view in each.sources]
    made: set[View] = set()
    for each in loop.assignments:
        loop.sources += [view for view in each.sources if view not in made]
        made.add(each.target)
        lasts = each.target.buffer.place not in _PASSING or each.serial is not None
        if lasts or each.fold or each in needed_elsewhere:
            loop.stored.add(each)
            loop.targets.append(each.target)
    loop.sources = [*dict.fromkeys(loop.sources)]
