"""Finds the user's line behind the current call, so that a warning can point at it."""

import sys
from types import FrameType

_LIBRARIES = {"minigrad", "numpy", *sys.stdlib_module_names}
_SPELLINGS = {
    "watching_attributes.<locals>.noted": "an attribute such as an optimizer's lr",
    "Tensor.__bool__": "an `if`, or bool()",
    "Tensor.__repr__": "printing it",
    "Tensor.__index__": "using it as a Python integer",
    "Tensor.__reduce__": "copying it",
    "Tensor.grad": ".grad",
    "Tensor.name": ".name",
    "Tensor.requires_grad": ".requires_grad",
    "getitem": "slicing with it",
    "grad": "mg.grad(y, x), though mg.grad(f, x) would compile",
    "making an array": "making an array of it, where mg.stack would join a list",
}


def _frames() -> tuple[FrameType, FrameType, int]:
    """The user's innermost frame, the one of minigrad's that it called, and how far up it is."""
    called = frame = sys._getframe(1)
    depth = 0
    while frame.f_back and (package := _package(frame)) in _LIBRARIES:
        called = frame if package == "minigrad" and frame.f_code.co_name != "<lambda>" else called
        frame, depth = frame.f_back, depth + 1
    return frame, called, depth


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def place() -> str:
    frame, _, _ = _frames()
    return f" ({frame.f_code.co_filename}, line {frame.f_lineno})"


def stacklevel() -> int:
    """What the caller must give `warnings.warn` for it to name the user's line."""
    return _frames()[2]


def entry() -> str:
    """What the user called, such as "item()"."""
    code = _frames()[1].f_code
    return _SPELLINGS.get(code.co_qualname, f"{code.co_name.strip('_')}()")


def reading(how: str | None = None, what: str = "the value") -> str:
    return f"it reads {what} of a tensor, by {_SPELLINGS.get(how, how) if how else entry()}"
