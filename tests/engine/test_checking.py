"""`gradcheck` and `minigrad.testing` catch what is wrong, pass what is right, and tidy up."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minigrad as mg
from minigrad.models import Linear
from minigrad.testing import arrays, check_call, check_op

X = np.array([[0.3, -1.2], [0.8, 1.7]])


def square(rule):
    return mg.defop("square", np.square, rule)


@pytest.mark.parametrize(
    "rule",
    [
        lambda g, y, x: g * 2.0001 * x,
        lambda g, y, x: 2 * x,
        lambda g, y, x: abs(g) * 2 * x,
        lambda g, y, x: g * 2 * abs(x),
        lambda g, y, x: g.T * 2 * x,
        lambda g, y, x: 0 * g,
        lambda g, y, x: g * np.nan,
        lambda g, y, x: g * np.inf,
    ],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_wrong_rules_are_caught(rule, dtype):
    with pytest.raises(mg.GradcheckError, match="wrong derivative of"), np.errstate(all="ignore"):
        mg.gradcheck(square(rule), X.astype(dtype))


@pytest.mark.parametrize("cut", ["g", "x"])
def test_a_rule_that_leaves_the_graph_fails_only_at_second_order(cut):
    def rule(g, y, x):
        return 2 * (mg.ops.detach(g) * x if cut == "g" else g * mg.ops.detach(x))

    assert mg.gradcheck(square(rule), X)
    with pytest.raises(mg.GradcheckError, match="order 2"):
        mg.gradcheck(square(rule), X, order=2)


def test_one_wrong_element_in_40_000_is_named_after_a_few_calls():
    factor, calls = np.full((200, 200), 2.0), []
    factor[123, 45] = 2.002

    def f(a, b):
        calls.append(None)
        return a * square(lambda g, y, x: g * factor * x)(b)

    report = (
        r"output, element \[123, 45\] with respect to input 1 \(b\), element \[123, 45\], at 3: "
        r"the rules give 6\.006 and finite differences give 6\."
    )
    with pytest.raises(mg.GradcheckError, match=report):
        mg.gradcheck(f, [1.0, mg.tensor(np.full((200, 200), 3.0), True, name="b")])
    assert len(calls) < 200


def test_a_large_gradient_does_not_hide_a_small_wrong_one():
    exp = mg.defop("exp", np.exp, lambda g, y, x: g * y * mg.where(x < 0, 1.01, 1))
    with pytest.raises(mg.GradcheckError):
        mg.gradcheck(exp, np.linspace(-1, 40, 100))


@pytest.mark.parametrize(
    "f, x",
    [
        (mg.log, [1e-9, 1, 1e12]),
        (mg.exp, [-700.0, 700]),
        (mg.sin, [1e4]),
        (lambda x: mg.sin(1000 * x), [0.3]),
        (mg.relu, [-2e-6, 2e-6]),
        (mg.relu, np.random.default_rng(0).normal(size=100_000)),
        (mg.log_softmax, [-np.inf, 0, 1]),
        (lambda x: (x + 1e4) - 1e4 - x, [0.3]),
        (lambda x: mg.tanh(x).sum() + 1e6, [0.3]),
        (lambda x: mg.where([True, False], x, 0), [1, np.nan]),
        (lambda x: {"a": x, "b": (None, [x > 0, x * x])}, [1.0]),
        (mg.sum, np.ones((0, 2))),
    ],
)
def test_right_rules_pass_at_awkward_points(f, x):
    assert mg.gradcheck(f, np.array(x)) is True


@pytest.mark.parametrize(
    "f, inputs, message",
    [
        (lambda x: x * x.detach(), [X], "gradient is cut"),
        (lambda x: x.detach(), [X], "gradient is cut"),
        (mg.relu, [0.0], "kink"),
        (lambda x: x * np.random.default_rng().random(), [X], "changes from call to call"),
        (lambda x: x.astype(np.float32), [X], "remove the cast"),
        (lambda x: x * np.nan, [X], r"element \[0, 0\] is NaN"),
        (mg.sin, [np.arange(3)], "an input of floats"),
        (lambda x: x > 0, [X], "no floats"),
        (lambda x: x, [X, X], "does not fit the 2 inputs"),
        (lambda: 0.0, [mg.tensor(1.0, True) * 2], "does not fit"),
    ],
)
def test_what_cannot_be_checked_says_why(f, inputs, message):
    with pytest.raises((mg.GradcheckError, ValueError, TypeError), match=message):
        mg.gradcheck(f, inputs)


class Faulty(Linear):
    """Only the gradient of the bias is wrong."""

    def forward(self, x):
        *_, bias = self.parameters()
        return super().forward(x) + 0.01 * bias.detach()


@pytest.mark.parametrize(
    "arrange",
    [
        lambda layer: (layer, X),
        lambda layer: (layer, [X, layer]),
        lambda layer: (layer, [X, *layer.parameters()]),
        lambda layer: (lambda: layer(X), layer),
        lambda layer: (lambda: layer(X), iter(layer.parameters())),
        lambda layer: (lambda *_: layer(X), layer.parameters()),
        lambda layer: (lambda x: layer(x), [layer, X]),
        lambda layer: (lambda x: layer(x), [X, *layer.parameters()]),
        lambda layer: (lambda module, x: module(x), [layer, X]),
    ],
)
def test_parameters_are_checked_however_they_are_given(arrange):
    assert mg.gradcheck(*arrange(Linear(2, 3)), order=2)
    with pytest.raises(mg.GradcheckError, match=r"respect to (parameter 1|input [12])"):
        mg.gradcheck(*arrange(Faulty(2, 3)))


def test_the_parts_of_a_tuple_are_checked():
    assert mg.gradcheck(lambda x, state: x * state[0] * state[1], [X, (X, X)])
    with pytest.raises(mg.GradcheckError, match="part 1 of input 1"):
        mg.gradcheck(lambda x, state: x * state[0] * state[1].detach(), [X, (X, X)])


def test_a_float32_layer_that_is_not_listed_does_not_spoil_the_check():
    layer = Linear(2, 3)
    assert mg.gradcheck(lambda x: mg.tanh(layer(x)), X)
    assert all(weight.dtype == np.float32 for weight in layer.parameters())


def test_tensors_that_need_no_gradient_are_held_fixed_unless_they_are_all_there_is():
    assert mg.gradcheck(lambda x, mask, axis: (x * mask.numpy()).sum(axis), [X, mg.tensor(X), 0])
    with pytest.raises(mg.GradcheckError):
        mg.gradcheck(lambda x: x.numpy(), mg.tensor(X))


@pytest.mark.parametrize("calls_allowed", [0, 5, 10**6])
def test_everything_is_put_back_whatever_happens(calls_allowed):
    layer, x, calls = Linear(2, 3), mg.tensor(X, dtype=np.float32), iter(range(calls_allowed))
    earlier = layer(x).sum()
    earlier.backward()
    before = [(weight.numpy().copy(), weight.grad.copy()) for weight in layer.parameters()]

    def f(x):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        assert x.dtype == np.float64
        return layer(x)

    with contextlib.suppress(KeyboardInterrupt), mg.no_grad():
        mg.gradcheck(f, [x, layer], order=2)
    assert (x.dtype, x.requires_grad, x.grad) == (np.float32, False, None)
    earlier.backward()
    for weight, (values, gradient) in zip(layer.parameters(), before):
        assert_array_equal(weight.numpy(), values, strict=True)
        assert_array_equal(weight.grad, 2 * gradient, strict=True)


def test_check_op_takes_shapes_and_strategies():
    check_op(lambda W, x: W @ mg.log(x), (2, 3), arrays((3,), low=0.1), order=1)


def test_check_op_finds_a_wrong_value_and_a_wrong_rule():
    with pytest.raises(AssertionError, match="differs from the reference"):
        check_op(mg.relu, (3,), reference=np.abs, order=1)
    with pytest.raises(mg.GradcheckError):
        check_op(square(lambda g, y, x: g * 2 * abs(x)), (3,))


@pytest.mark.parametrize(
    "rule, message",
    [(lambda g, y, x: np.add(x, 1, out=x), "changed in place"), (lambda g, y, x: y, "shares")],
)
def test_check_call_finds_mutation_and_aliasing(rule, message):
    with pytest.raises(AssertionError, match=message):
        check_call(mg.graph.Op("exp", None, np.exp, rule), [X])
