"""`mg.random`: each distribution, independence, and what a seed repeats."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg

N = 100_000
NOISE = 4.5 / math.sqrt(N)  # standard errors that chance exceeds about once in 100,000 times

DRAWS = {
    "uniform": lambda: mg.random.uniform(64),
    "normal": lambda: mg.random.normal(64),
    "bernoulli": lambda: mg.random.bernoulli(0.5, 64),
    "categorical": lambda: mg.random.categorical([[0, 1, 0]] * 64),
}


@pytest.fixture(autouse=True)
def seeded():
    mg.manual_seed(0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "draw, cdf",
    [
        (mg.random.uniform, lambda x: x),
        (mg.random.normal, np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2)),
    ],
)
def test_kolmogorov_smirnov(draw, cdf, dtype):
    x = draw(N, dtype=dtype).numpy()
    places = cdf(np.sort(x).astype(float))
    assert x.dtype == dtype and places[0] > 0 and places[-1] < 1
    assert np.abs(places - np.arange(N) / N).max() < 2.3 / math.sqrt(N)


def test_bernoulli_and_categorical_follow_their_probabilities():
    p = np.array([0, 0.1, 0.3, 0.6, 1])
    coins = mg.random.bernoulli(p, (N, 5)).numpy()
    assert coins.dtype == bool and not coins[:, 0].any() and coins[:, -1].all()
    assert_allclose(coins.mean(0), p, atol=NOISE / 2)

    logits = np.tile([-np.inf, *np.log(p[1:4]) + 50], (N, 1))
    counts = np.bincount(mg.random.categorical(logits).numpy())
    assert counts[0] == 0
    assert_allclose(counts / N, p[:4], atol=NOISE / 2)


def test_neighbours_draws_and_seeds_are_independent():
    first, second = (mg.random.uniform((N + 1, 2)).numpy() for _ in range(2))
    mg.manual_seed(1)
    other = mg.random.uniform((N + 1, 2)).numpy()
    series = [first[:-1, 0], first[1:, 0], first[:-1, 1], *second[:-1].T, *other[:-1].T]
    for values in np.array(series), (np.array(series) - 0.5) ** 2:
        assert_allclose(np.corrcoef(values), np.eye(len(series)), atol=NOISE)


def test_single_numbers_in_a_row_are_independent():
    x = np.array([mg.random.uniform().item() for _ in range(2000)])
    assert abs(x.mean() - 0.5) < 0.03 and abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 0.1


@pytest.mark.parametrize("name", DRAWS)
def test_a_seed_repeats_the_draws(name):
    def run(seed):
        mg.manual_seed(seed)
        return [DRAWS[name]().tolist() for _ in range(2)]

    first, second = run(3)
    assert first != second
    assert [first, second] == run(3) != run(4)


@pytest.mark.parametrize("name", DRAWS)
def test_a_scan_draws_what_a_loop_does(name):
    draw = DRAWS[name]
    expected = [draw().numpy() for _ in range(4)]
    mg.manual_seed(0)
    _, drawn = mg.scan(lambda s, _: (s, draw()), 0.0, steps=3)
    assert_allclose(drawn.numpy(), expected[:3], atol=1e-5)
    assert_array_equal(draw().numpy(), expected[3])


@pytest.mark.parametrize(
    "draw, message",
    [
        (lambda: mg.random.uniform(-1), "shape -1"),
        (lambda: mg.random.normal(2, int), "must be a float"),
        (lambda: mg.random.bernoulli(1.5), "not 1.5"),
        (lambda: mg.random.bernoulli([0.5, np.nan]), "not nan"),
        (lambda: mg.random.categorical([0, np.nan]), "not nan"),
    ],
)
def test_bad_input_names_its_cause(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()
