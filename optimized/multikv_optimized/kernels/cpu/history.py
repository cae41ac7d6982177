"""A convolution's history: `taps` and `convolve`.

`age_stride` is the distance between two values of a channel, which is 1 unless it is transposed.
"""

from typing import Any, NamedTuple

from multikv_optimized.kernels.cpu.native import inline, kernel
from multikv_optimized.kernels.cpu.states import State
from multikv_optimized.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    add,
    address_of,
    call,
    clear_bytes,
    copy_bytes,
    divide,
    exp,
    floats,
    ints,
    load,
    multiply_add,
    splat,
    store,
    subtract,
)

CHANNELS = 512
"""A task takes this many channels, so that their history stays in the first-level cache."""


@inline
def _tiles(a: Any) -> int:
    """No tile crosses the end of an axis of channels that is transposed."""
    span = a.age_stride if a.age_stride > 1 else a.channels
    tiles: int = a.channels // span * ((span + CHANNELS - 1) // CHANNELS)
    return tiles


@inline
def _tile(a: Any, number: int) -> tuple[int, int, int]:
    """A tile's first channel, how many it has, and their address in block 0."""
    span = a.age_stride if a.age_stride > 1 else a.channels
    each = (span + CHANNELS - 1) // CHANNELS
    outer, inner = number // each * span, number % each * CHANNELS
    cell = outer * a.history + inner * (1 if a.age_stride > 1 else a.history)
    return outer + inner, min(span - inner, CHANNELS), a.state.data + cell * a.state.itemsize


@inline
def _restride(target: Any, pitch: int, source: Any, source_pitch: int, count: int) -> None:
    for number in range(count):
        target[number * pitch] = source[number * source_pitch]


class Taps(NamedTuple):
    state: State
    channels: int
    history: int
    age_stride: int
    words: int  # a number is one 32-bit word, or two
    values: Ints
    out: Ints
    scratch: int
    scratch_bytes: int


@kernel(Taps)
def taps(record: Any, worker: int, workers: int) -> None:
    a = record[0]
    state, kept, window = a.state, a.history * a.words, (a.history + 1) * a.words
    saved, tiles = ints(a.scratch + worker * a.scratch_bytes), _tiles(a)
    # `saved` has the page's order: one run of numbers, or if transposed one for each age.
    runs, pitch = (a.history, a.words) if a.age_stride > 1 else (1, kept)
    run_bytes = a.age_stride * state.itemsize
    for task in range(worker, state.chunks * tiles, workers):
        chunk = task // tiles
        channel, count, data = _tile(a, task % tiles)
        length = count * a.history // runs
        if state.spans[3 * chunk + 2] == 0:
            clear_bytes(address_of(saved, 0), 4 * count * kept)
        else:
            page = data + state.table[chunk] * state.block_stride
            for run in range(runs):
                target = address_of(saved, run * count * pitch)
                call(state.decode, target, page + run * run_bytes, length)
        first = state.spans[3 * chunk]
        for token in range(first, first + state.spans[3 * chunk + 1]):
            place = token * a.channels + channel
            out = address_of(a.out, place * window)
            if token == first:
                for word in range(kept):
                    older = ints(address_of(saved, word // pitch * count * pitch + word % pitch))
                    _restride(ints(out + 4 * word), window, older, pitch, count)
            else:
                # The windows of the token before, moved down by one number, are all but the newest.
                before = out - 4 * a.channels * window
                copy_bytes(out, before + 4 * a.words, 4 * (count * window - a.words))
            for word in range(a.words):
                newest = ints(address_of(a.values, place * a.words + word))
                _restride(ints(out + 4 * (kept + word)), window, newest, a.words, count)
            if state.slots[token] != 0:
                for word in range(kept):
                    older = ints(address_of(saved, word // pitch * count * pitch + word % pitch))
                    _restride(older, pitch, ints(out + 4 * (a.words + word)), window, count)
                page = data + state.slots[token] * state.block_stride
                for run in range(runs):
                    source = address_of(saved, run * count * pitch)
                    call(state.encode, page + run * run_bytes, source, length)


class Convolve(NamedTuple):
    state: State
    channels: int
    history: int
    age_stride: int
    values: Floats
    weight: Floats
    bias: int  # an address, or 0
    silu: int
    out: Floats
    scratch: int
    scratch_bytes: int


def convolve_scratch_bytes(history: int) -> int:
    return 4 * CHANNELS * (3 * history + 4)


@inline
def _line(ring: Any, taps: int, number: int) -> Any:
    return floats(address_of(ring, number % taps * CHANNELS))


@inline
def _read_history(a: Any, page: int, count: int, ring: Any, spare: Any) -> None:
    if a.age_stride == 1:
        call(a.state.decode, address_of(spare, 0), page, count * a.history)
    for entry in range(a.history):
        line = address_of(ring, entry * CHANNELS)
        if a.age_stride == 1:
            _restride(floats(line), 1, floats(address_of(spare, entry)), a.history, count)
        else:
            call(a.state.decode, line, page + entry * a.age_stride * a.state.itemsize, count)


@inline
def _save_history(a: Any, page: int, count: int, ring: Any, oldest: int, spare: Any) -> None:
    for entry in range(a.history):
        line = _line(ring, a.history + 1, oldest + entry)
        if a.age_stride == 1:
            _restride(floats(address_of(spare, entry)), a.history, line, 1, count)
        else:
            target = page + entry * a.age_stride * a.state.itemsize
            call(a.state.encode, target, address_of(line, 0), count)
    if a.age_stride == 1:
        call(a.state.encode, page, address_of(spare, 0), count * a.history)


@kernel(Convolve)
def convolve(record: Any, worker: int, workers: int) -> None:
    """A tile's weights are a line of channels for each tap, and its values a ring of such lines."""
    a = record[0]
    state, taps = a.state, a.history + 1
    ring = floats(a.scratch + worker * a.scratch_bytes)
    weights = floats(address_of(ring, taps * CHANNELS))
    bias = floats(address_of(weights, taps * CHANNELS))
    spare = floats(address_of(bias, CHANNELS))
    clear_bytes(address_of(ring, 0), a.scratch_bytes)
    tiles, loaded = _tiles(a), -1
    tasks = tiles * state.chunks
    for task in range(tasks * worker // workers, tasks * (worker + 1) // workers):
        tile, chunk = task // state.chunks, task % state.chunks
        channel, count, data = _tile(a, tile)
        if tile != loaded:
            loaded = tile
            for tap in range(taps):
                given = floats(address_of(a.weight, channel * taps + tap))
                _restride(_line(weights, taps, tap), 1, given, taps, count)
            if a.bias:
                copy_bytes(address_of(bias, 0), a.bias + 4 * channel, 4 * count)
        if state.spans[3 * chunk + 2] == 0:
            clear_bytes(address_of(ring, 0), 4 * a.history * CHANNELS)
        else:
            _read_history(a, data + state.table[chunk] * state.block_stride, count, ring, spare)
        for place in range(state.spans[3 * chunk + 1]):
            token, oldest = state.spans[3 * chunk] + place, place % taps
            at = token * a.channels + channel
            newest = address_of(_line(ring, taps, oldest + a.history), 0)
            call(state.encode, address_of(spare, 0), address_of(a.values, at), count)
            call(state.decode, newest, address_of(spare, 0), count)
            for column in range(0, count, LANES):
                total, line = load(bias, column), oldest
                for tap in range(taps):
                    value = load(ring, line * CHANNELS + column)
                    total = multiply_add(value, load(weights, tap * CHANNELS + column), total)
                    line = 0 if line == a.history else line + 1
                if a.silu:
                    total = divide(total, add(splat(1.0), exp(subtract(splat(0.0), total))))
                if column + LANES <= count:
                    store(a.out, at + column, total)
                else:
                    store(spare, 0, total)
                    rest = 4 * (count - column)
                    copy_bytes(address_of(a.out, at + column), address_of(spare, 0), rest)
            if state.slots[token] != 0:
                page = data + state.slots[token] * state.block_stride
                _save_history(a, page, count, ring, oldest + 1, spare)
