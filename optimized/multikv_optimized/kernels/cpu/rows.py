"""Writing rows, pooling them, and copying blocks."""

from typing import Any, NamedTuple

import numpy as np

from multikv_optimized.kernels.cpu.native import inline, kernel
from multikv_optimized.kernels.cpu.pages import Pages, row_address
from multikv_optimized.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Longs,
    add,
    address_of,
    call,
    clear_bytes,
    copy_bytes,
    divide,
    exp,
    floats,
    larger,
    load,
    multiply,
    multiply_add,
    round_up,
    splat,
    store,
    subtract,
)

_LOWEST = np.finfo(np.float32).min


class Copy(NamedTuple):
    memory: int
    moves: Longs
    num_moves: int


@kernel(Copy)
def copy(record: Any, worker: int, workers: int) -> None:
    a = record[0]
    for move in range(a.num_moves):
        source, target, size = a.moves[3 * move], a.moves[3 * move + 1], a.moves[3 * move + 2]
        begin, end = size * worker // workers, size * (worker + 1) // workers
        copy_bytes(a.memory + target + begin, a.memory + source + begin, end - begin)


class Write(NamedTuple):
    data: int
    block_tokens: int
    tokens_per_row: int
    block_stride: int
    row_stride: int
    pieces: int  # a row is one piece, or one for each head if they are padded
    piece_stride: int
    piece_width: int
    rows: int
    num_rows: int
    itemsize: int
    encode: int
    closing_tokens: Ints
    slots: Longs


@kernel(Write)
def write(record: Any, worker: int, workers: int) -> None:
    a = record[0]
    piece_bytes = a.piece_width * a.itemsize
    for row in range(a.num_rows * worker // workers, a.num_rows * (worker + 1) // workers):
        slot = a.slots[a.closing_tokens[row]]
        if slot != 0:
            block = slot // a.block_tokens
            place = (slot - block * a.block_tokens) // a.tokens_per_row
            target = a.data + block * a.block_stride + place * a.row_stride
            for piece in range(a.pieces):
                source = a.rows + (row * a.pieces + piece) * piece_bytes
                call(a.encode, target + piece * a.piece_stride, source, a.piece_width)


class Pool(NamedTuple):
    pages: Pages
    rows: int
    runs: Ints
    num_runs: int
    ratio: int
    bias: Floats
    gates: int  # the bias's width, or 0 for a mean
    channels: int
    out: Floats
    scratch: int
    scratch_bytes: int


def pool_scratch_bytes(width: int) -> int:
    return 4 * 5 * (width + 2 * LANES)


@inline
def _read_row(a: Any, run: int, row: int, target: int) -> None:
    """Decodes a row, from the cache or from the step's own."""
    pages, first_new = a.pages, a.runs[4 * run + 2]
    width = pages.heads * pages.head_width
    if row >= first_new:
        source = a.rows + (a.runs[4 * run + 3] + row - first_new) * width * pages.itemsize
        call(pages.decode, target, source, width)
        return
    source = row_address(pages, a.runs[4 * run] + 0, row)
    if pages.head_stride == pages.head_width * pages.itemsize:
        call(pages.decode, target, source, width)
        return
    for head in range(pages.heads):
        place = target + 4 * head * pages.head_width
        call(pages.decode, place, source + head * pages.head_stride, pages.head_width)


@kernel(Pool)
def pool(record: Any, worker: int, workers: int) -> None:
    a = record[0]
    room = round_up(a.pages.heads * a.pages.head_width, LANES) + LANES
    row = floats(a.scratch + worker * a.scratch_bytes)
    sums, peaks = floats(address_of(row, room)), floats(address_of(row, 2 * room))
    totals, bias = floats(address_of(row, 3 * room)), floats(address_of(row, 4 * room))
    clear_bytes(address_of(row, 0), 4 * 5 * room)
    for run in range(a.num_runs * worker // workers, a.num_runs * (worker + 1) // workers):
        first, out = a.runs[4 * run + 1] + 0, address_of(a.out, run * a.channels)
        if a.ratio == 1 and a.gates == 0:
            _read_row(a, run, first, out)
            continue
        for column in range(0, a.channels, LANES):
            store(sums, column, splat(0.0))
            store(peaks, column, splat(_LOWEST))
            store(totals, column, splat(0.0 if a.gates else a.ratio))
        overlaps = a.gates > a.channels
        for number in range(-a.ratio if overlaps and first > 0 else 0, a.ratio):
            _read_row(a, run, first + number, address_of(row, 0))
            if a.gates == 0:
                for column in range(0, a.channels, LANES):
                    store(sums, column, add(load(sums, column), load(row, column)))
                continue
            half = a.channels if overlaps and number >= 0 else 0
            biases = address_of(a.bias, number % a.ratio * a.gates + half)
            copy_bytes(address_of(bias, 0), biases, 4 * a.channels)
            for column in range(0, a.channels, LANES):
                gate = add(load(row, a.gates + half + column), load(bias, column))
                peak = larger(gate, load(peaks, column))
                fade, weight = exp(subtract(load(peaks, column), peak)), exp(subtract(gate, peak))
                weighted = multiply(weight, load(row, half + column))
                store(sums, column, multiply_add(load(sums, column), fade, weighted))
                store(totals, column, multiply_add(load(totals, column), fade, weight))
                store(peaks, column, peak)
        for column in range(0, a.channels, LANES):
            store(sums, column, divide(load(sums, column), load(totals, column)))
        copy_bytes(out, address_of(sums, 0), 4 * a.channels)
