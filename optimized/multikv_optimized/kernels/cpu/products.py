"""The two matrix products of attention, as routines that keep their sums in registers.

Both take a *band* of one or more quads of queries and a list of row addresses, decode the rows as
they load them, and drive a stream. Queries and sums stand quad after quad, each interleaved vector
by vector. A quad's scores stand row after row, and take the room of TILE_ROWS rows.
"""

# numba's type stubs are incomplete.
# mypy: disable-error-code="no-untyped-call"

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from numba.core import cgutils

from multikv_optimized.kernels.cpu.codec import decode, stored
from multikv_optimized.kernels.cpu.native import routine
from multikv_optimized.kernels.cpu.stream import prefetching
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
    multiply_add_pairs,
    offset_by,
    read_at,
    shuffle,
    splat,
    variables,
    write_at,
)


class Band(NamedTuple):
    """`quads` by `side` vectors of the rows fill the registers. The stream goes `abreast` rows."""

    quads: int
    side: int
    abreast: int

    @property
    def queries(self) -> int:
        return self.quads * QUAD


BANDS = (Band(3, 2, 6), Band(2, 3, 6), Band(1, 4, 12)) if LANES == 16 else (Band(1, 3, 2),)
"""The widest first."""
ROW_UNIT = 12
"""Lists of rows come in multiples of this, which every `side` and `abreast` divides."""
TILE_ROWS = 96


@contextmanager
def _loop(builder: Builder, start: Value, stop: Value, step: int) -> Iterator[Value]:
    with cgutils.for_range_slice(builder, start, stop, LONG(step)) as (index, _):
        yield index


def _numbers(builder: Builder, start: Value, index: Value | int, dtype: torch.dtype) -> Value:
    place = offset_by(builder, start, index, dtype.itemsize)
    return decode(builder, read_at(builder, place, stored(dtype, LANES)), dtype)


def _totals(builder: Builder, sums: Sequence[Value]) -> Sequence[Value]:
    """The sum of the lanes of each vector, in order, packed into as few vectors as hold them."""

    def within(*picks: int) -> list[int]:
        return [at + pick % 4 + LANES * (pick // 4) for at in range(0, LANES, 4) for pick in picks]

    # Shuffles within four lanes are the cheaper, so they take the two rounds that have most.
    rounds = [(within(0, 4, 1, 5), 2), (within(0, 1, 4, 5), 2)]
    rounds += [([lane for lane in range(2 * LANES) if lane % 8 < 4], 4)] * (LANES // 8)
    for lanes, distance in rounds:
        halves = lanes, [lane + distance for lane in lanes]
        sums = [
            builder.fadd(*(shuffle(builder, left, right, half) for half in halves))
            for left, right in zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
        ]
    return sums


@cache
def scorer(dtype: torch.dtype, band: Band, paired: bool) -> int:
    """A routine `(scores, queries, width, rows, offset, count, stream)`.

    scores[r, q] is the product of query q with the `width` numbers from byte `offset` of row r.
    If `paired`, the queries are bfloat16 like the rows, and a pair counts as one number.
    """
    loaded, accumulate = (torch.float32, multiply_add_pairs) if paired else (dtype, multiply_add)
    quads, side = range(band.quads), range(band.side)

    def emit(builder: Builder, *arguments: Value) -> None:
        scores, queries, width, rows, offset, count, stream = arguments
        corners = [offset_by(builder, queries, width, 4 * QUAD * quad) for quad in quads]
        with (
            prefetching(builder, stream, band.abreast) as fetch,
            _loop(builder, LONG(0), count, band.side) as first,
        ):
            listed = offset_by(builder, rows, first, 8)
            found = (read_at(builder, offset_by(builder, listed, r, 8), LONG) for r in side)
            starts = [builder.add(address, offset) for address in found]
            cells = list(product(quads, side, range(QUAD)))
            zeros = variables(builder, [filled(VECTOR, 0.0)] * len(cells))
            sums = dict(zip(cells, zeros, strict=True))
            with _loop(builder, LONG(0), width, LANES) as column:
                keys = [_numbers(builder, start, column, loaded) for start in starts]
                fetch(band.side * LANES)
                for quad, q in product(quads, range(QUAD)):
                    place = offset_by(builder, corners[quad], column, 4 * QUAD)
                    query = _numbers(builder, place, q * LANES, torch.float32)
                    for r, key in enumerate(keys):
                        total = sums[quad, r, q]
                        builder.store(accumulate(builder, query, key, builder.load(total)), total)
            totals = _totals(builder, [builder.load(total) for total in sums.values()])
            of_rows = offset_by(builder, scores, first, 4 * QUAD)
            for quad in quads:
                lanes = range(quad * band.side * QUAD, (quad + 1) * band.side * QUAD)
                place = offset_by(builder, of_rows, quad, 4 * QUAD * TILE_ROWS)
                write_at(builder, place, shuffle(builder, totals[0], totals[-1], lanes))

    return routine(emit, f"score_{dtype}_{band.quads}_{paired}", 7)


@cache
def mixer(dtype: torch.dtype, band: Band) -> int:
    """A routine `(sums, weights, width, rows, offset, count, stream, fading)`.

    sums[q] is multiplied by its fading, of which each quad has a vector, and gains weights[r, q]
    times the `width` numbers from byte `offset` of each row r.
    """
    members = list(product(range(band.quads), range(QUAD)))

    def emit(builder: Builder, *arguments: Value) -> None:
        sums, weights, width, rows, offset, count, stream, fading = arguments

        def spread(start: Value, index: int) -> Value:
            return splat(builder, read_at(builder, offset_by(builder, start, index, 4), FLOAT))

        def strip(column: Value, side: int, fetch: Callable[[int], None]) -> None:
            of_columns = offset_by(builder, sums, column, 4 * QUAD)
            places, faded = [], []
            for quad, q in members:
                corner = offset_by(builder, of_columns, width, 4 * QUAD * quad)
                fade = spread(fading, quad * LANES + q)
                for v in range(side):
                    places.append(offset_by(builder, corner, v * QUAD + q, 4 * LANES))
                    faded.append(builder.fmul(read_at(builder, places[-1], VECTOR), fade))
            totals = variables(builder, faded)
            skip = offset_by(builder, offset, column, dtype.itemsize)
            with _loop(builder, LONG(0), count, 1) as r:
                start = builder.add(read_at(builder, offset_by(builder, rows, r, 8), LONG), skip)
                values = [_numbers(builder, start, v * LANES, dtype) for v in range(side)]
                fetch(side * LANES)
                of_row = offset_by(builder, weights, r, 4 * QUAD)
                for member, (quad, q) in enumerate(members):
                    weight = spread(of_row, quad * QUAD * TILE_ROWS + q)
                    for value, total in zip(values, totals[member * side :], strict=False):
                        gained = multiply_add(builder, weight, value, builder.load(total))
                        builder.store(gained, total)
            for place, total in zip(places, totals, strict=True):
                write_at(builder, place, builder.load(total))

        with prefetching(builder, stream, band.abreast) as fetch:
            done = LONG(0)
            for side in range(band.side, 0, -1):
                left = builder.sub(width, done)
                stop = builder.sub(width, builder.urem(left, LONG(side * LANES)))
                with _loop(builder, done, stop, side * LANES) as column:
                    strip(column, side, fetch)
                done = stop

    return routine(emit, f"mix_{dtype}_{band.quads}", 8)
