"""How a CPU kernel finds and reads the rows of a paged cache."""

from typing import Any, NamedTuple

from multikv_optimized.kernels.cpu.native import inline
from multikv_optimized.kernels.cpu.vectors import (
    LANES,
    QUAD,
    Ints,
    address_of,
    call,
    copy_bytes,
)


class Pages(NamedTuple):
    """A cache's `Rows`, with the routine that decodes them and the step's table."""

    data: int
    block_rows: int
    block_stride: int
    row_stride: int
    head_stride: int
    heads: int
    head_width: int
    itemsize: int
    decode: int
    table: Ints
    columns: int


@inline
def row_address(pages: Any, chunk: int, row: int) -> Any:
    # A ring has one column, which every row falls into.
    column = row // pages.block_rows
    block = pages.table[chunk * pages.columns + min(column, pages.columns - 1)]
    place = row - column * pages.block_rows
    return pages.data + block * pages.block_stride + place * pages.row_stride


@inline
def list_rows(pages: Any, chunk: int, first: int, count: int, addresses: Any) -> None:
    """The addresses of `count` consecutive rows."""
    column = first // pages.block_rows
    place = first - column * pages.block_rows
    for number in range(count):
        block = pages.table[chunk * pages.columns + column]
        addresses[number] = pages.data + block * pages.block_stride + place * pages.row_stride
        place += 1
        if place == pages.block_rows:
            column, place = column + 1, 0


@inline
def interleave(target: Any, query: int, width: int, source: int, dim: int) -> None:
    """Puts `dim` numbers in the place of one query, among quads of padded `width`."""
    corner = query // QUAD * QUAD * width + query % QUAD * LANES
    whole = dim - dim % LANES
    for column in range(0, whole, LANES):
        copy_bytes(address_of(target, corner + column * QUAD), source + 4 * column, 4 * LANES)
    copy_bytes(address_of(target, corner + whole * QUAD), source + 4 * whole, 4 * (dim - whole))


@inline
def unpack(
    pages: Any, rows: Any, count: int, offset: int, dim: int, target: int, stride: int
) -> None:
    """Decodes `dim` numbers from byte `offset` of each row, `stride` bytes apart."""
    for number in range(count):
        call(pages.decode, target + number * stride, rows[number] + offset, dim)
