"""Saving over a file changes its contents and nothing else."""

import os
import stat

import numpy as np
import pytest

import minigrad as mg
from minigrad import viz

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links and file modes")


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "weights.safetensors"
    mg.save(path, {"w": np.zeros(1)})
    return path


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_permissions_stay(saved, mode):
    saved.chmod(mode)
    mg.save(saved, {"w": np.ones(1)})
    assert stat.S_IMODE(saved.stat().st_mode) == mode


def test_a_link_stays_a_link(saved):
    link = saved.with_name("latest.safetensors")
    link.symlink_to(saved)
    mg.save(link, {"w": np.ones(1)})
    assert link.is_symlink() and mg.load(saved)["w"] == 1


@pytest.mark.parametrize("name", ["pipe.dot", "link.dot"])
def test_a_special_file_is_neither_replaced_nor_read(tmp_path, name):
    os.mkfifo(tmp_path / "pipe.dot")
    (tmp_path / "link.dot").symlink_to("pipe.dot")
    for use in lambda path: mg.save(path, {"w": [1]}), viz.Figure("graph {}").save, mg.load:
        with pytest.raises(OSError, match=f"not a regular file.*{name}"):
            use(tmp_path / name)
    assert (tmp_path / name).is_fifo() and len(os.listdir(tmp_path)) == 2


def test_a_read_only_file_stays(saved, monkeypatch):
    saved.chmod(0o444)
    if os.geteuid() == 0:  # who may write to anything
        monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(PermissionError, match="read-only"):
        mg.save(saved, {"w": np.ones(1)})
    assert mg.load(saved)["w"] == 0
