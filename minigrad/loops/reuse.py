"""Remembers recordings, so that a step in unchanged surroundings need not be called again."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from minigrad.loops.nesting import Nesting
from minigrad.loops.program import Program
from minigrad.loops.recording import Recording
from minigrad.loops.surroundings import Surroundings
from minigrad.tensors import NUMBERS, Value

MOST_RECORDINGS = 256


class Remembered(NamedTuple):
    """It keeps none of the user's tensors alive: `places` says where a snapshot will have them."""

    program: Program
    y_nesting: Nesting
    literals: list[Value]
    places: list[int]

    def constants(self, surroundings: Surroundings) -> list[Value]:
        return [*map((self.literals + surroundings.tensors).__getitem__, self.places)]


remembered: dict[Hashable, Remembered] = {}


def remember(key: Hashable, recording: Recording, around: Surroundings, y_nesting: Nesting) -> None:
    """Keep a recording, unless it may depend on something that the snapshot does not show."""
    if recording.peeked or not around.complete:
        return
    constants = recording.constants
    literals = [
        x for slot, x in constants.items() if type(x) in NUMBERS or slot in recording.copies
    ]
    place = {id(x): i for i, x in enumerate(literals + around.tensors)}
    if all(id(x) in place for x in constants.values()):
        if len(remembered) >= MOST_RECORDINGS:
            remembered.clear()
        places = [place[id(x)] for x in constants.values()]
        remembered[key] = Remembered(recording.program(), y_nesting, literals, places)
