"""Dividing a step's rows among enough programs to fill the GPU.

A launch has one *item* of work for each tile of tokens, and `spare` more. Their number is the grid,
which no request's length changes. Who gets the spare ones is an array of the step's, so a captured
graph divides each later step anew, and a long request among short ones gets most of them.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from multikv_optimized.kernels.batch import Array, Batch, token_tiles, visible_rows
from multikv_optimized.kernels.geometry import Retention

H100_SMS = 132
_WARPS_PER_SM = 8
"""What an SM holds at once, given the registers that a matrix product takes."""


class Division(NamedTuple):
    """A tile of `tile_tokens` reads the rows that it sees, or at most `selected` of them.

    A split has `least_rows` or more.
    """

    retention: Retention
    tile_tokens: int
    selected: int | None
    least_rows: int
    spare: int


@cache
def multiprocessors(device: torch.device) -> int:
    """Where there is no GPU, an H100's."""
    if device.type != "cuda":
        return H100_SMS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def least_rows(*, decodes: bool) -> int:
    """Each split reads its queries again and writes a part, and a prefill's tile has many."""
    return 64 if decodes else 256


def spare_items(sms: int, tiles: int, warps_per_item: int, most_splits: int) -> int:
    """As many as the GPU runs at once beside the tiles, if there can be rows for them.

    >>> [spare_items(132, tiles, 8, most_splits=128) for tiles in (1, 8, 64, 256)]
    [127, 124, 68, 0]
    """
    items = min(sms * _WARPS_PER_SM // warps_per_item, tiles * most_splits)
    return max(items - tiles, 0)


def _splits(batch: Batch, division: Division) -> Array:
    """[tiles]: one, and a share of the spare items in proportion to the tile's rows."""
    first, count, _ = batch[token_tiles, division.tile_tokens].T
    visible = batch[visible_rows, division.retention].astype(np.int64)
    rows = visible[first + count - 1, 1] - visible[first, 0]
    if division.selected is not None:
        rows = np.minimum(rows, division.selected)
    wanted = np.maximum(rows // division.least_rows - 1, 0)
    total = int(wanted.sum())
    granted = np.cumsum(wanted) * min(division.spare, total) // max(total, 1)
    splits: Array = 1 + np.diff(granted, prepend=0)
    return splits


def items(batch: Batch, division: Division) -> Array:
    """[tiles + spare, 5]: a tile as in `token_tiles`, its split, and its number of splits.

    An item that no tile needs is all zeros.
    """
    tiles, splits = batch[token_tiles, division.tile_tokens], batch[_splits, division]
    owners = np.repeat(np.arange(len(tiles)), splits)
    split = np.arange(len(owners)) - (np.cumsum(splits) - splits)[owners]
    table = np.zeros((len(tiles) + division.spare, 5), np.int32)
    table[: len(owners)] = np.column_stack((tiles[owners], split, splits[owners]))
    return table


def first_parts(batch: Batch, *divisions: Division) -> Array:
    """[tokens × readings + 1]: where each token's parts of each reading start; then the end."""
    parts = [
        np.repeat(batch[_splits, one], batch[token_tiles, one.tile_tokens][:, 1])
        for one in divisions
    ]
    return np.append(0, np.cumsum(np.column_stack(parts))).astype(np.int32)
