"""Notices a step's side effects, which compiled code would not repeat at each step.

Most show as a difference between two snapshots. Those that leave Python, such as printing or
reading the clock, show as calls to built-in functions, to which a profiler can listen.
"""

import gc
import operator
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from minigrad.loops.inspection import NEW_GENERATORS
from minigrad.loops.surroundings import LUCK, Surroundings, state_of
from minigrad.seeding import generator

_DRAWS = "it draws random numbers"
_CLOCKS = "time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "now", "sleep"
_OUTSIDE = {
    **dict.fromkeys(["urandom", "rand", "randn", "randint", "bernoulli"], _DRAWS),
    **dict.fromkeys(["print", "input", "open", "write"], "it prints, or uses a file"),
    **dict.fromkeys(_CLOCKS, "it reads the clock, or logs a message"),
}


@contextmanager
def watching(before: Surroundings) -> Iterator[Callable[[], str | None]]:
    """Gives a function that tells what the step has done since, in words that follow "because"."""
    sources = [generator()] if before.contained else [generator(), random, np.random]
    luck = [*map(state_of, sources)]
    with ExitStack() as listening:
        heard = [] if before.contained else listening.enter_context(_listening(before))

        def side_effect() -> str | None:
            listening.close()
            if luck != [*map(state_of, sources)]:
                return _DRAWS
            return _difference(before, Surroundings(before.things[0])) or next(iter(heard), None)

        yield side_effect


@contextmanager
def _listening(around: Surroundings) -> Iterator[list[str]]:
    """Gives a list, which gets an entry for each call that leaves Python."""
    if sys.getprofile() is not None:  # the user's own profiler is in the way, so go by names
        yield [_DRAWS for names in around.mentions if names & NEW_GENERATORS]
        return
    heard: list[str] = []

    def listen(frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _OUTSIDE:
            heard.append(_OUTSIDE[function.__name__])

    collecting = gc.isenabled()
    try:
        gc.disable()  # what a collection sets off is not the step's doing
        sys.setprofile(listen)
        yield heard
    finally:
        sys.setprofile(None)
        if collecting:
            gc.enable()


def _difference(before: Surroundings, after: Surroundings) -> str | None:
    for name, old, new in zip(before.names, before.facts, after.facts):
        if old != new:
            return _DRAWS if name is LUCK else f"it changes {name}, which it closes over"
    if before.key() != after.key() or any(map(operator.is_not, before.tensors, after.tensors)):
        return "it changes something that it closes over"
    return before.iterator and f"it closes over the iterator {before.iterator}"
