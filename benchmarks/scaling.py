"""What should cost no more than its twin, or ten times as much: `python benchmarks/scaling.py`."""

import itertools
import statistics
import time

import numpy as np
from worker import megabytes

import minigrad as mg
from minigrad.models import LSTM, RNNCell

rng = np.random.default_rng(0)


def ratio(first, second, rounds=7):
    """The median time of `first` over that of `second`, taken in turn."""
    times = {first: [], second: []}
    for _ in range(rounds):
        for job, own in times.items():
            start = time.perf_counter()
            job()
            own.append(time.perf_counter() - start)
    return statistics.median(times[first]) / statistics.median(times[second])


def training(steps, lengths=None, scale=1.0, checkpoint=False):
    lstm = LSTM(32, 128, checkpoint=checkpoint)
    x = rng.standard_normal((steps, 32, 32), np.float32)
    return lambda: (lstm(x, lengths=lengths)[0].sum() * scale).backward()


def new_lengths():
    lstm, lengths = LSTM(32, 128), itertools.count(101)
    x = rng.standard_normal((200, 32, 32), np.float32)
    return lambda: lstm(x[: next(lengths)])[0].sum().backward()


def by_hand(steps):
    cell, xs = RNNCell(8, 32), mg.tensor(rng.standard_normal((steps, 1, 8), np.float32))

    def job():
        state = cell.initial_state(1)
        for x in xs:
            state, _ = cell.step(state, x)
        state.sum().backward()

    return job


def memory_over_updates():
    lstm = LSTM(16, 72)
    optimizer = mg.optim.Adam(lstm.parameters())
    for update in range(1, 5001):
        steps, batch = rng.integers(5, 200), rng.integers(1, 17)
        lengths = rng.integers(1, steps + 1, batch) if update % 2 else None
        optimizer.zero_grad()
        x = rng.standard_normal((steps, batch, 16), np.float32)
        lstm(x, lengths=lengths)[0].sum().backward()
        optimizer.step()
        if update in (2500, 5000):
            yield megabytes("VmRSS")


if __name__ == "__main__":
    longer_by_hand = ratio(by_hand(10_000), by_hand(1000))  # while little else is in memory
    early, late = memory_over_updates()
    rows = {
        "1,000 steps against 100": ratio(training(1000), training(100)),
        "10,000 steps against 1,000": ratio(training(10_000), training(1000), 3),
        "a length that is new, against one that is not": ratio(new_lengths(), training(104)),
        "`lengths`, all full, against none": ratio(training(100, [100] * 32), training(100), 50),
        "`lengths` from 1 to 100, against none": ratio(
            training(100, rng.integers(1, 101, 32)), training(100), 50
        ),
        "gradients near 1e-38, against 1": ratio(training(100, scale=1e-38), training(100), 50),
        "`checkpoint` over 1,000 steps, against none": ratio(
            training(1000, checkpoint=True), training(1000)
        ),
        "a hand-written loop of 10,000 steps, against 1,000": longer_by_hand,
        "memory after 5,000 updates of varying sizes, against 2,500": late / early,
    }
    print("| | ratio |\n| --- | --- |")
    for name, value in rows.items():
        print(f"| {name} | {value:.2f} |")
