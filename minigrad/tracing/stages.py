"""Cuts a program where one of its results is computed from another.

    f(x): h = tanh(x); return h, sum(h)     →       f1(x): return tanh(x);  f2(x, h): return sum(h)

As one node in a graph, f's results would be siblings, and the sum would have no gradient at h.
"""

from dataclasses import replace
from typing import NamedTuple

from minigrad.tracing.program import Program


class Stage(NamedTuple):
    """After the whole's inputs, `program` takes the results `earlier`, and gives those in `own`."""

    program: Program
    earlier: list[int]
    own: list[int]


def stages_of(program: Program, count: int, tracked: set[int]) -> list[Stage]:
    """For the first `count` outputs. There are none if no gradient can pass from one to another."""
    results = program.outputs[:count]
    cuts = tracked.intersection(results).difference(program.inputs)
    depths = dict.fromkeys(program.inputs, 0)  # how many results lie on the way to each slot
    for each in program.instructions:
        depth = max((depths[slot] + (slot in cuts) for slot in each.inputs), default=0)
        depths.update({slot: depth * (slot in tracked) for slot in each.outputs})

    levels, stages = sorted({depths[slot] for slot in results}), []
    for level in levels if len(levels) > 1 else ():
        earlier = sorted(results.index(slot) for slot in cuts if depths[slot] < level)
        own = [i for i, slot in enumerate(results) if depths[slot] == level]
        stages.append(Stage(_given(program, earlier, own), earlier, own))
    return stages


def _given(program: Program, earlier: list[int], own: list[int]) -> Program:
    new = {program.outputs[i]: slot for slot, i in enumerate(earlier, len(program.specs))}
    return replace(
        program,
        specs=(*program.specs, *program.specs_of([*new])),
        inputs=(*program.inputs, *new.values()),
        instructions=tuple(
            each._replace(inputs=tuple(new.get(slot, slot) for slot in each.inputs))
            for each in program.instructions
        ),
        outputs=tuple(program.outputs[i] for i in own),
    )
