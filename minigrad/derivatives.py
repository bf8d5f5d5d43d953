"""Ways to ask for a derivative. Each is a few lines on top of the walk."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from minigrad import ops
from minigrad.modes import mode, switched
from minigrad.tensors import Tensor, Value, as_tensor, read_only, shape_of, to_array
from minigrad.walk import walk

Function = Callable[[Tensor], Tensor]


def backward(output: Tensor, gradient: Value = None) -> None:
    """Add the gradient of `output` to the `.grad` of each leaf behind it."""
    _require_graph(output)
    taken = set()
    for x, g in walk([(output, seed_of(output, gradient))]).items():
        if x.stored_grad is not None:
            g = x.stored_grad + g
        elif g.base is not None or id(g) in taken:  # every `.grad` is an array of its own
            g = g.copy()
        taken.add(id(g))
        x.stored_grad = np.asarray(g)


def grad(
    output: Tensor,
    inputs: Tensor | Sequence[Tensor],
    gradient: Value = None,
    create_graph: bool = False,
) -> Value:
    """∂output/∂input as a tensor, or a tuple of them for several inputs. Leaves `.grad` alone.

    With `create_graph`, the result can be differentiated in its turn. An input that `output` does
    not depend on gets zeros.

    >>> x = mg.tensor(2.0, requires_grad=True)
    >>> slope = mg.grad(x**3, x, create_graph=True)
    >>> slope.item(), mg.grad(slope, x).item()
    (12.0, 12.0)
    """
    if isinstance(inputs, Tensor):
        return grad(output, [inputs], gradient, create_graph)[0]
    inputs = list(inputs)
    for i, x in enumerate(inputs):
        if not (isinstance(x, Tensor) and x.requires_grad):
            raise ValueError(
                f"input {i} has no gradient; make it with mg.tensor(..., requires_grad=True)"
            )
    _require_graph(output)
    gradients = pull_back(output, inputs, gradient, create_graph)
    # A constant derivative still has a derivative, of zero.
    return tuple(
        Tensor(g.value, True) if create_graph and not g.requires_grad else g for g in gradients
    )


def jacobian(f: Function, x: Value, create_graph: bool = False) -> Value:
    """∂f(x)/∂x, of shape (*f(x).shape, *x.shape).

    >>> mg.jacobian(lambda x: x * x, [1.0, 2.0]).numpy()
    array([[2., 0.],
           [0., 4.]])
    """
    x, y = _traced(f, x)
    rows = []
    for place in np.ndindex(y.shape):
        unit = np.zeros(y.shape, y.dtype)
        unit[place] = 1
        rows += pull_back(y, [x], unit, create_graph)
    if not rows:
        return Tensor(np.zeros(y.shape + x.shape, x.dtype))
    return ops.reshape(ops.stack(rows), y.shape + x.shape)


def hessian(f: Function, x: Value, create_graph: bool = False) -> Value:
    """∂²f(x)/∂x², of shape (*f(x).shape, *x.shape, *x.shape)."""
    return jacobian(lambda x: jacobian(f, x, create_graph=True), x, create_graph)


def jvp(f: Function, x: Value, v: Value, create_graph: bool = False) -> Value:
    """The Jacobian of `f` at `x` times `v`: how f(x) moves when x moves along v.

    The walk gives uᵀJ, which is linear in u. A second walk, from it back to u, gives Jv.
    """
    x, y = _traced(f, x)
    if shape_of(v) != x.shape:
        raise ValueError(f"v must have the shape of x, {x.shape}, not {shape_of(v)}")
    u = Tensor(np.zeros(y.shape, y.dtype), requires_grad=True)
    (pulled,) = pull_back(y, [x], u, create_graph=True)
    return pull_back(pulled, [u], v, create_graph)[0]


def _traced(f: Function, x: Value) -> tuple[Tensor, Tensor]:
    """A stand-in for `x` that records gradients, and `f` of it."""
    x = as_tensor(x)
    with switched("grad", True):
        if x.requires_grad:
            x = ops.identity(x)
        else:
            x = Tensor(x.value if x.dtype.kind == "f" else x.value.astype(float), True)
        return x, as_tensor(f(x))


def pull_back(
    output: Tensor, inputs: Sequence[Tensor], gradient: Value, create_graph: bool = False
) -> list[Tensor]:
    """`grad` without its checks: an output that was not recorded gives zeros."""
    seed = seed_of(output, gradient, create_graph)
    with switched("grad", create_graph or mode.grad):
        found = walk([(output, seed)], inputs, create_graph=create_graph)
    gradients = (found[x] if x in found else np.zeros(x.shape, x.dtype) for x in inputs)
    return [g if isinstance(g, Tensor) else Tensor(np.asarray(g)) for g in gradients]


def seed_of(output: Tensor, gradient: Value, create_graph: bool = False) -> Value:
    """The gradient that a walk starts from."""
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
    if create_graph:
        return ops.astype(gradient, output.dtype)
    return read_only(gradient.value.astype(output.dtype, copy=False))


def _require_graph(output: Tensor) -> None:
    if not (isinstance(output, Tensor) and output.requires_grad):
        raise RuntimeError(
            "nothing was recorded for this output; compute it from a tensor made with "
            "requires_grad=True, outside mg.no_grad(), and without .detach() or .numpy()"
        )
