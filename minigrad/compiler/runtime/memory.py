"""Memory that is used again from call to call, because fresh pages are slow to touch.

Nothing that a caller sees ever lies in it. There are no locks: taking from a list and adding to it
are atomic, and a lock could be lost in a fork.
"""

import bisect
import sys
import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from minigrad.compiler.llvm.driver import SLACK
from minigrad.compiler.statements import Buffer, Place, Statement, round_up
from minigrad.tensors import Array

MOST_BYTES = 1 << 29  # held while idle, and again of what was made from weights
MOST_SETUPS = 64

_idle: list[list[Array]] = [[] for _ in range(64)]  # by the power of two that is their size
_idle_bytes = 0
_setups: dict[Hashable, tuple[Array, list[weakref.ref[object]]]] = {}


def lay_out(statements: Sequence[Statement]) -> tuple[int, int]:
    """Give each buffer an offset. Return the sizes of the setup and of the workspace, in bytes.

    In the workspace, a buffer takes the first gap that those no longer needed have left.
    """
    buffers = [{view.buffer: None for view in each.sources + each.targets} for each in statements]
    last_use = {buffer: i for i, own in enumerate(buffers) for buffer in own}
    gaps = [(0, sys.maxsize)]
    setup = workspace = 0
    for i, own in enumerate(buffers):
        for buffer in own:
            if buffer.place is Place.SETUP and buffer.at is None:
                buffer.at, setup = setup, setup + _size(buffer)
            elif buffer.place is Place.WORKSPACE and buffer.at is None:
                n = next(n for n, (a, b) in enumerate(gaps) if b - a >= _size(buffer))
                buffer.at, stop = gaps[n]
                start = buffer.at + _size(buffer)
                gaps[n : n + 1] = [(start, stop)] if start < stop else []
                workspace = max(workspace, start)
        for buffer in own:
            if buffer.place is Place.WORKSPACE and last_use[buffer] == i and buffer.size:
                _free(gaps, buffer.at, buffer.at + _size(buffer))
    return setup, workspace


def _free(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    n = bisect.bisect(gaps, (start, stop))
    if gaps[n][0] == stop:
        stop = gaps.pop(n)[1]
    if n and gaps[n - 1][1] == start:
        start = gaps.pop(n := n - 1)[0]
    gaps.insert(n, (start, stop))


def _size(buffer: Buffer) -> int:
    return round_up(buffer.bytes, 64)


def take(size: int) -> Array:
    """At least `size` bytes. Rounding up costs nothing: untouched pages take no memory."""
    global _idle_bytes
    power = (size + SLACK).bit_length()
    try:
        memory = _idle[power].pop()
    except IndexError:
        return np.empty(1 << power, np.uint8)
    _idle_bytes -= memory.size
    return memory


def give_back(memory: Array) -> None:
    global _idle_bytes
    size = memory.size
    own = _idle[size.bit_length() - 1]
    if _idle_bytes + size > MOST_BYTES:  # other sizes may be left from work that is long over
        for other in _idle:
            if other is not own:
                other.clear()
        _idle_bytes = size * len(own)
    if _idle_bytes + size <= MOST_BYTES:
        _idle_bytes += size
        own.append(memory)


def setup_for(key: Hashable) -> Array | None:
    entry = _setups.get(key)
    return entry and entry[0]


def keep_setup(key: Hashable, memory: Array, sources: Sequence[object]) -> None:
    """Keep what was made from weights until one of its sources is gone. A tensor's array never
    changes, so a key made of their ids holds for just as long."""
    held = sum(entry[0].size for entry in [*_setups.values()])
    if len(_setups) >= MOST_SETUPS or held + memory.size > MOST_BYTES:
        _setups.clear()
    _setups[key] = memory, [weakref.ref(x, lambda _: _setups.pop(key, None)) for x in sources]
