"""Compiling changes nothing but rounding."""

import pytest
from generated import MOVES, GeneratedCell, assert_loops_agree, cells
from hypothesis import given


@given(cells())
def test_generated_cells(cell):
    assert_loops_agree(cell.results, cell.dtype)


@pytest.mark.parametrize("move", MOVES)
def test_each_move_with_batch_equal_to_width(move):
    assert_loops_agree(GeneratedCell(((move, 1, 0),), width=11, batch=11).results)
