"""Attention. Each program makes one part of a softmax, and `merge` joins the parts.

One kernel serves decode, prefill and selections. A program's queries are TOKENS tokens of one chunk
by GROUP_TILE query heads of one head of the cache; its rows are one split of what they see.

Scores are [rows, queries], the transpose of the usual. The cache is then the tall operand of both
products, so that a few queries waste little and a wide latent's sums spread over all the warps.
"""

import triton.language as tl

from multikv_optimized.kernels.gpu.numbers import LOWEST, operand, product, row_offsets
from multikv_optimized.kernels.gpu.runtime import kernel


@kernel(writes="sums norms", varying="tokens columns selected_width least_rows first_part")
def attend(
    sums: tl.tensor,
    norms: tl.tensor,
    queries: tl.tensor,
    data: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    visible: tl.tensor,
    selected: tl.tensor,
    selected_counts: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    selected_width: tl.tensor,
    least_rows: tl.tensor,
    first_part: tl.tensor,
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

    sums [parts, tokens, query heads, VALUE_DIM]; norms [parts, tokens, query heads, 2], which are
    the peak score and the sum of the weights. A token uses only as many splits as have `least_rows`
    each. The others give a sum of 0, and neither read queries nor write `sums`.
    """
    GROUP_TILES: tl.constexpr = (GROUP + GROUP_TILE - 1) // GROUP_TILE
    # Programs that read the same rows are neighbours, so they meet in the second-level cache.
    program, split = tl.program_id(0), tl.program_id(1)
    tile, head = program // (HEADS * GROUP_TILES), program // GROUP_TILES % HEADS
    first_token = tl.load(tiles + 3 * tile)
    tile_tokens = tl.load(tiles + 3 * tile + 1)
    table += tl.load(tiles + 3 * tile + 2).to(tl.int64) * columns
    data += head * HEAD_STRIDE

    lane = tl.arange(0, QUERIES)
    member = program % GROUP_TILES * GROUP_TILE + lane % GROUP_TILE
    token = first_token + lane // GROUP_TILE
    asks = (lane // GROUP_TILE < tile_tokens) & (member < GROUP)
    query = token.to(tl.int64) * (HEADS * GROUP) + head * GROUP + member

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
    used = tl.minimum(tl.maximum((end - begin) // least_rows, 1), tl.num_programs(1))
    share = tl.cdiv(end - begin, used * ROWS) * ROWS
    begin += split * share
    end = tl.minimum(end, begin + share)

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

    query += (first_part + split).to(tl.int64) * tokens * (HEADS * GROUP)
    tl.store(norms + 2 * query, peak, mask=asks)
    tl.store(norms + 2 * query + 1, total, mask=asks)
    target = sums + query[:, None] * VALUE_DIM + value
    tl.store(target, tl.trans(mixed), mask=works & (value < VALUE_DIM))


@kernel(writes="out", varying="parts count")
def merge(
    out: tl.tensor,
    sums: tl.tensor,
    norms: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SINKS: tl.constexpr,
    QUERIES: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    query = (tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES))[:, None]
    value = tl.arange(0, VALUES)[None, :]
    asks = query < count
    live = asks & (value < VALUE_DIM)
    peak = tl.full((QUERIES, 1), LOWEST, tl.float32)
    total = tl.full((QUERIES, 1), 0.0, tl.float32)
    if SINKS:
        sink = tl.load(sinks + query % QUERY_HEADS)
        peak = tl.maximum(peak, sink)
        total = tl.exp(sink - peak)
    mixed = tl.full((QUERIES, VALUES), 0.0, tl.float32)
    place = query
    for _ in range(parts):
        part_peak = tl.load(norms + 2 * place, mask=asks, other=0.0)
        new_peak = tl.maximum(peak, part_peak)
        fade, weight = tl.exp(peak - new_peak), tl.exp(part_peak - new_peak)
        part_total = tl.load(norms + 2 * place + 1, mask=asks, other=0.0)
        part = tl.load(sums + place * VALUE_DIM + value, mask=live & (part_total != 0), other=0.0)
        total, mixed = total * fade + weight * part_total, mixed * fade + weight * part
        peak, place = new_peak, place + count
    mixed = tl.math.div_rn(mixed, tl.where(total == 0, 1.0, total))
    tl.store(out + query * VALUE_DIM + value, mixed, mask=live)
