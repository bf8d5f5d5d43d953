"""A pure step compiles, whatever lies within its reach. Any PlainLoopWarning is an error here."""

import argparse
import collections
import contextlib
import functools
import io
import logging
import os
import pathlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from minigrad.loops import audit, snapshot
from minigrad.models import LSTM, Module


def a_frame():
    return pytest.importorskip("pandas").DataFrame({"leak": np.full(100_000, 0.5), "name": "a"})


def a_torch_model():
    torch = pytest.importorskip("torch")
    model = torch.nn.LSTM(64, 64)
    return model, torch.optim.Adam(model.parameters()), torch.ones(1000, 1000)


def a_progress_bar():
    return pytest.importorskip("tqdm").tqdm(range(9), file=io.StringIO())


def a_layer_in_training():
    layer = LSTM(2, 3)
    return layer, mg.optim.Adam(layer.parameters()), layer(np.ones((2, 2, 2)))


# What the model holds, and how its step gets 0.5 from that.
HELD = {
    "a logger": (lambda: logging.getLogger("quiet"), lambda log: log.debug("unheard") or 0.5),
    "a data set": (lambda: [(np.ones(9), str(i)) for i in range(10_000)], None),
    "a text": (lambda: [0.5] * 200_000, lambda numbers: numbers[7]),
    "a DataFrame": (a_frame, None),
    "a DataFrame that is read": (a_frame, lambda frame: float(frame["leak"].iloc[3])),
    "a torch model": (a_torch_model, None),
    "a torch number": (lambda: pytest.importorskip("torch").tensor(0.5), lambda t: t.item()),
    "a progress bar": (a_progress_bar, None),
    "a layer in training": (a_layer_in_training, None),
    "arguments": (lambda: argparse.Namespace(leak=0.5), lambda args: args.leak),
    "a cache": (lambda: functools.cache(lambda n: n / 2), lambda half: half(1)),
    "defaults": (
        lambda: collections.defaultdict(lambda: 0.5),
        lambda found: found.get(1) or found[1],
    ),
    "a path": (lambda: pathlib.Path("0.5"), lambda path: float(str(path))),
    "a pattern": (lambda: re.compile(r"[\d.]+"), lambda number: float(number.search("p=0.5")[0])),
    "a lock": (threading.Lock, lambda lock: lock.acquire() and (lock.release() or 0.5)),
    "a pool": (ThreadPoolExecutor, None),
    "an open file": (io.StringIO, None),
    "the environment": (lambda: os.environ, lambda found: float(found.get("MINIGRAD_LEAK", 0.5))),
    "an idle generator": (np.random.default_rng, None),
    "NumPy's switches": (lambda: np.errstate(all="ignore"), lambda quiet: quiet(lambda: 0.5)()),
    "a context": (lambda: contextlib.nullcontext(0.5), lambda context: context.__enter__()),
}


class Model(Module):
    def __init__(self, held, read):
        self.w, self.held, self.read = mg.tensor(2.0, requires_grad=True), held, read
        self.calls = 0

    def step(self, h, _):
        return h * self.w + (self.read(self.held) if self.read else 0.5), None


def test_a_data_set_that_the_step_never_mentions_gets_a_short_look():
    model = Model(None, None)
    model.examples = [(np.ones(1), i) for i in range(50_000)]
    assert (
        len(snapshot.Snapshot(model.step, snapshot.MOST_UNMENTIONED).facts)
        < snapshot.MOST_UNMENTIONED + 1000
    )


@pytest.mark.parametrize("name", HELD)
def test_a_pure_step_compiles_and_its_surroundings_are_searched_once(name, monkeypatch):
    looks, look = [], snapshot.Snapshot._look
    monkeypatch.setattr(snapshot.Snapshot, "_look", lambda *given: looks.append(1) or look(*given))
    audit._audit_of.cache_clear()
    make, read = HELD[name]
    model = Model(make(), read)
    for _ in range(3):
        looks.clear()
        model.calls += 1
        assert mg.scan(model.step, 1.0, steps=3)[0].item() == 11.5
    assert not looks
