"""The two matrix products of attention, as routines.

Both take a *band* of one or more quads of queries and a list of row addresses, decode the rows as
they load them, and drive a stream. Queries and sums stand quad after quad, each interleaved vector
by vector. A quad's scores stand row after row, and take the room of TILE_ROWS rows.

Rows of bfloat16 may be *dealt*: a vector of their pairs gives the even columns by a shift and the
odd ones by a mask, which is half the work of widening them in order. Queries and sums then have
the even columns of each two vectors first.
"""

# numba's type stubs are incomplete.
# mypy: disable-error-code="no-untyped-call"

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import Literal, NamedTuple

import torch
from llvmlite import ir

from multikv_optimized.kernels.cpu.codec import decode, stored
from multikv_optimized.kernels.cpu.lanes import lane_sums
from multikv_optimized.kernels.cpu.native import routine
from multikv_optimized.kernels.cpu.stream import prefetching
from multikv_optimized.kernels.cpu.vectors import (
    BYTE,
    LANES,
    LONG,
    QUAD,
    VECTOR,
    Builder,
    Value,
    filled,
    loop,
    multiply_add,
    multiply_add_pairs,
    offset_by,
    read_at,
    shuffle,
    spread,
    variables,
    write_at,
)


class Band(NamedTuple):
    """`held` quads by `side` vectors of rows fill the registers. The stream goes `abreast` rows.

    The other quads take those rows in further passes, while they are in the first-level cache.
    """

    quads: int
    held: int
    side: int
    abreast: int

    @property
    def queries(self) -> int:
        return self.quads * QUAD


BANDS = (
    (Band(3, 3, 2, 6), Band(2, 2, 3, 6), Band(1, 1, 4, 12))
    if LANES == 16
    else (Band(3, 1, 3, 1), Band(1, 1, 3, 2))
)
"""The widest first."""
ROW_UNIT = 12
"""Lists of rows come in multiples of this, which every `side` and `abreast` divides."""
TILE_ROWS = 96
Form = Literal["plain", "dealt", "paired"]


def _numbers(builder: Builder, start: Value, index: Value | int, dtype: torch.dtype) -> Value:
    place = offset_by(builder, start, index, dtype.itemsize)
    return decode(builder, read_at(builder, place, stored(dtype, LANES)), dtype)


def _turns(
    builder: Builder,
    starts: Sequence[Value],
    width: Value,
    dtype: torch.dtype,
    form: Form,
    fetch: Callable[[int], None],
) -> Iterator[tuple[Value, list[Value]]]:
    """Emits a loop along some rows. Gives a column, and each row's vector for it."""
    step = 2 * LANES if form == "dealt" else LANES
    words = stored(torch.int32, LANES)
    with loop(builder, LONG(0), width, step) as column:
        if form != "dealt":
            numbers = [_numbers(builder, start, column, dtype) for start in starts]
            fetch(len(starts) * step)
            yield column, numbers
        else:
            fetch(len(starts) * step)
            for skipped, take, operand in (0, builder.shl, 16), (LANES, builder.and_, -(1 << 16)):
                places = (offset_by(builder, start, column, 2) for start in starts)
                bits = (take(read_at(builder, at, words), filled(words, operand)) for at in places)
                numbers = [builder.bitcast(vector, VECTOR) for vector in bits]
                yield builder.add(column, LONG(skipped)), numbers
                # No register is left to keep the pairs in, so LLVM must not merge the two loads.
                builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)


def _starts(builder: Builder, rows: Value, first: Value, side: int, offset: Value) -> list[Value]:
    listed = offset_by(builder, rows, first, 8)
    found = (read_at(builder, offset_by(builder, listed, r, 8), LONG) for r in range(side))
    return [builder.add(address, offset) for address in found]


def _of_quad(builder: Builder, corner: Value, column: Value) -> list[Value]:
    """The address of each query's vector at a column."""
    first = offset_by(builder, corner, column, 4 * QUAD)
    return [offset_by(builder, first, q, 4 * LANES) for q in range(QUAD)]


@cache
def scorer(dtype: torch.dtype, band: Band, form: Form) -> int:
    """A routine `(scores, queries, width, rows, offset, count, stream)`.

    scores[r, q] is the product of query q with the `width` numbers from byte `offset` of row r.
    If paired, the queries are bfloat16 like the rows, and a pair counts as one number.
    """
    paired = form == "paired"
    loaded, accumulate = (torch.float32, multiply_add_pairs) if paired else (dtype, multiply_add)
    quads, side = range(band.held), range(band.side)

    def emit(builder: Builder, *arguments: Value) -> None:
        scores, queries, width, rows, offset, count, stream = arguments
        with (
            prefetching(builder, stream, band.abreast, band.quads // band.held) as fetch,
            loop(builder, LONG(0), count, band.side) as first,
            loop(builder, LONG(0), LONG(band.quads), band.held) as done,
        ):
            rest = offset_by(builder, queries, builder.mul(done, width), 4 * QUAD)
            corners = [offset_by(builder, rest, width, 4 * QUAD * quad) for quad in quads]
            starts = _starts(builder, rows, first, band.side, offset)
            cells = list(product(quads, side, range(QUAD)))
            zeros = variables(builder, [filled(VECTOR, 0.0)] * len(cells))
            sums = dict(zip(cells, zeros, strict=True))
            for column, keys in _turns(builder, starts, width, loaded, form, fetch):
                for quad, q in product(quads, range(QUAD)):
                    place = offset_by(builder, corners[quad], column, 4 * QUAD)
                    query = _numbers(builder, place, q * LANES, torch.float32)
                    for r, key in enumerate(keys):
                        total = sums[quad, r, q]
                        builder.store(accumulate(builder, query, key, builder.load(total)), total)
            totals = lane_sums(builder, [builder.load(total) for total in sums.values()])
            of_rows = offset_by(builder, scores, first, 4 * QUAD)
            of_rows = offset_by(builder, of_rows, done, 4 * QUAD * TILE_ROWS)
            for quad in quads:
                lanes = range(quad * band.side * QUAD, (quad + 1) * band.side * QUAD)
                place = offset_by(builder, of_rows, quad, 4 * QUAD * TILE_ROWS)
                write_at(builder, place, shuffle(builder, totals[0], totals[-1], lanes))

    return routine(emit, f"score_{dtype}_{band.quads}_{form}", 7)


@cache
def mixer(dtype: torch.dtype, band: Band, form: Form) -> int:
    """A routine `(sums, weights, width, rows, offset, count, stream, fading)`.

    sums[q] is multiplied by its fading, of which each quad has a vector, and gains weights[r, q]
    times the `width` numbers from byte `offset` of each row r.
    """
    emit = _mix_by_columns(dtype, band) if LANES == 16 else _mix_by_rows(dtype, band, form)
    return routine(emit, f"mix_{dtype}_{band.quads}_{form}", 8)


def _mix_by_rows(dtype: torch.dtype, band: Band, form: Form) -> Callable[..., None]:
    """A quad's weights for a few rows stay in registers, and its sums pass through.

    With few registers a strip of columns is only a line or two wide. Rows are often a multiple of
    4 KiB apart, so the strip's lines would all compete for a set or two of the first-level cache.
    """

    def emit(builder: Builder, *arguments: Value) -> None:
        sums, weights, width, rows, offset, count, stream, fading = arguments
        quads = partial(loop, builder, LONG(0), LONG(band.quads), 1)

        def places(quad: Value, column: Value) -> list[Value]:
            return _of_quad(builder, sums, builder.add(builder.mul(quad, width), column))

        with quads() as quad:
            own = offset_by(builder, fading, quad, 4 * LANES)
            moved = builder.fcmp_unordered("!=", read_at(builder, own, VECTOR), filled(VECTOR, 1.0))
            fades = [spread(builder, own, q) for q in range(QUAD)]
            with (
                builder.if_then(builder.icmp_signed("!=", builder.bitcast(moved, BYTE), BYTE(0))),
                loop(builder, LONG(0), width, LANES) as column,
            ):
                for place, fade in zip(places(quad, column), fades, strict=True):
                    write_at(builder, place, builder.fmul(read_at(builder, place, VECTOR), fade))
        whole = builder.sub(count, builder.urem(count, LONG(band.side)))
        with prefetching(builder, stream, band.abreast, band.quads // band.held) as fetch:
            for side, begin, end in (band.side, LONG(0), whole), (1, whole, count):
                with loop(builder, begin, end, side) as first, quads() as quad:
                    starts = _starts(builder, rows, first, side, offset)
                    row = offset_by(builder, first, quad, TILE_ROWS)
                    own = offset_by(builder, weights, row, 4 * QUAD)
                    held = [spread(builder, own, n) for n in range(side * QUAD)]
                    for column, values in _turns(builder, starts, width, dtype, form, fetch):
                        for q, place in enumerate(places(quad, column)):
                            total = read_at(builder, place, VECTOR)
                            for weight, value in zip(held[q::QUAD], values, strict=True):
                                total = multiply_add(builder, weight, value, total)
                            write_at(builder, place, total)

    return emit


def _mix_by_columns(dtype: torch.dtype, band: Band) -> Callable[..., None]:
    """A band's sums for a strip of columns stay in registers, and every row passes through."""
    members = list(product(range(band.quads), range(QUAD)))

    def emit(builder: Builder, *arguments: Value) -> None:
        sums, weights, width, rows, offset, count, stream, fading = arguments

        def strip(column: Value, side: int, fetch: Callable[[int], None]) -> None:
            of_columns = offset_by(builder, sums, column, 4 * QUAD)
            places, faded = [], []
            for quad, q in members:
                corner = offset_by(builder, of_columns, width, 4 * QUAD * quad)
                fade = spread(builder, fading, quad * LANES + q)
                for v in range(side):
                    places.append(offset_by(builder, corner, v * QUAD + q, 4 * LANES))
                    faded.append(builder.fmul(read_at(builder, places[-1], VECTOR), fade))
            totals = variables(builder, faded)
            skip = offset_by(builder, offset, column, dtype.itemsize)
            with loop(builder, LONG(0), count, 1) as r:
                start = builder.add(read_at(builder, offset_by(builder, rows, r, 8), LONG), skip)
                values = [_numbers(builder, start, v * LANES, dtype) for v in range(side)]
                fetch(side * LANES)
                of_row = offset_by(builder, weights, r, 4 * QUAD)
                for member, (quad, q) in enumerate(members):
                    weight = spread(builder, of_row, quad * QUAD * TILE_ROWS + q)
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
                with loop(builder, done, stop, side * LANES) as column:
                    strip(column, side, fetch)
                done = stop

    return emit


@cache
def dealer(back: bool) -> int:
    """A routine `(numbers, count)` that deals the columns of whole quads, or puts them back."""
    dealt = [*range(0, 2 * LANES, 2), *range(1, 2 * LANES, 2)]
    order = [*map(dealt.index, range(2 * LANES))] if back else dealt

    def emit(builder: Builder, numbers: Value, count: Value) -> None:
        with loop(builder, LONG(0), builder.udiv(count, LONG(QUAD)), 2 * LANES) as column:
            for first in _of_quad(builder, numbers, column):
                places = first, offset_by(builder, first, QUAD, 4 * LANES)
                both = [read_at(builder, place, VECTOR) for place in places]
                for place, half in zip(places, (order[:LANES], order[LANES:]), strict=True):
                    write_at(builder, place, shuffle(builder, both[0], both[1], half))

    return routine(emit, f"deal_{back}", 2)
