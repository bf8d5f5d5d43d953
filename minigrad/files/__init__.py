"""Saving and loading: the format, safe writing, and checks that what was saved fits."""

from minigrad.files.arrays import load, read, save
from minigrad.files.writing import FilePath, check_writable, checkpoints, write_atomically

__all__ = ["FilePath", "check_writable", "checkpoints", "load", "read", "save", "write_atomically"]
