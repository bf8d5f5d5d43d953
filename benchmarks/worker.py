"""Times one library on some rows, in a process of its own. Prints a line of JSON for each.

It starts on a row when it reads a line.
"""

import importlib
import json
import os
import statistics
import sys
import time
import traceback
import warnings
from pathlib import Path

from equations import Row


def megabytes(field):
    """A figure from Linux's account of this process, such as VmHWM, its peak memory."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def measure(trial, seconds):
    def timed():
        trial.between()
        start = time.perf_counter()
        result = trial.run()
        return time.perf_counter() - start, result

    before = megabytes("VmRSS")
    first, result = timed()
    check = trial.check(result)
    del result
    times, end = [], time.perf_counter() + seconds
    while len(times) < 6 or time.perf_counter() < end:
        times.append(timed()[0])
    median = statistics.median(times[len(times) // 4 :])
    peak = megabytes("VmHWM") - before
    return {"time": median, "first": first - median, "megabytes": peak, "check": check}


def maker(library, kind):
    """The function from a row to its trial."""
    return getattr(importlib.import_module(f"contenders.with_{library}"), kind)


def attempt(make, row, seconds):
    """The measurement with its warnings, or else what went wrong."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            result = measure(make(row), seconds)
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
    return result | {"warnings": sorted({str(warning.message) for warning in caught})}


if __name__ == "__main__":
    library, kind, threads, seconds, rows = json.loads(sys.argv[1])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])  # JAX has no other switch
    results, sys.stdout = sys.stdout, sys.stderr  # whatever a library prints is no result
    make = maker(library, kind)
    if not seconds:  # memory is wanted, and loading a library's own code should not count
        make(Row(rows[0][0], 2, 2, 2, 2)).run()
    for row, _ in zip(rows, sys.stdin):  # each waits for its turn
        result = attempt(make, Row(*row), seconds)
        time.sleep(0.2)  # until this library's threads have stopped spinning
        print(json.dumps(result), file=results, flush=True)
