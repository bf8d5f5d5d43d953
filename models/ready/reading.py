"""Reads users' data, and refuses what would be misread. A table is anything with `columns`."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from minigrad.tensors import Array

Names = tuple[str, ...] | None  # of a table's columns


def column_names(data: Any) -> Names:
    return tuple(map(str, data.columns)) if hasattr(data, "columns") else None


def items(data: Any, what: str) -> list[Any]:
    """The tokens, labels or sequences in `data`, by position."""
    # Iterating over a table or a dict would give its keys.
    if hasattr(data, "columns") or isinstance(data, Mapping | Set) or not np.iterable(data):
        raise TypeError(f"{what} must be a list or a single column, not a {type(data).__name__}")
    _check_unmasked(data, what)
    return list(_array_of_tensor(data))


def numbers(data: Any, what: str, names: Names = None, width: int | None = None) -> Array:
    """`data`, of shape (n,) or (n, features), as finite float64 of shape (n, features).

    It must have that `width`, and if it is a table, those column `names`.
    """
    given = column_names(data)
    if given and names and given != names:
        raise ValueError(f"{what} has the columns {[*given]}; select {[*names]}, in that order")
    _check_unmasked(data, what)
    rows = _floats(data, what)
    if width not in (None, rows.shape[1]):
        raise ValueError(
            f"{what} has {rows.shape[1]} features, not {width}; its shape is (n, features)"
        )
    if (gaps := np.flatnonzero(~np.isfinite(rows).all(axis=1))).size:
        where = ", ".join(map(str, gaps[:8])) + (", ..." if len(gaps) > 8 else "")
        raise ValueError(
            f"{what} holds NaN or infinity in {len(gaps)} of {len(rows)} rows, at index {where}; "
            "fill them first (np.interp, or pandas' interpolate) or drop them"
        )
    return rows


def _floats(data: Any, what: str) -> Array:
    names = column_names(data) or ()
    for name, dtype in zip(names, getattr(data, "dtypes", ())) if names else ():
        if re.match("date|time|period|duration", str(dtype), re.IGNORECASE):
            raise ValueError(f"{what} has dates in column {name!r}; drop it, or make it the index")
    try:
        cells = np.asarray(_array_of_tensor(data))
    except ValueError as error:
        raise ValueError(f"{what} must be one array, but its rows differ in length") from error
    if cells.ndim not in (1, 2) or cells.size == 0:
        raise ValueError(f"{what} must be (n,) or (n, features) and not empty, not {cells.shape}")
    if cells.dtype.kind in "mMcV":  # NumPy would make floats of some of these
        raise ValueError(f"{what} must be real numbers, not {cells.dtype}")
    cells = cells.reshape(len(cells), -1)
    try:
        return cells.astype(np.float64)
    except (TypeError, ValueError) as error:
        row, column = next(at for at, cell in np.ndenumerate(cells) if not _is_number(cell))
        where = f"index {row}" + (f" of column {names[column]!r}" if names else "")
        raise ValueError(
            f"{what} holds {cells[row, column]!r} at {where}, which is no number; "
            "fill missing values, and leave out dates and text"
        ) from error


def _array_of_tensor(data: Any) -> Any:
    return data.detach().numpy() if hasattr(data, "detach") else data  # ours, or PyTorch's


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def _check_unmasked(data: Any, what: str) -> None:
    parts: Iterable[Any] = data if isinstance(data, list | tuple) else [data]
    if any(np.ma.isMaskedArray(part) and np.ma.is_masked(part) for part in parts):
        raise ValueError(f"{what} has masked values, and a model reads no mask; fill or drop them")


def check_dates(data: Any, what: str, evenly: bool = False) -> None:
    """If `data` is indexed by dates, they must run forwards, and perhaps `evenly`."""
    gaps = np.diff(_dates(data))
    if not (gaps >= 0).all():
        raise ValueError(
            f"the dates in the index of {what} do not run from oldest to newest; call sort_index()"
        )
    if evenly and len(gaps):
        # Months, weekends, holidays and a few missing rows all pass.
        usual = np.median(gaps)
        odd = np.count_nonzero(np.abs(gaps - usual) > usual / 4)
        if gaps.min() == 0 or gaps.max() > 11 * usual or odd > max(3, len(gaps) / 3):
            raise ValueError(
                f"the dates in the index of {what} repeat or are unevenly spaced; resample it, "
                "or pass its to_numpy() to count each row as one step"
            )


def _dates(data: Any) -> Array:
    """The times in a pandas index, as numbers. There are none if it holds something else."""
    if hasattr(getattr(data, "index", None), "get_level_values"):
        index = data.index.get_level_values(-1)
        if getattr(index, "asi8", None) is not None:
            return np.asarray(index.asi8, float)
        if len(index) and re.match(r"\d{4}-\d\d", str(index[0])):  # Python's dates, or ISO text
            # NumPy warns that it converts time zones to UTC, which is what is wanted.
            with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
                return np.array([*index], "datetime64[us]").astype(float)
    return np.empty(0)
