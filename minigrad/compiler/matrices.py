"""Weights as the product kernel wants them: side by side, and cut into panels.

A panel is a few vectors wide and as deep as the matrix, and lies in one piece of memory:

      [ Wf.T | Wi.T ]              panel 0     panel 1     panel 2
      a b c d e f g h i j    →     a b c d     e f g h     i j . .
      k l m n o p q r s t          k l m n     o p q r     s t . .
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from minigrad.tensors import Shape


class Block(NamedTuple):
    """A rectangle in the step's input number `source`. Each `use` gets a gradient of its own."""

    source: int
    use: int
    offset: int
    shape: tuple[int, int]
    strides: tuple[int, int]

    @staticmethod
    def whole(source: int, use: int, shape: Shape) -> Block:
        return Block(source, use, 0, (shape[0], shape[1]), (shape[1], 1))

    def transposed(self) -> Block:
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    def rows(self, start: int, count: int) -> Block:
        offset = self.offset + start * self.strides[0]
        return self._replace(offset=offset, shape=(count, self.shape[1]))


class Piece(NamedTuple):
    """The part of a block that falls in one panel: where it starts there, and the panel's width."""

    block: Block
    offset: int
    stride: int


class Matrix(NamedTuple):
    """Blocks of equal depth from left to right, or the transpose of that if `turned`."""

    blocks: tuple[Block, ...]
    turned: bool = False

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(block.shape[1] for block in self.blocks[:-1])]

    @property
    def shape(self) -> tuple[int, int]:
        shape = self.blocks[0].shape[0], sum(block.shape[1] for block in self.blocks)
        return shape[::-1] if self.turned else shape

    def transposed(self) -> Matrix:
        return Matrix(self.blocks, not self.turned)

    def packed_size(self, lanes: int) -> int:
        return self.shape[0] * round_up(self.shape[1], lanes)

    def pieces(self, lanes: int, panel: int) -> Iterator[Piece]:
        """Where everything goes, for vectors of `lanes` elements and panels `panel` wide."""
        depth, width = self.shape
        for left in range(0, width, panel):
            stride = min(panel, round_up(width, lanes) - left)
            for start, block in zip(self.starts, self.blocks):
                row, column = (start, 0) if self.turned else (0, start)
                columns = block if self.turned else block.transposed()
                first, last = max(left, column), min(left + panel, column + columns.shape[0])
                if first < last:
                    part = columns.rows(first - column, last - first).transposed()
                    yield Piece(part, left * depth + row * stride + first - left, stride)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
