"""The tour, as a file and in a browser."""

import base64
import html
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import minigrad as mg
from minigrad.cli import main
from minigrad.viz import tour as making
from minigrad.viz.tour import markup


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    path = tmp_path_factory.mktemp("tour") / "tour.html"
    assert main(["tour", "-o", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=chromium))
        browser.close()


@pytest.fixture(scope="module", params=[390, 1280], ids=["phone", "desktop"])
def page(request, browser, tour):
    """The open page. It may fetch nothing, and its script may not fail."""
    size, faults = {"width": request.param, "height": 800}, []
    page = browser.new_page(viewport=size, has_touch=request.param < 500, offline=True)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda sent: sent.url == tour.as_uri() or faults.append(sent.url))
    page.goto(tour.as_uri())
    yield page
    page.close()
    assert not faults


def inside(tag, section):
    found = re.findall(rf"<{tag}>(.*?)</{tag}>", section, re.S)
    return [html.unescape(re.sub(r"<[^>]*>", "", each)) for each in found]


def test_each_sections_code_runs_alone_and_gives_the_pages_numbers_and_pictures(tour, tmp_path):
    sections = dict(re.findall(making.SECTION, tour.read_text("utf-8"), re.S))
    assert "<code>" not in sections.pop("conclusion") and len(sections) == 9
    settings = {"PYTHONPATH": str(Path(mg.__file__).parents[1]), "PYTHONUTF8": "1"}

    def run(name):
        (tmp_path / name).mkdir()
        command = [
            sys.executable,
            "-W",
            "error::UserWarning",
            "-c",
            *inside("code", sections[name]),
        ]
        options = {"cwd": tmp_path / name, "env": os.environ | settings, "encoding": "utf-8"}
        return subprocess.check_output(command, **options)

    with ThreadPoolExecutor(2) as pool:
        outputs = dict(zip(reversed(sections), pool.map(run, reversed(sections))))
    for name, section in sections.items():
        assert inside("samp", section) == [outputs[name]]
        said = inside("b", markup.numbers(f"<b>{html.escape(outputs[name])}</b>"))[0]
        numbers = [x for x in inside("b", section) + inside("td", section) if re.search(r"\d", x)]
        assert all(f": {number}\n" in said for number in numbers)
        charts = re.findall(r'<img src="data:image/png;base64,(.*?)"', section)
        saved = [path.read_bytes() for path in sorted((tmp_path / name).glob("*.png"))]
        assert [*map(base64.b64decode, charts)] == saved
        assert all(path.read_text("utf-8") in section for path in (tmp_path / name).glob("*.svg"))


def test_what_the_page_claims_did_happen(tour):
    said = dict(re.findall("^(.*?): (.*)", "".join(inside("samp", tour.read_text("utf-8"))), re.M))
    assert said["their sum"] == said["by nudging"]
    assert float(said["scale 0.5"]) < 1e-9 and float(said["scale 4"]) > 1e6
    assert said["not clipped"].startswith("overflowed") and float(said["clipped"].split()[-1]) < 0.1
    assert float(said["RNN at step 1"]) < 1e-6 and float(said["LSTM at step 1"]) > 0.1
    right = {trial: int(x[:-1]) for trial, x in said.items() if trial.endswith((", near", ", far"))}
    assert min(right["RNN, near"], right["LSTM, near"], right["LSTM, far"]) >= 90
    assert right["RNN, far"] <= 40


def test_the_seed_is_in_the_code_that_runs(monkeypatch):
    read, first = making._read, '<section id="fading"><h2></h2>{{code}}</section>'
    monkeypatch.setattr(making, "_read", lambda name: first if name == "page.html" else read(name))
    assert "mg.manual_seed(7)" in inside("code", making.page(7))[0]


def test_text_stays_text():
    for piece in markup.program('x = "<b>" # <b>', "<b>"), markup.equation("<br>"):
        assert "<b>" not in piece and "&lt;b" in piece


def test_a_bad_path_or_seed_is_refused_before_any_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("minigrad.viz.tour.page", pytest.fail)
    for options, words in [
        (["-o", str(tmp_path / "missing" / "tour.html")], "cannot write"),
        (["-o", str(tmp_path)], "cannot write"),
        (["--seed", "-1"], "0 or more"),
    ]:
        assert main(["tour", *options]) == 1
        assert words in capsys.readouterr().err


def test_the_page_fits_and_its_figures_can_be_read(page):
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 7 and all(widths)
    scales = page.eval_on_selector_all(".graph svg", "all => all.map(x => x.getScreenCTM().a)")
    assert len(scales) == 3 and min(scales) > 0.94
    cut = "all => all.map(x => [x.scrollWidth > x.clientWidth, x.parentNode.matches('.cut')])"
    boxes = page.eval_on_selector_all(".scroll", cut)
    assert all(scrolls == says_so for scrolls, says_so in boxes)
    assert boxes[-1][0] == (page.viewport_size["width"] < 500)


def test_dark_mode_is_dark(page):
    for scheme, colour in ("dark", "rgb(20, 20, 20)"), ("light", "rgb(255, 255, 255)"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == colour


@pytest.mark.parametrize("section", ["#unrolled", "#survival"])
def test_stepping_goes_forward_and_then_backward(page, section):
    def frame():
        """The steps whose values show, those whose gradients show, and the one that is marked."""
        script = """(figure, kinds) => kinds.map(kind =>
            [1, 2, 3].filter(t => figure.querySelector(`.step-${t}${kind}:not(.later)`)))"""
        return page.locator(f"{section} .stepper").evaluate(script, [".node", ".backward", ".now"])

    frames, (back, forward) = [frame()], page.locator(f"{section} .stepper button").all()
    forward.click()
    for key in ["ArrowRight"] * 5 + ["ArrowLeft"]:
        frames.append(frame())
        page.keyboard.press(key)
    steps = [1, 2, 3]
    assert frames == [
        *([[1], [], [1]], [[1, 2], [], [2]], [steps, [], [3]], [steps, [], []]),
        *([steps, [3], [3]], [steps, [2, 3], [2]], [steps, steps, [1]]),
    ]
    assert page.inner_text(f"{section} output").startswith("Backward, step 2")
    back.focus()
    for _ in range(6):
        page.keyboard.press("Enter")
    assert frame() == frames[0] and back.evaluate("x => x === document.activeElement")


def test_the_keyboard_reaches_every_value(page):
    script = "all => all.map(x => x.dataset.tip.split('value ')[1]).filter(Boolean)"
    values, seen = {*page.eval_on_selector_all("#unrolled [data-tip]", script)}, set()
    page.focus("#unrolled .stepper")
    while not page.evaluate("document.activeElement.matches('.copy')"):
        page.keyboard.press("Tab")
        seen.add(page.evaluate("tip.hidden || tip.textContent.split('value ')[1]"))
    assert values and values <= seen and page.is_hidden("#tip")
    page.keyboard.press("Shift+Tab")
    assert page.is_visible("#tip")
    page.keyboard.press("Escape")
    assert page.is_hidden("#tip")


def test_pointing_at_a_part_shows_its_values(page):
    part = page.locator('#unrolled .node[data-tip^="S at step 2"]').first
    part.tap() if page.viewport_size["width"] < 500 else part.hover()
    assert re.search(r"value 0\.558.*gradient 1\.26", page.inner_text("#tip"), re.DOTALL)
    box = page.locator("#tip").bounding_box()
    assert 0 <= box["x"] <= page.viewport_size["width"] - box["width"]

    for equation in page.locator("[data-part]").all():
        equation.focus()
        chosen = page.locator("#cell .now").first
        assert chosen.get_attribute("data-tip").startswith(equation.get_attribute("data-part"))


def test_copy_takes_the_whole_program(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.click("#slope .copy")
    page.wait_for_selector("#slope .copy:text('Copied')")
    assert page.evaluate("navigator.clipboard.readText()") == making._read("programs/slope.py")
