"""What a function under jit reaches in a roundabout way, or changes in place."""

import argparse
import collections
import dataclasses
import functools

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


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Options(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


@pytest.mark.parametrize("make", [Slotted, lambda: Options(scale=1.0), argparse.Namespace])
def test_a_setting_stays_live_in_any_kind_of_record(make):
    options = make()
    jitted = mg.jit(functools.partial(lambda given, x: x * getattr(given, "scale", 1.0), options))
    assert [jitted(mg.tensor(1.0)).item() for _ in range(4)] == [1] * 4
    options.scale = 2.0
    assert jitted(mg.tensor(1.0)).item() == 2


class Forwarding:
    def __init__(self, values):
        self.values = values

    def __getattr__(self, name):
        return self.values[name]


HOLDERS = {
    "beside a long list": lambda d: (d.update(words=[0] * 999), lambda x: x * d["k"]),
    "nested": lambda d: (far := {"a": [{"b": [d]}]}, lambda x: x * far["a"][0]["b"][0]["k"]),
    "forwarded": lambda d: (options := Forwarding(d), lambda x: x * options.k),
    "all at once": lambda d: (None, lambda x: x * sum(d.values())),
}


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_setting_stays_live_in_any_dict(kind, holder):
    jitted = mg.jit(HOLDERS[holder](settings := kind(k=1.0))[1])
    assert [jitted(mg.tensor(1.0)).item() for _ in range(4)] == [1] * 4
    settings["k"] = 2.0
    assert jitted(mg.tensor(1.0)).item() == 2


def test_so_does_one_in_a_set_or_under_a_computed_name():
    options, frozen = argparse.Namespace(w_kl=1.0), set()
    jitted = mg.jit(lambda x, term="kl": x * getattr(options, f"w_{term}") * len(frozen))
    assert [jitted(mg.tensor(1.0)).item() for _ in range(4)] == [0] * 4
    frozen.add("encoder")
    assert jitted(mg.tensor(1.0)).item() == 1
    options.w_kl = 2.0
    assert jitted(mg.tensor(1.0)).item() == 2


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


def mask_of_a_row(w, x):
    mask = x > 9
    row = mask[0]
    row |= x[1] > 0
    (w * mask).sum().backward()


def under_a_view(w, x):
    y = x + 0
    turned = y.T
    y += 1
    (w * turned).sum().backward()


def second_name(w, x):
    y = z = x + 0
    y += 1
    (w * z).sum().backward()


def kept_dtype(w, x):
    y = x.astype(np.float16)
    y += np.full(2, 1e-4)
    (w * y).sum().backward()


def copy_in_the_same_dtype(w, x):
    y = x.astype(float)
    y /= 255
    (w * y).sum().backward()


def into_out(w, x):
    y = x - 2
    np.maximum(y, 0, out=y)
    (w * y).sum().backward()


def clipped_by_hand(w, x):
    (w * x).sum().backward()
    w.grad /= np.sqrt(w.grad.ravel() @ w.grad.ravel())


def changed_by(function):
    w, x = mg.tensor(np.ones((2, 2)), True), np.array([[1.0, 2], [3, 4]])
    for _ in range(3):
        function(w, x)
    return w.grad, x


@pytest.mark.parametrize(
    "function",
    [
        rows_of_a_gradient,
        item_of_a_row,
        filled_gradient,
        column_of_an_argument,
        mask_of_a_row,
        under_a_view,
    ],
)
def test_a_write_into_shared_memory_falls_back(function):
    with pytest.warns(mg.PlainLoopWarning, match=r"changes an array in place \(.*line \d+"):
        np.testing.assert_equal(changed_by(mg.jit(function)), changed_by(function))


@pytest.mark.parametrize(
    "function", [second_name, kept_dtype, copy_in_the_same_dtype, into_out, clipped_by_hand]
)
def test_a_write_into_a_whole_array_compiles(function):
    np.testing.assert_allclose(changed_by(mg.jit(function)), changed_by(function), rtol=1e-12)


def test_adding_to_a_tensor_only_rebinds_its_name():
    w = mg.tensor([1.0, 2.0])

    @mg.jit
    def both(x):
        y = z = w * x
        y += 1
        return y, z

    assert [each.tolist() for each in both(np.ones(2))] == [[2, 3], [1, 2]]


def test_what_a_scan_a_gradient_or_a_layer_makes_of_an_array_is_a_tensor():
    def doubled(x):
        made = [
            mg.grad(lambda z: (z * z).sum(), x),
            mg.scan(lambda h, u: (h + u, h + u), x[0], x)[1],
            mg.models.Dropout(0.0)(x),
        ]
        for each in made:
            each *= 2
        return [*made, mg.tensor(x)]

    for got, expected in zip(mg.jit(doubled)(np.ones(2)), doubled(np.ones(2)), strict=True):
        assert got.tolist() == expected.tolist()


def test_a_counter_may_share_its_name_with_a_method_that_is_called():
    w = mg.tensor(1.0, True)
    state = argparse.Namespace(optimizer=mg.optim.SGD([w], lr=1.0))

    @mg.jit
    def update():
        w.grad = np.ones(())
        state.optimizer.step()

    for state.step in range(2 * jit.MOST_RETRACES):
        update()
    assert w.item() == 1 - 2 * jit.MOST_RETRACES


def test_a_setting_that_keeps_changing_is_named():
    options = argparse.Namespace()
    scaled = mg.jit(lambda x: x * options.beta)
    with pytest.warns(mg.PlainLoopWarning, match="because beta is new on every call"):
        for options.beta in range(2 * jit.MOST_RETRACES):
            assert scaled(mg.tensor(1.0)).item() == options.beta


def test_among_many_shapes_only_those_that_recur_are_traced(monkeypatch):
    traced, real = [], jit.Jit._trace
    monkeypatch.setattr(jit.Jit, "_trace", lambda *given: traced.append(1) or real(*given))
    total = mg.jit(lambda x: x.relu().sum())
    for size in range(1, 100):
        assert total(np.ones(size)).numpy() == size
    assert len(traced) == jit.FEW_SHAPES
    for _ in range(2 * jit.WORTH_TRACING):
        assert total(np.ones(99)).item() == 99
    assert len(traced) == jit.FEW_SHAPES + 2  # a trace, and its audit
