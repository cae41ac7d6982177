"""Prefetching the next tile of rows while the products work on this one.

A tile is read head by head from scattered blocks, which is no order that a CPU would foresee. A
*stream* walks the next tile a few rows abreast, and each turn of a product's inner loop moves it
on, so that memory is busy for as long as the arithmetic is.

A turn moves on by less than a line, so each line is asked for several times. That is deliberate:
with one request for each line, a decode that is bound by memory is measurably slower.
"""

# numba's type stubs are incomplete.
# mypy: disable-error-code="no-untyped-call"

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from multikv_optimized.kernels.cpu.native import inline
from multikv_optimized.kernels.cpu.vectors import (
    LONG,
    Builder,
    Value,
    address_of,
    offset_by,
    prefetch,
    read_at,
    variables,
    write_at,
)

STREAM_WORDS = 8
"""The room that a stream takes, which keeps what follows it aligned."""
_FRACTION = 16
"""The binary places of a stream's column and pace."""


@inline
def start_stream(stream: Any, rows: Any, count: int, row_bytes: int, numbers: int) -> None:
    """Prefetch `count` rows: `row_bytes` of one for each `numbers` that the products take."""
    stream[0], stream[1], stream[2] = 0, address_of(rows, 0), address_of(rows, count)
    stream[3] = row_bytes << _FRACTION
    stream[4] = stream[3] // numbers + 1


@contextmanager
def prefetching(
    builder: Builder, stream: Value, abreast: int, passes: int = 1
) -> Iterator[Callable[[int], None]]:
    """Gives the emitter of a turn that takes so many numbers, in each of so many passes."""
    fields = [read_at(builder, offset_by(builder, stream, n, 8), LONG) for n in range(5)]
    progress = variables(builder, fields[:2])
    end_of_list, end_of_row, pace = fields[2:]

    def turn(numbers: int) -> None:
        column, rows = map(builder.load, progress)
        skipped = builder.lshr(column, LONG(_FRACTION))
        for n in range(abreast):
            row = read_at(builder, offset_by(builder, rows, n, 8), LONG)
            prefetch(builder, builder.add(row, skipped))
        step = builder.udiv(builder.mul(pace, LONG(numbers)), LONG(abreast * passes))
        column = builder.add(column, step)
        builder.store(column, progress[0])
        with builder.if_then(builder.icmp_signed(">=", column, end_of_row), likely=False):
            following = offset_by(builder, rows, abreast, 8)
            more = builder.icmp_signed("<", following, end_of_list)
            builder.store(LONG(0), progress[0])
            builder.store(builder.select(more, following, rows), progress[1])

    yield turn
    for n, variable in enumerate(progress):
        write_at(builder, offset_by(builder, stream, n, 8), builder.load(variable))
