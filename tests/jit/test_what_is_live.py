"""What a function under jit reaches in a roundabout way, or changes in place."""

import argparse

import numpy as np
import pytest

import minigrad as mg
from minigrad.loops import jit
from minigrad.models import Module

SCALE, MASK = 1.0, np.ones(())


def scaled(x):
    return x * SCALE


class Base(Module):
    def forward(self, x):
        return x * SCALE


class Child(Base):
    def forward(self, x):
        return super().forward(x)


STAGES = [scaled]


@pytest.mark.parametrize(
    ("function", "more"),
    [
        (Child(), ()),
        (lambda x, stage: stage(x), (scaled,)),
        (lambda x: STAGES[0](x), ()),
        (lambda x, stage=scaled: stage(x), ()),
        (lambda x, *, mask=MASK: x * mask, ()),
    ],
)
def test_a_setting_that_is_reached_indirectly_stays_live(function, more, monkeypatch):
    jitted = mg.jit(function)
    for scale in 2.0, 2.0, 2.0, 2.0, 1.0:
        monkeypatch.setitem(globals(), "SCALE", scale)
        MASK[...] = scale
        assert jitted(mg.tensor(3.0), *more).item() == 3 * scale


class Trainer:
    factor = 1.0

    def __init__(self):
        self.options, self.count = argparse.Namespace(scale=1.0), 0

    def scaled(self, x):
        return x * self.options.scale * self.factor

    @mg.jit
    def update(self, x):
        return self.scaled(x)


@pytest.mark.parametrize(
    "jitted",
    [lambda t: t.update, lambda t: mg.jit(t.scaled), lambda t: mg.jit(lambda x: t.scaled(x))],
)
def test_the_attributes_that_it_mentions_of_any_object_stay_live(jitted, monkeypatch):
    function = jitted(trainer := Trainer())

    def results():
        found = set()
        for trainer.count in range(2 * jit.MOST_RETRACES):  # which it does not mention
            found.add(function(mg.tensor(1.0)).item())
        return found

    assert results() == {1}
    trainer.options.scale = 2.0
    assert results() == {2}
    monkeypatch.setattr(Trainer, "factor", 3.0)
    assert results() == {6}
    trainer.factor = 5.0
    assert results() == {10}


def rows_of_a_gradient(w, x):
    (w * x).sum().backward()
    for row in w.grad:
        row /= row.max()


def item_of_a_row(w, x):
    (w * x).sum().backward()
    w.grad[0][1] = 0


def filled_gradient(w, x):
    (w * x).sum().backward()
    w.grad.fill(7)


def column_of_an_argument(w, x):
    first = x[:, 0]
    first -= 1
    (w * x).sum().backward()


def second_name(w, x):
    y = z = x + 0
    y += 1
    (w * z).sum().backward()


def kept_dtype(w, x):
    y = x.astype(np.float16)
    y += np.full(2, 1e-4)
    (w * y).sum().backward()


@pytest.mark.parametrize(
    "function",
    [
        rows_of_a_gradient,
        item_of_a_row,
        filled_gradient,
        column_of_an_argument,
        second_name,
        kept_dtype,
    ],
)
def test_an_array_changes_in_place_as_in_numpy(function):
    def results(function):
        w, x = mg.tensor(np.ones((2, 2)), True), np.array([[1.0, 2], [3, 4]])
        for _ in range(3):
            function(w, x)
        return w.grad.tolist(), x.tolist()

    with pytest.warns(mg.PlainLoopWarning, match=r"changes an array in place \(.*line \d+"):
        assert results(mg.jit(function)) == results(function)


def test_adding_to_a_tensor_only_rebinds_its_name():
    w = mg.tensor([1.0, 2.0])

    @mg.jit
    def both(x):
        y = z = w * x
        y += 1
        return y, z

    assert [each.tolist() for each in both(np.ones(2))] == [[2, 3], [1, 2]]


def test_among_many_shapes_only_those_that_recur_are_traced(monkeypatch):
    traced, real = [], jit.Jit._trace
    monkeypatch.setattr(jit.Jit, "_trace", lambda *given: traced.append(1) or real(*given))
    total = mg.jit(lambda x: (x * x).sum())
    for size in range(1, 100):
        assert total(mg.tensor(np.ones(size))).item() == size
    assert len(traced) == jit.FEW_SHAPES
    for _ in range(2 * jit.WORTH_TRACING):
        assert total(mg.tensor(np.ones(99))).item() == 99
    assert len(traced) == jit.FEW_SHAPES + 2  # a trace, and its audit
