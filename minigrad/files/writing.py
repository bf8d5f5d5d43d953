"""Writing a file whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]

PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)  # seconds between tries at a file that is held


def check_regular(path: FilePath) -> None:
    """Reading a pipe may never end, and renaming over a device destroys it."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        cause = "not a regular file, but a folder, a pipe or a device"
        raise OSError(errno.EINVAL, cause, os.fspath(path))


def check_writable(path: FilePath) -> None:
    """Find a mistaken path before a long run, and not after it."""
    try:
        with _draft(path) as (_, target):
            if not target.exists():  # Windows objects to a long name only when it is made
                target.touch(exist_ok=False)
                target.unlink()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error


def write_atomically(path: FilePath, contents: bytes) -> None:
    """Write beside the file and then rename, so that a crash leaves the old one whole."""
    with _draft(path) as (draft, target):
        with draft.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        for pause in PAUSES:
            with contextlib.suppress(PermissionError):  # on Windows, while anyone has it open
                return os.replace(draft, target)
            time.sleep(pause)
        return os.replace(draft, target)


@contextlib.contextmanager
def checkpoints(
    path: FilePath | None, save: Callable[[Path], None]
) -> Iterator[Callable[[], None]]:
    """Give a function that saves to `path`, if any, or beside it while another program holds it."""
    if path is None:
        yield lambda: None
        return
    file = Path(path)
    spare = file.with_stem(f"{file.stem[:40]}-{secrets.token_hex(4)}")
    held = f"{file} cannot be replaced; is it open elsewhere? The latest is saved as {spare}"

    def checkpoint() -> None:
        try:
            save(file)
        except PermissionError:
            save(spare)
            warnings.warn(held, stacklevel=2)
        else:
            spare.unlink(missing_ok=True)

    yield checkpoint
    if spare.exists():  # or the caller would go on to read stale weights
        raise PermissionError(held)


@contextlib.contextmanager
def _draft(path: FilePath) -> Iterator[tuple[Path, Path]]:
    """An empty file for a while, and the file that it may replace. Errors name `path`."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".minigrad-{secrets.token_hex(4)}.tmp"
    try:
        with contextlib.suppress(FileNotFoundError):
            check_regular(path)
            if not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, "the file is read-only")
        draft.touch(exist_ok=False)
        try:
            if target.exists():
                shutil.copymode(target, draft)
            yield draft, target
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
