"""Slot mappings of paged groups and rings, for a whole batch at once."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from multikv_contract import SlotMapping, Table

Lengths: TypeAlias = NDArray[np.int64]
MapSlots: TypeAlias = Callable[[Table, Lengths, Lengths, int, bool], SlotMapping]


def map_slots_with_numpy(
    table: Table, starts: Lengths, ends: Lengths, block_tokens: int, ring: bool
) -> NDArray[np.int64]:
    """Each token's slot, chunk after chunk.

    >>> table, starts, ends = np.array([[3, 1]], np.int32), np.array([1]), np.array([4])
    >>> map_slots_with_numpy(table, starts, ends, 2, ring=False).tolist()
    [7, 2, 3]
    >>> map_slots_with_numpy(table[:, :1], starts, ends, 2, ring=True).tolist()
    [0, 6, 7]
    """
    sizes = ends - starts
    chunks = np.arange(len(sizes)).repeat(sizes)
    positions = np.arange(len(chunks)) + (ends - sizes.cumsum())[chunks]
    columns = positions // block_tokens
    blocks = table[chunks, 0 if ring else columns]
    slots: NDArray[np.int64] = positions + (blocks - columns) * block_tokens
    if ring:
        slots[positions < ends[chunks] - block_tokens] = 0
    return slots
