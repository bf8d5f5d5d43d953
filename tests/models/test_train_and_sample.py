import io
import itertools
import os
import re
import sys
import unicodedata
from pathlib import Path

import pytest
from numpy.testing import assert_equal

import minigrad as mg
from minigrad.cli import main
from minigrad.models import LanguageModel

TEXT = "Déjà vu,\nnaïve café.\n" * 10
SMALL = "--hidden 16 --embedding 8 --window 6 --batch 8 --steps 5 --seed 0 --quiet"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with a text, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, "utf-8")
    return lambda command: (main(command.split()), *capsys.readouterr())


def test_train_then_sample(run):
    status, out, _ = run(f"train text.txt -o model {SMALL}")
    assert status == 0 and re.fullmatch(r"validation loss \d\.\d{3}", out.splitlines()[-1])
    status, out, _ = run("sample model --prompt 雪Dé --seed 1")
    assert status == 0 and out.startswith("雪Dé") and len(out) == 3 + 400 + 1
    assert run("sample model --prompt 雪Dé --seed 1")[1] == out


def test_with_no_file_it_learns_pythons_manual(run):
    assert run(f"train {SMALL} --window 200")[0] == 0
    assert set("lambda") < set(LanguageModel.load("python.safetensors").vocabulary.tokens)


def test_nothing_is_overwritten_unasked(run):
    assert "saved text.safetensors" in run(f"train text.txt {SMALL}")[1]
    assert "saved text-2.safetensors" in run(f"train text.txt {SMALL}")[1]
    Path("model").write_text("precious")
    status, _, err = run(f"train text.txt -o model {SMALL}")
    assert status == 1 and "--force" in err and Path("model").read_text() == "precious"
    assert run(f"train text.txt -o model {SMALL} --force")[0] == 0


def test_ctrl_c_saves_and_resume_finishes(run, monkeypatch):
    def interrupt(step, *arguments, schedule=mg.optim.warmup_cosine):
        if step == 3:
            raise KeyboardInterrupt
        return schedule(step, *arguments)

    run(f"train text.txt -o unbroken {SMALL} --steps 50")
    with monkeypatch.context() as patch:
        patch.setattr(mg.optim, "warmup_cosine", interrupt)
        status, _, err = run(f"train text.txt -o model {SMALL} --steps 50")
    assert status == 130 and "--resume" in err
    assert "hidden_size 16" in run("train text.txt -o model --resume --hidden 9")[2]
    assert run("train text.txt -o model --resume")[0] == 0
    assert_equal(mg.load("model"), mg.load("unbroken"))


@pytest.mark.parametrize(
    ("encoding", "flag"),
    [("utf-8-sig", ""), ("utf-16", "--encoding utf-16"), ("cp1252", "--encoding cp1252")],
)
def test_a_windows_file_trains_as_a_clean_one(run, encoding, flag):
    Path("windows.txt").write_text(TEXT, encoding, newline="\r\n")
    run(f"train text.txt -o clean {SMALL}")
    run(f"train windows.txt -o windows {SMALL} {flag}")
    assert_equal(mg.load("windows"), mg.load("clean"))


def test_accents_typed_as_two_characters_train_as_one(run):
    Path("apart.txt").write_text(unicodedata.normalize("NFD", TEXT), "utf-8")
    run(f"train text.txt -o clean {SMALL}")
    run(f"train apart.txt -o apart {SMALL}")
    assert_equal(mg.load("apart"), mg.load("clean"))
    assert run("sample apart --prompt e\N{COMBINING ACUTE ACCENT}")[1].startswith("é")


@pytest.mark.parametrize(
    ("contents", "command", "message"),
    [
        (b"", "train file", "empty"),
        (b"hi", "train file", "too short"),
        (TEXT.encode("cp1252"), "train file", "--encoding"),
        (("plain" * 20).encode("utf-16-le"), "train file", "--encoding"),
        (b"", "train text.txt --encoding klingon", "klingon"),
        (b"", "train missing.txt", "missing.txt"),
        (b"", "train text.txt -o no/folder", "cannot write"),
        (b"", "train text.txt -o file/model", "cannot write"),
        (b"", "train text.txt -o . --force", "not a regular file"),
        (b"", f"train text.txt -o {'long' * 99}", "cannot write"),
        (b"", "tour -o file/tour.html", "cannot write"),
        (b"", "draw lstm -o file/lstm.svg", "cannot write"),
        (b"", "train text.txt --layers 100000", "--layers is from 1 to 100,"),
        (b"", "train text.txt --hidden 1000000", "--hidden"),
        (b"", "train text.txt --embedding 0", "--embedding"),
        (b"", "train text.txt --batch 1000000000", "--batch"),
        (b"", "train text.txt --seed -1", "--seed is 0 or more"),
        (b"", "sample file --length 99999999999", "--length"),
        (b"", "draw lstm --hidden-size 100000", "--hidden-size"),
        (b"", "train text.txt -o text.txt --force", "the text itself"),
        (b"", f"train text.txt {SMALL} --lr 1e9", "diverged"),
        (b"junk", "train text.txt -o file --resume", "safetensors"),
        (b"junk", "sample file", "safetensors"),
    ],
)
def test_a_mistake_gets_one_line(run, contents, command, message):
    Path("file").write_bytes(contents)
    status, out, err = run(command)
    assert (status, out) == (1, "") and message in err and err.count("\n") == 1


def test_a_pipe_gets_utf_8_whatever_its_code_page(run, monkeypatch):
    for name in "stdout", "stderr":
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert run(f"train text.txt -o 雪 {SMALL}")[0] == run("sample 雪 --prompt Жé")[0] == 0
    assert run("sample 雨")[0] == 1
    assert re.search("(?s)saved 雪.*Жé", sys.stdout.buffer.getvalue().decode())
    assert "雨" in sys.stderr.buffer.getvalue().decode()


@pytest.fixture
def hold(monkeypatch):
    """Makes "model" refuse its next so many replacements, as Windows does while it is open."""

    def hold(tries):
        def replace(draft, target, real=os.replace):
            if Path(target).name == "model" and next(calls) < tries:
                raise PermissionError(13, "Access is denied")
            real(draft, target)

        calls = itertools.count()
        monkeypatch.setattr(os, "replace", replace)

    monkeypatch.setattr("minigrad.files.writing.PAUSES", (0, 0, 0))
    return hold


@pytest.mark.parametrize(("tries", "warnings"), [(3, 0), (9, 1)])
def test_a_run_outlives_a_reader_of_its_file(run, hold, recwarn, tries, warnings):
    run(f"train text.txt -o unheld {SMALL}")
    hold(tries)
    assert run(f"train text.txt -o model {SMALL}")[0] == 0
    assert sum("open elsewhere" in str(warning.message) for warning in recwarn) == warnings
    assert_equal(mg.load("model"), mg.load("unheld"))
    assert sorted(os.listdir()) == ["model", "text.txt", "unheld"]


def test_a_run_whose_file_is_held_to_the_end_is_kept_beside_it(run, hold):
    run(f"train text.txt -o unheld {SMALL}")
    hold(10**6)
    with pytest.warns(UserWarning, match="open elsewhere"):
        status, _, err = run(f"train text.txt -o model {SMALL}")
    assert status == 1 and len(os.listdir()) == 3
    assert_equal(mg.load(err.split()[-1]), mg.load("unheld"))
