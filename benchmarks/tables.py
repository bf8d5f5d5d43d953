"""What each table times, against which peers, and at which sizes."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from equations import Row
from papers import PAPERS
from worker import maker


class Table(NamedTuple):
    title: str
    kind: str  # the function that each contender provides
    peers: list[str]
    listed: list[Row]
    redraw: Callable = lambda row, draw: row  # other sizes, for a seed
    flops: Callable | None = None
    per_step: bool = False
    tolerance: float = 2e-3
    own_kind: str | None = None  # minigrad's function, if it has two for the peers' one

    def rows(self, seed=None):
        draw = random.Random(f"{seed} {self.title.partition(',')[0]}")
        return self.listed if seed is None else [self.redraw(row, draw) for row in self.listed]


def rows(shapes, cells=("lstm",)):
    return [Row(cells[i % len(cells)], *shape) for i, shape in enumerate(shapes)]


def between(draw, low, high):
    return math.exp(draw.uniform(math.log(low), math.log(high)))


def within(steps=(35, 1000), batch=(1, 64), inputs=(4, 512), hidden=(20, 512)):
    def redraw(row, draw):
        sizes = (round(between(draw, *bounds)) for bounds in (steps, batch, inputs, hidden))
        return Row(row.cell, *sizes)

    return redraw


def nearby(row, draw):
    """Each size times 0.7 to 1.45, so that a batch of 1 stays 1."""
    pairs = zip(row[1:], PAPERS[row.cell].multiples)
    return Row(row.cell, *(k * round(n / k * between(draw, 0.7, 1.45)) for n, k in pairs))


# steps, batch, inputs, hidden
ROUND = [(100, 1, 8, 32), (100, 16, 16, 32), (100, 32, 32, 64), (100, 32, 64, 128)]
ROUND += [(100, 64, 128, 256), (50, 64, 512, 512), (1000, 8, 8, 64)]
ODD = [(35, 1, 10, 20), (50, 5, 7, 24), (200, 12, 30, 72), (35, 20, 100, 100), (80, 2, 50, 300)]
ODD += [(60, 1, 128, 500)]
SMALL = [(35, 1, 10, 20), (100, 16, 16, 32), (200, 12, 30, 72), (100, 32, 32, 64)]
UPDATES = [(35, 1, 10, 20), (50, 5, 7, 24), (30, 16, 3, 40), (100, 12, 30, 72), (35, 20, 50, 100)]
UPDATES += [(64, 32, 32, 128), (50, 24, 60, 240)]
WIDE = [(100, 12, 30, 72), (35, 20, 100, 100), (64, 32, 32, 128), (50, 24, 60, 240)]
WIDE += [(64, 32, 64, 256), (50, 48, 100, 400)]
STREAMS = [(200, 1, *sizes) for sizes in [(3, 20), (10, 40), (32, 64), (30, 100), (50, 240)]]

OWN = ["peephole", "layer-norm", "multiplicative"]
LOOPS, NARROW = rows(SMALL, ["lstm", "gru"]), within(inputs=(4, 72), hidden=(20, 72))
TRAINING = {"redraw": within(), "flops": partial(Row.flops, backward=True)}

TABLES = {
    **{
        cell: Table(
            f"{cell.upper()}, forward and backward",
            "layer",
            ["torch", "jax"],
            rows(ROUND + ODD, [cell]),
            **TRAINING,
        )
        for cell in ["lstm", "gru", "rnn"]
    },
    "own": Table(
        "Your own cell through scan",
        "own_cell",
        ["torch", "jax"],
        rows(ROUND + ODD, OWN),
        **TRAINING,
    ),
    "inference": Table(
        "LSTM under no_grad",
        "inference",
        ["torch", "jax", "onnxruntime"],
        rows(ROUND + ODD),
        within(),
        partial(Row.flops, backward=False),
    ),
    "papers": Table(
        "Recurrences from papers", "paper", ["jax"], [p.row for p in PAPERS.values()], nearby
    ),
    "jvp": Table("jvp through scan", "jvp", ["jax"], LOOPS, NARROW),
    "second": Table("A gradient of a gradient through scan", "second", ["jax"], LOOPS, NARROW),
    "loop": Table("A hand-written loop", "loop", ["torch", "autograd"], LOOPS, NARROW),
    "update": Table(
        "A whole update under jit",
        "update",
        ["torch", "jax"],
        rows(UPDATES),
        within((20, 200), (1, 32), (3, 100), (20, 240)),
    ),
    "bfloat16": Table(
        "A whole update in bfloat16",
        "bfloat16",
        ["torch"],
        rows(WIDE),
        within((35, 100), (8, 64), (16, 128), (72, 400)),
        tolerance=3e-2,
    ),
    "language": Table(
        "A language model's update under jit",
        "language",
        ["torch"],
        rows([(64, 32, 65, 256), (64, 32, 5000, 256)]),
    ),
    "stream": Table(
        "One streamed step under jit",
        "stream",
        ["onnxruntime", "numpy"],
        rows(STREAMS),
        within((200, 200), (1, 1), (3, 100), (20, 240)),
        per_step=True,
    ),
    "generate": Table(
        "generate, for each token",
        "generate",
        ["jax"],
        rows([(400, 1, 65, 72), (400, 1, 90, 150), (400, 1, 65, 256), (400, 1, 1000, 100)]),
        within((400, 400), (1, 1), (30, 1000), (40, 300)),
        per_step=True,
    ),
}
TABLES |= {
    f"{name}-jit": table._replace(title=f"{table.title}, under jit", own_kind=f"jit_{table.kind}")
    for name, table in TABLES.items()
    if name in ("own", "papers", "jvp", "second", "loop")
}


def trial(table, which=0, seed=None, library="minigrad"):
    """One row, by its cell's name or its place, for profiling: `trial("papers", "ctc").run()`."""
    found = TABLES[table].rows(seed)
    place = which if isinstance(which, int) else [row.cell for row in found].index(which)
    kind = (library == "minigrad" and TABLES[table].own_kind) or TABLES[table].kind
    return maker(library, kind)(found[place])
