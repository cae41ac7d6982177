"""A convolution's history: `taps` and `convolve`, with their launches.

Each is two launches, because the second replaces history that several programs have read.
AGE_STRIDE is the distance between two values of a channel, which is 1 unless it is transposed.
"""

from typing import Any

import triton.language as tl
from torch import Tensor

from multikv_optimized.kernels import batch as recipes
from multikv_optimized.kernels.geometry import States
from multikv_optimized.kernels.gpu import tiles
from multikv_optimized.kernels.gpu.arguments import pages, writing
from multikv_optimized.kernels.gpu.numbers import decode, encode
from multikv_optimized.kernels.gpu.runtime import inline, kernel
from multikv_optimized.kernels.gpu.staging import Staging
from multikv_optimized.sizes import ceil_div


@inline
def _oldest(channel: tl.tensor, HISTORY: tl.constexpr, AGE_STRIDE: tl.constexpr) -> tl.tensor:
    """Where a channel's history starts in a page."""
    return channel // AGE_STRIDE * (AGE_STRIDE * HISTORY) + channel % AGE_STRIDE


@inline
def _owner(
    cell: tl.tensor, HISTORY: tl.constexpr, AGE_STRIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The channel of a page's number, and its place in that channel's history."""
    channel = cell // (AGE_STRIDE * HISTORY) * AGE_STRIDE + cell % AGE_STRIDE
    return channel, cell // AGE_STRIDE % HISTORY


@kernel(writes="out", varying="tokens")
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
    AGE_STRIDE: tl.constexpr,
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
    entry = tl.minimum(HISTORY - age + place, HISTORY)
    history = page + _oldest(channel, HISTORY, AGE_STRIDE)
    saved = tl.load(history + entry * AGE_STRIDE, mask=in_page, other=0)
    source = values + (token - age).to(tl.int64) * CHANNELS + channel
    saved = decode(saved, FP8).to(out.dtype.element_ty)
    taps = tl.load(source, mask=live & (age <= place), other=saved)
    tl.store(out + token.to(tl.int64) * (CHANNELS * (HISTORY + 1)) + column, taps, mask=live)


@kernel(writes="data", varying="tokens num_blocks")
def save_taps(
    data: tl.tensor,
    taps: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    num_blocks: tl.tensor,
    block_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    AGE_STRIDE: tl.constexpr,
    FP8: tl.constexpr,
    OVERFLOW: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    slot = tl.load(slots + token, mask=token < tokens, other=0)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = (slot > 0) & (slot < num_blocks) & (column < CHANNELS * HISTORY)
    windows = taps + token.to(tl.int64) * (CHANNELS * (HISTORY + 1))
    channel, entry = _owner(column, HISTORY, AGE_STRIDE)
    newest = tl.load(windows + channel * (HISTORY + 1) + entry + 1, mask=live)
    tl.store(data + slot * block_stride + column, encode(newest, data, FP8, OVERFLOW), mask=live)


@kernel(writes="out before", varying="tokens")
def convolve(
    out: tl.tensor,
    before: tl.tensor,
    values: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    data: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    block_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    AGE_STRIDE: tl.constexpr,
    BIAS: tl.constexpr,
    SILU: tl.constexpr,
    FP8: tl.constexpr,
    OVERFLOW: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A chunk's first token also copies its history to `before` [chunks, HISTORY, CHANNELS]."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    chunk = tl.load(places + 3 * token, mask=token < tokens, other=0)
    place = tl.load(places + 3 * token + 1, mask=token < tokens, other=0)
    position = tl.load(places + 3 * token + 2, mask=token < tokens, other=0)
    channel = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = (token < tokens) & (channel < CHANNELS)
    page = data + tl.load(table + chunk).to(tl.int64) * block_stride
    history = page + place.to(tl.int64) * AGE_STRIDE + _oldest(channel, HISTORY, AGE_STRIDE)
    before += chunk.to(tl.int64) * (HISTORY * CHANNELS) + channel
    at = token.to(tl.int64) * CHANNELS + channel
    total = tl.full((TOKENS, COLUMNS), 0.0, tl.float32)
    for tap in range(HISTORY + 1):
        age = HISTORY - tap
        in_page = live & (age > place) & (position > place)
        saved = tl.load(history + tap * AGE_STRIDE, mask=in_page, other=0)
        tl.store(before + tap * CHANNELS, saved, mask=live & (place == 0) & (age > 0))
        own = tl.load(values + at - age * CHANNELS, mask=live & (age <= place), other=0.0)
        kept = decode(encode(own, data, FP8, OVERFLOW), FP8).to(tl.float32)
        kept = tl.where(age > place, decode(saved, FP8).to(tl.float32), kept)
        weights = weight + channel * (HISTORY + 1) + tap
        total += kept * tl.load(weights, mask=channel < CHANNELS, other=0.0)
    if BIAS:
        total += tl.load(bias + channel, mask=channel < CHANNELS, other=0.0)
    if SILU:
        small = tl.exp(-tl.abs(total))
        total *= tl.where(total < 0, small, 1.0) / (1 + small)
    tl.store(out + at, total, mask=live)


@kernel(writes="data", varying="tokens num_blocks")
def save_history(
    data: tl.tensor,
    before: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    num_blocks: tl.tensor,
    block_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    AGE_STRIDE: tl.constexpr,
    FP8: tl.constexpr,
    OVERFLOW: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    slot = tl.load(slots + token, mask=token < tokens, other=0)
    chunk = tl.load(places + 3 * token, mask=token < tokens, other=0)
    place = tl.load(places + 3 * token + 1, mask=token < tokens, other=0)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    channel, entry = _owner(column, HISTORY, AGE_STRIDE)
    live = (slot > 0) & (slot < num_blocks) & (column < CHANNELS * HISTORY)
    age = HISTORY - 1 - entry
    own = tl.load(
        values + (token - age).to(tl.int64) * CHANNELS + channel, mask=live & (age <= place)
    )
    older = before + (chunk.to(tl.int64) * HISTORY + entry + place + 1) * CHANNELS + channel
    newest = tl.load(older, mask=live & (age > place), other=encode(own, data, FP8, OVERFLOW))
    tl.store(data + slot * block_stride + column, newest, mask=live)


def _sizes(state: States, values: Tensor) -> dict[str, int]:
    tokens, channels = values.shape
    sizes = {"CHANNELS": channels, "HISTORY": state.shape[-1], "AGE_STRIDE": state.last_stride}
    return sizes | {"tokens": tokens, "num_warps": 8}


def run_taps(staged: Staging, state: States, values: Tensor, out: Tensor) -> None:
    (tokens, channels), history = values.shape, state.shape[-1]
    tile_tokens, columns = tiles.flat(channels * (history + 1))
    shared = pages(state) | _sizes(state, values) | {"TOKENS": tile_tokens, "COLUMNS": columns}
    read_taps(
        ceil_div(tokens, tile_tokens),
        ceil_div(channels * (history + 1), columns),
        **shared,
        out=out,
        values=values,
        table=staged[recipes.block_table, state.addressing],
        places=staged[recipes.token_places,],
    )
    save_taps(
        ceil_div(tokens, tile_tokens),
        ceil_div(channels * history, columns),
        **shared | writing(state),
        taps=out,
        slots=staged[recipes.slot_mapping, state.addressing, 1],
    )


def run_convolution(
    staged: Staging,
    state: States,
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    out: Tensor,
) -> None:
    (tokens, channels), history = values.shape, state.shape[-1]
    table, saving = staged[recipes.block_table, state.addressing], writing(state)
    shared: dict[str, Any] = pages(state) | _sizes(state, values)
    shared.update(
        before=shared["data"].new_empty((len(table), history, channels)),
        values=values,
        places=staged[recipes.token_places,],
    )
    tile_tokens, columns = tiles.convolution(channels)
    convolve(
        ceil_div(tokens, tile_tokens),
        ceil_div(channels, columns),
        **shared,
        out=out,
        weight=weight,
        bias=bias,
        table=table,
        BIAS=bias is not None,
        SILU=silu,
        OVERFLOW=saving["OVERFLOW"],
        TOKENS=tile_tokens,
        COLUMNS=columns,
    )
    tile_tokens, columns = tiles.flat(channels * history)
    save_history(
        ceil_div(tokens, tile_tokens),
        ceil_div(channels * history, columns),
        **shared | saving,
        slots=staged[recipes.slot_mapping, state.addressing, 1],
        TOKENS=tile_tokens,
        COLUMNS=columns,
    )
