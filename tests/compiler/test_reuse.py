"""Compiled code is used again, and nothing that a step reads goes stale."""

import argparse
import dataclasses
import functools
import logging
import os
import sys
import types
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad.models import Cell, LayerNorm

scale = 1.0


def a_global():
    return lambda: scale, lambda k: globals().update(scale=k)


def a_dict_in_a_list():
    settings = [{"scale": 1.0}]
    return lambda: settings[0]["scale"], lambda k: settings[0].update(scale=k)


def the_middle_of_a_long_list():
    numbers = [1.0] * 1000
    return lambda: numbers[500], lambda k: numbers.__setitem__(500, k)


def the_middle_of_an_array(size=9):
    array = np.ones(size)
    return lambda: float(array[size // 2]), lambda k: array.put(size // 2, k)


def the_middle_of_a_large_array():
    return the_middle_of_an_array(100_000)


def a_tensors_value():
    t = mg.tensor(1.0)
    return lambda: float(t), t.assign


def a_tensors_gradient():
    t = mg.tensor(1.0, requires_grad=True)
    return lambda: t.grad, lambda k: setattr(t, "grad", k)


def another_tensor():
    holder = types.SimpleNamespace()
    return lambda: holder.w, lambda k: setattr(holder, "w", mg.tensor(k))


def a_class_variable_behind_a_property():
    class Settings:
        level = 1.0

        @property
        def scale(self):
            return self.level

    settings = Settings()
    return lambda: settings.scale, lambda k: setattr(Settings, "level", k)


def a_replaced_method():
    class Settings:
        pass

    settings = Settings()
    return lambda: settings.scale(), lambda k: setattr(Settings, "scale", lambda self: k)


def a_slot():
    class Settings:
        __slots__ = ("scale",)

    settings = Settings()
    return lambda: settings.scale, lambda k: setattr(settings, "scale", k)


def a_module_variable():
    config = types.ModuleType("config")
    return lambda: config.scale, lambda k: setattr(config, "scale", k)


def a_module_imported_in_the_step():
    def read():
        import minigrad_test_config

        return minigrad_test_config.scale

    return read, lambda k: sys.modules.update(minigrad_test_config=types.SimpleNamespace(scale=k))


def the_environment():
    return lambda: float(os.environ["SCALE"]), lambda k: os.environ.update(SCALE=str(k))


def a_default_argument():
    def read(k=1.0):
        return k

    return read, lambda k: setattr(read, "__defaults__", (k,))


def a_byte_array():
    data = bytearray(1)
    return lambda: data[0], lambda k: data.__setitem__(0, int(k))


def a_global_behind_an_operator():
    class Scaler:
        def __mul__(self, other):
            return scale * other

    scaler = Scaler()
    return lambda: scaler * 1.0, lambda k: globals().update(scale=k)


def a_global_in_a_wrapper_of_a_library_function():
    @functools.wraps(mg.softmax)
    def read():
        return scale

    return read, lambda k: globals().update(scale=k)


def a_field_of_a_dataclass_with_slots():
    settings = dataclasses.make_dataclass("Settings", ["scale"], slots=True)(1.0)
    return lambda: settings.scale, lambda k: setattr(settings, "scale", k)


def a_subclass_of_a_number():
    class Level(int):
        pass

    holder = types.SimpleNamespace()
    return lambda: float(holder.level), lambda k: setattr(holder, "level", Level(k))


def an_attribute_that_only_a_library_method_mentions():
    class Norm(LayerNorm):
        pass

    norm = Norm(2, dtype=float)  # it divides ±1 by √(1 + eps)

    def read():
        return 1 / norm(mg.tensor([-1.0, 1.0]))[1]

    return read, lambda k: setattr(norm, "eps", k * k - 1)


SOURCES = [
    value for name, value in globals().copy().items() if name.startswith(("a_", "an", "the_"))
]


@pytest.mark.parametrize("source", [source for source in SOURCES if callable(source)])
def test_a_change_between_calls_is_seen(source, monkeypatch):
    monkeypatch.setenv("SCALE", "1")
    read, write = source()
    for k in 2.0, 2.0, 3.0, 2.0:
        write(k)
        assert mg.scan(lambda s, _: (s * read(), None), 1.0, steps=2)[0].item() == k * k


def run(a, b):
    return mg.scan(lambda s, _: (s * a + b, None), 1.0, steps=1)[0]


def test_new_tensors_reuse_the_code_and_are_not_kept(steps_run):
    run(mg.tensor(0.0, requires_grad=True), mg.tensor(0.0)).backward()
    a = mg.tensor(2.0, requires_grad=True)
    result = run(a, mg.tensor(3.0))
    assert (result.item(), mg.grad(result, a).item()) == (5, 1)
    assert len(steps_run) == 2  # one forward, and one backward
    watched = weakref.ref(a)
    del a, result
    assert watched() is None


class Trainer(Cell):
    def __init__(self):
        self.w, self.args = mg.tensor(2.0, requires_grad=True), argparse.Namespace(leak=0.5)
        self.logger, self.optimizer = logging.getLogger("trainer"), mg.optim.Adam([self.w])
        self.dataset = [np.ones(100) for _ in range(1000)]
        self.batches, self.epoch = iter(self.dataset), 0

    def step(self, s, _):
        return s * self.w + self.args.leak, None

    def chatty_step(self, s, _):
        self.logger.debug("nobody listens to this")
        if self.epoch > 99:
            print(s)
        return self.step(s, _)


def test_attributes_that_the_step_never_mentions_do_not_matter(steps_run):
    trainer = Trainer()
    assert mg.scan(trainer.chatty_step, 1.0, steps=2)[0].item() == 5.5
    mg.scan(trainer.step, 1.0, steps=2)
    trainer.epoch += 1
    next(trainer.batches)
    assert mg.scan(trainer.step, 1.0, steps=2)[0].item() == 5.5
    assert len(steps_run) == 1


def test_one_tensor_twice_is_not_two_tensors():
    same = mg.tensor(2.0)
    assert [run(same, same).item(), run(same, mg.tensor(5.0)).item()] == [4, 7]


def test_numbers_that_are_equal_but_not_the_same():
    results = [run(zero, -0.0).item() for zero in (0.0, -0.0)]
    assert np.signbit(results).tolist() == [False, True]
