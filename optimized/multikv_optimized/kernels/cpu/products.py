"""The two matrix products of attention, as routines that keep a tile of sums in registers.

Both take QUAD queries and a list of row addresses, and decode the rows as they load them. Scores
stand row after row, QUAD to a row. While they compute, both prefetch: `ahead` lists the addresses
of rows to come, and the same bytes of those rows are asked for.
"""

# numba's type stubs are incomplete.
# mypy: disable-error-code="no-untyped-call"

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from numba.core import cgutils

from multikv_optimized.kernels.cpu.codec import decode, stored
from multikv_optimized.kernels.cpu.native import routine
from multikv_optimized.kernels.cpu.vectors import (
    FLOAT,
    LANES,
    LONG,
    QUAD,
    VECTOR,
    Builder,
    Value,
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
    """A routine `(scores, queries, width, rows, offset, count, ahead)`.

    scores[r, q] is the product of query q with the `width` numbers from byte `offset` of row r.
    The queries are interleaved, vector by vector.
    """

    def emit(builder: Builder, *arguments: Value) -> None:
        scores, queries, width, rows, offset, count, ahead = arguments
        with _loop(builder, LONG(0), count, SIDE) as first:

            def addresses(table: Value) -> list[Value]:
                start = _at(builder, table, first, 8)
                found = (read_at(builder, _at(builder, start, r, 8), LONG) for r in range(SIDE))
                return [builder.add(address, offset) for address in found]

            starts, coming = addresses(rows), addresses(ahead)
            sums = [_variables(builder, [filled(VECTOR, 0.0)] * QUAD) for _ in starts]
            with _loop(builder, LONG(0), width, LANES) as column:
                places = [_at(builder, start, column, dtype.itemsize) for start in starts]
                keys = [_numbers(builder, place, dtype) for place in places]
                for start in coming:
                    prefetch(builder, _at(builder, start, column, dtype.itemsize))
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
    """A routine `(sums, weights, width, rows, offset, count, ahead, fading)`.

    sums[q] is multiplied by fading[q], and gains weights[r, q] times the `width` numbers from byte
    `offset` of each row r. The sums are interleaved, vector by vector.
    """

    def emit(builder: Builder, *arguments: Value) -> None:
        sums, weights, width, rows, offset, count, ahead, fading = arguments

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
            skip = _at(builder, offset, column, dtype.itemsize)
            with _loop(builder, LONG(0), count, 1) as r:
                start = builder.add(read_at(builder, _at(builder, rows, r, 8), LONG), skip)
                values = [
                    _numbers(builder, _at(builder, start, v * LANES, dtype.itemsize), dtype)
                    for v in range(side)
                ]
                coming = builder.add(read_at(builder, _at(builder, ahead, r, 8), LONG), skip)
                for line in range(0, side * LANES * dtype.itemsize, 64):
                    prefetch(builder, builder.add(coming, LONG(line)))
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
