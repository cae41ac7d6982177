"""Scoring each token's visible rows, and keeping the best."""

import triton.language as tl

from multikv_optimized.kernels.gpu.numbers import operand, product, row_offsets
from multikv_optimized.kernels.gpu.runtime import inline, kernel


@kernel(writes="ranks", varying="columns room")
def score(
    ranks: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    data: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    visible: tl.tensor,
    columns: tl.tensor,
    room: tl.tensor,
    block_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    FP8: tl.constexpr,
    DOT: tl.constexpr,
    TOKENS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fills ranks [tokens, room], from each token's oldest row, with integers ordered as scores."""
    tile = tl.program_id(0)
    first_token = tl.load(tiles + 3 * tile)
    tile_tokens = tl.load(tiles + 3 * tile + 1)
    table += tl.load(tiles + 3 * tile + 2).to(tl.int64) * columns
    lane, column = tl.arange(0, TOKENS * HEAD_TILE), tl.arange(0, COLUMNS)[None, :]
    asks = (lane // HEAD_TILE < tile_tokens) & (lane % HEAD_TILE < HEADS)
    query = (first_token + lane // HEAD_TILE).to(tl.int64) * HEADS + lane % HEAD_TILE
    starts = queries + query[:, None] * DIM
    asked = tl.trans(tl.load(starts + column, mask=asks[:, None] & (column < DIM), other=0.0))
    weight = tl.load(weights + query, mask=asks, other=0.0)[None, :]

    place = tl.arange(0, TOKENS)[None, :]
    token = first_token + place
    lows = tl.load(visible + 2 * token, mask=place < tile_tokens, other=0)
    highs = tl.load(visible + 2 * token + 1, mask=place < tile_tokens, other=0)
    ranks += token.to(tl.int64) * room - lows
    begin = tl.load(visible + 2 * first_token) + tl.program_id(1) * ROWS
    end = tl.load(visible + 2 * (first_token + tile_tokens) - 1)
    for first in range(begin, end, tl.num_programs(1) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        found = data + row_offsets(table, rows, rows < end, block_stride, BLOCK_ROWS, ROW_STRIDE)
        stored = tl.load(found + column, mask=(rows < end) & (column < DIM), other=0)
        products = tl.full((ROWS, TOKENS * HEAD_TILE), 0.0, tl.float32)
        products = tl.maximum(product(operand(stored, FP8, DOT), asked, products, 3), 0.0) * weight
        scores = tl.sum(tl.reshape(products, (ROWS, TOKENS, HEAD_TILE)), axis=2)
        bits = scores.to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        tl.store(ranks + rows, ordered, mask=(rows >= lows) & (rows < highs))


@inline
def _ranks_from(
    ranks: tl.tensor, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """A tile of ranks. Past a token's last row stands one that is below every score's."""
    row = first + tl.arange(0, ROWS)[None, :]
    return tl.load(ranks + row, mask=row < count, other=-(2**31))


@kernel(writes="rows counts", varying="tokens room")
def keep_best(
    rows: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    visible: tl.tensor,
    tokens: tl.tensor,
    room: tl.tensor,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Finds the K-th best rank, four bits at a time, and lists the rows that reach it."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    asks = token < tokens
    low = tl.load(visible + 2 * token, mask=asks, other=0)
    count = tl.load(visible + 2 * token + 1, mask=asks, other=0) - low
    ranks += token.to(tl.int64) * room
    rows += token.to(tl.int64) * K
    longest = tl.max(tl.max(count, axis=1), axis=0)

    digit = tl.arange(0, 16).to(tl.int64)[None, :]
    cut = tl.full((TOKENS, 1), -(2**31), tl.int32)
    above = tl.full((TOKENS, 1), 0, tl.int32)
    for turn in range(tl.where(longest > K, 8, 0)):
        candidates = (cut + (digit << (28 - 4 * turn))).to(tl.int32)
        reached = tl.full((TOKENS, 16, ROWS), 0, tl.int32)
        for first in range(0, longest, ROWS):
            tile = _ranks_from(ranks, first, count, ROWS)
            reached += (tile[:, None, :] >= candidates[:, :, None]).to(tl.int32)
        tally = tl.sum(reached, axis=2)
        cut = tl.max(tl.where(tally >= K, candidates, cut), axis=1, keep_dims=True)
        above = tl.max(tl.where(tally >= K, above, tally), axis=1, keep_dims=True)

    kept = tl.minimum(count, K)
    tl.store(counts + token, kept, mask=asks)
    ties_left, listed = kept - above, tl.full((TOKENS, 1), 0, tl.int32)
    for first in range(0, longest, ROWS):
        tile = _ranks_from(ranks, first, count, ROWS)
        row = first + tl.arange(0, ROWS)[None, :]
        tied = ((tile == cut) & (row < count)).to(tl.int32)
        chosen = ((tile > cut) | ((tied != 0) & (tl.cumsum(tied, axis=1) <= ties_left))).to(
            tl.int32
        )
        tl.store(rows + listed + tl.cumsum(chosen, axis=1) - 1, low + row, mask=chosen != 0)
        ties_left -= tl.sum(tied, axis=1, keep_dims=True)
        listed += tl.sum(chosen, axis=1, keep_dims=True)
    for first in range(0, K, ROWS):
        place = first + tl.arange(0, ROWS)[None, :] + tl.full((TOKENS, 1), 0, tl.int32)
        tl.store(rows + place, 0, mask=asks & (place >= kept) & (place < K))
