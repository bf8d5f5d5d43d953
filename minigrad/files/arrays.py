"""Arrays in safetensors files, which hold numbers and text, and never code."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from minigrad.files.matching import as_array
from minigrad.files.writing import FilePath, check_regular, write_atomically
from minigrad.tensors import Array, Value

FORMAT = 1
_FORMAT_KEY = "minigrad_format"

# NumPy's codes for safetensors' dtypes. It has no bfloat16, so those are read as bits.
_DTYPES = {"BOOL": "?", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8"}
_DTYPES |= {f"{kind}{8 * n}": f"<{kind.lower()}{n}" for kind in "IU" for n in (1, 2, 4, 8)}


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
    """The arrays in a safetensors file, whoever wrote it. bfloat16 is widened to float32."""
    return read(path)[0]


def read(path: FilePath) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays in a file, and its metadata."""
    from safetensors import SafetensorError, deserialize

    check_regular(path)
    contents = Path(path).read_bytes()
    try:
        entries = dict(deserialize(contents))  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, or is not a safetensors file ({error}). Pickles, such as "
            "torch.save writes, are never opened: save with mg.save or safetensors"
        ) from error
    header = contents[8 : 8 + int.from_bytes(contents[:8], "little")]
    metadata = json.loads(header).get("__metadata__") or {}
    version = metadata.get(_FORMAT_KEY, str(FORMAT))
    if version != str(FORMAT):
        raise ValueError(
            f"{path} is in format {version}, and this release reads format {FORMAT}; "
            "upgrade minigrad"
        )
    return {key: _array(f"{key} in {path}", **entries[key]) for key in sorted(entries)}, metadata


def _array(label: str, dtype: str, shape: list[int], data: bytearray) -> Array:
    if dtype not in _DTYPES:
        raise ValueError(f"{label} has the dtype {dtype}, which NumPy lacks; save it as float32")
    array = np.frombuffer(data, _DTYPES[dtype])
    if dtype == "BF16":  # the upper half of a float32
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.reshape(shape)
