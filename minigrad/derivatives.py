"""Ways to ask for a derivative. Each is a few lines on top of the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from minigrad import ops
from minigrad.backward import backpropagate
from minigrad.graph import history
from minigrad.modes import mode, switched, traced
from minigrad.tensors import Tensor, Value, as_tensor, read_only, shape_of, to_array, wrap

Function = Callable[[Tensor], Tensor]


def backward(output: Tensor, gradient: Value = None) -> None:
    """Add the gradient of `output` to the `.grad` of each leaf behind it."""
    _require_graph(output)
    if traced("backward", output, gradient) is not NotImplemented:
        return
    taken = set()
    for x, g in backpropagate([(output, seed_of(output, gradient))]).items():
        if x.stored_grad is not None:
            g = x.stored_grad + g
        elif g.base is not None or id(g) in taken:  # every `.grad` is an array of its own
            g = g.copy()
        taken.add(id(g))
        x.stored_grad = np.asarray(g)


def grad(
    output: Tensor | Function,
    inputs: Value,
    gradient: Value = None,
    create_graph: bool | None = None,
) -> Value:
    """∂output/∂input as a tensor, or a tuple of them for several inputs. Leaves `.grad` alone.

    With `create_graph`, the result can be differentiated in its turn. An input that `output` does
    not depend on gets zeros.

    >>> x = mg.tensor(2.0, requires_grad=True)
    >>> slope = mg.grad(x**3, x, create_graph=True)
    >>> slope.item(), mg.grad(slope, x).item()
    (12.0, 12.0)

    `grad(f, x)` is the gradient of a function at any x. Like an op, it works under `no_grad` and
    in a step, and its result carries a gradient if x does, or something that f closes over.

    >>> mg.grad(lambda x: (x * x).sum(), [1.0, 2.0])
    tensor([2., 4.])
    """
    if callable(output):
        x, y = _applied(output, inputs)
        keep = mode.grad and _has_other_leaves(y, x) if create_graph is None else create_graph
        return pull_back(y, [x], gradient, keep)[0]
    if isinstance(inputs, Tensor):
        return grad(output, [inputs], gradient, create_graph)[0]
    inputs = list(inputs)
    for i, x in enumerate(inputs):
        if not (isinstance(x, Tensor) and x.requires_grad):
            raise ValueError(
                f"input {i} has no gradient; make it with mg.tensor(..., requires_grad=True)"
            )
    _require_graph(output)
    gradients = pull_back(output, inputs, gradient, bool(create_graph))
    # A constant derivative still has a derivative, of zero.
    return tuple(watch(g) if create_graph and not g.requires_grad else g for g in gradients)


def jacobian(f: Function, x: Value, create_graph: bool = False) -> Value:
    """∂f(x)/∂x, of shape (*f(x).shape, *x.shape).

    >>> mg.jacobian(lambda x: x * x, [1.0, 2.0]).numpy()
    array([[2., 0.],
           [0., 4.]])
    """
    x, y = _applied(f, x)
    if y.size == 0:
        return wrap(np.zeros(y.shape + x.shape, x.dtype))
    return ops.reshape(pull_back_units(y, x, create_graph), y.shape + x.shape)


def hessian(f: Function, x: Value, create_graph: bool = False) -> Value:
    """∂²f(x)/∂x², of shape (*f(x).shape, *x.shape, *x.shape)."""
    return jacobian(lambda x: jacobian(f, x, create_graph=True), x, create_graph)


def jvp(f: Function, x: Value, v: Value, create_graph: bool = False) -> Value:
    """The Jacobian of `f` at `x` times `v`: how f(x) moves when x moves along v.

    The backward pass gives uᵀJ, which is linear in u. A second, from it back to u, gives Jv.
    """
    x, y = _applied(f, x)
    if shape_of(v) != x.shape:
        raise ValueError(f"v must have the shape of x, {x.shape}, not {shape_of(v)}")
    u = watch(wrap(np.zeros(y.shape, y.dtype)))
    with switched("from_zeros", True):
        (pulled,) = pull_back(y, [x], u, create_graph=True)
    return pull_back(pulled, [u], v, create_graph)[0]


def watch(x: Tensor) -> Value:
    """A stand-in for `x`, at which a gradient can be asked for."""
    with switched("grad", True):
        if (stand_in := traced("watch", x)) is not NotImplemented:
            return stand_in
        return ops.identity(x) if x.requires_grad else wrap(x._value, True)


@switched("grad", True)
def _applied(f: Function, x: Value) -> tuple[Tensor, Tensor]:
    x = watch(ops.as_float(as_tensor(x)))
    return x, as_tensor(f(x))


def _has_other_leaves(y: Tensor, x: Tensor) -> bool:
    """Whether a gradient could go from y to any leaf but x. A trace finds that out later."""
    if mode.trace is not None:
        return True
    inputs = (node.inputs[i] for node in history([y]) for i in node.needs_grad)
    return any(each.node is None and each is not x for each in inputs)


def pull_back(
    output: Tensor, inputs: Sequence[Tensor], gradient: Value, create_graph: bool = False
) -> list[Tensor]:
    """`grad` without its checks: an output that was not recorded gives zeros."""
    found = traced("pull_back", output, inputs, gradient, create_graph)
    if found is not NotImplemented:
        return list(found)
    seed = seed_of(output, gradient, create_graph)
    with switched("grad", create_graph or mode.grad):
        found = backpropagate([(output, seed)], inputs, create_graph)
    gradients = (found[x] if x in found else np.zeros(x.shape, x.dtype) for x in inputs)
    return [g if isinstance(g, Tensor) else wrap(np.asarray(g)) for g in gradients]


def pull_back_units(y: Tensor, x: Tensor, create_graph: bool) -> Value:
    """The gradient of each element of y, stacked."""
    if (rows := traced("pull_back_units", y, x, create_graph)) is not NotImplemented:
        return rows
    units = (np.eye(1, y.size, i, y.dtype).reshape(y.shape) for i in range(y.size))
    return ops.stack([pull_back(y, [x], unit, create_graph)[0] for unit in units])


def seed_of(output: Tensor, gradient: Value, as_it_is: bool = False) -> Value:
    """The gradient that a backward pass starts from: an array, unless a tensor may stay one."""
    if gradient is None:
        if output.size != 1:
            raise ValueError(
                f"a gradient starts from a scalar, but this output has shape {output.shape}; "
                "reduce it with .sum() or .mean(), or pass gradient= of that shape"
            )
        return np.array(1, output.dtype, ndmin=output.ndim)
    if shape_of(gradient) != output.shape:
        raise ValueError(
            f"gradient= must have the output's shape {output.shape}, not {shape_of(gradient)}"
        )
    if not isinstance(gradient, Tensor):
        return to_array(gradient, output.dtype)
    if as_it_is:
        return ops.astype(gradient, output.dtype)
    return read_only(gradient._value.astype(output.dtype, copy=False))


def _require_graph(output: Tensor) -> None:
    if not (isinstance(output, Tensor) and output.requires_grad):
        raise RuntimeError(
            "nothing was recorded for this output; compute it from a tensor made with "
            "requires_grad=True, outside mg.no_grad(), and without .detach() or .numpy()"
        )
