"""Transposing a matrix of float32, a square of vectors at a time."""

from typing import Any

from multikv_optimized.kernels.cpu.native import inline
from multikv_optimized.kernels.cpu.vectors import (
    LANES,
    VECTOR,
    Builder,
    Value,
    address_of,
    instruction,
    long,
    offset_by,
    read_at,
    shuffle,
    void,
    write_at,
)


@instruction(void(long, long, long, long))
def _square(builder: Builder, target: Value, pitch: Value, source: Value, old_pitch: Value) -> None:
    rows = [
        read_at(builder, offset_by(builder, source, old_pitch, 4 * n), VECTOR) for n in range(LANES)
    ]
    half = LANES // 2
    zipped = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    for _ in range(half.bit_length()):  # each round moves one bit of a row's number to a lane's
        rows = [
            shuffle(builder, rows[n], rows[n + half], [lane + skipped for lane in zipped])
            for n in range(half)
            for skipped in (0, half)
        ]
    for n, row in enumerate(rows):
        write_at(builder, offset_by(builder, target, pitch, 4 * n), row)


@inline
def transpose(
    target: Any, pitch: int, source: Any, old_pitch: int, rows: int, columns: int
) -> None:
    """`source` has so many rows and columns. A pitch is the distance between two rows."""
    whole_rows, whole_columns = rows - rows % LANES, columns - columns % LANES
    for row in range(0, whole_rows, LANES):
        for column in range(0, whole_columns, LANES):
            corner = address_of(source, row * old_pitch + column)
            _square(address_of(target, column * pitch + row), pitch, corner, old_pitch)
    for column in range(columns):
        for row in range(whole_rows if column < whole_columns else 0, rows):
            target[column * pitch + row] = source[row * old_pitch + column]
