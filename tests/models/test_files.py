import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import minigrad as mg


@pytest.fixture
def path(tmp_path):
    mg.save(tmp_path / "file", {"old": np.arange(100.0)})
    return tmp_path / "file"


def test_arrays_come_back_as_they_were(path):
    arrays = {
        "strided": np.arange(6.0).reshape(2, 3).T,
        "broadcast": np.broadcast_to(np.float32(2), (2, 2)),
        "scalar": np.array(True),
        "empty": np.zeros((0, 3), np.int8),
        "重み": np.arange(4)[::-1],
    }
    mg.save(path, arrays | {"tensor": mg.tensor([1.0], requires_grad=True)})
    loaded = mg.load(path)
    assert loaded["strided"].tolist() == [[0, 3], [1, 4], [2, 5]] and loaded["tensor"] == 1
    for key, array in arrays.items():
        np.testing.assert_array_equal(loaded[key], array, strict=True)


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-1], lambda data: data[:20], lambda data: b"", pickle.dumps]
)
def test_a_cut_or_foreign_file_is_named(path, spoil):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match="file is cut short, or is not a safetensors file"):
        mg.load(path)


def test_a_later_format_is_refused_and_a_plain_file_is_read(path):
    safetensors.numpy.save_file({"a": np.ones(1)}, path)
    assert mg.load(path)["a"] == 1
    safetensors.numpy.save_file({"a": np.ones(1)}, path, {"minigrad_format": "2"})
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        mg.load(path)


def test_a_kill_during_saving_leaves_the_old_file_whole(path):
    script = "import os, sys, minigrad; os.fsync = lambda file: os._exit(9); "
    script += "minigrad.save(sys.argv[1], {'new': [1.0]})"
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert mg.load(path)["old"].sum() == 4950


def test_a_failed_save_leaves_nothing_behind(path):
    with pytest.raises(TypeError):
        mg.save(path, {"words": np.array(["a"])})
    (folder := path.with_name("folder")).mkdir()
    with pytest.raises(OSError, match="folder"):
        mg.save(folder, {"a": [1.0]})
    assert set(path.parent.iterdir()) == {path, folder} and "old" in mg.load(path)


@pytest.mark.parametrize("code", "?bBhHiIqQefd")
def test_each_dtype_comes_back_writable(path, code):
    mg.save(path, {"a": np.arange(3).astype(code)})
    loaded = mg.load(path)["a"]
    np.testing.assert_array_equal(loaded, np.arange(3).astype(code), strict=True)
    assert loaded.flags.writeable
