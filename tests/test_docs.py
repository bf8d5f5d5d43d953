"""Every example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = {"torch", "onnx", "onnxruntime", "mpi4py"}
MODULES = [
    ".".join(["minigrad", *path.with_suffix("").parts]).removesuffix(".__init__")
    for top in [ROOT / "minigrad", ROOT / "models", ROOT / "viz"]
    for file in sorted(top.rglob("*.py"))
    if file.stem != "__main__" and file.parent.name != "programs"
    for path in [file.relative_to(top if top.name == "minigrad" else ROOT)]
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for block in blocks:
        for name in OPTIONAL.intersection(re.findall(r"import (\w+)", block)):
            pytest.importorskip(name)
        exec(compile(block, page.name, "exec"), namespace)
    assert len(blocks) == page.read_text("utf-8").count("```python")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_in_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        if not any(package in str(error) for package in OPTIONAL):
            raise
        pytest.skip(str(error))
    assert doctest.testmod(module, extraglobs={"mg": mg, "np": np}).failed == 0
