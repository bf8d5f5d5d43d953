"""Remake every picture in the docs, and gallery.md: `python docs/make_pictures.py`."""

import re
import runpy
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import minigrad as mg
from minigrad import viz
from minigrad.models import GRU, LSTM, RNN, Embedding, Linear, Recurrent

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
    """A bar for each row of the first table in performance.md."""
    page = (FOLDER.parent / "performance.md").read_text("utf-8")
    rows = re.findall(r"^\| (.*?) \|.*\*\*([\d.]+)\*\* \| ([\d.]+) to ([\d.]+) \|", page, re.M)
    ratios = {title.replace("`", ""): [*map(float, numbers)] for title, *numbers in rows}

    chart = Figure(figsize=(8, 5.6), layout="constrained")
    axes = chart.subplots()
    for height, (mean, *ends) in enumerate(ratios.values()):
        axes.plot(ends, [height] * 2, color="#1d4ed8", alpha=0.35, lw=6, solid_capstyle="butt")
        axes.plot(mean, height, "|", color="#c2410c", ms=14, mew=3)
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128]
    axes.axvline(1, color="#64748b", lw=1)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(ratios)), ratios)
    axes.set_xlabel("speed against the fastest peer: range, and geometric mean")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return chart


def gallery():
    """The title of each cell, the file that defines it, and its output."""

    def example(file, name):
        return runpy.run_path(str(FOLDER.parents[1] / f"examples/gallery/{file}.py"))[name]

    mg.manual_seed(0)
    x = mg.tensor(sequence(3), dtype=np.float32, name="x")
    for layer in RNN, LSTM, GRU:
        yield layer.__name__, "models/cells.py", layer(3, 4)(x)[0]
    for title, file, name in [
        ("minGRU", "mingru", "MinGRU"),
        ("sLSTM", "slstm", "SLSTM"),
        ("mLSTM", "mlstm", "MLSTM"),
        ("Gated DeltaNet", "gated_deltanet", "GatedDeltaNet"),
        ("Spiking neurons", "spiking", "LIF"),
    ]:
        yield title, f"examples/gallery/{file}.py", Recurrent(example(file, name), 3, 4)(x)[0]
    mamba = example("mamba", "Mamba")(3, state_size=4, expand=1)
    yield "Mamba", "examples/gallery/mamba.py", mamba.selective_scan(x)
    decoder = example("attention", "AttentionDecoder")(6, 3, 4)
    logits, _ = decoder(
        mg.tensor(np.ones((1, 5, 3), np.float32), name="h"), np.array([[0], [1], [2]])
    )
    yield "Attention", "examples/gallery/attention.py", logits


def picture_of(title):
    return f"cell_{title.lower().replace(' ', '_')}.svg"


def gallery_page(cells):
    page = (
        "# Gallery\n\n"
        "One step of each cell, from `viz.draw(y, most_steps=1)` and `viz.equations(y)`.\n"
        "Each has a few units and one head. `python docs/make_pictures.py` writes this page.\n"
    )
    for title, file, y in cells:
        page += f"\n## [{title}](../{file})\n\n![One step](pictures/{picture_of(title)})\n"
        page += f"\n```text\n{viz.equations(y)}\n```\n"
    return page


PICTURES = [lstm, language_model, long_run, worked, general]

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for picture in PICTURES:
        mg.manual_seed(0)
        picture().save(FOLDER / f"{picture.__name__}.svg")
    cells = [*gallery()]
    for title, _, y in cells:
        viz.draw(y, most_steps=1).save(FOLDER / picture_of(title))
    (FOLDER.parent / "gallery.md").write_text(gallery_page(cells), "utf-8", newline="\n")
    speed().savefig(FOLDER / "speed.png", dpi=150)
