"""The gated delta rule."""

import triton.language as tl

from multikv_optimized.kernels.gpu.numbers import decode, encode
from multikv_optimized.kernels.gpu.runtime import inline, kernel

_FORGETTING = tl.constexpr(-104.0)
"""A log decay that leaves exactly nothing in float32. Lower ones would only blur their sums."""


@kernel(writes="out data", varying="num_blocks")
def delta_steps(
    out: tl.tensor,
    data: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    spans: tl.tensor,
    num_blocks: tl.tensor,
    block_stride: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    DECAYS: tl.constexpr,
    FP8: tl.constexpr,
    OVERFLOW: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """The rule as it is written, token by token, with a tile of the state in registers."""
    chunk = tl.program_id(0)
    head = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None, None]
    key = tl.arange(0, KEYS)[None, :, None]
    value = (tl.program_id(2) * VALUES + tl.arange(0, VALUES))[None, None, :]
    by_head = head < HEADS
    by_key, by_value = by_head & (key < KEY_DIM), by_head & (value < VALUE_DIM)
    cells = data + (head * (KEY_DIM * VALUE_DIM) + key * KEY_STRIDE) + value * VALUE_STRIDE
    in_state = by_key & by_value
    first = tl.load(spans + 3 * chunk)
    page = tl.load(table + chunk).to(tl.int64) * block_stride
    state = tl.load(cells + page, mask=in_state & (tl.load(spans + 3 * chunk + 2) > 0), other=0)
    state = decode(state, FP8).to(tl.float32)
    place = first.to(tl.int64) * HEADS + head
    for token in range(first, first + tl.load(spans + 3 * chunk + 1)):
        key_at, value_at = place * KEY_DIM + key, place * VALUE_DIM + value
        if DECAYS == 1:
            state *= tl.exp(tl.load(log_decay + place, mask=by_head, other=0.0))
        else:
            state *= tl.exp(tl.load(log_decay + key_at, mask=by_key, other=0.0))
        this_key = tl.load(keys + key_at, mask=by_key, other=0.0)
        change = tl.load(values + value_at, mask=by_value, other=0.0)
        change -= tl.sum(this_key * state, axis=1, keep_dims=True)
        state += this_key * (change * tl.load(beta + place, mask=by_head, other=0.0))
        query = tl.load(queries + key_at, mask=by_key, other=0.0)
        tl.store(out + value_at, tl.sum(query * state, axis=1, keep_dims=True), mask=by_value)
        slot = tl.load(slots + token)
        if (slot > 0) & (slot < num_blocks):
            tl.store(cells + slot * block_stride, encode(state, data, FP8, OVERFLOW), mask=in_state)
        place += HEADS


@inline
def _times(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """On the tensor cores, in three passes that together keep 21 bits of each operand."""
    return tl.dot(left, right, input_precision="tf32x3")


@inline
def _summed_logs(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The log decay from a segment's start to each of its tokens."""
    return tl.cumsum(tl.maximum(tl.load(pointers, mask=live, other=0.0), _FORGETTING), axis=0)


@kernel(writes="solved")
def delta_solve(
    solved: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    segments: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The part of the chunked rule that needs no state, for all segments at once.

    solved [segments, heads, 2, TOKENS, TOKENS]: the first matrix turns each value's distance from
    the segment's opening state into the token's change, and the second turns changes into results.
    """
    segment, head = tl.program_id(0), tl.program_id(1)
    lane = tl.arange(0, TOKENS)
    row, column = lane[:, None], lane[None, :]
    opening = tl.load(segments + 3 * segment).to(tl.int64) * HEADS + head
    count = tl.load(segments + 3 * segment + 1)
    place, live = opening + row * HEADS, row < count
    by_keys = tl.full((TOKENS, TOKENS), 0.0, tl.float32)
    by_queries = tl.full((TOKENS, TOKENS), 0.0, tl.float32)
    for first in range(0, KEY_DIM, KEYS):
        key = first + tl.arange(0, KEYS)[None, :]
        key_at, by_key = place * KEY_DIM + key, live & (key < KEY_DIM)
        these_keys = tl.load(keys + key_at, mask=by_key, other=0.0)
        asked = tl.load(queries + key_at, mask=by_key, other=0.0)
        if DECAYS == 1:
            by_keys += _times(these_keys, tl.trans(these_keys))
            by_queries += _times(asked, tl.trans(these_keys))
        else:
            # Each pair of tokens gets its own decay: a quotient of two could overflow.
            logs = _summed_logs(log_decay + key_at, by_key)
            faded = these_keys[None, :, :] * tl.exp(logs[:, None, :] - logs[None, :, :])
            by_keys += tl.sum(these_keys[:, None, :] * faded, axis=2)
            by_queries += tl.sum(asked[:, None, :] * faded, axis=2)
    if DECAYS == 1:
        logs = _summed_logs(log_decay + opening + lane * HEADS, lane < count)
        fade = tl.exp(logs[:, None] - logs[None, :])
        by_keys, by_queries = by_keys * fade, by_queries * fade
    strength = tl.load(beta + place, mask=live, other=0.0)
    below = tl.where(row > column, strength * by_keys, 0.0)

    # The inverse of I + below, by diagonal blocks that double.
    apart = row ^ column
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -below, 0.0))
    size = 2
    while size < TOKENS:
        corners = tl.where((apart >= size) & (apart < 2 * size), below, 0.0)
        inverse -= _times(_times(inverse, corners), inverse)
        size *= 2
    solved += (segment.to(tl.int64) * HEADS + head) * (2 * TOKENS * TOKENS) + row * TOKENS + column
    tl.store(solved, inverse * tl.trans(strength))
    tl.store(solved + TOKENS * TOKENS, tl.where(row >= column, by_queries, 0.0))


@kernel(writes="out data", varying="num_blocks")
def delta_segments(
    out: tl.tensor,
    data: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decay: tl.tensor,
    solved: tl.tensor,
    first_segments: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    spans: tl.tensor,
    num_blocks: tl.tensor,
    block_stride: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    DECAYS: tl.constexpr,
    FP8: tl.constexpr,
    OVERFLOW: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """The chunked rule: carries a tile of the state across a chunk, TOKENS tokens at a time."""
    chunk, head = tl.program_id(0), tl.program_id(1)
    lane, key = tl.arange(0, TOKENS), tl.arange(0, KEYS)
    value = (tl.program_id(2) * VALUES + tl.arange(0, VALUES))[None, :]
    row, is_key, is_value = lane[:, None], key < KEY_DIM, value < VALUE_DIM
    cells = head * (KEY_DIM * VALUE_DIM) + key[:, None] * KEY_STRIDE + value * VALUE_STRIDE
    in_state = is_key[:, None] & is_value
    page = data + tl.load(table + chunk).to(tl.int64) * block_stride
    state = tl.load(page + cells, mask=in_state & (tl.load(spans + 3 * chunk + 2) > 0), other=0)
    state = decode(state, FP8).to(tl.float32)
    key_at = row * (HEADS * KEY_DIM) + key[None, :]
    value_at, square = row * (HEADS * VALUE_DIM) + value, row * TOKENS + lane[None, :]
    solved += (tl.load(first_segments + chunk).to(tl.int64) * HEADS + head) * (2 * TOKENS * TOKENS)
    first = tl.load(spans + 3 * chunk)
    end = first + tl.load(spans + 3 * chunk + 1)
    place = first.to(tl.int64) * HEADS + head
    for token in range(first, end, TOKENS):
        live = token + row < end
        by_key, by_value = live & is_key[None, :], live & is_value
        if DECAYS == 1:
            logs = _summed_logs(log_decay + place + lane * HEADS, token + lane < end)[:, None]
        else:
            logs = _summed_logs(log_decay + place * KEY_DIM + key_at, by_key)
        fade = tl.exp(logs)
        these_keys = tl.load(keys + place * KEY_DIM + key_at, mask=by_key, other=0.0)
        distance = tl.load(values + place * VALUE_DIM + value_at, mask=by_value, other=0.0)
        changes = _times(tl.load(solved + square), distance - _times(these_keys * fade, state))
        asked = tl.load(queries + place * KEY_DIM + key_at, mask=by_key, other=0.0)
        result = _times(tl.load(solved + TOKENS * TOKENS + square), changes)
        result += _times(asked * fade, state)
        tl.store(out + place * VALUE_DIM + value_at, result, mask=by_value)

        # The state is needed after each token with a slot, and after the segment's last.
        saves = tl.load(slots + token + lane, mask=token + lane < end, other=0)
        stops = tl.where(saves != 0, lane, TOKENS - 1)
        opening, last = state, -1
        while last < TOKENS - 1:
            last = tl.min(tl.where(stops > last, stops, TOKENS - 1), axis=0)
            log = tl.sum(tl.where(row == last, logs, 0.0), axis=0, keep_dims=True)
            left = tl.where(row <= last, these_keys * tl.exp(log - logs), 0.0)
            state = opening * tl.trans(tl.exp(log)) + _times(tl.trans(left), changes)
            slot = tl.load(slots + token + last, mask=token + last < end, other=0)
            if (slot > 0) & (slot < num_blocks):
                saved = encode(state, data, FP8, OVERFLOW)
                tl.store(data + slot * block_stride + cells, saved, mask=in_state)
        place += TOKENS * HEADS
        solved += HEADS * (2 * TOKENS * TOKENS)
