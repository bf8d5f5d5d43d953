"""Each op against NumPy and finite differences, and proof that these properties have teeth."""

import math
import operator
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import losses, ops
from minigrad.graph import Op, history
from minigrad.modes import switched
from minigrad.testing import (
    arrays,
    axes,
    broadcastable_arrays,
    broadcastable_shapes,
    check_call,
    keys,
    shapes,
)
from minigrad.tracing.program import Spec
from minigrad.tracing.tracer import record

Call = namedtuple("Call", "f inputs reference")
reductions = st.sampled_from(["mean", "sum", "none"])


def elementwise(f, reference, count=1, low=-2):
    return broadcastable_arrays(count, low).map(lambda inputs: Call(f, inputs, reference))


def with_options(name, x, reference=None, **options):
    reference = reference or getattr(np, name)
    return Call(lambda x: getattr(mg, name)(x, **options), [x], lambda x: reference(x, **options))


def axis_of(x, extra=0):
    return st.integers(-x.ndim - extra, x.ndim + extra - 1)


def logsumexp(x, axis, keepdims=False):
    with np.errstate(divide="ignore"):
        return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def log_softmax(x, axis):
    return x - logsumexp(x, axis, keepdims=True)


def reduced(x, reduction):
    return x if reduction == "none" else getattr(x, reduction)()


@st.composite
def reducing(draw, name, reference=None, min_side=1):
    x = draw(arrays(shapes(min_side=min_side)))
    return with_options(name, x, reference, axis=draw(axes(x.ndim)), keepdims=draw(st.booleans()))


@st.composite
def position(draw, name):
    x = draw(arrays(shapes(1, min_side=1)))
    return with_options(name, x, axis=draw(axis_of(x) | st.none()), keepdims=draw(st.booleans()))


@st.composite
def spread(draw, name):
    x = draw(arrays(shapes(1, min_side=3).filter(lambda shape: len(shape) < 3)))
    axis = draw(axes(x.ndim).filter(lambda axis: axis != ()))
    return with_options(name, x, axis=axis, ddof=draw(st.integers(0, 1)))


@st.composite
def along_axes(draw, name, reference=None):
    x = draw(arrays())
    return with_options(name, x, reference, axis=draw(axes(x.ndim)))


@st.composite
def along_one_axis(draw, name, reference=None, extra=0, flat=False):
    x = draw(arrays(shapes(min_dims=1 - extra)))
    axis = draw(axis_of(x, extra) | (st.none() if flat else st.nothing()))
    return with_options(name, x, reference, axis=axis)


@st.composite
def fixed_power(draw):
    exponent = draw(st.integers(-3, 5) | st.sampled_from([0.5, -1.5, 2.0, 0.3, 11]))
    x = draw(arrays(low=0.3))
    x = x * draw(st.sampled_from([1, -1])) if exponent % 1 == 0 else x
    return Call(lambda x: x**exponent, [np.asarray(x)], lambda x: x**exponent)


@st.composite
def clip(draw):
    x, *bounds = draw(broadcastable_arrays(3))
    low, high = (draw(st.sampled_from([bound, None, float(bound.sum())])) for bound in bounds)
    return Call(mg.clip, [x, low, high], lambda x, a, b: x if a is b is None else np.clip(x, a, b))


@st.composite
def matmul(draw):
    n, k, m = draw(shapes(3, 3))
    left, right = (x.shape[-2:] for x in draw(broadcastable_arrays(2)))
    a = draw(arrays(st.sampled_from([(n, k), (k,), (*left, n, k)])))
    b = draw(arrays(st.sampled_from([(k, m), (k,), (*right, k, m)])))
    return Call(mg.matmul, [a, b], np.matmul)


@st.composite
def reshape(draw):
    x = draw(arrays())
    shape = draw(st.permutations([*x.shape, 1]))
    shape = (-1, *shape[1:]) if x.size else shape
    return with_options("reshape", x, lambda x, shape: x.reshape(shape), shape=shape)


@st.composite
def transpose(draw):
    x = draw(arrays())
    order = [i - x.ndim * draw(st.booleans()) for i in draw(st.permutations(range(x.ndim)))]
    return with_options("transpose", x, axes=draw(st.sampled_from([order, None])))


@st.composite
def swapaxes(draw):
    x = draw(arrays(shapes(1)))
    return with_options("swapaxes", x, axis1=draw(axis_of(x)), axis2=draw(axis_of(x)))


@st.composite
def squeeze(draw):
    x = draw(arrays())
    ones = tuple(i for i, n in enumerate(x.shape) if n == 1)
    return with_options("squeeze", x, axis=draw(st.sampled_from([None, ones[:1], *ones])))


@st.composite
def broadcast_to(draw):
    x, other = draw(broadcastable_arrays(2))
    return with_options("broadcast_to", x, shape=np.broadcast_shapes(x.shape, other.shape))


@st.composite
def join(draw, name, reference):
    first = draw(arrays(shapes(min_dims=name == "concat", max_dims=2)))
    axis, parts = draw(axis_of(first, extra=name == "stack")), [first]
    for size in draw(shapes(max_dims=2)):
        shape = list(first.shape)
        if name == "concat":
            shape[axis] = size
        parts.append(draw(arrays(tuple(shape))))
    return Call(lambda *p: getattr(mg, name)(p, axis), parts, lambda *p: reference(p, axis))


@st.composite
def split(draw):
    x = draw(arrays(shapes(1)))
    axis = draw(axis_of(x))
    equal = st.sampled_from([n for n in (2, 3, 1) if x.shape[axis] % n == 0])
    cuts = draw(equal | st.lists(st.integers(0, 5), max_size=3).map(sorted))
    used = slice(None, None, draw(st.integers(1, 2)))
    return Call(
        lambda x: mg.split(x, cuts, axis)[used], [x], lambda x: np.split(x, cuts, axis)[used]
    )


@st.composite
def index(draw):
    x = draw(arrays())
    key = draw(keys(x.shape))
    return Call(lambda x: x[key], [x], lambda x: x[key])


@st.composite
def index_repeatedly(draw):
    x = draw(arrays(shapes(1)))
    several = draw(st.lists(keys(x.shape), min_size=2, max_size=3))

    def f(x):
        return [x[key] for key in several] + [x * x] + [x[key] for key in several]

    return Call(f, [x], f)


@st.composite
def scatter(draw):
    rows, *rest = shape = draw(shapes(1, min_side=1))
    places = np.array(draw(st.lists(st.integers(0, rows - 1), min_size=1, max_size=4)))
    return Call(
        lambda values: ops.scatter_op(values, places, key=(ops.ARRAY,), shape=shape),
        [draw(arrays((len(places), *rest)))],
        lambda values: np.tensordot(np.eye(rows)[places].T, values, 1),
    )


@st.composite
def take_along_axis(draw):
    x = draw(arrays(shapes(1, min_side=1)))
    axis, shape = draw(axis_of(x)), list(x.shape)
    n, shape[axis] = shape[axis], draw(st.integers(0, 4))
    indices = np.floor(draw(arrays(tuple(shape), -n, n))).astype(int)
    return Call(mg.take_along_axis, [x, indices, axis], np.take_along_axis)


@st.composite
def loss(draw, f, each):
    x, reduction = draw(arrays(shapes(min_side=1))), draw(reductions)
    inputs = [x, draw(arrays(x.shape, 0, 1)), reduction]
    return Call(f, inputs, lambda x, t, reduction: reduced(each(x, t), reduction))


@st.composite
def cross_entropy(draw):
    logits = draw(arrays(shapes(1, min_side=1)))
    *rows, classes = logits.shape
    targets = np.array(np.floor(draw(arrays(tuple(rows), -draw(st.booleans()), classes))), int)

    def reference(logits, targets, reduction, ignore_index):
        picked = np.take_along_axis(log_softmax(logits, -1), targets[..., None], -1)[..., 0]
        each = np.where(targets == ignore_index, 0, -picked)
        count = max((targets != ignore_index).sum(), 1)
        return each.sum() / count if reduction == "mean" else reduced(each, reduction)

    return Call(mg.cross_entropy, [logits, targets, draw(reductions), -1], reference)


@st.composite
def einsum(draw):
    sizes = dict(zip("abcD", draw(shapes(4, 4))))
    names = draw(st.lists(st.text("abcD", max_size=3), min_size=1, max_size=3))
    operands = []
    for i, dots in enumerate(draw(broadcastable_shapes(len(names)))):
        own = sizes | dict.fromkeys(draw(st.text("abcD", max_size=1)), 1)
        shape, at = [own[letter] for letter in names[i]], draw(st.integers(0, len(names[i])))
        if draw(st.booleans()):
            shape[at:at], names[i] = dots[-2:], f"{names[i][:at]}...{names[i][at:]}"
        operands.append(draw(arrays(tuple(shape))))
    letters = draw(st.permutations(sorted(set("".join(names)) - {"."})))
    output = draw(st.permutations(["...", *letters[: draw(st.integers(0, 4))]]))
    subscripts = ",".join(names) + draw(st.sampled_from([" -> " + "".join(output), ""]))
    assume(sum(x.size for x in operands) < 100)
    return Call(np.einsum, [subscripts, *operands], np.einsum)


@st.composite
def norm(draw):
    x = draw(arrays(shapes(1, min_side=1)))
    order = draw(st.sampled_from([None, 1, 2, 3, np.inf, -np.inf]))
    axis = draw(axis_of(x) if order else axis_of(x) | st.none())
    return with_options(
        "norm", x, np.linalg.norm, ord=order, axis=axis, keepdims=draw(st.booleans())
    )


@st.composite
def pad(draw):
    x = draw(arrays(shapes(1, 2, min_side=1)))
    pair = st.tuples(st.integers(0, 3), st.integers(0, 3))
    widths = draw(st.tuples(*[pair] * x.ndim) | pair | st.integers(0, 2))
    modes = [{"mode": mode} for mode in ("edge", "reflect", "symmetric", "wrap")]
    options = draw(st.sampled_from([{}, {"constant_values": (1.5, -2)}, *modes]))
    return with_options("pad", x, pad_width=widths, **options)


@st.composite
def roll(draw):
    x = draw(arrays(shapes(1)))
    axis = draw(axis_of(x) | st.none() | st.tuples(axis_of(x), axis_of(x)))
    shift = st.integers(-5, 5)
    return with_options("roll", x, shift=draw(shift | st.tuples(shift, shift)), axis=axis)


@st.composite
def repeat(draw):
    x = draw(arrays(shapes(1, min_side=1)))
    axis, count = draw(axis_of(x) | st.none()), st.integers(0, 3)
    each = st.tuples(*[count] * (x.size if axis is None else x.shape[axis]))
    return with_options("repeat", x, repeats=draw(count | each), axis=axis)


@st.composite
def triangle(draw, name):
    x, k = draw(arrays(shapes(1))), draw(st.integers(-2, 2))
    return with_options(name, x, lambda x, k: getattr(np, name)(x, k), k=k)


@st.composite
def moveaxis(draw):
    x = draw(arrays(shapes(1)))
    count = draw(st.integers(1, x.ndim))
    old, new = (draw(st.permutations(range(n, n + x.ndim)))[:count] for n in (0, -x.ndim))
    return with_options("moveaxis", x, source=old, destination=new)


def both(f, count=2):
    """An expression that serves as its own reference, on arrays."""
    return elementwise(f, f, count)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normal_cdf(x):
    return np.vectorize(math.erfc, [float])(-x / math.sqrt(2)) / 2


PROPERTIES = {
    **{
        name: elementwise(getattr(mg, name), getattr(np, name), count, low)
        for count, low, names in [
            (1, -2, "negative exp expm1 sin cos tanh abs"),
            (1, 0.1, "log log1p sqrt"),
            (2, -2, "add subtract multiply maximum minimum logaddexp"),
            (2, 0.2, "divide power"),
        ]
        for name in names.split()
    },
    "sigmoid": elementwise(mg.sigmoid, sigmoid),
    "silu": elementwise(mg.silu, lambda x: x * sigmoid(x)),
    "log_sigmoid": elementwise(mg.log_sigmoid, lambda x: np.log(sigmoid(x))),
    "elu": elementwise(lambda x: mg.elu(x, 0.7), lambda x: np.where(x > 0, x, 0.7 * np.expm1(x))),
    "normal_cdf": elementwise(ops.normal_cdf, normal_cdf),
    "gelu": elementwise(mg.gelu, lambda x: x * normal_cdf(x)),
    "gelu by tanh": elementwise(
        lambda x: mg.gelu(x, approximate="tanh"),
        lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    ),
    "remainder": elementwise(
        lambda a, b: [a % b, -a % b, 3 % b, a // b, 3 // b],
        lambda a, b: [a % b, -a % b, 3 % b, a // b, 3 // b],
        count=2,
        low=0.2,
    ),
    "rounding": both(lambda x: [np.floor(x), np.ceil(x), np.rint(x), np.round(x, 1)], 1),
    "heaviside": both(lambda x, h: np.heaviside(np.rint(x), h)),
    "one_hot": elementwise(
        lambda x: mg.one_hot(x.astype(int), 2), lambda x: np.eye(2, dtype="f")[x.astype(int)], low=0
    ),
    "einsum": einsum(),
    "norm": norm(),
    "pad": pad(),
    "roll": roll(),
    "repeat": repeat(),
    "tril": triangle("tril"),
    "triu": triangle("triu"),
    "moveaxis": moveaxis(),
    "cumprod": along_one_axis("cumprod", flat=True),
    "relu": elementwise(mg.relu, lambda x: np.maximum(x, 0)),
    "softplus": elementwise(mg.softplus, lambda x: np.logaddexp(0, x)),
    "power of a number": fixed_power(),
    "number to a power": both(lambda x: 2**x + 0.5**x, 1),
    "clip": clip(),
    "where": both(lambda c, a, b: np.where(c > 0, a, b), 3),
    "sign": both(np.sign, 1),
    "comparisons": both(lambda a, b: [a < b, a <= b, a > b, a >= b, a == b, a != b, a <= a]),
    "logic": both(lambda a, b: [(a < 0) & (b < 0), (a < 0) | (b < 0), ~(a < 0)]),
    "bits": both(
        lambda x: [ops.bitwise_xor(n := (x * 99).astype(int), 21), np.right_shift(n, 2)], 1
    ),
    "require": elementwise(lambda x: ops.require(x, x > 2, "{} is too large"), np.positive),
    "astype": elementwise(
        lambda x: [mg.astype(x, np.longdouble), mg.astype(x, int)],
        lambda x: [x.astype(np.longdouble), x.astype(int)],
    ),
    "identity": elementwise(ops.identity, np.positive),
    "detach": elementwise(lambda x: x.detach() > 0, lambda x: x > 0),
    "matmul": matmul(),
    "sum": reducing("sum", min_side=0),
    "mean": reducing("mean"),
    "max": reducing("max"),
    "min": reducing("min"),
    "argmax": position("argmax"),
    "argmin": position("argmin"),
    "var": spread("var"),
    "std": spread("std"),
    "cumsum": along_one_axis("cumsum", flat=True),
    "logsumexp": reducing("logsumexp", logsumexp, min_side=0),
    "softmax": along_axes("softmax", lambda x, axis: np.exp(log_softmax(x, axis))),
    "log_softmax": along_axes("log_softmax", log_softmax),
    "reshape": reshape(),
    "transpose": transpose(),
    "swapaxes": swapaxes(),
    "expand_dims": along_one_axis("expand_dims", extra=1),
    "squeeze": squeeze(),
    "broadcast_to": broadcast_to(),
    "flip": along_axes("flip"),
    "concat": join("concat", np.concatenate),
    "stack": join("stack", np.stack),
    "split": split(),
    "unstack": along_one_axis("unstack", lambda x, axis: list(np.moveaxis(x, axis, 0))),
    "index": index(),
    "index repeatedly": index_repeatedly(),
    "scatter": scatter(),
    "take_along_axis": take_along_axis(),
    "mse_loss": loss(mg.mse_loss, lambda x, t: (x - t) ** 2),
    "binary_cross_entropy_with_logits": loss(
        mg.binary_cross_entropy_with_logits,
        lambda x, t: -t * np.log(sigmoid(x)) - (1 - t) * np.log(sigmoid(-x)),
    ),
    "weigh": elementwise(losses.weigh_op, np.multiply, count=2),
    "cross_entropy": cross_entropy(),
}
OPS = {name: op for name, op in (vars(ops) | vars(losses)).items() if isinstance(op, Op)}
# Where the property that shows an op's mistakes does not bear the op's name.
PROPERTY_OF = {"fixed_power": "power of a number", "tanh_gelu_op": "gelu by tanh"}
SAMPLE = settings(max_examples=60, derandomize=True, phases=[Phase.generate])


def is_floats(x):
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def on_tensors(call, dtype):
    inputs = [mg.tensor(x, True, dtype) if is_floats(x) else x for x in call.inputs]
    result = call.f(*inputs)
    leaves = [x for x in inputs if isinstance(x, mg.Tensor)]
    return leaves, list(result) if isinstance(result, list | tuple) else [result]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PROPERTIES)
@given(data=st.data())
def test_values_and_two_derivatives(name, data):
    call = data.draw(PROPERTIES[name])
    check_call(*call, order=2)

    leaves, outputs = on_tensors(call, np.float32)
    for y in outputs:
        if y.requires_grad:
            y.sum().backward()
            assert y.dtype == np.float32 or name == "astype"
    assert all(x.grad is None or (x.grad.dtype, x.grad.shape) == (x.dtype, x.shape) for x in leaves)


# The shape that a mask picks is not known to a trace, and long doubles have no native form.
@pytest.mark.parametrize("name", sorted({*PROPERTIES} - {"index", "index repeatedly", "astype"}))
@settings(SAMPLE, max_examples=8)
@given(data=st.data())
def test_a_trace_in_primitives_gives_the_same(name, data):
    call = data.draw(PROPERTIES[name])
    leaves, expected = on_tensors(call, float)

    def traced(*tracers):
        rest = iter(tracers)
        result = call.f(*[next(rest) if is_floats(x) else x for x in call.inputs])
        return result if isinstance(result, list | tuple) else [result]

    def in_primitives(instruction, operands):
        in_ops = instruction.op.in_ops
        return in_ops and in_ops(*operands, **dict(instruction.settings))

    program, constants = record(traced, [*map(Spec.of, leaves)])
    for y, right in zip(
        program(*leaves, *constants, rewriter=in_primitives), expected, strict=True
    ):
        assert_allclose(y.numpy(), right.numpy(), 1e-12, 1e-14, strict=True)


def test_every_op_has_a_property():
    used = set()

    @settings(SAMPLE, max_examples=4)
    @given(data=st.data())
    def note_ops(strategy, data):
        with switched("named", []):  # as in a step, where ops with no gradient leave nodes too
            _, outputs = on_tensors(data.draw(strategy), float)
        used.update(node.op for node in history(outputs))

    for strategy in PROPERTIES.values():
        note_ops(strategy)
    assert [name for name, op in OPS.items() if op not in used] == []
    public = set(mg.__all__) & {*vars(ops), *vars(losses)}
    assert public - set(PROPERTIES) == {"Tensor"}


def rules_of(op):
    return ["joint"] if op.joint else [i for i, rule in enumerate(op.rules) if rule]


@pytest.mark.parametrize("name, i", [(name, i) for name, op in OPS.items() for i in rules_of(op)])
def test_a_rule_that_is_off_by_a_hundredth_of_a_percent_is_caught(name, i, monkeypatch):
    op = OPS[name]
    right = op.joint or op.rules[i]

    def wrong(*args, **options):
        gradient = right(*args, **options)
        return [g * 1.0001 for g in gradient] if op.joint else gradient * 1.0001

    @SAMPLE
    @given(PROPERTIES[PROPERTY_OF.get(name, op.name)])
    def holds(call):
        check_call(*call, order=1)

    planted = wrong if op.joint else (*op.rules[:i], wrong, *op.rules[i + 1 :])
    monkeypatch.setattr(op, "joint" if op.joint else "rules", planted)
    with pytest.raises(mg.GradcheckError):
        holds()


UNARY = [mg.tanh, mg.sigmoid, mg.sin, mg.softplus, mg.softmax, mg.flip, lambda x: x.T]
UNARY += [lambda x: x.mean(0) * x, lambda x: x[[1, 1]], lambda x: mg.stack([*x], 1)]
BINARY = [operator.add, operator.sub, operator.mul, operator.matmul, lambda a, b: a / (2 + b * b)]
BINARY += [lambda a, b: a[0] + b, lambda a, b: mg.split(mg.concat([a, b]), [1, 3])[1]]


@given(st.lists(arrays((2, 2), -1, 1), min_size=1, max_size=3), st.integers(1, 10), st.data())
def test_random_graphs(inputs, size, data):
    recipe = []
    for known in range(len(inputs), len(inputs) + size):
        op = data.draw(st.sampled_from(BINARY + UNARY))
        earlier = st.integers(1, known).map(operator.neg)
        recipe.append((op, [data.draw(earlier) for _ in range(1 + (op in BINARY))]))

    def graph(*values):
        for op, operands in recipe:
            values += (op(*(values[i] for i in operands)),)
        return values[-1], values[len(values) // 2]

    check_call(graph, inputs, graph, order=2)


# Large arrays take other routes through NumPy.


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_choices_equal_small_ones_even_at_nan_and_infinity(dtype):
    values = np.array([-np.inf, -1, 0, 2, np.inf, np.nan], dtype)
    x, g = (part.ravel() for part in np.meshgrid(values, values))

    def results(copies):
        t = mg.tensor(np.tile(x, (copies, 1)), requires_grad=True)
        outputs = [mg.relu(t), mg.where(t > 0, t, 0), mg.where(t, 0, t), mg.maximum(t, 0)]
        seed = np.tile(g, (copies, 1))
        return [y.numpy()[-1] for y in outputs + [mg.grad(y, t, seed) for y in outputs]]

    for large, small in zip(results(100), results(1)):
        assert_array_equal(large, small, strict=True)


@pytest.mark.parametrize("layout", ["C", "F"])
def test_large_index_gradients_count_repeats(layout):
    random = np.random.default_rng(0)
    i, j = random.integers(-20, 20, (2, 60))
    several = [i, (i, j), (i[:, None], j), (slice(None), i), (i, ..., j), np.abs(i).astype("u1")]
    x = mg.tensor(np.zeros((40, 30, 20)), requires_grad=True)
    expected = np.asarray(random.normal(size=x.shape), order=layout)
    total = (x.T * expected.T).sum()
    for key in several:
        weights = random.normal(size=x.numpy()[key].shape)
        np.add.at(expected, key, weights)
        total = total + (x[key] * weights).sum()
    assert_allclose(mg.grad(total, x).numpy(), expected, atol=1e-12)


@pytest.mark.parametrize(
    "shapes",
    [((2, 3, 2, 1, 3), (2, 3, 2)), ((2, 1, 2, 3), (3, 3, 2)), ((2, 2, 3, 2, 1), (2, 1, 1, 2))],
)
def test_a_stack_of_weights_under_more_axes(shapes):
    inputs = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
    check_call(mg.matmul, inputs, np.matmul)
