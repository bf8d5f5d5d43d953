"""Remake every picture in the docs: `python docs/make_pictures.py`."""

from pathlib import Path

import numpy as np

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


def general():
    w = mg.tensor([0.5, -1.0], requires_grad=True, name="w")
    x = mg.tensor([2.0, 0.5], name="x")
    return viz.draw(((mg.tanh(w @ x) - 1) ** 2).named("loss"), gradients=True)


PICTURES = [lstm, language_model, long_run, general]

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for picture in PICTURES:
        mg.manual_seed(0)
        picture().save(FOLDER / f"{picture.__name__}.svg")
