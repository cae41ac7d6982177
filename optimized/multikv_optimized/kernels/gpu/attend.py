"""Attention. Each program makes one part of a softmax, and `merge` joins a token's parts.

One kernel serves decode, prefill and selections. A program's queries are TOKENS tokens of one chunk
by GROUP_TILE query heads of one head of the cache; its rows are one split of what they see.

Scores are [rows, queries], the transpose of the usual. The cache is then the tall operand of both
products, so that a few queries waste little and a wide latent's sums spread over all the warps.
"""

import triton.language as tl

from multikv_optimized.kernels.gpu.numbers import (
    LOWEST,
    anchored,
    operand,
    product,
    row_offsets,
    share,
)
from multikv_optimized.kernels.gpu.runtime import inline, kernel


@inline
def _inverse(total: tl.tensor) -> tl.tensor:
    """Of a sum of weights. A token that sees nothing has no weights, and its result stays 0."""
    return tl.math.div_rn(tl.full(total.shape, 1.0, tl.float32), tl.maximum(total, 1e-20))


@kernel(writes="out sums norms", varying="columns selected_width reading readings")
def attend(
    out: tl.tensor,
    sums: tl.tensor,
    norms: tl.tensor,
    queries: tl.tensor,
    sinks: tl.tensor,
    data: tl.tensor,
    table: tl.tensor,
    items: tl.tensor,
    first_parts: tl.tensor,
    visible: tl.tensor,
    selected: tl.tensor,
    selected_counts: tl.tensor,
    columns: tl.tensor,
    selected_width: tl.tensor,
    reading: tl.tensor,
    readings: tl.tensor,
    block_stride: tl.tensor,
    scale: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LATENT: tl.constexpr,
    SELECTS: tl.constexpr,
    SINKS: tl.constexpr,
    FP8: tl.constexpr,
    DOT: tl.constexpr,
    QUERY_TERMS: tl.constexpr,
    WEIGHT_TERMS: tl.constexpr,
    QUERIES: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A key is a front and a back, each a power of two. A latent's front is also its value.
    Any more of a key, which only a wide float32 one has, is taken front by front.

    sums [parts, query heads, VALUE_DIM]; norms [parts, query heads, 2], which are the peak score
    and the sum of the weights. A token's only part is its result, and goes to `out` instead.
    """
    GROUP_TILES: tl.constexpr = (GROUP + GROUP_TILE - 1) // GROUP_TILE
    # Programs that read the same rows are neighbours, so they meet in the second-level cache.
    program = tl.program_id(0)
    item, head = items + 5 * (program // (HEADS * GROUP_TILES)), program // GROUP_TILES % HEADS
    splits = tl.load(item + 4)
    if splits == 0:
        return
    first_token, tile_tokens, split = tl.load(item), tl.load(item + 1), tl.load(item + 3)
    table += tl.load(item + 2).to(tl.int64) * columns
    data += head * HEAD_STRIDE

    lane = tl.arange(0, QUERIES)
    member = program % GROUP_TILES * GROUP_TILE + lane % GROUP_TILE
    token = first_token + lane // GROUP_TILE
    asks = (lane // GROUP_TILE < tile_tokens) & (member < GROUP)
    query_head = head * GROUP + member
    query = token.to(tl.int64) * (HEADS * GROUP) + query_head

    oldest = tl.load(visible + 2 * first_token)
    newest = tl.load(visible + 2 * (first_token + tile_tokens) - 1)
    if SELECTS:
        selected += first_token.to(tl.int64) * selected_width
        listed = tl.load(selected_counts + first_token)
        begin, end = 0, tl.minimum(tl.maximum(listed, 0), selected_width)
    else:
        begin, end = oldest, newest
        lows = tl.load(visible + 2 * token, mask=asks, other=0)[None, :]
        highs = tl.load(visible + 2 * token + 1, mask=asks, other=0)[None, :]
    if splits > 1:
        begin, end = share(begin, end, split, splits, ROWS)

    works = asks[:, None] & (begin < end)
    front = tl.arange(0, FRONT)[None, :]
    starts = queries + query[:, None] * KEY_DIM
    query_front = tl.load(starts + front, mask=works & (front < KEY_DIM), other=0.0)
    if BACK:
        back = FRONT + tl.arange(0, BACK)[None, :]
        query_back = tl.load(starts + back, mask=works & (back < KEY_DIM), other=0.0)
    value = tl.arange(0, VALUES)[None, :]

    peak = tl.full((QUERIES,), LOWEST, tl.float32)
    total = tl.full((QUERIES,), 0.0, tl.float32)
    if SINKS:
        sink = tl.load(sinks + query_head, mask=asks & (split == 0), other=float("-inf"))
        peak = tl.maximum(peak, sink)
        total = tl.exp(sink - peak)
    mixed = tl.full((VALUES, QUERIES), 0.0, tl.float32)
    for first in range(begin, end, ROWS):
        rows = first + tl.arange(0, ROWS)
        live = rows < end
        if SELECTS:
            rows = tl.load(selected + rows, mask=live, other=-1)
            live = (rows >= oldest) & (rows < newest)
            seen = live[:, None]
        else:
            seen = live[:, None] & (rows[:, None] >= lows) & (rows[:, None] < highs)
        offsets = row_offsets(table, rows, live, block_stride, BLOCK_ROWS, ROW_STRIDE)
        found, live = data + offsets[:, None], live[:, None]
        keys = operand(tl.load(found + front, mask=live & (front < KEY_DIM), other=0), FP8, DOT)
        if LATENT and data.dtype.element_ty.primitive_bitwidth == 8:
            keys = anchored(keys)
        scores = tl.full((ROWS, QUERIES), 0.0, tl.float32)
        scores = product(keys, tl.trans(query_front), scores, QUERY_TERMS)
        if FRONT + BACK < KEY_DIM:
            for skipped in range(FRONT + BACK, KEY_DIM, FRONT):
                more = skipped + front < KEY_DIM
                piece = tl.load(found + skipped + front, mask=live & more, other=0)
                asked = tl.load(starts + skipped + front, mask=works & more, other=0.0)
                scores = product(operand(piece, FP8, DOT), tl.trans(asked), scores, QUERY_TERMS)
        if BACK:
            rest = operand(tl.load(found + back, mask=live & (back < KEY_DIM), other=0), FP8, DOT)
            scores = product(rest, tl.trans(query_back), scores, QUERY_TERMS)
        scores = tl.where(seen, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=0))
        fade, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[None, :])
        peak, total = new_peak, total * fade + tl.sum(weights, axis=0)
        if LATENT and VALUES == FRONT:
            values = keys
        else:
            found += 0 if LATENT else KEY_DIM
            stored = tl.load(found + value, mask=live & (value < VALUE_DIM), other=0)
            values = operand(stored, FP8, DOT)
        mixed = product(tl.trans(values), weights, mixed * fade[None, :], WEIGHT_TERMS)

    kept = asks[:, None] & (value < VALUE_DIM)
    if splits * readings == 1:
        result = tl.trans(mixed * _inverse(total)).to(out.dtype.element_ty)
        tl.store(out + query[:, None] * VALUE_DIM + value, result, mask=kept)
    else:
        part = tl.load(first_parts + token * readings + reading, mask=asks, other=0) + split
        place = part.to(tl.int64) * (HEADS * GROUP) + query_head
        tl.store(norms + 2 * place, peak, mask=asks)
        tl.store(norms + 2 * place + 1, total, mask=asks)
        tl.store(sums + place[:, None] * VALUE_DIM + value, tl.trans(mixed), mask=kept)


@kernel(writes="out", varying="readings count")
def merge(
    out: tl.tensor,
    sums: tl.tensor,
    norms: tl.tensor,
    first_parts: tl.tensor,
    readings: tl.tensor,
    count: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    PARTS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Takes PARTS parts at once, for VALUES numbers of each of QUERIES results."""
    query = (tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES))[:, None, None]
    value = tl.program_id(1) * VALUES + tl.arange(0, VALUES)[None, None, :]
    bounds = first_parts + query // QUERY_HEADS * readings
    first = tl.load(bounds, mask=query < count, other=0)
    parts = tl.load(bounds + readings, mask=query < count, other=0) - first
    parts = tl.where(parts > 1, parts, 0)
    peak = tl.full((QUERIES, 1, 1), LOWEST, tl.float32)
    total = tl.full((QUERIES, 1, 1), 0.0, tl.float32)
    mixed = tl.full((QUERIES, 1, VALUES), 0.0, tl.float32)
    for skipped in range(0, tl.max(parts), PARTS):
        part = skipped + tl.arange(0, PARTS)[None, :, None]
        place, live = (first + part).to(tl.int64) * QUERY_HEADS + query % QUERY_HEADS, part < parts
        peaks = tl.load(norms + 2 * place, mask=live, other=LOWEST)
        totals = tl.load(norms + 2 * place + 1, mask=live, other=0.0)
        found = tl.load(
            sums + place * VALUE_DIM + value, mask=live & (value < VALUE_DIM), other=0.0
        )
        new_peak = tl.maximum(peak, tl.max(peaks, axis=1, keep_dims=True))
        fade, weights = tl.exp(peak - new_peak), tl.exp(peaks - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights * totals, axis=1, keep_dims=True)
        mixed = mixed * fade + tl.sum(weights * found, axis=1, keep_dims=True)
    mixed = (mixed * _inverse(total)).to(out.dtype.element_ty)
    tl.store(out + query * VALUE_DIM + value, mixed, mask=(parts > 0) & (value < VALUE_DIM))
