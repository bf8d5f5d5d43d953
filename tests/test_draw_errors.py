"""`minigrad draw file.py:Name` points at the user's own mistake."""

import pytest

from minigrad.cli import main

CELL = """from minigrad.models import GRUCell
class Mine(GRUCell):
    def step(self, h, x):
        {}
"""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("return hh, h", ["line 4, in step", "return hh, h", "NameError"]),
        ("return h @ x, h", ["line 4, in step", "return h @ x, h", "is a .T missing?"]),
        ("return h,, h", ["line 4", "SyntaxError"]),
        ("return h", ["must return (state, y)"]),
    ],
)
def test_only_the_users_lines_are_shown(line, words, tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(CELL.format(line))
    assert main(["draw", f"{file}:Mine", "-o", str(tmp_path / "mine.svg")]) == 1
    message = capsys.readouterr().err
    assert [word for word in words if word not in message] == []
    assert message.count('File "') == message.count(f'File "{file}"')
