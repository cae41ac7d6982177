"""Attention. Each task makes one part of a softmax, and `merge` joins the parts.

A task is a tile of tokens and a share of their rows. It takes every head of a tile of rows before
the next tile, so that the cache is read once, in order. Its last tile prefetches the next task's.
"""

from typing import Any, NamedTuple

import numpy as np

from multikv_optimized.kernels.cpu.lanes import query_max, query_sum
from multikv_optimized.kernels.cpu.native import inline, kernel
from multikv_optimized.kernels.cpu.pages import Pages, interleave, list_rows, row_address, unpack
from multikv_optimized.kernels.cpu.products import ROW_UNIT, TILE_ROWS
from multikv_optimized.kernels.cpu.stream import STREAM_WORDS, start_stream
from multikv_optimized.kernels.cpu.vectors import (
    LANES,
    QUAD,
    Floats,
    Ints,
    add,
    address_of,
    call,
    clear_bytes,
    copy_bytes,
    exp,
    first_lane,
    floats,
    larger,
    load,
    longs,
    multiply,
    round_up,
    splat,
    store,
    subtract,
)

_NOTHING = np.float32(-np.inf)
_LOWEST = np.finfo(np.float32).min


class Attend(NamedTuple):
    pages: Pages
    queries: Floats
    tokens: int
    group: int
    key_dim: int  # in pairs, if the scorer takes pairs
    value_dim: int
    value_offset: int
    scale: float
    tiles: Ints
    num_tiles: int
    tile_tokens: int
    visible: Ints
    selected: Ints
    selected_counts: Ints
    selected_width: int  # negative without a selection
    splits: int
    tile_rows: int
    band: int  # the queries that the routines take at once
    unpacks: int  # whether rows are decoded into scratch first
    gain: float  # what that decoding leaves out of each value
    score: int
    mix: int
    deal: int  # 0 unless the routines take columns dealt
    undeal: int
    sums: Floats  # [splits, tokens, query heads, value_dim]
    norms: Floats  # [splits, tokens, query heads, 2]: the peak score, and the sum of the weights
    scratch: int
    scratch_bytes: int


def scratch_bytes(heads: int, queries: int, band: int, key_dim: int, value_dim: int) -> int:
    """What a worker needs for this many queries on each head of the cache."""
    widths = key_dim + value_dim + 4 * LANES
    lists = 8 * (4 * TILE_ROWS + STREAM_WORDS)
    return (
        4 * ((heads * (queries + band) + TILE_ROWS) * widths + band * (TILE_ROWS + LANES)) + lists
    )


@inline
def _share(a: Any, task: int) -> tuple[int, int, int, int]:
    """A task's first token, its chunk, and the range of the rows or selected rows that it takes."""
    tile, split = task // a.splits, task % a.splits
    token, tokens, chunk = a.tiles[3 * tile], a.tiles[3 * tile + 1], a.tiles[3 * tile + 2]
    begin, end = a.visible[2 * token] + 0, a.visible[2 * (token + tokens) - 1] + 0
    if a.selected_width >= 0:
        begin, end = 0, min(max(a.selected_counts[token], 0), a.selected_width)
    share = round_up((end - begin + a.splits - 1) // a.splits, ROW_UNIT)
    begin += split * share
    return token + 0, chunk + 0, begin, min(end, begin + share)


@inline
def _list_tile(a: Any, token: int, chunk: int, first: int, stop: int, rows: Any) -> int:
    """Lists the rows from `first` on, repeating the last to fill the tile. Returns how many."""
    count = min(stop - first, a.tile_rows)
    if a.selected_width < 0:
        list_rows(a.pages, chunk, first, count, rows)
    else:
        wanted, count = count, 0
        for number in range(first, first + wanted):
            row = a.selected[token * a.selected_width + number]
            if a.visible[2 * token] <= row < a.visible[2 * token + 1]:
                rows[count] = row_address(a.pages, chunk, row)
                count += 1
    filler = rows[count - 1] if count > 0 else a.pages.data
    for number in range(max(count, 0), a.tile_rows):
        rows[number] = filler
    return count


@inline
def _hide_unseen(
    a: Any, scores: Any, token: int, query: int, live: int, first: int, count: int
) -> None:
    """Hides the rows that a token cannot see, in the quad that starts at `query` of the `live`."""
    for lane in range(min(QUAD, live - query)):
        seer = token + (query + lane) // a.group
        for row in range(min(a.visible[2 * seer] - first, count)):
            scores[row * QUAD + lane] = _NOTHING
        for row in range(max(a.visible[2 * seer + 1] - first, 0), count):
            scores[row * QUAD + lane] = _NOTHING


@inline
def _soften(scores: Any, count: int, norms: Any, at: int, fading: Any, gain: Any) -> None:
    """Turns a quad's scores into weights, and brings its peak and its sum up to date."""
    old_peak = peak = load(norms, at)
    for place in range(0, count * QUAD, LANES):
        peak = larger(load(scores, place), peak)
    peak = query_max(peak)
    fade = exp(subtract(old_peak, peak))
    total = multiply(load(norms, at + LANES), fade)
    for place in range(0, count * QUAD, LANES):
        weights = exp(subtract(load(scores, place), peak))
        store(scores, place, multiply(weights, gain))
        total = add(total, weights)
    store(norms, at, peak)
    store(norms, at + LANES, total)
    store(fading, 0, fade)


@kernel(Attend)
def attend(record: Any, worker: int, workers: int) -> None:
    a = record[0]
    heads, query_heads = a.pages.heads, a.pages.heads * a.group
    key_width, value_width = round_up(a.key_dim, LANES), round_up(a.value_dim, LANES)
    most = heads * round_up(a.tile_tokens * a.group, a.band)
    scores = floats(a.scratch + worker * a.scratch_bytes)
    fading = floats(address_of(scores, TILE_ROWS * a.band))
    rows = longs(address_of(fading, a.band * LANES))
    ahead = longs(address_of(rows, TILE_ROWS))
    unpacked_rows = longs(address_of(ahead, TILE_ROWS))
    heads_ahead = longs(address_of(unpacked_rows, TILE_ROWS))
    stream = longs(address_of(heads_ahead, TILE_ROWS))
    queries = floats(address_of(stream, STREAM_WORDS))
    sums = floats(address_of(queries, most * key_width))
    norms = floats(address_of(sums, most * value_width))
    unpacked = address_of(norms, most // QUAD * 2 * LANES)
    own_values = a.value_offset != 0
    unpacked_stride = 4 * (key_width + own_values * value_width + LANES)
    if a.unpacks:
        clear_bytes(unpacked, a.tile_rows * unpacked_stride)
        for number in range(TILE_ROWS):
            unpacked_rows[number] = unpacked + number * unpacked_stride
    scale, gain = splat(a.scale), splat(a.gain)

    tasks = a.num_tiles * a.splits
    for task in range(worker, tasks, workers):
        token, chunk, begin, end = _share(a, task)
        split, tokens = task % a.splits, a.tiles[3 * (task // a.splits) + 1]
        last = token + tokens - 1
        live = tokens * a.group
        padded = round_up(live, a.band)
        clear_bytes(address_of(queries, 0), 4 * heads * padded * key_width)
        clear_bytes(address_of(sums, 0), 4 * heads * padded * value_width)
        for quad in range(heads * padded // QUAD):
            store(norms, 2 * LANES * quad, splat(_LOWEST))
            store(norms, 2 * LANES * quad + LANES, splat(0.0))
        for head in range(heads):
            for query in range(live):
                place = (token + query // a.group) * query_heads + head * a.group + query % a.group
                source = address_of(a.queries, place * a.key_dim)
                interleave(queries, head * padded + query, key_width, source, a.key_dim)
        if a.deal:
            call(a.deal, address_of(queries, 0), heads * padded * key_width)

        coming = _list_tile(a, token, chunk, begin, end, ahead)
        for first in range(begin, end, a.tile_rows):
            rows, ahead, count = ahead, rows, coming
            following = token, chunk, first + a.tile_rows, end
            if first + a.tile_rows >= end and task + workers < tasks:
                following = _share(a, task + workers)
            coming = _list_tile(a, following[0], following[1], following[2], following[3], ahead)
            rounded = round_up(count, QUAD)
            numbers = heads * padded // a.band * (key_width + value_width)
            start_stream(stream, ahead, coming, a.pages.row_stride, numbers)
            ragged = tokens > 1 and (
                first < a.visible[2 * last] or first + count > a.visible[2 * token + 1]
            )
            for head in range(heads):
                source, keys_at = rows, head * a.pages.head_stride
                values_at = keys_at + a.value_offset
                if a.pages.head_stride > a.pages.row_stride:  # head-major: a stream for each head
                    for number in range(a.tile_rows):
                        heads_ahead[number] = ahead[number] + keys_at
                    start_stream(stream, heads_ahead, coming, a.pages.row_stride, numbers // heads)
                if a.unpacks:
                    unpack(a.pages, rows, count, keys_at, a.key_dim, unpacked, unpacked_stride)
                    if own_values:
                        target = unpacked + 4 * key_width
                        unpack(
                            a.pages, rows, count, values_at, a.value_dim, target, unpacked_stride
                        )
                    source, keys_at, values_at = unpacked_rows, 0, own_values * 4 * key_width
                listed, fetch = address_of(source, 0), address_of(stream, 0)
                out, fades = address_of(scores, 0), address_of(fading, 0)
                for query in range(0, padded, a.band):
                    at = head * padded + query
                    band = address_of(queries, at * key_width)
                    call(a.score, out, band, key_width, listed, keys_at, count, fetch)
                    for member in range(0, a.band, QUAD):
                        own = floats(address_of(scores, member * TILE_ROWS))
                        for place in range(0, rounded * QUAD, LANES):
                            store(own, place, multiply(load(own, place), scale))
                        for place in range(count * QUAD, rounded * QUAD):
                            own[place] = _NOTHING
                        if ragged:
                            _hide_unseen(a, own, token, query + member, live, first, count)
                        fade = floats(address_of(fading, member // QUAD * LANES))
                        _soften(own, rounded, norms, (at + member) // QUAD * 2 * LANES, fade, gain)
                    total = address_of(sums, at * value_width)
                    call(a.mix, total, out, value_width, listed, values_at, count, fetch, fades)

        if a.undeal:
            call(a.undeal, address_of(sums, 0), heads * padded * value_width)
        for head in range(heads):
            for query in range(live):
                quad, lane = (head * padded + query) // QUAD, query % QUAD
                place = (split * a.tokens + token + query // a.group) * query_heads
                place += head * a.group + query % a.group
                store(fading, 0, query_sum(load(norms, 2 * LANES * quad + LANES)))
                a.norms[2 * place] = norms[2 * LANES * quad + lane]
                a.norms[2 * place + 1] = fading[lane]
                corner = quad * QUAD * value_width + lane * LANES
                for column in range(0, a.value_dim, LANES):
                    target = address_of(a.sums, place * a.value_dim + column)
                    if column + LANES <= a.value_dim:
                        store(floats(target), 0, load(sums, corner + column * QUAD))
                    else:
                        rest = 4 * (a.value_dim - column)
                        copy_bytes(target, address_of(sums, corner + column * QUAD), rest)


class Merge(NamedTuple):
    sums: Floats
    norms: Floats
    parts: int
    queries: int
    query_heads: int
    value_dim: int
    has_sinks: int
    sinks: Floats
    out: Floats  # may be the first part of `sums`


@kernel(Merge)
def merge(record: Any, worker: int, workers: int) -> None:
    a = record[0]
    for query in range(a.queries * worker // workers, a.queries * (worker + 1) // workers):
        sink = a.sinks[query % a.query_heads] if a.has_sinks else _NOTHING
        peak = max(sink, _LOWEST)
        for part in range(a.parts):
            peak = max(peak, a.norms[2 * (part * a.queries + query)])
        total = first_lane(exp(splat(sink - peak)))
        for part in range(a.parts):
            place = 2 * (part * a.queries + query)
            a.norms[place] = first_lane(exp(splat(a.norms[place] - peak)))
            total += a.norms[place] * a.norms[place + 1]
        out = floats(address_of(a.out, query * a.value_dim))
        for part in range(a.parts):
            place = part * a.queries + query
            weight = a.norms[2 * place] / total if total != 0 else np.float32(0)
            sums = floats(address_of(a.sums, place * a.value_dim))
            if part == 0:
                for column in range(a.value_dim):
                    out[column] = weight * sums[column]
            else:
                for column in range(a.value_dim):
                    out[column] += weight * sums[column]
