"""Memory that is used again from call to call, because fresh pages are slow to touch.

Nothing that a caller sees ever lies in it. There are no locks: taking from a list and adding to it
are atomic, and a lock could be lost in a fork.
"""

import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from minigrad.compiler.native.arrays import SLACK
from minigrad.tensors import Array

MOST_BYTES = 1 << 29  # held while idle
MOST_PACKED = 64  # sets of packed weights

_idle: list[list[Array]] = [[] for _ in range(64)]  # by the power of two that is their size
_idle_bytes = 0
_packed: dict[Hashable, tuple[Array, list[weakref.ref[Array]]]] = {}


# glibc hands freed memory back to the system at once, and each training step then faults it all in
# again, until it has seen a large block freed. From then on it keeps up to twice that size.
np.empty(31 << 20, np.uint8)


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


def packed(key: Hashable) -> Array | None:
    entry = _packed.get(key)
    return entry and entry[0]


def keep_packed(key: Hashable, memory: Array, weights: Sequence[Array]) -> None:
    """Keep packed weights until one of the originals is gone. Arrays never change, so a key made
    of their ids holds for just as long."""

    def forget(_: object) -> None:
        if (entry := _packed.pop(key, None)) is not None:
            give_back(entry[0])

    if len(_packed) >= MOST_PACKED:
        _packed.clear()
    _packed[key] = memory, [weakref.ref(array, forget) for array in weights]
