"""Scoring each token's visible rows, and keeping the best."""

import triton.language as tl

from multikv_optimized.kernels.gpu.numbers import operand, product, row_offsets, share
from multikv_optimized.kernels.gpu.runtime import kernel


@kernel(writes="ranks", varying="columns room")
def score(
    ranks: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    data: tl.tensor,
    table: tl.tensor,
    items: tl.tensor,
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
    QUERY_TERMS: tl.constexpr,
    TOKENS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fills ranks [tokens, room], from each token's oldest row, with integers ordered as scores."""
    item = items + 5 * tl.program_id(0)
    splits = tl.load(item + 4)
    if splits == 0:
        return
    first_token, tile_tokens = tl.load(item), tl.load(item + 1)
    table += tl.load(item + 2).to(tl.int64) * columns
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
    begin = tl.load(visible + 2 * first_token)
    end = tl.load(visible + 2 * (first_token + tile_tokens) - 1)
    if splits > 1:
        begin, end = share(begin, end, tl.load(item + 3), splits, ROWS)
    for first in range(begin, end, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        found = data + row_offsets(table, rows, rows < end, block_stride, BLOCK_ROWS, ROW_STRIDE)
        stored = tl.load(found + column, mask=(rows < end) & (column < DIM), other=0)
        products = tl.full((ROWS, TOKENS * HEAD_TILE), 0.0, tl.float32)
        products = product(operand(stored, FP8, DOT), asked, products, QUERY_TERMS)
        products = tl.maximum(products, 0.0) * weight
        scores = tl.sum(tl.reshape(products, (ROWS, TOKENS, HEAD_TILE)), axis=2)
        bits = scores.to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        tl.store(ranks + rows, ordered, mask=(rows >= lows) & (rows < highs))


@kernel(writes="rows best counts", varying="tokens room segments rounds")
def keep_best(
    rows: tl.tensor,
    best: tl.tensor,
    counts: tl.tensor,
    candidates: tl.tensor,
    ranks: tl.tensor,
    visible: tl.tensor,
    tokens: tl.tensor,
    room: tl.tensor,
    segments: tl.tensor,
    rounds: tl.tensor,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Reads a segment of ROWS ranks once, and keeps its K best in their order.

    ranks [tokens, room] are every row's, or after `rounds` rounds those of the `candidates`.
    rows and best [tokens, segments, K] are the next round's candidates and ranks. Only a token's
    last segment can keep fewer than K, so they have no gaps. With one segment, rows is the result.
    """
    segment = tl.program_id(0) % segments
    token = (tl.program_id(0) // segments * TOKENS + tl.arange(0, TOKENS))[:, None]
    asks = token < tokens
    low = tl.load(visible + 2 * token, mask=asks, other=0)
    count = tl.load(visible + 2 * token + 1, mask=asks, other=0) - low
    for _ in range(rounds):
        count = count // ROWS * K + tl.minimum(count % ROWS, K)
    count -= segment * ROWS
    longest = tl.max(count)
    if (longest <= 0) & (segments > 1):
        return

    place = tl.arange(0, ROWS)[None, :]
    source, live = token.to(tl.int64) * room + segment * ROWS, place < count
    tile = tl.load(ranks + source + place, mask=live, other=-(2**31))  # below every score's
    cut = tl.full((TOKENS, 1), -(2**31), tl.int32)
    trial, step = tl.full((TOKENS, 1), 0, tl.int32), tl.full((1, 1), 2**30, tl.int32)
    for _ in range(tl.where(longest > K, 32, 0)):  # bisects for the K-th best
        reached = tl.sum((tile >= trial).to(tl.int32), axis=1, keep_dims=True)
        cut = tl.where(reached >= K, trial, cut)
        trial, step = cut + step, step // 2

    # One scan counts both: those above the cut in the high half, and ties in the low.
    marks = tl.where(tile > cut, 0x10000, ((tile == cut) & live).to(tl.int32))
    ties_kept = K - (tl.sum(marks, axis=1, keep_dims=True) >> 16)
    counted = tl.cumsum(marks, axis=1)
    ties = counted & 0xFFFF
    chosen = (marks > 1) | ((marks == 1) & (ties <= ties_kept))
    start = (token.to(tl.int64) * segments + segment) * K
    target = (counted >> 16) + tl.minimum(ties, ties_kept) - 1
    if rounds == 0:
        tl.store(rows + start + target, low + segment * ROWS + place, mask=chosen)
    else:
        row = tl.load(candidates + source + place, mask=chosen, other=0)
        tl.store(rows + start + target, row, mask=chosen)
    if segments > 1:
        tl.store(best + start + target, tile, mask=chosen)
    else:
        tl.store(counts + token, tl.minimum(count, K), mask=asks)
        tl.store(rows + start + place, 0, mask=asks & (place >= count) & (place < K))
