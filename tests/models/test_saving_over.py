"""Saving over a file changes its contents and nothing else."""

import os
import stat

import numpy as np
import pytest

import minigrad as mg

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
