"""Remake every picture in the docs: `python docs/make_pictures.py`."""

import re
import statistics
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import minigrad as mg
from minigrad import viz
from minigrad.models import GRU, LSTM, Embedding, Linear

FOLDER = Path(__file__).parent / "pictures"


def sequence(steps):
    return np.random.default_rng(0).normal(size=(steps, 1, 3))


def lstm():
    return viz.draw(LSTM(3, 4)(sequence(3)))


def language_model():
    tokens = np.array([[0], [1], [2], [3]])
    y, _ = GRU(3, 4)(Embedding(5, 3)(tokens[:-1]))
    return viz.draw(mg.cross_entropy(Linear(4, 5)(y), tokens[1:]))


def long_run():
    y, _ = LSTM(3, 4, dtype=np.float64)(sequence(1000))
    return viz.draw(y[-1], gradients=True)


def worked():
    w, u = mg.tensor(0.5, True, name="w"), mg.tensor(-0.8, True, name="u")
    S = 0.0
    for x in [1.0, 2.0, -1.0]:
        S = mg.tanh(w * x + u * S).named("S")
    return viz.draw((S - 1) ** 2, gradients=True, values=True)


def general():
    w = mg.tensor([0.5, -1.0], requires_grad=True, name="w")
    x = mg.tensor([2.0, 0.5], name="x")
    return viz.draw(((mg.tanh(w @ x) - 1) ** 2).named("loss"), gradients=True)


def speed():
    """A dot for each row in the tables of performance.md."""
    page = (FOLDER.parent / "performance.md").read_text("utf-8")
    tables = re.findall(r"^### (.*)\n((?:\n|\|.*\n)+)", page, re.M)
    ratios = {title: [*map(float, re.findall(r"\*\*([\d.]+)\*\*", rows))] for title, rows in tables}
    ratios = {title: values for title, values in ratios.items() if values}

    chart = Figure(figsize=(8, 3.2), layout="constrained")
    axes = chart.subplots()
    for height, values in enumerate(ratios.values()):
        mean = statistics.geometric_mean(values)
        axes.plot(values, [height] * len(values), "o", color="#1d4ed8", alpha=0.35, mew=0)
        axes.plot(mean, height, "|", color="#c2410c", ms=14, mew=3)
    ticks = [0.25, 0.5, 1, 2, 4, 8]
    axes.axvline(1, color="#64748b", lw=1)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(ratios)), ratios)
    axes.set_xlabel("speed against the fastest peer: each shape, and their geometric mean")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return chart


PICTURES = [lstm, language_model, long_run, worked, general]

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for picture in PICTURES:
        mg.manual_seed(0)
        picture().save(FOLDER / f"{picture.__name__}.svg")
    speed().savefig(FOLDER / "speed.png", dpi=150)
