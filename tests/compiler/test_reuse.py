"""A recording is used again only if nothing that the step can read has changed."""

import os
import sys
import types
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad.loops.recording import Recording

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


def test_new_tensors_reuse_the_recording_and_are_not_kept(monkeypatch):
    run(mg.tensor(0.0, requires_grad=True), mg.tensor(0.0)).backward()
    monkeypatch.setattr(Recording, "call", None)
    a = mg.tensor(2.0, requires_grad=True)
    result = run(a, mg.tensor(3.0))
    assert (result.item(), mg.grad(result, a).item()) == (5, 1)
    watched = weakref.ref(a)
    del a, result
    assert watched() is None


def test_one_tensor_twice_is_not_two_tensors():
    same = mg.tensor(2.0)
    assert [run(same, same).item(), run(same, mg.tensor(5.0)).item()] == [4, 7]


def test_numbers_that_are_equal_but_not_the_same():
    results = [run(zero, -0.0).item() for zero in (0.0, -0.0)]
    assert np.signbit(results).tolist() == [False, True]
