"""The two operations on recurrent states: a convolution's history, and the gated delta rule."""

from typing import Any, NamedTuple

from multikv_optimized.kernels.cpu.native import inline, kernel
from multikv_optimized.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Longs,
    address_of,
    call,
    clear_bytes,
    copy_bytes,
    exp,
    floats,
    ints,
    load,
    multiply,
    multiply_add,
    round_up,
    splat,
    store,
    subtract,
)

TAP_CHANNELS = 512
"""A task takes this many channels, so that their history stays in the first-level cache."""
STRIP = 4 * LANES


class State(NamedTuple):
    """A tensor's `States`, with its routines and the step."""

    data: int
    block_stride: int
    itemsize: int
    decode: int
    encode: int
    table: Ints
    slots: Longs
    spans: Ints
    chunks: int


class Taps(NamedTuple):
    state: State
    channels: int
    history: int
    words: int  # a number is one 32-bit word, or two
    values: Ints
    out: Ints
    scratch: int
    scratch_bytes: int


@inline
def _restride(target: Any, pitch: int, source: Any, source_pitch: int, count: int) -> None:
    for number in range(count):
        target[number * pitch] = source[number * source_pitch]


@kernel(Taps)
def taps(record: Any, worker: int, workers: int) -> None:
    a = record[0]
    state, kept, window = a.state, a.history * a.words, (a.history + 1) * a.words
    saved = ints(a.scratch + worker * a.scratch_bytes)
    tiles = (a.channels + TAP_CHANNELS - 1) // TAP_CHANNELS
    for task in range(worker, state.chunks * tiles, workers):
        chunk, channel = task // tiles, task % tiles * TAP_CHANNELS
        count = min(a.channels - channel, TAP_CHANNELS)
        data = state.data + channel * a.history * state.itemsize
        if state.spans[3 * chunk + 2] == 0:
            clear_bytes(address_of(saved, 0), 4 * count * kept)
        else:
            page = data + state.table[chunk] * state.block_stride
            call(state.decode, address_of(saved, 0), page, count * a.history)
        first = state.spans[3 * chunk]
        for token in range(first, first + state.spans[3 * chunk + 1]):
            place = token * a.channels + channel
            out = address_of(a.out, place * window)
            if token == first:
                for word in range(kept):
                    _restride(
                        ints(out + 4 * word), window, ints(address_of(saved, word)), kept, count
                    )
            else:
                # The windows of the token before, moved down by one number, are all but the newest.
                before = out - 4 * a.channels * window
                copy_bytes(out, before + 4 * a.words, 4 * (count * window - a.words))
            for word in range(a.words):
                newest = ints(address_of(a.values, place * a.words + word))
                _restride(ints(out + 4 * (kept + word)), window, newest, a.words, count)
            if state.slots[token] != 0:
                for word in range(kept):
                    newer = ints(out + 4 * (a.words + word))
                    _restride(ints(address_of(saved, word)), kept, newer, window, count)
                page = data + state.slots[token] * state.block_stride
                call(state.encode, page, address_of(saved, 0), count * a.history)


class Delta(NamedTuple):
    state: State
    heads: int
    key_dim: int
    value_dim: int
    decays: int
    in_place: int  # whether pages are float32 in whole strips, and so need no converting
    queries: Floats
    keys: Floats
    values: Floats
    log_decay: Floats
    beta: Floats
    out: Floats
    scratch: int
    scratch_bytes: int


def delta_scratch_bytes(key_dim: int, value_dim: int) -> int:
    return 4 * ((key_dim + 2) * (value_dim + STRIP + LANES) + 2 * (key_dim + LANES))


@inline
def _recall(state: Any, pitch: int, key_dim: int, weights: Any, row: Any, column: int) -> None:
    """Puts one strip of weights @ state in `row`."""
    first = second = third = fourth = splat(0.0)
    for key in range(key_dim):
        weight, at = splat(weights[key]), key * pitch + column
        first = multiply_add(weight, load(state, at), first)
        second = multiply_add(weight, load(state, at + LANES), second)
        third = multiply_add(weight, load(state, at + 2 * LANES), third)
        fourth = multiply_add(weight, load(state, at + 3 * LANES), fourth)
    store(row, column, first)
    store(row, column + LANES, second)
    store(row, column + 2 * LANES, third)
    store(row, column + 3 * LANES, fourth)


@kernel(Delta)
def delta(record: Any, worker: int, workers: int) -> None:
    a = record[0]
    state, key_dim = a.state, a.key_dim
    width, key_room = round_up(a.value_dim, STRIP), round_up(key_dim, LANES)
    # The padding keeps a strip's rows from falling into the same few sets of the CPU's cache.
    own_pitch = width + LANES
    own = floats(a.scratch + worker * a.scratch_bytes)
    change = floats(address_of(own, key_dim * own_pitch))
    result = floats(address_of(change, width))
    decay = floats(address_of(result, width))
    decayed_key = floats(address_of(decay, key_room))
    clear_bytes(address_of(own, 0), a.scratch_bytes)
    row_bytes = a.value_dim * state.itemsize

    for task in range(worker, state.chunks * a.heads, workers):
        chunk, head = task // a.heads, task % a.heads
        data = state.data + head * key_dim * row_bytes
        page = data + state.table[chunk] * state.block_stride
        old, old_pitch = own, own_pitch
        if state.spans[3 * chunk + 2] == 0:
            clear_bytes(address_of(own, 0), 4 * key_dim * own_pitch)
        elif a.in_place:
            old, old_pitch = floats(page), a.value_dim
        else:
            for key in range(key_dim):
                target = address_of(own, key * own_pitch)
                call(state.decode, target, page + key * row_bytes, a.value_dim)

        first_token = state.spans[3 * chunk]
        for token in range(first_token, first_token + state.spans[3 * chunk + 1]):
            place, slot = token * a.heads + head, state.slots[token]
            page = data + slot * state.block_stride
            new, new_pitch = own, own_pitch
            if slot != 0 and a.in_place:
                new, new_pitch = floats(page), a.value_dim
            keys = floats(address_of(a.keys, place * key_dim))
            queries = floats(address_of(a.queries, place * key_dim))
            if a.decays > 1:
                copy_bytes(
                    address_of(decay, 0), address_of(a.log_decay, place * key_dim), 4 * key_dim
                )
            copy_bytes(address_of(decayed_key, 0), address_of(keys, 0), 4 * key_dim)
            for key in range(0, key_dim, LANES):
                fade = exp(load(decay, key) if a.decays > 1 else splat(a.log_decay[place]))
                store(decay, key, fade)
                store(decayed_key, key, multiply(load(decayed_key, key), fade))
            values = address_of(a.values, place * a.value_dim)
            copy_bytes(address_of(change, 0), values, 4 * a.value_dim)
            beta = splat(a.beta[place])

            for column in range(0, width, STRIP):
                _recall(old, old_pitch, key_dim, decayed_key, result, column)
                for at in range(column, column + STRIP, LANES):
                    store(change, at, multiply(beta, subtract(load(change, at), load(result, at))))
                change0, change1 = load(change, column), load(change, column + LANES)
                change2 = load(change, column + 2 * LANES)
                change3 = load(change, column + 3 * LANES)
                out0 = out1 = out2 = out3 = splat(0.0)
                for key in range(key_dim):
                    fade, weight, query = splat(decay[key]), splat(keys[key]), splat(queries[key])
                    at, to = key * old_pitch + column, key * new_pitch + column
                    cell = multiply_add(weight, change0, multiply(fade, load(old, at)))
                    store(new, to, cell)
                    out0 = multiply_add(query, cell, out0)
                    cell = multiply_add(weight, change1, multiply(fade, load(old, at + LANES)))
                    store(new, to + LANES, cell)
                    out1 = multiply_add(query, cell, out1)
                    cell = multiply_add(weight, change2, multiply(fade, load(old, at + 2 * LANES)))
                    store(new, to + 2 * LANES, cell)
                    out2 = multiply_add(query, cell, out2)
                    cell = multiply_add(weight, change3, multiply(fade, load(old, at + 3 * LANES)))
                    store(new, to + 3 * LANES, cell)
                    out3 = multiply_add(query, cell, out3)
                store(result, column, out0)
                store(result, column + LANES, out1)
                store(result, column + 2 * LANES, out2)
                store(result, column + 3 * LANES, out3)

            out = address_of(a.out, place * a.value_dim)
            copy_bytes(out, address_of(result, 0), 4 * a.value_dim)
            old, old_pitch = new, new_pitch
            if slot != 0 and not a.in_place:
                for key in range(key_dim):
                    source = address_of(own, key * own_pitch)
                    call(state.encode, page + key * row_bytes, source, a.value_dim)
