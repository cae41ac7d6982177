"""The gated delta rule."""

from typing import Any, NamedTuple

import numpy as np

from multikv_optimized.kernels.cpu.native import inline, kernel
from multikv_optimized.kernels.cpu.transpose import transpose
from multikv_optimized.kernels.cpu.vectors import (
    LANES,
    QUAD,
    Floats,
    Ints,
    Longs,
    address_of,
    call,
    clear_bytes,
    copy_bytes,
    exp,
    floats,
    load,
    multiply,
    multiply_add,
    query_sum,
    round_up,
    splat,
    store,
)

STRIP = 4 * LANES
_TOKENS = 32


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


class Delta(NamedTuple):
    state: State
    heads: int
    key_dim: int
    value_dim: int
    decays: int
    transposed: int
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
    prepared = _TOKENS * (3 * (key_dim + LANES) + LANES)
    return 4 * ((key_dim + 2) * (value_dim + STRIP) + prepared + STRIP * key_dim)


@inline
def _prepare(a: Any, place: int, room: int, factors: Any) -> None:
    """A token's decay, its decayed key, its decayed query, each `room` apart; then query . key."""
    size = 4 * a.key_dim
    if a.decays > 1:
        copy_bytes(address_of(factors, 0), address_of(a.log_decay, place * a.key_dim), size)
    copy_bytes(address_of(factors, room), address_of(a.keys, place * a.key_dim), size)
    copy_bytes(address_of(factors, 2 * room), address_of(a.queries, place * a.key_dim), size)
    fade, products = exp(splat(a.log_decay[place * a.decays])), splat(0.0)
    for at in range(0, room, LANES):
        if a.decays > 1:
            fade = exp(load(factors, at))
        key, query = load(factors, room + at), load(factors, 2 * room + at)
        products = multiply_add(key, query, products)
        store(factors, room + at, multiply(key, fade))
        store(factors, 2 * room + at, multiply(query, fade))
        store(factors, at, fade)
    for at in range(a.key_dim, room):  # the padding must stay zero, whatever the decay was
        factors[at] = factors[room + at] = factors[2 * room + at] = 0
    store(factors, 3 * room, query_sum(products))
    overlap = np.float32(0)
    for lane in range(QUAD):
        overlap += factors[3 * room + lane]
    factors[3 * room] = overlap


@inline
def _load_strip(pointer: Any, at: int) -> Any:
    return (
        load(pointer, at),
        load(pointer, at + LANES),
        load(pointer, at + 2 * LANES),
        load(pointer, at + 3 * LANES),
    )


@inline
def _store_strip(pointer: Any, at: int, strip: Any) -> None:
    store(pointer, at, strip[0])
    store(pointer, at + LANES, strip[1])
    store(pointer, at + 2 * LANES, strip[2])
    store(pointer, at + 3 * LANES, strip[3])


@inline
def _scaled(number: float, strip: Any) -> Any:
    by = splat(number)
    return (
        multiply(by, strip[0]),
        multiply(by, strip[1]),
        multiply(by, strip[2]),
        multiply(by, strip[3]),
    )


@inline
def _plus(total: Any, number: float, strip: Any) -> Any:
    by = splat(number)
    return (
        multiply_add(by, strip[0], total[0]),
        multiply_add(by, strip[1], total[1]),
        multiply_add(by, strip[2], total[2]),
        multiply_add(by, strip[3], total[3]),
    )


@inline
def _read_strip(a: Any, page: int, count: int, strip: Any, turned: Any) -> None:
    """Decodes `count` columns of a head's state. `turned` is room for them."""
    state = a.state
    if a.transposed:
        call(state.decode, address_of(turned, 0), page, count * a.key_dim)
        transpose(strip, STRIP, turned, a.key_dim, count, a.key_dim)
        return
    for key in range(a.key_dim):
        source = page + key * a.value_dim * state.itemsize
        call(state.decode, address_of(strip, key * STRIP), source, count)


@inline
def _save_strip(a: Any, page: int, count: int, strip: Any, turned: Any) -> None:
    state = a.state
    if a.transposed:
        transpose(turned, a.key_dim, strip, STRIP, a.key_dim, count)
        call(state.encode, page, address_of(turned, 0), count * a.key_dim)
        return
    for key in range(a.key_dim):
        target = page + key * a.value_dim * state.itemsize
        call(state.encode, target, address_of(strip, key * STRIP), count)


@kernel(Delta)
def delta(record: Any, worker: int, workers: int) -> None:
    """Columns of the state never meet, so a strip of them crosses many tokens while it is in cache.

    The result comes from the old state, as query @ decayed + (query . key) * change: one pass then
    feeds both products, and the second only updates.
    """
    a = record[0]
    state, key_dim = a.state, a.key_dim
    room = round_up(key_dim, LANES)
    strips = floats(a.scratch + worker * a.scratch_bytes)
    row = floats(address_of(strips, key_dim * round_up(a.value_dim, STRIP)))
    prepared, pitch = floats(address_of(row, STRIP)), 3 * room + LANES
    clear_bytes(address_of(row, 0), 4 * (STRIP + _TOKENS * pitch))
    turned, zero = floats(address_of(prepared, _TOKENS * pitch)), splat(0.0)
    column_stride = key_dim if a.transposed else 1

    for task in range(worker, state.chunks * a.heads, workers):
        chunk, head = task // a.heads, task % a.heads
        begin = state.spans[3 * chunk] + 0
        end = begin + state.spans[3 * chunk + 1]
        for first in range(begin, end, _TOKENS):
            stop = min(first + _TOKENS, end)
            for token in range(first, stop):
                factors = floats(address_of(prepared, (token - first) * pitch))
                _prepare(a, token * a.heads + head, room, factors)
            for column in range(0, a.value_dim, STRIP):
                count = min(a.value_dim - column, STRIP)
                corner = head * key_dim * a.value_dim + column * column_stride
                data = state.data + corner * state.itemsize
                own = floats(address_of(strips, column * key_dim))
                # In place, the state stays in the page that it was last saved in.
                block = state.table[chunk] + 0 if first == begin else state.slots[first - 1]
                old, old_pitch = own, STRIP
                if first == begin and state.spans[3 * chunk + 2] == 0:
                    clear_bytes(address_of(own, 0), 4 * key_dim * STRIP)
                elif a.in_place and (first == begin or block != 0):
                    old, old_pitch = floats(data + block * state.block_stride), a.value_dim
                elif first == begin:
                    clear_bytes(address_of(own, 0), 4 * key_dim * STRIP)
                    _read_strip(a, data + block * state.block_stride, count, own, turned)

                for token in range(first, stop):
                    place, slot = token * a.heads + head, state.slots[token]
                    factors = floats(address_of(prepared, (token - first) * pitch))
                    recalled = result = zero, zero, zero, zero
                    for key in range(key_dim):
                        cells = _load_strip(old, key * old_pitch)
                        recalled = _plus(recalled, factors[room + key], cells)
                        result = _plus(result, factors[2 * room + key], cells)
                    at = place * a.value_dim + column
                    if count == STRIP:
                        value = _load_strip(a.values, at)
                    else:
                        copy_bytes(address_of(row, 0), address_of(a.values, at), 4 * count)
                        value = _load_strip(row, 0)
                    change = _scaled(a.beta[place], _plus(value, np.float32(-1), recalled))
                    result = _plus(result, factors[3 * room], change)

                    page = data + slot * state.block_stride
                    new, new_pitch = own, STRIP
                    if slot != 0 and a.in_place:
                        new, new_pitch = floats(page), a.value_dim
                    for key in range(key_dim):
                        cells = _scaled(factors[key], _load_strip(old, key * old_pitch))
                        cells = _plus(cells, a.keys[place * key_dim + key], change)
                        _store_strip(new, key * new_pitch, cells)
                    old, old_pitch = new, new_pitch
                    if count == STRIP:
                        _store_strip(a.out, at, result)
                    else:
                        _store_strip(row, 0, result)
                        copy_bytes(address_of(a.out, at), address_of(row, 0), 4 * count)
                    if slot != 0 and not a.in_place:
                        _save_strip(a, page, count, own, turned)
