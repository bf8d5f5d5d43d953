import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

CLAIMS = {
    "plain_rnn": lambda v: max(v["summed"], v["online"]) < 0.1 * v["squared_loss"](v["Y"], 0),
    "own_cell": lambda v: v["text"] == " sat on the mat. ",
    "forecast": lambda v: v["error"] < v["naive_error"] / 3,
    "classify": lambda v: v["accuracy"] >= 0.95,
    "pytorch_weights": lambda v: v["difference"] < 1e-5,
}


@pytest.mark.parametrize("name", CLAIMS)
def test_an_example_does_what_it_says(name):
    if "pytorch" in name:
        pytest.importorskip("torch")
    assert CLAIMS[name](runpy.run_path(str(EXAMPLES / f"{name}.py")))
