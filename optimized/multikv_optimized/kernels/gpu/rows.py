"""Writing rows, pooling them, and copying blocks. Strides count numbers, not bytes."""

import triton.language as tl

from multikv_optimized.kernels.gpu.numbers import LOWEST, decode, encode
from multikv_optimized.kernels.gpu.runtime import inline, kernel


@inline
def _in_row(column: tl.tensor, HEAD_WIDTH: tl.constexpr, HEAD_STRIDE: tl.constexpr) -> tl.tensor:
    if HEAD_WIDTH != HEAD_STRIDE:
        column = column // HEAD_WIDTH * HEAD_STRIDE + column % HEAD_WIDTH
    return column


@kernel(writes="memory", varying="tiles")
def copy(
    memory: tl.tensor, moves: tl.tensor, tiles: tl.tensor, UNIT: tl.constexpr, WORDS: tl.constexpr
) -> None:
    """A move is a source, a target and a size, each counted in units of UNIT words."""
    move = moves + 3 * (tl.program_id(0) // tiles)
    source, target, size = tl.load(move) * UNIT, tl.load(move + 1) * UNIT, tl.load(move + 2) * UNIT
    word = (tl.program_id(0) % tiles).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    words = tl.load(memory + source + word, mask=word < size)
    tl.store(memory + target + word, words, mask=word < size)


@kernel(writes="data", varying="count num_blocks")
def write(
    data: tl.tensor,
    rows: tl.tensor,
    closing_tokens: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    num_blocks: tl.tensor,
    block_stride: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    TOKENS_PER_ROW: tl.constexpr,
    HEADS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    FP8: tl.constexpr,
    OVERFLOW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Rounds and scatters every head's key and value in one pass."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, exists = row, row < count
    if TOKENS_PER_ROW > 1:
        token = tl.load(closing_tokens + row, mask=exists, other=-1)
        exists = token >= 0
    slot = tl.load(slots + token, mask=exists, other=0)
    block, place = slot // BLOCK_TOKENS, slot % BLOCK_TOKENS // TOKENS_PER_ROW
    start = block * block_stride + place * ROW_STRIDE
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = ((slot > 0) & (block < num_blocks))[:, None] & (column < HEADS * HEAD_WIDTH)
    numbers = tl.load(rows + row.to(tl.int64)[:, None] * (HEADS * HEAD_WIDTH) + column, mask=live)
    target = data + start[:, None] + _in_row(column, HEAD_WIDTH, HEAD_STRIDE)
    tl.store(target, encode(numbers, data, FP8, OVERFLOW), mask=live)


@kernel(writes="out", varying="count columns")
def pool(
    out: tl.tensor,
    data: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    runs: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    block_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    FP8: tl.constexpr,
    RATIO: tl.constexpr,
    GATES: tl.constexpr,
    CHANNELS: tl.constexpr,
    RUNS: tl.constexpr,
    MEMBERS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Tiles are [runs, members of a run, channels]. GATES is the bias's width, or 0 for a mean."""
    EARLIER: tl.constexpr = RATIO if GATES > CHANNELS else 0
    run = (tl.program_id(0) * RUNS + tl.arange(0, RUNS))[:, None]
    chunk = tl.load(runs + 4 * run, mask=run < count, other=0)
    first = tl.load(runs + 4 * run + 1, mask=run < count, other=0)
    first_new = tl.load(runs + 4 * run + 2, mask=run < count, other=0)
    new_before = tl.load(runs + 4 * run + 3, mask=run < count, other=0)
    table += chunk.to(tl.int64) * columns
    channel = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sums = tl.full((RUNS, COLUMNS), 0.0, tl.float32)
    totals = tl.full((RUNS, COLUMNS), 0.0 if GATES else RATIO, tl.float32)
    peaks = tl.full((RUNS, COLUMNS), LOWEST, tl.float32)
    for skipped in range(0, EARLIER + RATIO, MEMBERS):
        member = (skipped - EARLIER + tl.arange(0, MEMBERS))[None, :]
        row = first + member
        exists = (run < count) & (member < RATIO) & (row >= 0)
        # A ring has one column, which every row falls into.
        block = tl.load(table + tl.minimum(row // BLOCK_ROWS, columns - 1), mask=exists, other=0)
        kept_at = block.to(tl.int64) * block_stride
        kept_at += (row % BLOCK_ROWS).to(tl.int64) * ROW_STRIDE
        new_at = (new_before + row - first_new).to(tl.int64) * (HEADS * HEAD_WIDTH)
        kept_rows, new_rows = data + kept_at[:, :, None], rows + new_at[:, :, None]
        is_new = (row >= first_new)[:, :, None]
        column = channel[:, None, :]
        live = exists[:, :, None] & (column < CHANNELS)
        if EARLIER:
            column += tl.where(member >= 0, CHANNELS, 0)[:, :, None]
        values = _either(kept_rows, new_rows, column, live, is_new, HEAD_WIDTH, HEAD_STRIDE, FP8)
        if GATES:
            gates = _either(
                kept_rows, new_rows, GATES + column, live, is_new, HEAD_WIDTH, HEAD_STRIDE, FP8
            )
            biases = bias + ((member + RATIO) % RATIO * GATES)[:, :, None] + column
            gates += tl.load(biases, mask=channel[:, None, :] < CHANNELS, other=0.0)
            gates = tl.where(live, gates, float("-inf"))
            new_peaks = tl.maximum(peaks, tl.max(gates, axis=1))
            fade, weights = tl.exp(peaks - new_peaks), tl.exp(gates - new_peaks[:, None, :])
            sums = sums * fade + tl.sum(weights * values, axis=1)
            totals = totals * fade + tl.sum(weights, axis=1)
            peaks = new_peaks
        else:
            sums += tl.sum(values, axis=1)
    if GATES or RATIO > 1:
        sums = tl.math.div_rn(sums, tl.where(first < 0, 1.0, totals))
    target = out + run.to(tl.int64) * CHANNELS + channel
    tl.store(target, sums, mask=(run < count) & (channel < CHANNELS))


@inline
def _either(
    kept_rows: tl.tensor,
    new_rows: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    is_new: tl.tensor,
    HEAD_WIDTH: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    FP8: tl.constexpr,
) -> tl.tensor:
    """Columns of rows, from the cache or from the step's own."""
    in_page = _in_row(column, HEAD_WIDTH, HEAD_STRIDE)
    kept = tl.load(kept_rows + in_page, mask=live & ~is_new, other=0)
    return decode(tl.load(new_rows + column, mask=live & is_new, other=kept), FP8).to(tl.float32)
