"""What falls back names the op or the reading, and the user's line."""

import copy
import logging
import math

import numpy as np
import pytest

import minigrad as mg

w = mg.tensor(np.ones(3), requires_grad=True)
on_arrays = mg.defop("bits", lambda x: x.view(np.int64) * 1.0, None)
sinh = mg.defop("sinh", np.sinh, lambda g, y, x: g * mg.sqrt(1 + y * y))
double = mg.defop("double", lambda x: x * 2, lambda g, y, x: g * np.cosh(x))

READS = "it reads the value of a tensor, by "
CAUSES = {
    READS + "an `if`, or bool()": lambda h: h.sum() > 0 or None,
    READS + "item()": lambda h: h.sum().item(),
    READS + "float()": lambda h: math.tanh(h.sum()),
    READS + "numpy()": lambda h: h.numpy(),
    READS + "tolist()": lambda h: h.tolist(),
    READS + "printing it": lambda h: logging.makeLogRecord({"msg": h}).getMessage(),
    READS + "format()": lambda h: f"{h.sum():.2f}",
    "it reads the graph of a tensor, by copying it": lambda h: copy.copy(h),
    READS + "using it as a Python integer": lambda h: "abc"[mg.argmax(h)],
    READS + "slicing with it": lambda h: h[: mg.argmax(h)],
    READS + "making an array of it, where mg.stack would join a list": lambda h: h + list(h),
    READS + "np.sort(...)": lambda h: np.sort(h),
    "it reads the graph of a tensor, by .requires_grad": lambda h: h.requires_grad,
    "it reads the graph of a tensor, by backward()": lambda h: (h * w).sum().backward(),
    "mg.grad(y, x), though mg.grad(f, x) would compile": lambda h: mg.grad((h * w).sum(), w),
    "it uses register_hook()": lambda h: (h * w).register_hook(print),
    "it uses retain_grad()": lambda h: (h * w).retain_grad(),
    "it uses assign()": lambda h: w.assign(np.ones(3)),
    "it uses .grad": lambda h: setattr(w, "grad", None),
    "it uses manual_seed()": lambda h: mg.manual_seed(0),
    "it prints, or uses a file or the like, by print()": lambda h: print(end=""),
    "index is given a mask, on which a shape depends; use mg.where or integers": lambda h: h[h > 0],
    f"sinh cannot be traced: in its forward, {READS}np.sinh(...)": lambda h: sinh(h),
    f"double cannot be traced: in its rule, {READS}np.cosh(...)": lambda h: double(h),
    "in its forward, a tensor has no attribute 'view'": lambda h: on_arrays(h),
}
if np.dtype("g").itemsize > 8:
    CAUSES[f"astype uses {np.dtype('g')}, which has no native form"] = lambda h: h.astype("g")


@pytest.mark.parametrize("cause", CAUSES)
def test_the_warning_names_the_cause_and_the_line(cause):
    part = CAUSES[cause]

    def step(h, _):
        part(h)
        return h * 2, None

    with pytest.warns(mg.PlainLoopWarning) as warned:
        assert mg.scan(step, np.ones(3), steps=3)[0].tolist() == [8] * 3
    assert [each.filename for each in warned] == [__file__]
    assert f"{cause} ({__file__}, line {part.__code__.co_firstlineno}). " in str(warned[0].message)


def test_numpys_argmax_compiles():
    _, ys = mg.scan(lambda h, _: (-h, np.argmax(h)), np.arange(3.0), steps=2)
    assert ys.tolist() == [2, 0]


def test_a_number_as_an_axis_is_told_of_maximum():
    with pytest.raises(TypeError, match=r"mg\.maximum"):
        mg.scan(lambda h, _: (mg.max(h, 0.0), None), np.ones(3), steps=2)


def test_a_spike_that_widens_a_float32_state_is_told_why():
    with pytest.raises(ValueError, match=r"\(v > 1\)\.astype\(v\.dtype\)"):
        mg.scan(lambda v, _: (v - (v > 1) * 1.0, None), np.ones(3, np.float32), steps=2)
