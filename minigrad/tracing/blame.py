"""Finds the user's line behind the current call, so that a warning can point at it."""

import sys
from types import FrameType

_LIBRARIES = "minigrad", "numpy", "contextlib"
_SPELLINGS = {
    "__bool__": "an `if`, or bool()",
    "__repr__": "print",
    "__array__": "np.array or a list, which mg.stack would join",
}


def _frames() -> tuple[FrameType, FrameType, int]:
    """The user's innermost frame, the one of minigrad's that it called, and how far up it is."""
    called = frame = sys._getframe(1)
    depth = 0
    while frame.f_back and (package := _package(frame)) in _LIBRARIES:
        called = frame if package == "minigrad" else called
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
    name = _frames()[1].f_code.co_name
    return _SPELLINGS.get(name, f"{name.strip('_')}()")


def reading(how: str | None = None) -> str:
    return f"it reads the value of a tensor, by {how or entry()}"
