"""The launches of attention and selection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from multikv_contract import Selection
from multikv_optimized.kernels import batch as recipes
from multikv_optimized.kernels.batch import Batch, power_of_two
from multikv_optimized.kernels.geometry import Rows
from multikv_optimized.kernels.gpu import attend, select, tiles
from multikv_optimized.kernels.gpu.arguments import page_heads, pages
from multikv_optimized.kernels.gpu.staging import Staging
from multikv_optimized.sizes import ceil_div


def run_selection(
    staged: Staging, batch: Batch, cache: Rows, queries: Tensor, weights: Tensor, out: Selection
) -> None:
    tokens, heads, dim = queries.shape
    room = _most_rows(batch, cache)
    ranks = out.rows.new_empty((tokens, room))
    visible = staged[recipes.visible_rows, cache.retention]
    tile = tiles.scoring(cache, heads, dim, batch.longest_chunk == 1)
    token_tiles = staged[recipes.token_tiles, tile["TOKENS"]]
    select.score(
        len(token_tiles),
        tiles.splits(len(token_tiles) * tile["num_warps"], room),
        **through_table(staged, cache) | tile,
        ranks=ranks,
        queries=queries,
        weights=weights,
        tiles=token_tiles,
        visible=visible,
        room=room,
        ROW_STRIDE=cache.row_stride // cache.dtype.itemsize,
        HEADS=heads,
        DIM=dim,
    )
    tile = tiles.ranking(room)
    select.keep_best(
        ceil_div(tokens, tile["TOKENS"]),
        **tile,
        rows=out.rows,
        counts=out.counts,
        ranks=ranks,
        visible=visible,
        tokens=tokens,
        room=room,
        K=out.rows.shape[1],
    )


def run_attention(
    staged: Staging,
    batch: Batch,
    queries: Tensor,
    readings: Sequence[tuple[Rows, Selection | None]],
    scale: float,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    if queries.dtype not in (torch.bfloat16, torch.float16):
        queries = queries.float()
    tokens, heads, value_dim = out.shape
    launches = [_attention(staged, batch, queries, *reading, value_dim) for reading in readings]
    parts = sum(splits for _, splits, _ in launches)
    sums = out.new_empty((parts, tokens, heads, value_dim))
    norms = out.new_empty((parts, tokens, heads, 2))
    first_part = 0
    for programs, splits, arguments in launches:
        attend.attend(
            programs,
            splits,
            **arguments,
            sums=sums,
            norms=norms,
            first_part=first_part,
            scale=scale,
        )
        first_part += splits
    values = power_of_two(value_dim)
    count = max(tiles.NUMBERS // values, 1)
    attend.merge(
        ceil_div(tokens * heads, count),
        out=out,
        sums=sums,
        norms=norms,
        sinks=sinks,
        parts=parts,
        count=tokens * heads,
        QUERY_HEADS=heads,
        VALUE_DIM=value_dim,
        SINKS=sinks is not None,
        QUERIES=count,
        VALUES=values,
    )


def _attention(
    staged: Staging,
    batch: Batch,
    queries: Tensor,
    cache: Rows,
    chosen: Selection | None,
    value_dim: int,
) -> tuple[int, int, dict[str, Any]]:
    """One reading's programs, splits and arguments."""
    group = queries.shape[1] // cache.heads
    one_token = chosen is not None or batch.longest_chunk == 1
    tile = tiles.attention(cache, queries.dtype, group, value_dim, one_token, chosen is not None)
    tile_tokens = 1 if one_token else tile["QUERIES"] // tile["GROUP_TILE"]
    token_tiles = staged[recipes.token_tiles, tile_tokens]
    programs = len(token_tiles) * cache.heads * ceil_div(group, tile["GROUP_TILE"])
    most_rows = _most_rows(batch, cache) if chosen is None else chosen.rows.shape[1]
    asking = tile_tokens * min(group, tile["GROUP_TILE"])
    least_rows = tiles.least_rows(cache, asking, queries.itemsize, value_dim)
    arguments = through_table(staged, cache) | page_heads(cache) | tile
    arguments.update(
        queries=queries,
        tiles=token_tiles,
        visible=staged[recipes.visible_rows, cache.retention],
        selected=chosen and chosen.rows,
        selected_counts=chosen and chosen.counts,
        selected_width=most_rows,
        least_rows=least_rows,
        tokens=len(queries),
        GROUP=group,
        KEY_DIM=cache.key_dim,
        VALUE_DIM=value_dim,
        LATENT=cache.value_dim is None,
        SELECTS=chosen is not None,
    )
    splits = tiles.splits(programs * tile["num_warps"], most_rows, least_rows)
    return programs, splits, arguments


def through_table(staged: Staging, cache: Rows) -> dict[str, Any]:
    """The arguments with which a kernel finds rows through a table."""
    table = staged[recipes.table_of(cache)]
    return pages(cache) | {
        "table": table,
        "columns": table.shape[1],
        "BLOCK_ROWS": cache.block_rows,
    }


def _most_rows(batch: Batch, cache: Rows) -> int:
    """No token sees more rows than this, until the cache's table widens."""
    _, span, tokens_per_row = cache.retention
    if cache.addressing is None:
        return power_of_two(batch.longest_request // tokens_per_row)
    held: int = batch[recipes.table_of(cache)].shape[1] * cache.block_rows
    return min(held, ceil_div(span, tokens_per_row)) if span else held
