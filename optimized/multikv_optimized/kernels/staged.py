"""Rows that no kernel takes as they stand.

They are written as bytes. To be read, the blocks that the step needs are decoded into a small pool
of float32, with a table of its own.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from multikv_contract import Pooling, RowPart
from multikv_optimized.kernels import parts
from multikv_optimized.kernels.batch import (
    Array,
    Batch,
    Recipe,
    block_table,
    chunk_spans,
    elastic,
    power_of_two,
    visible_rows,
)
from multikv_optimized.kernels.geometry import LONGEST, Addressing, Retention, Rows
from multikv_optimized.kernels.protocol import Kernels
from multikv_optimized.sizes import ceil_div


def write(kernels: Kernels, cache: Rows, rows: Tensor) -> None:
    packed = parts.pack(cache.parts, rows.view(-1, cache.head_width), len(cache.sections))
    for section, heads in zip(cache.sections, packed, strict=True):
        kernels.write(section, heads.view(len(rows), -1))


def visible(kernels: Kernels, cache: Rows) -> Rows:
    """A stand-in that holds the rows that the step's tokens see."""
    return _decoded(kernels, cache, (_rows_seen, cache.retention))


def for_pooling(kernels: Kernels, cache: Rows, pooling: Pooling) -> Rows:
    """A stand-in that holds the earlier rows of the runs that the step pools."""
    reach = pooling.again + pooling.ratio * (2 if pooling.overlap else 1) - 1
    return _decoded(kernels, cache, (_rows_before, cache.retention.tokens_per_row, reach))


def _decoded(kernels: Kernels, cache: Rows, wanted: Recipe) -> Rows:
    view = cache.paged_by, cache.block_rows, wanted
    blocks = kernels.array((_blocks, *view))
    whole = {"dim": cache.head_width, "dtype": str(cache.dtype).removeprefix("torch.")}
    sections = cache.sections or (cache.as_bytes(cache.head_width * cache.dtype.itemsize),)
    gathered = [_pages(section)[blocks].reshape(-1, section.head_width) for section in sections]
    heads = parts.unpack(cache.parts or (RowPart(**whole),), gathered)  # type: ignore[arg-type]
    return replace(
        cache,
        data=heads.view(-1).view(torch.uint8),
        dtype=torch.float32,
        block_stride=4 * cache.block_rows * cache.width,
        row_stride=4 * cache.width,
        head_stride=4 * cache.head_width,
        parts=(),
        sections=(),
        table=(_table, *view),
    )


def _pages(section: Rows) -> Tensor:
    """[blocks, rows, heads, bytes], in the pool."""
    shape = section.paged_by.num_blocks, section.block_rows, section.heads, section.head_width
    strides = section.block_stride, section.row_stride, section.head_stride, 1
    return section.data.as_strided(shape, strides)


def _rows_seen(batch: Batch, retention: Retention) -> tuple[Array, Array, int]:
    """Each chunk's first row, and the one after its last; the most between them at any position."""
    first, length, _ = batch[chunk_spans,].T
    # A chunk of no tokens takes the last row, which is empty.
    rows = np.concatenate((batch[visible_rows, retention], [[0, 0]]))
    most = ceil_div((retention.span or LONGEST) + batch.longest_chunk, retention.tokens_per_row)
    return rows[first, 0], rows[np.where(length, first + length - 1, -1), 1], most


def _rows_before(batch: Batch, tokens_per_row: int, reach: int) -> tuple[Array, Array, int]:
    old = batch.origins // tokens_per_row
    return np.maximum(old - reach, 0), old, reach


def _numbered(
    batch: Batch, where: Addressing, block_rows: int, wanted: Recipe
) -> tuple[Array, Array]:
    """The distinct blocks that hold the wanted rows, and a table of their places in that list."""
    table, (first, end, _) = batch[block_table, where], batch[wanted]
    if not where.one_column:
        starts = np.arange(table.shape[1]) * block_rows
        table = np.where((starts + block_rows > first[:, None]) & (starts < end[:, None]), table, 0)
    blocks = np.unique(table[table != 0])
    return blocks, np.where(table, np.searchsorted(blocks, table), 0).astype(np.int32)


@elastic
def _blocks(batch: Batch, where: Addressing, block_rows: int, wanted: Recipe) -> Array:
    """Their number is a power of two, so that it seldom changes; in a room, the most there are."""
    blocks = batch[_numbered, where, block_rows, wanted][0]
    count = power_of_two(len(blocks))
    if batch.room:
        held = 1 if where.one_column else ceil_div(batch.reach, where.block_tokens)
        each = min(held, ceil_div(batch[wanted][2], block_rows) + 1)
        count = min(batch.chunks * each, where.num_blocks)
    listed = np.zeros(count, np.int64)
    listed[: len(blocks)] = blocks
    return listed


@elastic
def _table(batch: Batch, *view: object) -> Array:
    table: Array = batch[(_numbered, *view)][1]
    return table
