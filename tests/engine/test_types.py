"""What an editor is told about the results of ops, losses and layers."""

from pathlib import Path

import pytest

import minigrad as mg

PROGRAM = """
from typing import assert_type

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.models import LSTM, Embedding, Linear, Module, RMSNorm

class Own(Module):
    def forward(self, x: Tensor) -> tuple[Tensor, int]:
        return x, 0

t, array = mg.tensor([1.0]), np.ones(1)
assert_type(mg.split(t, 1), list[Tensor])
assert_type(Own()(t), tuple[Tensor, int])
"""
TENSORS = [
    *("t + t", "2 * t", "-t", "t @ array", "t > 0", "t == 0", "t[0]", "t.T", "t.sum()", "t.tanh()"),
    *("mg.tanh(t)", "mg.maximum(0, t)", "mg.where(t > 0, t, 0)", "mg.mean(t, 0)", "mg.gelu(t)"),
    *("mg.concat([t, t])", "mg.einsum('i,i', t, t)", "t.detach()", "mg.random.normal(2)"),
    *("mg.mse_loss(array, t)", "mg.cross_entropy(t, 0)"),
    "mg.binary_cross_entropy_with_logits(t, t)",
    *("Linear(1, 1)(array)", "Embedding(1, 1)([0])", "RMSNorm(1)(t)", "LSTM(1, 1)(t)[0]"),
]


def test_results_are_known_to_be_tensors(monkeypatch, request):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.setenv("MYPY_CACHE_DIR", str(request.config.cache.mkdir("mypy")))
    monkeypatch.chdir(Path(mg.__file__).parents[1])
    program = PROGRAM + "".join(f"assert_type({each}, Tensor)\n" for each in TENSORS)
    report, errors, status = mypy.run(["--config-file=", "--follow-imports=silent", "-c", program])
    assert status == 0, report + errors
