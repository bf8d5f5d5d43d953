"""The speed-up of two one-thread ranks over one: `python benchmarks/parallel.py`.

It times the default `LanguageModel.fit`, without validation, on the same global batch.
"""

import os
import subprocess
import sys
import time
from pydoc_data.topics import topics
from statistics import median

import minigrad as mg
from minigrad.models import LanguageModel

BATCH_SIZES = 32, 128
ROWS, ROUNDS = 2560, 3  # rows of batches in each timing; timings, of which the median counts


def time_updates() -> None:
    """Run on each rank. Prints the seconds for an update at each batch size."""
    text = "\n".join(topics.values())[:20_000]
    for batch_size in BATCH_SIZES:
        model, steps = LanguageModel(), ROWS // batch_size
        options = {"batch_size": batch_size, "validation": 0, "progress": False}
        seconds = []
        for count in 4, 4, 4 + steps:  # the first compiles, and the second shows what a start costs
            start = time.perf_counter()
            model.fit(text, steps=count, **options)
            seconds.append(time.perf_counter() - start)
        if mg.parallel.rank() == 0:
            print((seconds[2] - seconds[1]) / steps)


def launch(ranks: int) -> list[float]:
    command = ["mpiexec", "-n", str(ranks), sys.executable, __file__, "--rank"]
    out = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=300)
    return [float(seconds) for seconds in out.split()]


def compare() -> None:
    rounds = [(launch(1), launch(2)) for _ in range(ROUNDS)]
    print("| batch | one rank | two ranks | speed-up |\n|---|---|---|---|")
    for i, batch_size in enumerate(BATCH_SIZES):
        one, two = (median(timing[i] for timing in timings) for timings in zip(*rounds))
        print(f"| {batch_size} | {one * 1e3:.1f} ms | {two * 1e3:.1f} ms | {one / two:.2f}× |")


if __name__ == "__main__":
    time_updates() if "--rank" in sys.argv else compare()
