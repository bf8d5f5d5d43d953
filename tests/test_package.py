"""The package installs whole, and imports little."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def sources(folder):
    """Those of one folder, without what its symlinks lead to."""
    found = (ROOT / folder).rglob("*.py")
    return [path for path in found if path.resolve().is_relative_to((ROOT / folder).resolve())]


def test_every_package_is_listed_for_installing():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent for folder in ("minigrad", "models", "viz") for path in sources(folder)}
    names = {".".join(folder.relative_to(ROOT).parts) for folder in folders}
    assert set(listed) == {n if n.startswith("minigrad") else f"minigrad.{n}" for n in names}


def test_importing_minigrad_loads_nothing_heavy():
    program = "import sys, minigrad.models; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = {"llvmlite", "matplotlib", "graphviz", "tqdm", "hypothesis", "onnx", "mpi4py"}
    assert heavy.isdisjoint(loaded)


def test_a_clone_with_no_symlinks_imports_whole(tmp_path):
    for folder in "minigrad", "models", "viz":
        links = shutil.ignore_patterns("models", "viz", "__pycache__")
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=links, copy_function=shutil.copy)
    for link in "models", "viz":
        (tmp_path / "minigrad" / link).write_text(f"../{link}")  # what Git leaves in its place
    program = "from minigrad import models, viz; print(models.__file__, viz.__file__)"
    found = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert found.count(tmp_path.name) == 2


def test_no_advice_installs_the_other_project_of_this_name():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    code = [path for top in ("minigrad", "models", "viz", "examples") for path in sources(top)]
    advice = re.compile(r"minigrad\[|install\W+(-\S+\W+)*minigrad")
    assert [path for path in pages + code if advice.search(path.read_text("utf-8"))] == []
