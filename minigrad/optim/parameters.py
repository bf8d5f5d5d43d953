"""What optimizers and clipping ask of the parameters that they are given."""

from collections.abc import Iterable

import numpy as np

from minigrad.modes import mode
from minigrad.tensors import Tensor, Value


def distinct(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Each parameter once, so that a tied weight is not updated twice."""
    if not isinstance(parameters, Iterable):
        raise TypeError(f"expected tensors, not a {type(parameters).__name__}; pass .parameters()")
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not given:
        raise ValueError(
            "there are no parameters; pass model.parameters(), or a list of tensors made with "
            "requires_grad=True (a generator is empty the second time)"
        )
    for p in given:
        if not isinstance(p, Tensor):
            groups = "; make an optimizer for each group" if isinstance(p, dict) else ""
            raise TypeError(f"parameters are tensors, not {type(p).__name__}{groups}")
        if p.node is not None:
            raise ValueError(
                f"{p.describe()} is the result of {p.node.op.name}, not a parameter; do the "
                "arithmetic on an array, then call mg.tensor(array, requires_grad=True)"
            )
    return list(dict.fromkeys(given))


# An update is written once, in ops. They compute on arrays, and under `jit` they record.


def read(x: Tensor) -> Value:
    return x.numpy() if mode.trace is None else x.detach()


def write(x: Tensor, values: Value) -> None:
    """Assign new values that nothing else holds."""
    if mode.trace is None:
        x._replace(np.asarray(values))
    else:
        x.assign(values)
