"""The two operations on recurrent states: a convolution's history, and the gated delta rule."""

import triton.language as tl

from multikv_optimized.kernels.gpu.numbers import decode, encode
from multikv_optimized.kernels.gpu.runtime import inline, kernel

_STEEPEST = tl.constexpr(20.0)
"""How far a channel's log decay may add up within one segment of the chunked delta rule."""


@kernel("tokens")
def read_taps(
    out: tl.tensor,
    values: tl.tensor,
    data: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    block_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    FP8: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    chunk = tl.load(places + 3 * token, mask=token < tokens, other=0)
    place = tl.load(places + 3 * token + 1, mask=token < tokens, other=0)
    position = tl.load(places + 3 * token + 2, mask=token < tokens, other=0)
    page = data + tl.load(table + chunk).to(tl.int64) * block_stride
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    channel, age = column // (HISTORY + 1), HISTORY - column % (HISTORY + 1)
    live = (token < tokens) & (channel < CHANNELS)
    in_page = live & (age > place) & (position > place)
    saved = tl.load(page + channel * HISTORY + HISTORY - age + place, mask=in_page, other=0)
    source = values + (token - age).to(tl.int64) * CHANNELS + channel
    saved = decode(saved, FP8).to(out.dtype.element_ty)
    taps = tl.load(source, mask=live & (age <= place), other=saved)
    tl.store(out + token.to(tl.int64) * (CHANNELS * (HISTORY + 1)) + column, taps, mask=live)


@kernel("tokens", "num_blocks")
def save_taps(
    data: tl.tensor,
    taps: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    num_blocks: tl.tensor,
    block_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    FP8: tl.constexpr,
    OVERFLOW: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A launch of its own, because it replaces history that several programs have read."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    slot = tl.load(slots + token, mask=token < tokens, other=0)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = (slot > 0) & (slot < num_blocks) & (column < CHANNELS * HISTORY)
    windows = taps + token.to(tl.int64) * (CHANNELS * (HISTORY + 1))
    newest = tl.load(windows + column + column // HISTORY + 1, mask=live)
    tl.store(data + slot * block_stride + column, encode(newest, data, FP8, OVERFLOW), mask=live)


@kernel("num_blocks")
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
    cells, in_state = data + (head * KEY_DIM + key) * VALUE_DIM + value, by_key & by_value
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
    return tl.dot(left, right, input_precision="tf32x3")


@inline
def _inverse(below: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """The inverse of I + below, for a strictly lower triangle, by diagonal blocks that double."""
    row, column = tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[None, :]
    apart = row ^ column
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -below, 0.0))
    for level in tl.static_range(1, 6):
        if (1 << level) < TOKENS:
            corners = tl.where(apart >> level == 1, below, 0.0)
            inverse -= _times(_times(inverse, corners), inverse)
    return inverse


@kernel("num_blocks")
def delta_segments(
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
    DECAYS: tl.constexpr,
    FP8: tl.constexpr,
    OVERFLOW: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """The chunked rule: up to TOKENS tokens at once, as products of matrices.

    A segment ends at a token with a slot, and before the decay grows too steep to divide by.
    """
    chunk, head = tl.program_id(0), tl.program_id(1)
    lane, key = tl.arange(0, TOKENS), tl.arange(0, KEYS)
    value = (tl.program_id(2) * VALUES + tl.arange(0, VALUES))[None, :]
    is_key, is_value = key < KEY_DIM, value < VALUE_DIM
    cells = data + (head * KEY_DIM + key[:, None]) * VALUE_DIM + value
    in_state = is_key[:, None] & is_value
    page = tl.load(table + chunk).to(tl.int64) * block_stride
    state = tl.load(cells + page, mask=in_state & (tl.load(spans + 3 * chunk + 2) > 0), other=0)
    state = decode(state, FP8).to(tl.float32)
    decay = key if DECAYS > 1 else key * 0
    row, column = lane[:, None], lane[None, :]
    token = tl.load(spans + 3 * chunk)
    end = token + tl.load(spans + 3 * chunk + 1)
    while token < end:
        first_place = token.to(tl.int64) * HEADS + head
        place = first_place + row * HEADS
        first_decay = tl.load(log_decay + first_place * DECAYS + decay, mask=is_key, other=0.0)
        state *= tl.exp(first_decay)[:, None]
        later = (row > 0) & (token + row < end) & is_key[None, :]
        logs = tl.load(log_decay + place * DECAYS + decay[None, :], mask=later, other=0.0)
        logs = tl.cumsum(logs, axis=0)
        saves = tl.load(slots + token + lane, mask=token + lane < end, other=0)
        gentle = (tl.max(tl.abs(logs), axis=1) <= _STEEPEST) & (token + lane < end)
        limits = tl.where(gentle, tl.where(saves != 0, lane + 1, TOKENS), lane)
        count = tl.maximum(tl.min(limits, axis=0), 1)

        live = row < count
        by_key, by_value = live & is_key[None, :], live & is_value
        key_at, value_at = place * KEY_DIM + key[None, :], place * VALUE_DIM + value
        logs = tl.where(live, logs, 0.0)
        fade = tl.exp(logs)
        these_keys = tl.load(keys + key_at, mask=by_key, other=0.0)
        faded_keys, raised_keys = these_keys * fade, tl.trans(these_keys * tl.exp(-logs))
        strength = tl.load(beta + place, mask=live, other=0.0)
        below = tl.where(row > column, strength * _times(faded_keys, raised_keys), 0.0)
        surprise = tl.load(values + value_at, mask=by_value, other=0.0) - _times(faded_keys, state)
        changes = _times(_inverse(below, TOKENS), strength * surprise)
        faded_queries = tl.load(queries + key_at, mask=by_key, other=0.0) * fade
        within = tl.where(row >= column, _times(faded_queries, raised_keys), 0.0)
        result = _times(faded_queries, state) + _times(within, changes)
        tl.store(out + value_at, result, mask=by_value)
        last_fade = tl.sum(tl.where(row == count - 1, fade, 0.0), axis=0)
        state = (state + _times(raised_keys, changes)) * last_fade[:, None]

        token += count
        slot = tl.load(slots + token - 1)
        if (slot > 0) & (slot < num_blocks):
            tl.store(cells + slot * block_stride, encode(state, data, FP8, OVERFLOW), mask=in_state)
