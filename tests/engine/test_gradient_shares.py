"""Where a gradient is shared out or gathered, each tensor gets its own part, once."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg


def test_clip_passes_its_gradient_to_exactly_one_input():
    grid = np.array([*itertools.product([0.0, 1.0, 2.0], repeat=3)]).T
    inputs = [mg.tensor(column, requires_grad=True) for column in grid]
    mg.clip(*inputs).sum().backward()
    assert_array_equal(sum(x.grad for x in inputs), 1)


def test_repeated_picks_beside_a_mask_are_all_counted():
    x = mg.tensor(np.zeros((2, 3)), requires_grad=True)
    x[np.array([True, False]), [2, 2, 0]].sum().backward()
    assert_array_equal(x.grad, [[1, 0, 2], [0, 0, 0]])


USES = {
    "sum": (lambda a, b: (a + b) * 2, [2, 2], [2, 2]),
    "pick from a": (lambda a, b: a[0], [1, 0], [0, 0]),
    "pick from b": (lambda a, b: b[1], [0, 0], [0, 1]),
}


@pytest.mark.parametrize("order", [*itertools.permutations(USES)], ids=", ".join)
def test_picking_from_a_tensor_leaves_the_gradient_of_its_partner_in_a_sum_alone(order):
    a, b = (mg.tensor([1.0, 2.0], requires_grad=True) for _ in range(2))
    uses, for_a, for_b = zip(*map(USES.get, order))
    sum(use(a, b).sum() for use in uses).backward()
    assert_array_equal([a.grad, b.grad], np.sum([for_a, for_b], axis=1))


def test_grad_reaches_early_and_late_tensors_together():
    x = mg.tensor(1.0, requires_grad=True)
    early = x * 2
    late = (early * 3) * 5
    assert [g.item() for g in mg.grad(late * 7, [late, x, early])] == [7, 210, 105]


@pytest.mark.parametrize(("reader", "source"), [(0, 1), (1, 0)])
def test_a_rows_jacobian_when_one_row_reads_another(reader, source):
    mixing = 2 * np.eye(2)
    mixing[reader, source] = 1
    start = mg.tensor(np.ones((2, 3)), requires_grad=True)
    h, _ = mg.scan(lambda h, _: ((mixing @ h).named("h"), None), start, steps=1)
    (timeline,) = mg.timelines(h.sum())
    assert_allclose(timeline.jacobian("h", 0, 1), [2 * np.eye(3)] * 2)
