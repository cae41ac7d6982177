"""The launches of attention and selection.

Requests' lengths reach a grid or an argument here only through `staged`, which notes them for a
graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from multikv_contract import Selection
from multikv_optimized.kernels import batch as recipes
from multikv_optimized.kernels.batch import Batch, power_of_two
from multikv_optimized.kernels.geometry import Rows
from multikv_optimized.kernels.gpu import attend, select, splits, tiles
from multikv_optimized.kernels.gpu.arguments import page_heads, pages
from multikv_optimized.kernels.gpu.splits import Division
from multikv_optimized.kernels.gpu.staging import Staging
from multikv_optimized.sizes import ceil_div


def through_table(staged: Staging, cache: Rows) -> dict[str, Any]:
    """The arguments with which a kernel finds rows through a table."""
    table = staged[recipes.table_of(cache)]
    return pages(cache) | {
        "table": table,
        "columns": table.shape[1],
        "BLOCK_ROWS": cache.block_rows,
    }


def run_selection(
    staged: Staging, batch: Batch, cache: Rows, queries: Tensor, weights: Tensor, out: Selection
) -> None:
    tokens, heads, dim = queries.shape
    room = _most_rows(staged, cache)
    ranks = out.rows.new_empty((tokens, room))
    visible = staged[recipes.visible_rows, cache.retention]
    tile = tiles.scoring(cache, queries.dtype, heads, dim, batch.longest_chunk == 1)
    division = _divided(staged, batch, cache, None, tile["TOKENS"], tile["num_warps"])
    items = staged[splits.items, division]
    select.score(
        len(items),
        **through_table(staged, cache) | tile,
        ranks=ranks,
        queries=queries,
        weights=weights,
        items=items,
        visible=visible,
        room=room,
        ROW_STRIDE=cache.row_stride // cache.dtype.itemsize,
        HEADS=heads,
        DIM=dim,
    )
    keep = _keep_in_rounds if out.rows.shape[1] <= tiles.MOST_KEPT else _keep_by_sorting
    keep(ranks, visible, out)


def _keep_in_rounds(ranks: Tensor, visible: Tensor, out: Selection) -> None:
    """Each round keeps the best of each segment. The last has one segment, and fills `out`."""
    tokens, k = out.rows.shape
    tile = tiles.ranking(k)
    candidates, rounds = ranks, 0
    while candidates is not out.rows:
        segments = max(ceil_div(ranks.shape[1], tile["ROWS"]), 1)
        best = ranks.new_empty((tokens, segments * k))
        rows = out.rows if segments == 1 else torch.empty_like(best)
        select.keep_best(
            ceil_div(tokens, tile["TOKENS"]) * segments,
            **tile,
            rows=rows,
            best=best,
            counts=out.counts,
            candidates=candidates,
            ranks=ranks,
            visible=visible,
            tokens=tokens,
            room=ranks.shape[1],
            segments=segments,
            rounds=rounds,
            K=k,
        )
        ranks, candidates, rounds = best, rows, rounds + 1


def _keep_by_sorting(ranks: Tensor, visible: Tensor, out: Selection) -> None:
    """For more rows than a program's registers hold."""
    low, count = visible[:, :1], visible.diff()
    room, k = ranks.shape[1], out.rows.shape[1]
    unseen = torch.arange(room, device=ranks.device) >= count
    best = ranks.masked_fill(unseen, -(2**31)).argsort(descending=True, stable=True)[:, :k]
    out.rows[:, :room] = (low + best.sort().values).masked_fill(unseen[:, :k], 0)
    out.rows[:, room:] = 0
    out.counts.copy_(count[:, 0].clamp(max=k))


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
    launches = [_attention(staged, batch, queries, *reading, out) for reading in readings]
    divisions = [division for division, _, _ in launches]
    most_parts = sum(tokens + one.spare * one.tile_tokens for one in divisions)
    merges = most_parts > tokens
    shared = {
        "out": out,
        "sums": out.new_empty((most_parts * merges, heads, value_dim), dtype=torch.float32),
        "norms": out.new_empty((most_parts * merges, heads, 2), dtype=torch.float32),
        "first_parts": staged[(splits.first_parts, *divisions)],
        "readings": len(readings),
        "VALUE_DIM": value_dim,
    }
    for number, (_, programs, arguments) in enumerate(launches):
        its_sinks = None if number else sinks
        arguments.update(reading=number, scale=scale, sinks=its_sinks, SINKS=its_sinks is not None)
        attend.attend(programs, **shared | arguments)
    if merges:
        tile = tiles.merging(ceil_div(most_parts, tokens), value_dim)
        grid = ceil_div(tokens * heads, tile["QUERIES"]), ceil_div(value_dim, tile["VALUES"])
        attend.merge(*grid, **shared | tile, count=tokens * heads, QUERY_HEADS=heads)


def _attention(
    staged: Staging,
    batch: Batch,
    queries: Tensor,
    cache: Rows,
    chosen: Selection | None,
    out: Tensor,
) -> tuple[Division, int, dict[str, Any]]:
    """One reading's division, its programs, and its own arguments."""
    group, selects = queries.shape[1] // cache.heads, chosen is not None
    one_token = selects or batch.longest_chunk == 1
    tile = tiles.attention(cache, queries.dtype, out.dtype, group, out.shape[2], one_token, selects)
    tile_tokens = 1 if one_token else tile["QUERIES"] // tile["GROUP_TILE"]
    per_item = cache.heads * ceil_div(group, tile["GROUP_TILE"])
    selected = None if chosen is None else chosen.rows.shape[1]
    division = _divided(staged, batch, cache, selected, tile_tokens, per_item * tile["num_warps"])
    items = staged[splits.items, division]
    arguments = through_table(staged, cache) | page_heads(cache) | tile
    arguments.update(
        queries=queries,
        items=items,
        visible=staged[recipes.visible_rows, cache.retention],
        selected=chosen and chosen.rows,
        selected_counts=chosen and chosen.counts,
        selected_width=selected or 0,
        GROUP=group,
        KEY_DIM=cache.key_dim,
        LATENT=cache.value_dim is None,
        SELECTS=selects,
    )
    return division, len(items) * per_item, arguments


def _divided(
    staged: Staging,
    batch: Batch,
    cache: Rows,
    selected: int | None,
    tile_tokens: int,
    warps_per_item: int,
) -> Division:
    count = len(batch[recipes.token_tiles, tile_tokens])
    rows = _most_rows(staged, cache) if selected is None else selected
    sms = splits.multiprocessors(cache.data.device)
    least = splits.least_rows(decodes=batch.longest_chunk == 1)
    spare = splits.spare_items(sms, count, warps_per_item, rows // least)
    return Division(cache.retention, tile_tokens, selected, least, spare)


def _most_rows(staged: Staging, cache: Rows) -> int:
    """No token sees more rows than this, until the cache's table widens."""
    _, span, tokens_per_row = cache.retention
    if cache.addressing is None:
        staged.bound((recipes.loose_count, tokens_per_row))  # the keys end there
        return staged.bound((_loose_width, tokens_per_row))
    held = staged[recipes.table_of(cache)].shape[1] * cache.block_rows
    return min(held, ceil_div(span, tokens_per_row)) if span else held


def _loose_width(batch: Batch, tokens_per_row: int) -> int:
    return power_of_two(batch.reach // tokens_per_row)
