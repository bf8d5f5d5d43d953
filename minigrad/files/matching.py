"""Checks that saved arrays fit whatever is about to load them."""

from collections.abc import Collection, Mapping

from minigrad.tensors import Array, Tensor, Value, to_array


def matched(
    given: Mapping[str, Value], expected: Mapping[str, Value], owner: str, prefix: str = ""
) -> dict[str, Array]:
    """Copies of the arrays under `prefix`, which must have the expected keys and shapes."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"expected a dict of arrays, not {type(given).__name__}; mg.load reads one from a file"
        )
    arrays = under(prefix, given)
    missing = [prefix + key for key in expected if key not in arrays]
    extra = [prefix + key for key in arrays if key not in expected]
    if missing or extra:
        faults = {"missing": missing, "unexpected": extra}
        listed = "; ".join(f"{fault} {_few(keys)}" for fault, keys in faults.items() if keys)
        advice = _advice(given, expected, prefix)
        raise ValueError(f"the arrays do not fit this {owner}: {listed}. {advice}")
    copies = {key: as_array(arrays[key]) for key in expected}
    for key, array in copies.items():
        if array.shape != expected[key].shape:
            raise ValueError(
                f"{prefix}{key} has shape {array.shape}, but this {owner} needs "
                f"{expected[key].shape}; build it with the sizes that it was saved from"
            )
    return copies


def _advice(given: Collection[str], expected: Collection[str], prefix: str) -> str:
    first = next(iter(expected), "")
    for other in (key.removesuffix(first) for key in given if key.endswith(first)):
        if expected and other != prefix and all(other + key in given for key in expected):
            return f"Pass prefix={other!r}"
    if any("weight_ih" in key for key in given) and not any("weight_ih" in k for k in expected):
        return "These are PyTorch's keys, which load_torch_state takes"
    return "Build it with the options that they were saved from"


def under(prefix: str, arrays: Mapping[str, Value]) -> dict[str, Value]:
    """The entries whose keys start with `prefix`, without it."""
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def as_array(value: Value) -> Array:
    """A copy, in C order."""
    if isinstance(value, Tensor):
        value = value.numpy()
    elif hasattr(value, "detach"):  # PyTorch's
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).detach().numpy()
    return to_array(value)


def _few(keys: Collection[str]) -> str:
    return ", ".join(list(keys)[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
