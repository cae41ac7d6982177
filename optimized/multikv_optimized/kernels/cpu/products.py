"""The two matrix products of attention, as routines that keep a tile of sums in registers.

Both take QUAD queries and a list of row addresses, and decode the rows as they load them. Scores
stand row after row, QUAD to a row.

A tile is read head by head, which is no order that a CPU would foresee. So while they compute, both
prefetch the next tile in the order of memory, at the pace that a *stream* sets.
"""

# numba's type stubs are incomplete.
# mypy: disable-error-code="no-untyped-call"

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from numba.core import cgutils

from multikv_optimized.kernels.cpu.codec import decode, stored
from multikv_optimized.kernels.cpu.native import inline, routine
from multikv_optimized.kernels.cpu.vectors import (
    FLOAT,
    LANES,
    LONG,
    QUAD,
    VECTOR,
    Builder,
    Value,
    address_of,
    filled,
    multiply_add,
    prefetch,
    read_at,
    shuffle,
    splat,
    write_at,
)

SIDE = 4 if LANES == 16 else 3
"""A tile is QUAD by SIDE vectors, which with its operands fills the registers."""
ROW_UNIT = 4 if LANES == 16 else 6
"""Rows come in multiples of this: whole tiles, and whole vectors of scores."""
TILE_ROWS = 48
_FRACTION = 16


def _at(builder: Builder, base: Value, index: Value | int, size: int) -> Value:
    index = LONG(index) if isinstance(index, int) else index
    return builder.add(base, builder.mul(index, LONG(size)))


@contextmanager
def _loop(builder: Builder, start: Value, stop: Value, step: int) -> Iterator[Value]:
    with cgutils.for_range_slice(builder, start, stop, LONG(step)) as (index, _):
        yield index


def _numbers(builder: Builder, address: Value, dtype: torch.dtype) -> Value:
    return decode(builder, read_at(builder, address, stored(dtype, LANES)), dtype)


def _variables(builder: Builder, values: Sequence[Value]) -> list[Value]:
    variables = [cgutils.alloca_once(builder, value.type) for value in values]
    for variable, value in zip(variables, values, strict=True):
        builder.store(value, variable)
    return variables


def _accumulate(builder: Builder, total: Value, left: Value, right: Value) -> None:
    builder.store(multiply_add(builder, left, right, builder.load(total)), total)


@inline
def start_stream(stream: Any, rows: Any, row_bytes: int, numbers: int) -> None:
    """Prefetch these rows, `row_bytes` of them for each `numbers` that the products take."""
    stream[0], stream[1] = address_of(rows, 0), row_bytes
    stream[2], stream[3] = (row_bytes << _FRACTION) // numbers, 0


class _Stream:
    """Emits the use of a stream: its list of rows, their size, its pace and its progress."""

    def __init__(self, builder: Builder, address: Value, dtype: torch.dtype) -> None:
        self._builder, self._dtype = builder, dtype
        self._progress_at = _at(builder, address, 3, 8)
        fields = (read_at(builder, _at(builder, address, n, 8), LONG) for n in range(3))
        self._rows, self._row_bytes, self._pace = fields

    def stretch(self, numbers: int, turns: Value) -> Callable[[], None]:
        """Gives the emitter for a loop of `turns` turns that each take this many numbers."""
        builder = self._builder
        progress = read_at(builder, self._progress_at, LONG)
        pace = builder.mul(self._pace, LONG(numbers))
        write_at(builder, self._progress_at, builder.add(progress, builder.mul(pace, turns)))
        done = builder.lshr(progress, LONG(_FRACTION))
        row = read_at(
            builder, _at(builder, self._rows, builder.udiv(done, self._row_bytes), 8), LONG
        )
        (cursor,) = _variables(builder, [builder.add(row, builder.urem(done, self._row_bytes))])
        step = builder.lshr(builder.add(pace, LONG(2**_FRACTION - 1)), LONG(_FRACTION))

        def turn() -> None:
            place = builder.load(cursor)
            for line in range(0, numbers * self._dtype.itemsize, 64):
                prefetch(builder, builder.add(place, LONG(line)))
            builder.store(builder.add(place, step), cursor)

        return turn


def _totals(builder: Builder, sums: Sequence[Value]) -> Value:
    """The sum of the lanes of each of QUAD vectors, as one short vector."""

    def fold(left: Value, right: Value, picks: Sequence[int]) -> Value:
        lanes = [
            base + pick % 4 + LANES * (pick // 4) for base in range(0, LANES, 4) for pick in picks
        ]
        others = [lane + 2 for lane in lanes]
        return builder.fadd(
            shuffle(builder, left, right, lanes), shuffle(builder, left, right, others)
        )

    pairs = fold(sums[0], sums[1], (0, 4, 1, 5)), fold(sums[2], sums[3], (0, 4, 1, 5))
    total = fold(*pairs, (0, 1, 4, 5))
    while (half := total.type.count // 2) >= QUAD:
        halves = (shuffle(builder, total, total, range(at, at + half)) for at in (0, half))
        total = builder.fadd(*halves)
    return total


@cache
def scorer(dtype: torch.dtype) -> int:
    """A routine `(scores, queries, width, rows, offset, count, stream)`.

    scores[r, q] is the product of query q with the `width` numbers from byte `offset` of row r.
    The queries are interleaved, vector by vector.
    """

    def emit(builder: Builder, *arguments: Value) -> None:
        scores, queries, width, rows, offset, count, stream = arguments
        ahead = _Stream(builder, stream, dtype)
        with _loop(builder, LONG(0), count, SIDE) as first:
            listed = _at(builder, rows, first, 8)
            found = (read_at(builder, _at(builder, listed, r, 8), LONG) for r in range(SIDE))
            starts = [builder.add(address, offset) for address in found]
            fetch = ahead.stretch(SIDE * LANES, builder.udiv(width, LONG(LANES)))
            sums = [_variables(builder, [filled(VECTOR, 0.0)] * QUAD) for _ in starts]
            with _loop(builder, LONG(0), width, LANES) as column:
                places = [_at(builder, start, column, dtype.itemsize) for start in starts]
                keys = [_numbers(builder, place, dtype) for place in places]
                fetch()
                quad = _at(builder, queries, column, 4 * QUAD)
                for q in range(QUAD):
                    query = read_at(builder, _at(builder, quad, q, 4 * LANES), VECTOR)
                    for row_sums, key in zip(sums, keys, strict=True):
                        _accumulate(builder, row_sums[q], query, key)
            for r, row_sums in enumerate(sums):
                place = _at(builder, scores, builder.add(first, LONG(r)), 4 * QUAD)
                write_at(builder, place, _totals(builder, [builder.load(s) for s in row_sums]))

    return routine(emit, f"score_{dtype}", 7)


@cache
def mixer(dtype: torch.dtype) -> int:
    """A routine `(sums, weights, width, rows, offset, count, stream, fading)`.

    sums[q] is multiplied by fading[q], and gains weights[r, q] times the `width` numbers from byte
    `offset` of each row r. The sums are interleaved, vector by vector.
    """

    def emit(builder: Builder, *arguments: Value) -> None:
        sums, weights, width, rows, offset, count, stream, fading = arguments
        ahead = _Stream(builder, stream, dtype)

        def strip(column: Value, side: int) -> None:
            corner = _at(builder, sums, column, 4 * QUAD)
            places = [_at(builder, corner, cell, 4 * LANES) for cell in range(side * QUAD)]
            fades = [
                splat(builder, read_at(builder, _at(builder, fading, q, 4), FLOAT))
                for q in range(QUAD)
            ]
            faded = [
                builder.fmul(read_at(builder, place, VECTOR), fades[cell % QUAD])
                for cell, place in enumerate(places)
            ]
            totals = _variables(builder, faded)
            fetch = ahead.stretch(side * LANES, count)
            skip = _at(builder, offset, column, dtype.itemsize)
            with _loop(builder, LONG(0), count, 1) as r:
                start = builder.add(read_at(builder, _at(builder, rows, r, 8), LONG), skip)
                values = [
                    _numbers(builder, _at(builder, start, v * LANES, dtype.itemsize), dtype)
                    for v in range(side)
                ]
                fetch()
                quad = _at(builder, weights, r, 4 * QUAD)
                for q in range(QUAD):
                    weight = splat(builder, read_at(builder, _at(builder, quad, q, 4), FLOAT))
                    for v, value in enumerate(values):
                        _accumulate(builder, totals[v * QUAD + q], weight, value)
            for place, total in zip(places, totals, strict=True):
                write_at(builder, place, builder.load(total))

        done = LONG(0)
        for side in range(SIDE, 0, -1):
            left = builder.sub(width, done)
            stop = builder.sub(width, builder.urem(left, LONG(side * LANES)))
            with _loop(builder, done, stop, side * LANES) as column:
                strip(column, side)
            done = stop

    return routine(emit, f"mix_{dtype}", 8)
