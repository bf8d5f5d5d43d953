"""Times minigrad beside PyTorch, JAX, ONNX Runtime, autograd and NumPy, on Linux.

    pip install ".[peers]"
    python benchmarks/speed.py                           every table
    python benchmarks/speed.py lstm --seed 7             one table, on shapes drawn at random
    python benchmarks/speed.py papers --only mamba ctc   some of its rows

Each library runs in its own process, and each peer at its best thread count. They take turns row by
row, since a machine's speed drifts. A ratio is the fastest peer's median time over minigrad's.
Results are compared before any time is believed.
To profile one row, see `trial` in tables.py.
"""

import argparse
import functools
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path

from equations import Row
from tables import TABLES

CORES = len(os.sched_getaffinity(0))


def measure(library, kind, threads, seconds, rows):
    """Time each row when it is asked for. If a row kills the worker, a new one takes the rest."""
    # These two would hold NumPy's BLAS to an older processor's kernels.
    env = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    env["OMP_NUM_THREADS"] = str(threads)
    while rows:
        job = json.dumps([library, kind, threads, seconds, rows])
        command = [sys.executable, Path(__file__).with_name("worker.py"), job]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(command, env=env, **pipes) as worker:
            while rows and worker.stdin.write(b"\n") and (line := worker.stdout.readline()):
                rows = rows[1:]
                yield json.loads(line)
        if rows:
            rows = rows[1:]
            yield {"error": f"its process ended with status {worker.returncode}"}


def at_its_best(peer, kind, seconds, rows):
    """A peer's result for each row, at its best thread count."""
    runs = [measure(peer, kind, threads, seconds, rows) for threads in {1, CORES}]
    return (min(results, key=lambda result: result.get("time", 0)) for results in zip(*runs))


def faults(results, tolerance):
    """Why a row's times cannot be believed."""
    if errors := [f"{name} fails: {r['error']}" for name, r in results.items() if "error" in r]:
        return errors
    return [
        f"{name} computes {b:.6g} where minigrad computes {a:.6g}"
        for name, result in results.items()
        for a, b in zip(results["minigrad"]["check"], result["check"], strict=True)
        if not math.isclose(a, b, rel_tol=tolerance)
    ][:1]


@functools.cache
def sgemm(seconds):
    """The GFLOP/s of NumPy's large product, as the measure of the machine."""
    (product,) = measure("numpy", "sgemm", CORES, seconds, [Row("", 1, 1, 1, 2048)])
    rate = 2 * 2048**3 / product["time"] / 1e9
    print(f"\n{CORES} cores; NumPy's sgemm at 2048 × 2048 reaches {rate:.0f} GFLOP/s.")
    return rate


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_table(table, rows, seconds):
    """Return whether every row ran and agreed."""
    libraries = ["minigrad", *table.peers]
    limit = table.flops and sgemm(seconds)
    columns = [f"{library} {'µs' if table.per_step else 'ms'}" for library in libraries]
    columns += ["ratio", *(["GFLOP/s", "of sgemm"] if table.flops else []), "compile s"]
    print_head(table.title, "cell", "steps, batch, inputs, hidden", *columns)

    peers = [at_its_best(peer, table.kind, seconds, rows) for peer in table.peers]
    ratios, notes = [], []
    for ours, row, *theirs in zip(
        measure("minigrad", table.own_kind or table.kind, CORES, seconds, rows), rows, *peers
    ):
        shape, results = ", ".join(map(str, row[1:])), dict(zip(libraries, [ours, *theirs]))
        wrong = faults(results, table.tolerance)
        warned = [f"minigrad warns: {message}" for message in ours.get("warnings", [])]
        notes += [f"- {row.cell} ({shape}): {note}" for note in wrong + warned]
        if wrong:
            print_row(f"{row.cell} **fails**", shape, *[""] * len(columns))
            continue
        ratios.append(min(peer["time"] for peer in theirs) / ours["time"])
        unit = 1e6 / row.steps if table.per_step else 1e3
        cells = [f"{result['time'] * unit:.3g}" for result in results.values()]
        cells.append(f"**{ratios[-1]:.2f}**")
        if table.flops:
            rate = table.flops(row) / ours["time"] / 1e9
            cells += [f"{rate:.0f}", f"{rate / limit:.0%}"]
        name = f"{row.cell} **warns**" if warned else row.cell
        print_row(name, shape, *cells, f"{max(ours['first'], 0):.2f}")

    if ratios:
        mean = statistics.geometric_mean(ratios)
        part = "" if len(ratios) == len(rows) else f", of only {len(ratios)} rows in {len(rows)}"
        print(
            f"\nGeometric mean **{mean:.2f}**, from {min(ratios):.2f} to {max(ratios):.2f}{part}."
        )
    if notes:
        print("", *notes, sep="\n")
    return len(ratios) == len(rows)


def print_memory():
    """A process has only one peak, so each row gets processes of its own."""
    print_head(
        "Peak memory of LSTM training", "steps, batch, inputs, hidden", "minigrad MB", "torch MB"
    )
    for shape in (100, 64, 128, 256), (50, 64, 512, 512), (1000, 64, 128, 256):
        rows = [Row("lstm", *shape)]
        peaks = [
            peak for own in ("minigrad", "torch") for peak in measure(own, "layer", CORES, 0, rows)
        ]
        cells = [peak.get("error") or f"{peak['megabytes']:.0f}" for peak in peaks]
        print_row(", ".join(map(str, shape)), *cells)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = [*TABLES, "memory"]
    parser.add_argument("tables", nargs="*", default=names, help=f"any of: {' '.join(names)}")
    parser.add_argument("--only", nargs="+", default=[], metavar="CELL", help="just these rows")
    parser.add_argument("--seed", type=int, help="draw fresh shapes from this seed")
    parser.add_argument("--seconds", type=float, default=0.4, help="spent timing each row")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(names):
        parser.error(f"no such table: {' '.join(unknown)}")
    tables = [TABLES[name] for name in options.tables if name != "memory"]
    cells = dict.fromkeys(row.cell for table in tables for row in table.listed)
    if unknown := set(options.only) - set(cells):
        parser.error(f"no such row: {' '.join(unknown)}; there are {' '.join(cells)}")

    agreed = True
    for table in tables:
        if rows := [row for row in table.rows(options.seed) if row.cell in (options.only or cells)]:
            agreed &= print_table(table, rows, options.seconds)
    if "memory" in options.tables and not options.only:
        print_memory()
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
