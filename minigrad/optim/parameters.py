"""What optimizers and clipping ask of the parameters that they are given."""

from collections.abc import Iterable

from minigrad.tensors import Tensor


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
