"""Arrays in safetensors files, which hold numbers and text, and never code."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from minigrad.files.matching import as_array
from minigrad.files.writing import FilePath, write_atomically
from minigrad.tensors import Array, Value

FORMAT = 1
_FORMAT_KEY = "minigrad_format"


def save(
    path: FilePath, arrays: Mapping[str, Value], metadata: Mapping[str, str] | None = None
) -> None:
    """Write a dict of arrays or tensors, such as a `state_dict()`. The write is all or nothing."""
    import safetensors.numpy

    if not isinstance(arrays, Mapping) or not all(isinstance(key, str) for key in arrays):
        raise TypeError(
            "save(path, arrays) takes a dict from names to arrays, such as model.state_dict(), "
            f"not this {type(arrays).__name__}"
        )
    for key, value in arrays.items():
        if isinstance(value, Mapping):
            raise TypeError(
                f"a file holds one flat dict, and {key!r} is a dict inside it; save it to a file "
                f"of its own, or put '{key}.' before its keys and load it with prefix='{key}.'"
            )
    if "__metadata__" in arrays:
        raise ValueError("safetensors keeps the name '__metadata__' for itself; choose another")
    # The copies are in C order. safetensors would scramble a strided array without a word.
    copies = {key: as_array(value) for key, value in arrays.items()}
    header = {**(metadata or {}), _FORMAT_KEY: str(FORMAT)}
    write_atomically(path, safetensors.numpy.save(copies, header))


def load(path: FilePath) -> dict[str, Array]:
    """The arrays in a safetensors file, whoever wrote it."""
    return read(path)[0]


def read(path: FilePath) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays in a file, and its metadata."""
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # Python's errors name the file and the cause
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, or is not a safetensors file ({error}). Pickles, such as "
            "torch.save writes, are never opened: save with mg.save or safetensors"
        ) from error
    except TypeError as error:
        raise ValueError(f"{path} has a dtype that NumPy lacks ({error}); use float32") from error
    version = metadata.get(_FORMAT_KEY, str(FORMAT))
    if version != str(FORMAT):
        raise ValueError(
            f"{path} is in format {version}, and this release reads format {FORMAT}; "
            "upgrade minigrad"
        )
    return arrays, metadata
