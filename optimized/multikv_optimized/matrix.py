"""One group's block tables in one matrix, so that a step's table is a single gather."""

from array import array
from collections.abc import Sequence

import numpy as np

from multikv_contract import Table
from multikv_optimized.slots import Lengths


class Matrix:
    """A row for each *seat*, which a request has while it runs. Past a row's width, all is 0.

    It doubles as needed, and stays as large as the most seats by the widest row so far.
    `cells[seat * stride + column]` is one entry, at a fraction of the cost of numpy's indexing.

    >>> matrix = Matrix()
    >>> matrix.put(2, [7, 8])
    >>> matrix.put(0, [])
    >>> matrix.append(0, 9)
    >>> matrix.stack(np.array([2, 0])).tolist()
    [[7, 8], [9, 0]]
    """

    def __init__(self) -> None:
        self._blocks, self._widths = np.zeros((1, 1), np.int32), np.zeros(1, np.int64)
        self._grow(1, 1)

    def row(self, seat: int) -> list[int]:
        origin = seat * self.stride
        return self.cells[origin : origin + self.widths[seat]].tolist()

    def last(self, seat: int) -> int:
        return self.cells[seat * self.stride + self.widths[seat] - 1]

    def put(self, seat: int, blocks: Sequence[int]) -> None:
        if seat >= len(self.widths) or len(blocks) > self.stride:
            self._grow(seat + 1, len(blocks))
        padded = array("i", [*blocks, *[0] * (self.widths[seat] - len(blocks))])
        origin = seat * self.stride
        self.cells[origin : origin + len(padded)] = padded
        self.widths[seat] = len(blocks)

    def append(self, seat: int, block: int) -> None:
        width = self.widths[seat]
        if width == self.stride:
            self._grow(seat + 1, width + 1)
        self.cells[seat * self.stride + width] = block
        self.widths[seat] = width + 1

    def pop(self, seat: int) -> int:
        self.widths[seat] -= 1
        cell = seat * self.stride + self.widths[seat]
        block, self.cells[cell] = self.cells[cell], 0
        return block

    def stack(self, seats: Lengths) -> Table:
        """A copy of these rows, as wide as the widest."""
        return self._blocks[seats, : self._widths[seats].max()]

    def _grow(self, seats: int, columns: int) -> None:
        old = self._blocks.shape
        seats, self.stride = (
            have if need <= have else max(need, 2 * have)
            for need, have in zip((seats, columns), old, strict=True)
        )
        blocks, widths = np.zeros((seats, self.stride), np.int32), np.zeros(seats, np.int64)
        blocks[: old[0], : old[1]], widths[: old[0]] = self._blocks, self._widths
        self._blocks, self._widths = blocks, widths
        self.cells, self.widths = blocks.ravel().data, widths.data
