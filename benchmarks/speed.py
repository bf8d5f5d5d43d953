"""Times minigrad beside PyTorch, JAX, ONNX Runtime and autograd, on Linux.

    pip install ".[peers]"
    python benchmarks/speed.py                   every table
    python benchmarks/speed.py lstm --seed 7     one table, on shapes drawn at random

Each library runs in its own process, and each peer at its best thread count. A ratio is the fastest
peer's median time over minigrad's. Results are compared before any time is believed.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from equations import Row

CORES = len(os.sched_getaffinity(0))
# steps, batch, inputs, hidden
ROUND = [(100, 1, 8, 32), (100, 16, 16, 32), (100, 32, 32, 64), (100, 32, 64, 128)]
ROUND += [(100, 64, 128, 256), (50, 64, 512, 512), (1000, 8, 8, 64)]
ODD = [(35, 1, 10, 20), (50, 5, 7, 24), (200, 12, 30, 72), (35, 20, 100, 100), (80, 2, 50, 300)]
ODD += [(60, 1, 128, 500)]
SMALL = [(35, 1, 10, 20), (100, 16, 16, 32), (200, 12, 30, 72), (100, 32, 32, 64)]


class Table(NamedTuple):
    title: str
    kind: str  # the function that each contender provides
    peers: list[str]
    cells: list[str]
    shapes: list[tuple[int, int, int, int]]
    widest: int | None = 512  # for drawn shapes; None keeps the listed ones

    def rows(self, seed):
        if seed is None or self.widest is None:
            shapes = self.shapes
        else:
            draw = random.Random(f"{seed} {self.title}")
            bounds = (35, 1000), (1, 64), (4, self.widest), (20, self.widest)
            shapes = [
                [round(math.exp(draw.uniform(*map(math.log, pair)))) for pair in bounds]
                for _ in self.shapes
            ]
        return [Row(self.cells[i % len(self.cells)], *shape) for i, shape in enumerate(shapes)]


OWN = ["peephole", "layer-norm", "multiplicative"]
TABLES = {
    "lstm": Table("LSTM, forward and backward", "layer", ["torch", "jax"], ["lstm"], ROUND + ODD),
    "gru": Table("GRU, forward and backward", "layer", ["torch", "jax"], ["gru"], ROUND + ODD),
    "rnn": Table("RNN, forward and backward", "layer", ["torch", "jax"], ["rnn"], ROUND + ODD),
    "own": Table("Your own cell through scan", "own_cell", ["torch", "jax"], OWN, ROUND + ODD),
    "inference": Table(
        "LSTM under no_grad", "inference", ["torch", "jax", "onnxruntime"], ["lstm"], ROUND + ODD
    ),
    "loop": Table("A hand-written loop", "loop", ["torch", "autograd"], ["lstm", "gru"], SMALL, 72),
    "language": Table(
        "A language model's update",
        *("language", ["torch"], ["lstm"], [(64, 32, 65, 256), (64, 32, 5000, 256)], None),
    ),
    "stream": Table(
        "One token at a time",
        *("stream", ["torch"], ["lstm"], [(100, 1, 32, n) for n in (64, 256, 512)], None),
    ),
}


def measure(library, kind, threads, seconds, rows):
    # These two would hold NumPy's BLAS to an older processor's kernels.
    env = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("worker.py")],
        input=json.dumps([library, kind, threads, seconds, rows]),
        env=env | {"OMP_NUM_THREADS": str(threads)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout)


def compare(table, rows, seconds):
    """For each row: minigrad's measurement, and each peer's at its best thread count."""
    ours = measure("minigrad", table.kind, CORES, seconds, rows)
    peers = [{} for _ in rows]
    for peer in table.peers:
        runs = [measure(peer, table.kind, threads, seconds, rows) for threads in {1, CORES}]
        for row, own, best, *theirs in zip(rows, ours, peers, *runs):
            best[peer] = min(theirs, key=lambda result: result["time"])
            for a, b in zip(own["check"], best[peer]["check"], strict=True):
                if not math.isclose(a, b, rel_tol=2e-3):
                    sys.exit(f"{peer} computes {b} where minigrad computes {a}, for {row}")
    return zip(rows, ours, peers)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_table(table, seed, seconds, sgemm):
    times = [f"{library} ms" for library in ["minigrad", *table.peers]]
    shape = "steps, batch, inputs, hidden"
    print_head(table.title, "cell", shape, *times, "ratio", "GFLOP/s", "of sgemm", "compile s")
    ratios = []
    for row, ours, peers in compare(table, table.rows(seed), seconds):
        ratios.append(min(peer["time"] for peer in peers.values()) / ours["time"])
        rate = row.flops(table.kind not in ("inference", "stream")) / ours["time"] / 1e9
        print_row(
            row.cell,
            ", ".join(map(str, row[1:])),
            *(f"{result['time'] * 1e3:.3g}" for result in [ours, *peers.values()]),
            f"**{ratios[-1]:.2f}**",
            *(["", ""] if table.kind == "language" else [f"{rate:.0f}", f"{rate / sgemm:.0%}"]),
            f"{max(ours['first'], 0):.2f}",
        )
    print(f"\nGeometric mean **{statistics.geometric_mean(ratios):.2f}**, least {min(ratios):.2f}.")


def print_memory():
    """A process has only one peak, so each row gets processes of its own."""
    print_head(
        "Peak memory of LSTM training", "steps, batch, inputs, hidden", "minigrad MB", "torch MB"
    )
    for shape in (100, 64, 128, 256), (50, 64, 512, 512), (1000, 64, 128, 256):
        rows = [Row("lstm", *shape)]
        peaks = [measure(library, "layer", CORES, 0, rows)[0] for library in ("minigrad", "torch")]
        print_row(", ".join(map(str, shape)), *(f"{peak['megabytes']:.0f}" for peak in peaks))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = [*TABLES, "memory"]
    parser.add_argument("tables", nargs="*", default=names, help=f"any of: {' '.join(names)}")
    parser.add_argument("--seed", type=int, help="draw fresh shapes from this seed")
    parser.add_argument("--seconds", type=float, default=0.4, help="spent timing each row")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(names):
        parser.error(f"no such table: {' '.join(unknown)}")

    (product,) = measure("minigrad", "sgemm", CORES, options.seconds, [Row("", 1, 1, 1, 2048)])
    sgemm = 2 * 2048**3 / product["time"] / 1e9
    print(f"{CORES} cores; NumPy's sgemm at 2048 × 2048 reaches {sgemm:.0f} GFLOP/s.")
    for name in options.tables:
        if name == "memory":
            print_memory()
        else:
            print_table(TABLES[name], options.seed, options.seconds, sgemm)


if __name__ == "__main__":
    main()
