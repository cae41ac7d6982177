"""The gated delta rule."""

from typing import Any, NamedTuple

from multikv_optimized.kernels.cpu.native import inline, kernel
from multikv_optimized.kernels.cpu.recurrence import (
    ABREAST,
    BETA,
    DECAY,
    GROUP,
    KEY,
    QUERY,
    ROWS,
    STRIP,
    VALUES,
)
from multikv_optimized.kernels.cpu.stream import STREAM_WORDS, start_stream
from multikv_optimized.kernels.cpu.transpose import transpose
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
    load,
    longs,
    round_up,
    splat,
    store,
)

_INPUTS = 6
_STREAM_WORDS = STREAM_WORDS * (1 + GROUP)
"""A stream, and its list of each token's `_INPUTS`."""
_LEAST_DECAY = 2.0**-64
"""A group that decays more goes token by token, so that its factors are never subnormal."""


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
    prepare_one: int
    advance_one: int
    prepare_group: int
    advance_group: int
    queries: Floats
    keys: Floats
    values: Floats
    log_decay: Floats
    beta: Floats
    out: Floats
    scratch: int
    scratch_bytes: int


def delta_scratch_bytes(key_dim: int, value_dim: int) -> int:
    room, wide = key_dim + LANES, value_dim + STRIP
    numbers = key_dim * (wide + STRIP) + GROUP * (ROWS + VALUES * room + wide)
    return 8 * _STREAM_WORDS + 4 * numbers


@inline
def _gather(a: Any, place: int, own: Any, room: int) -> None:
    """Puts one token's inputs among its factors."""
    size, start = 4 * a.key_dim, place * a.key_dim
    decay = floats(address_of(own, ROWS + DECAY * room))
    key = floats(address_of(own, ROWS + KEY * room))
    query = floats(address_of(own, ROWS + QUERY * room))
    copy_bytes(address_of(key, 0), address_of(a.keys, start), size)
    copy_bytes(address_of(query, 0), address_of(a.queries, start), size)
    values = address_of(a.values, place * a.value_dim)
    copy_bytes(address_of(own, ROWS + VALUES * room), values, 4 * a.value_dim)
    own[BETA] = a.beta[place]
    if a.decays > 1:
        copy_bytes(address_of(decay, 0), address_of(a.log_decay, start), size)
    fade = exp(splat(a.log_decay[place * a.decays]))
    for at in range(0, room, LANES):
        store(decay, at, exp(load(decay, at)) if a.decays > 1 else fade)
    for at in range(a.key_dim, room):  # the padding must be zero, whatever came before
        decay[at] = key[at] = query[at] = 0


@inline
def _list_inputs(a: Any, place: int, tokens: int, rows: Any) -> None:
    """A head's inputs for one token lie far from the next token's, so no CPU foresees them."""
    for at in range(0, _INPUTS * tokens, _INPUTS):
        rows[at] = address_of(a.keys, place * a.key_dim)
        rows[at + 1] = address_of(a.queries, place * a.key_dim)
        rows[at + 2] = address_of(a.values, place * a.value_dim)
        rows[at + 3] = address_of(a.out, place * a.value_dim)
        rows[at + 4] = address_of(a.log_decay, place * a.decays)
        rows[at + 5] = address_of(a.beta, place)
        place += a.heads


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
    """A task is a head of a chunk. Columns of its state never meet, so they go strip by strip."""
    a = record[0]
    state, key_dim, tasks = a.state, a.key_dim, a.state.chunks * a.heads
    room, wide = round_up(key_dim, LANES), round_up(a.value_dim, STRIP)
    pitch, head_bytes = ROWS + VALUES * room + wide, key_dim * a.value_dim * state.itemsize
    stream = longs(a.scratch + worker * a.scratch_bytes)
    ahead = longs(address_of(stream, STREAM_WORDS))
    strips = floats(address_of(stream, _STREAM_WORDS))
    turned = floats(address_of(strips, key_dim * wide))
    factors = floats(address_of(turned, key_dim * STRIP))
    at, fetch = address_of(factors, 0), address_of(stream, 0)
    clear_bytes(at, 4 * GROUP * pitch)
    column_bytes = (key_dim if a.transposed else 1) * state.itemsize

    for task in range(worker, tasks, workers):
        chunk, head = task // a.heads, task % a.heads
        begin = first = steep_until = state.spans[3 * chunk] + 0
        end = begin + state.spans[3 * chunk + 1]
        while first < end:
            grouped = steep_until <= first <= end - GROUP
            for token in range(first, first + grouped * (GROUP - 1)):
                grouped &= state.slots[token] == 0
            tokens = GROUP if grouped else 1
            for token in range(tokens):
                own = floats(address_of(factors, token * pitch))
                _gather(a, (first + token) * a.heads + head, own, room)
            call(a.prepare_group if grouped else a.prepare_one, at, room, pitch)
            if grouped:
                decay = floats(address_of(factors, (GROUP - 1) * pitch + ROWS + DECAY * room))
                for key in range(key_dim):
                    grouped &= decay[key] > _LEAST_DECAY
                if not grouped:
                    steep_until = first + GROUP
                    continue

            stop, rule = first + tokens, a.advance_group if grouped else a.advance_one
            # In place, the state stays in the page that it was last saved in.
            block = state.table[chunk] + 0 if first == begin else state.slots[first - 1]
            slot = state.slots[stop - 1]
            if stop < end:
                _list_inputs(a, stop * a.heads + head, tokens, ahead)
                count, size = _INPUTS * tokens, 4 * max(room, wide)
            else:
                following = min(task + workers, tasks - 1)
                count, size = ABREAST, head_bytes // ABREAST
                for part in range(count):
                    page = state.data + state.table[following // a.heads] * state.block_stride
                    ahead[part] = page + following % a.heads * head_bytes + part * size
            start_stream(stream, ahead, count, size, key_dim * wide // count + 1)
            for column in range(0, a.value_dim, STRIP):
                count = min(a.value_dim - column, STRIP)
                data = state.data + head * head_bytes + column * column_bytes
                source, target = data + block * state.block_stride, data + slot * state.block_stride
                own = floats(address_of(strips, column * key_dim))
                old, old_pitch = new, new_pitch = address_of(own, 0), STRIP
                if first == begin and state.spans[3 * chunk + 2] == 0:
                    clear_bytes(old, 4 * key_dim * STRIP)
                elif a.in_place and (first == begin or block != 0):
                    old, old_pitch = source, a.value_dim
                elif first == begin:
                    clear_bytes(old, 4 * key_dim * STRIP)
                    _read_strip(a, source, count, own, turned)
                if slot != 0 and a.in_place:
                    new, new_pitch = target, a.value_dim
                call(rule, new, new_pitch, old, old_pitch, at, room, pitch, key_dim, column, fetch)
                if slot != 0 and not a.in_place:
                    _save_strip(a, target, count, own, turned)
            for token in range(tokens):
                out = address_of(a.out, ((first + token) * a.heads + head) * a.value_dim)
                results = address_of(factors, token * pitch + ROWS + VALUES * room)
                copy_bytes(out, results, 4 * a.value_dim)
            first = stop
