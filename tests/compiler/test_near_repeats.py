"""A scan that is almost the one before it must not be taken for it."""

import numpy as np
import pytest

import minigrad as mg


@pytest.mark.parametrize(
    ("settings", "read"),
    [
        pytest.param([1, True], lambda flag: 2 if flag is True else 3, id="type"),
        pytest.param([np.ones((2, 3)), np.ones((3, 2))], len, id="shape"),
        pytest.param([{"gain": 2}, {"bias": 2}], lambda d: d.get("gain", 3), id="keys"),
    ],
)
def test_settings_with_equal_contents(settings, read):
    def run(setting):
        return mg.scan(lambda s, _: (s * read(setting), None), 1.0, steps=1)[0].item()

    assert [*map(run, settings)] == [*map(read, settings)]


def test_steps_that_differ_in_a_keyword_default():
    steps = [lambda s, _, *, gain=gain: (s * gain, None) for gain in (2, 3)]
    assert [mg.scan(step, 1.0, steps=1)[0].item() for step in steps] == [2, 3]


def test_training_after_inference_respects_no_grad_in_the_step():
    def step(s, _):
        with mg.no_grad():
            held = s * 1
        return s * held, None

    s = mg.tensor(3.0, requires_grad=True)
    with mg.no_grad():
        mg.scan(step, s, steps=1)
    assert mg.grad(mg.scan(step, s, steps=1)[0], s).item() == 3


def test_lengths_are_checked_against_a_step_that_has_run_without_them():
    def step(s, x):
        return s + x, x.sum()

    state, xs = np.zeros((2, 3)), np.ones((4, 2, 3))
    mg.scan(step, state, xs)
    with pytest.raises(ValueError, match="rows on axis 0"):
        mg.scan(step, state, xs, lengths=[4, 2])
