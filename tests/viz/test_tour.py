"""The tour, as a file and in a browser."""

import html
import re
import shutil

import pytest

from minigrad.cli import main
from minigrad.viz.tour import experiments, markup, sections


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


@pytest.fixture(params=[360, 1280], ids=["phone", "desktop"])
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


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def test_the_page_reports_what_happened_and_how_the_models_began(tour):
    text = text_of(tour.read_text("utf-8"))
    assert "Without clipping, its loss overflowed" in text
    assert "The RNN learnt the near clue and failed the far one" in text
    assert "forget bias of 5 and an input bias of −5" in text
    sums = re.search(r"<th>sum</th>(.*?)</tr>", tour.read_text("utf-8"))[1]
    assert tour.read_text("utf-8").count(sums) == 3  # and the engine's, and finite differences'


def test_each_section_shows_lines_that_ran(tour):
    ran = markup.source(experiments) + markup.source(experiments.LSTMCell)
    parts = re.findall(r"<section.*?</section>", tour.read_text("utf-8"), re.DOTALL)
    assert len(parts) == 9
    for part in parts:
        shown = "\n".join(re.findall(r"<pre.*?</pre>", part, re.DOTALL))
        assert shown
        assert all(text_of(line) in text_of(html.escape(ran)) for line in shown.splitlines())


def test_the_lstm_learns_both_clues_and_the_rnn_one_for_most_of_five_seeds():
    def goes_as_told(seed):
        results = {trial: accuracy for trial, *_, accuracy in sections.trials(seed)}
        learnt = [("RNN", "near"), ("LSTM", "near"), ("LSTM", "far")]
        return all(results[trial] >= 0.9 for trial in learnt) and results["RNN", "far"] <= 0.4

    successes = filter(goes_as_told, range(5))
    assert len(list(zip(range(3), successes))) == 3  # stops training at the third


def test_text_stays_text():
    for piece in [markup.code('x = "<b>" # <b>'), markup.table(["<b>"], [["<b>", "<b>"]])]:
        assert "<b>" not in piece and "&lt;b&gt;" in piece


def test_a_bad_path_or_seed_is_refused_before_any_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("minigrad.viz.tour.page", pytest.fail)
    for options, words in [
        (["-o", str(tmp_path / "missing" / "tour.html")], "cannot write"),
        (["-o", str(tmp_path)], "cannot write"),
        (["--seed", "-1"], "0 or more"),
    ]:
        assert main(["tour", *options]) == 1
        assert words in capsys.readouterr().err


def test_the_page_fits_and_every_chart_loads(page):
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 8 and all(widths)


def test_stepping_goes_forward_and_then_backward(page):
    def showing(kind):
        return [
            t for t in (1, 2, 3) if page.locator(f"#stepper .step-{t}{kind}:not(.later)").count()
        ]

    frames = []
    for button in ["#next"] * 7 + ["#back"]:
        page.click(button)
        frames.append((showing(":not(.backward)"), showing(".backward")))
    steps = [1, 2, 3]
    assert frames == [
        *[([1], []), ([1, 2], []), (steps, []), (steps, [])],
        *[(steps, [3]), (steps, [2, 3]), (steps, steps), (steps, [2, 3])],
    ]
    assert page.inner_text("#stepper output").startswith("Backward, step 2")


def test_pointing_at_a_part_shows_its_values(page):
    part = page.locator('#stepper .node[data-tip^="S at step 2"]').first
    part.tap() if page.viewport_size["width"] < 500 else part.hover()
    assert re.search(r"value \[.*gradient \[", page.inner_text("#tip"), re.DOTALL)
    box = page.locator("#tip").bounding_box()
    assert 0 <= box["x"] <= page.viewport_size["width"] - box["width"]

    for equation in page.locator("[data-part]").all():
        equation.focus()
        chosen = page.locator("#cell .chosen").first
        assert chosen.get_attribute("data-tip").startswith(equation.get_attribute("data-part"))
