"""How tensors behave: what never changes, what is never cut silently, and what misuse is told."""

import copy
import operator
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg


def leaf(values=((1, 2, 3), (4, 6, 9)), name=None):
    return mg.tensor(values, requires_grad=True, dtype=float, name=name)


MISUSE = {
    r"add .* \(2, 3\), \(2,\).*equal or 1; reshape": lambda x: x + np.ones(2),
    r"matmul .* \(2, 3\), \(2, 3\).*\.T missing": lambda x: x @ x,
    r"reshape .* \(2, 3\) with shape=\(4,\).*-1": lambda x: x.reshape(4),
    r"concat .* \(2, 3\), \(3, 2\).*check axis=": lambda x: mg.concat([x, x.T]),
    r"stack .* \(2, 3\), \(3,\).*pad": lambda x: mg.stack([x, x[0]]),
    "stack needs at least one": lambda x: mg.stack([]),
    r"\(2, 3\) does not split into 2 equal.*positions": lambda x: mg.split(x, 2, axis=1),
    "rising order": lambda x: mg.split(x, [2, 1], axis=1),
    "axis 2 is out of bounds": lambda x: x.sum(2),
    "index 2 is out of bounds": lambda x: x[[2]],
    r"not float64; use \.astype\(int\)": lambda x: x[[0.0]],
    r"as many axes.*\[\.\.\., None\]": lambda x: mg.take_along_axis(x, [0, 1]),
    "maximum takes 2 inputs, not 3": lambda x: mg.maximum(x, x, x),
    "only floats.*int64.*dtype=float": lambda x: mg.tensor([1, 2], requires_grad=True),
    "only floats.*bool": lambda x: setattr(x > 0, "requires_grad", True),
    "is dtype= missing": lambda x: mg.tensor([1.0], np.float32),
    r"only a leaf can stop.*\.detach": lambda x: setattr(x * 2, "requires_grad", False),
    r"\(2, 3\) cannot be given a gradient of shape \(3,\)": lambda x: setattr(x, "grad", [1, 2, 3]),
    r"\(2, 3\) cannot be given values of shape \(\)": lambda x: x.assign(0),
    "only a leaf can be assigned.*multiply": lambda x: (x * 2).assign(x),
    r"scalar.*\(2, 3\).*\.sum\(\).*gradient=": lambda x: (x * 2).backward(),
    r"output's shape \(2, 3\), not \(3,\)": lambda x: (x * 2).backward(np.ones(3)),
    "nothing was recorded.*requires_grad=True": lambda x: x.detach().sum().backward(),
    r"nothing was recorded.*no_grad\(\)": lambda x: mg.no_grad()(x.sum)().backward(),
    "input 1 has no gradient.*requires_grad": lambda x: mg.grad(x.sum(), [x, x.detach()]),
    r"v must have the shape of x, \(2, 3\)": lambda x: mg.jvp(mg.sin, x, [1.0]),
    r"item assignment.*mg\.where.*\.assign": lambda x: operator.setitem(x, 0, 1),
    "cannot change in place.*assign": lambda x: operator.isub(x, 1),
    "ragged.*pad": lambda x: mg.tensor([[1, 2], [3]]),
    "ragged": lambda x: x + [[1, 2, 3], [4]],  # noqa: RUF005
    "real numbers.*from str": lambda x: mg.tensor("1.5"),
    "real numbers.*not complex128": lambda x: x * 1j,
    "real numbers.*not complex64": lambda x: x.astype(np.complex64),
    r"one element.*\(2, 3\).*\.numpy": bool,
    r"0-d.*\.item": lambda x: list(x.sum()),
    "'mean', 'sum' or 'none', not 'avg'": lambda x: mg.mse_loss(x, x, "avg"),
    "register_hook needs.*requires_grad": lambda x: x.detach().register_hook(print),
    r"part of a graph.*numpy.*plot.*detach": lambda x: copy.deepcopy(x * 2),
    "read-only": lambda x: x.numpy().fill(0),
}


@pytest.mark.parametrize("message", MISUSE)
def test_misuse_names_the_cause_and_the_way_out(message):
    x = leaf()
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=message):
        MISUSE[message](x)
    assert_array_equal(x.numpy(), leaf().numpy())


# NumPy's protocols


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.tanh(x) + np.square(x) - np.abs(x),
        lambda x: np.sum(x, 0, None),
        lambda x: np.sum(x, 0, None, None, True),
        lambda x: np.mean(x, axis=1, dtype=None, keepdims=True),
        lambda x: np.var(x, 1, None, None, 1),
        lambda x: np.std(x, 1, ddof=1),
        lambda x: np.max(x, 1, None, True),
        lambda x: np.cumsum(x, 1),
        lambda x: np.clip(x, a_min=1.5, a_max=None),
        lambda x: np.concatenate([x, np.ones((2, 1))], axis=1),
        lambda x: np.split(x, indices_or_sections=3, axis=1)[1],
        lambda x: np.where(np.ones(3) * 2.5 < x, x, np.zeros_like(x)),
        lambda x: np.transpose(np.reshape(np.ravel(x), (3, np.ndim(x)))),
        lambda x: x.flatten().cumsum().clip(2, 11) * x.std() + x.transpose(1, 0)[x.argmin(), 0],
    ],
)
def test_numpy_code_runs_unchanged_and_records(f):
    x = leaf()
    assert_allclose(f(x).numpy(), f(x.numpy()), strict=True)
    assert mg.gradcheck(f, x)


@pytest.mark.parametrize(
    "f",
    [
        *(np.asarray, np.array, np.sinh, np.sort, np.linalg.pinv, np.add.reduce, np.where),
        lambda x: np.array([x[0, 0], x[0, 1]]),
        lambda x: np.vstack([x, x]),
        lambda x: np.sum(x, 0, np.float32),
        lambda x: np.cumsum(x, 0, np.float32),
        lambda x: np.reshape(x, (3, 2), "F"),
        lambda x: np.sum(x, where=np.array([True, False, True])),
        lambda x: np.exp(x, out=np.empty((2, 3))),
        lambda x: operator.iadd(np.ones((2, 3)), x),
    ],
)
def test_what_has_no_rule_raises_unless_no_gradient_is_lost(f):
    x = leaf()
    with pytest.raises(TypeError, match=r"would cut the gradient.*\.numpy\(\)"):
        f(x)
    assert_array_equal(f(x.detach()), f(x.numpy()))
    with mg.no_grad():
        assert_array_equal(f(x), f(x.numpy()))


def test_a_list_of_tensors_is_not_quietly_an_array():
    x = leaf()
    for f in (mg.tensor, mg.sum, mg.tanh, lambda parts: x * parts):
        with pytest.raises(TypeError, match=r"mg\.stack"):
            f([x[0], x[1]])


def test_numpy_cannot_write_into_a_tensor():
    x = mg.tensor([1.0, 2.0])
    for write in (lambda: np.exp(x, out=x), lambda: np.add.at(x, [0], 1), lambda: np.copyto(x, 0)):
        with pytest.raises((ValueError, TypeError), match=r"read-only|item assignment"):
            write()
    assert x.tolist() == [1, 2]


# Values and gradients


def test_arrays_are_copied_on_the_way_in():
    buffer = np.ones(2)
    x, w = mg.tensor(buffer), leaf([0, 0])
    w.assign(buffer)
    w.grad = buffer
    slope = mg.grad(w, w, gradient=buffer)
    buffer[:] = 9
    assert x.tolist() == w.tolist() == w.grad.tolist() == slope.tolist() == [1, 1]


def test_every_grad_is_a_writable_array_of_its_own():
    a, b, c = leaf([1, 2]), leaf([3, 4]), leaf([[5, 6]])
    middle = a + b
    middle.retain_grad()
    seed = mg.tensor([1.0, 1.0])
    (middle + c[0]).backward(seed)
    for x in (a, b, c, middle):
        x.grad *= 2
    assert all((x.grad == 2).all() for x in (a, b, c, middle))
    assert seed.tolist() == [1, 1]


def test_a_grad_may_be_set_and_cleared():
    x = mg.tensor([1, 2], requires_grad=True, dtype=np.float32)
    x.grad = [10, 20]
    x.sum().backward()
    assert_array_equal(x.grad, np.float32([11, 21]), strict=True)
    x.grad = None
    x.sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_requires_grad_counts_as_it_was_in_the_forward_pass():
    w, late, frozen = leaf(1), mg.tensor(3.0), leaf(5)
    y = w * late * frozen + late * 2
    late.requires_grad, frozen.requires_grad = True, False
    y.backward()
    assert (w.grad, late.grad, frozen.grad) == (15, None, None)


def test_a_row_of_data_can_be_asked_for_its_gradient():
    row, _ = mg.tensor([[1.0, 2], [3, 4]])
    row.requires_grad = True
    (row * row).sum().backward()
    assert row.grad.tolist() == [2, 4]


def test_augmented_assignment_makes_a_new_tensor():
    x = leaf(2)
    total = before = x * 1
    total += x
    assert (before.item(), total.item(), mg.grad(total, x).item()) == (2, 4, 2)


def test_detach_cuts_the_gradient():
    x = leaf(3)
    assert mg.grad(x * x.detach(), x).item() == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_new_leaf_and_ties_are_kept(duplicate):
    w = leaf([1, 2], name="w")
    w.register_hook(lambda g: 10 * g)
    w.sum().backward()
    twin, tied = duplicate([w, w])
    twin.sum().backward()
    assert twin is tied
    assert (twin.name, twin.grad.tolist(), w.grad.tolist()) == ("w", [11, 11], [10, 10])


def test_python_conversions():
    x = leaf([[2.5]])
    assert (float(x), int(x), bool(x), f"{x:.2f}", len(x)) == (2.5, 2, True, "2.50", 1)
    assert "abc"[mg.tensor([0, 5, 1]).argmax()] == "b"
    assert (leaf() > 8).any() and not (leaf() > 8).all()
    assert list(mg.tensor(np.ones((0, 2)))) == []


def test_repr():
    w = mg.tensor([1, 2], requires_grad=True, dtype=np.float32, name="w")
    assert repr(w) == "tensor([1., 2.], dtype=float32, name='w', requires_grad=True)"
    assert repr(leaf(0) * 2) == "tensor(0., op=multiply)"
    assert repr(mg.tensor(np.ones((0, 2)))) == "tensor([], shape=(0, 2))"


# Hooks


def test_a_hook_sees_the_whole_gradient_once_and_may_replace_it():
    x, seen = leaf(1), []
    u = x * 2
    u.retain_grad()
    u.register_hook(seen.append)
    handle = u.register_hook(lambda g: np.clip(g, -1, 1))
    y = u * 3 + u * 4
    y.backward()
    assert (seen, u.grad, x.grad) == ([7], 1, 2)
    handle.remove()
    assert mg.grad(y, x).item() == 14


def test_a_hook_outlives_its_tensor_and_cannot_spoil_other_gradients():
    a, b = leaf([1, 1]), leaf([1, 1])
    u = a * 1
    u.register_hook(lambda g: operator.imul(g, 5))
    y = (u + b).sum()
    del u
    y.backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([5, 5], [1, 1])


def test_a_hook_may_remove_itself():
    x = leaf(1)
    handle = x.register_hook(lambda g: handle.remove())
    x.register_hook(lambda g: g * 2)
    assert mg.grad(x * 1, x).item() == 2


def test_a_hook_is_differentiated_in_a_higher_derivative():
    x = leaf(2)
    u = x * 1
    handle = u.register_hook(lambda g: g * g)
    slope = mg.grad(u * u, x, create_graph=True)
    handle.remove()
    assert (slope.item(), mg.grad(slope, x).item()) == (16, 16)


def test_a_hook_must_keep_the_shape():
    x = leaf([1, 2])
    x.register_hook(np.sum)
    with pytest.raises(ValueError, match=r"shape \(2,\) and returned shape \(\)"):
        x.sum().backward()


# Modes


def test_no_grad_nests_decorates_and_survives_an_error():
    x = leaf(1)

    @mg.no_grad()
    def power(n):
        return x * power(n - 1) if n else x

    assert not power(3).requires_grad
    with pytest.raises(TypeError):
        power("three")
    assert (x * x).requires_grad


def test_modes_are_per_thread():
    x, results = leaf(1), []
    with mg.no_grad(), mg.detect_anomaly():
        thread = threading.Thread(target=lambda: results.append(x * np.nan))
        thread.start()
        thread.join()
        assert not (x * 2).requires_grad
    assert results[0].requires_grad


def running_log(xs, **options):
    return mg.scan(lambda s, x: (s + mg.log(x), None), np.zeros(1), np.c_[xs], **options)[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "run, message",
    [
        (lambda: mg.tanh(mg.log(leaf(-1))), "log produced NaN$"),
        (lambda: mg.exp(leaf(1000)), "exp produced an infinity"),
        (lambda: mg.sqrt(leaf(0)).backward(), "the gradient of sqrt produced an infinity"),
        (lambda: running_log([1, 1, -1.0]), r"log produced NaN at step 3 \(xs\[2\]\)"),
        (lambda: running_log([1, np.nan, 1]), "log was given NaN at step 2"),
    ],
)
def test_detect_anomaly_names_the_op_and_the_step(run, message):
    with mg.detect_anomaly(), pytest.raises(FloatingPointError, match=message):
        run()


def test_detect_anomaly_lets_masks_and_padding_be():
    with mg.detect_anomaly():
        mg.softmax(mg.where([True, False], leaf([1, 2]), -np.inf))[0].backward()
        assert running_log([1, np.nan], lengths=[1]).item() == 0


def test_importing_loads_nothing_heavy():
    heavy = "{'llvmlite', 'matplotlib', 'graphviz', 'hypothesis', 'safetensors', 'tqdm'}"
    check = f"import sys, minigrad; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    "name", ["tanh", "sigmoid", "relu", "exp", "log", "sqrt", "abs", "softmax", "log_softmax"]
)
def test_an_activation_is_a_method_too(name):
    x = mg.tensor([0.5, 2.0], requires_grad=True)
    y = getattr(x, name)()
    assert y.requires_grad and y.tolist() == getattr(mg, name)(x).tolist()


@pytest.mark.parametrize("function", [np.dot, np.outer])
@pytest.mark.parametrize("shapes", [((), (3,)), ((3,), (3,)), ((2, 3), (3,)), ((2, 2, 3), (3, 4))])
def test_numpys_products_record(function, shapes):
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in shapes)
    np.testing.assert_allclose(function(a, mg.tensor(b)).numpy(), function(a, b))
    assert mg.gradcheck(function, [a, b])


def test_errors_spell_the_call_that_was_made():
    with pytest.raises(TypeError, match=r"np\.linalg\.pinv"):
        np.linalg.pinv(leaf())
    with pytest.raises(TypeError, match=r"concat\(\[a, b\]\)"):
        mg.concat(leaf(), leaf())
