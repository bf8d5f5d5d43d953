"""Writing a file whole or not at all."""

import os
import secrets
import shutil
from pathlib import Path
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]


def check_writable(path: FilePath) -> None:
    """Find a mistaken path before a long run, and not after it."""
    if Path(path).is_dir() or not os.access(Path(path).parent, os.W_OK):
        raise ValueError(f"cannot write {path}; name a file in a folder that you can write to")


def write_atomically(path: FilePath, contents: bytes) -> None:
    """Write beside the file and then rename, so that a crash leaves the old one whole."""
    target = Path(path).resolve()
    draft = target.with_name(f".minigrad-{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)
