"""Scoring a token's visible rows, and keeping the best."""

from typing import Any, NamedTuple

from multikv_optimized.kernels.cpu.native import inline, kernel
from multikv_optimized.kernels.cpu.pages import Pages, interleave, list_rows, unpack
from multikv_optimized.kernels.cpu.products import ROW_UNIT, TILE_ROWS
from multikv_optimized.kernels.cpu.stream import STREAM_WORDS, start_stream
from multikv_optimized.kernels.cpu.vectors import (
    LANES,
    QUAD,
    Floats,
    Ints,
    address_of,
    call,
    clear_bytes,
    copy_bytes,
    floats,
    ints,
    larger,
    load,
    load_quad,
    longs,
    multiply_add,
    round_up,
    splat,
    store,
)

_DIGITS = 256


class Select(NamedTuple):
    pages: Pages
    queries: Floats
    weights: Floats
    tokens: int
    heads: int
    dim: int
    places: Ints
    visible: Ints
    unpacks: int
    score: int
    k: int
    rows: Ints
    counts: Ints
    scratch: int
    scratch_bytes: int


def scratch_bytes(heads: int, dim: int, rows: int) -> int:
    width = dim + 2 * LANES
    return 4 * ((heads + QUAD + TILE_ROWS) * width + TILE_ROWS * (2 * QUAD + 8) + _DIGITS + rows)


@inline
def _keep_best(ranks: Any, count: int, k: int, tally: Any, first: int, out: Any) -> None:
    """Finds the k-th best of `count` scores, byte by byte, and lists the rows that reach it."""
    for row in range(count):
        bits = ranks[row]
        ranks[row] = bits if bits >= 0 else -(bits & 0x7FFFFFFF)
    cut, wanted = -(2**31), k
    for shift in range(24, -8, -8):
        clear_bytes(address_of(tally, 0), 4 * _DIGITS)
        for row in range(count):
            digit = (ranks[row] - cut) >> shift
            if 0 <= digit < _DIGITS:
                tally[digit] += 1
        digit = _DIGITS - 1
        while tally[digit] < wanted:
            wanted -= tally[digit]
            digit -= 1
        cut += digit << shift
    kept = 0
    for row in range(count):
        if ranks[row] > cut or (ranks[row] == cut and wanted > 0):
            wanted -= ranks[row] == cut
            out[kept] = first + row
            kept += 1


@kernel(Select)
def select(record: Any, worker: int, workers: int) -> None:
    a = record[0]
    width, padded = round_up(a.dim, LANES), round_up(a.heads, QUAD)
    products = floats(a.scratch + worker * a.scratch_bytes)
    totals = floats(address_of(products, TILE_ROWS * QUAD))
    rows = longs(address_of(totals, TILE_ROWS * QUAD))
    ahead = longs(address_of(rows, TILE_ROWS))
    unpacked_rows = longs(address_of(ahead, TILE_ROWS))
    stream = longs(address_of(unpacked_rows, TILE_ROWS))
    unpacked, unpacked_stride = address_of(stream, STREAM_WORDS), 4 * width
    queries = floats(unpacked + TILE_ROWS * unpacked_stride)
    weights = floats(address_of(queries, padded * width))
    tally = ints(address_of(weights, padded))
    scores = floats(address_of(tally, _DIGITS))
    clear_bytes(unpacked, address_of(tally, 0) - unpacked)
    for number in range(TILE_ROWS):
        unpacked_rows[number] = unpacked + number * unpacked_stride
        rows[number] = ahead[number] = a.pages.data

    for token in range(worker, a.tokens, workers):
        chunk, begin, end = a.places[3 * token], a.visible[2 * token], a.visible[2 * token + 1]
        out, kept = ints(address_of(a.rows, token * a.k)), min(end - begin, a.k)
        a.counts[token] = kept
        clear_bytes(address_of(out, kept), 4 * (a.k - kept))
        if kept == end - begin:
            for number in range(kept):
                out[number] = begin + number
            continue

        copy_bytes(address_of(weights, 0), address_of(a.weights, token * a.heads), 4 * a.heads)
        for head in range(a.heads):
            source = address_of(a.queries, (token * a.heads + head) * a.dim)
            interleave(queries, head, width, source, a.dim)
        list_rows(a.pages, chunk, begin + 0, min(end - begin, TILE_ROWS), ahead)
        for first in range(begin + 0, end, TILE_ROWS):
            rows, ahead, count = ahead, rows, min(end - first, TILE_ROWS)
            coming = min(end - first - TILE_ROWS, TILE_ROWS)
            list_rows(a.pages, chunk, first + TILE_ROWS, coming, ahead)
            rounded, listed = round_up(count, ROW_UNIT), address_of(rows, 0)
            if a.unpacks:
                unpack(a.pages, rows, count, 0, a.dim, unpacked, unpacked_stride)
                listed = address_of(unpacked_rows, 0)
            clear_bytes(address_of(totals, 0), 4 * TILE_ROWS * QUAD)
            start_stream(stream, ahead, coming, a.dim * a.pages.itemsize, padded // QUAD * width)
            for head in range(0, padded, QUAD):
                quad, fetch = address_of(queries, head * width), address_of(stream, 0)
                call(a.score, address_of(products, 0), quad, width, listed, 0, rounded, fetch)
                weight = load_quad(weights, head)
                for place in range(0, rounded * QUAD, LANES):
                    positive = larger(splat(0.0), load(products, place))
                    store(totals, place, multiply_add(positive, weight, load(totals, place)))
            for row in range(count):
                at = row * QUAD
                total = (totals[at] + totals[at + 1]) + (totals[at + 2] + totals[at + 3])
                scores[first - begin + row] = total
        _keep_best(ints(address_of(scores, 0)), end - begin, a.k, tally, begin, out)
