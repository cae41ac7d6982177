"""One request's block table in one group: a small rule for each kind of retention."""

from collections.abc import Sequence
from dataclasses import dataclass

from multikv_contract import Group, Options
from multikv_reference.sizes import ceil_div


def first_seen(keep: str, span: int | None, position: int) -> int:
    """The first token that the token at `position` sees.

    >>> first_seen("all", None, 9), first_seen("window", 4, 9), first_seen("chunk", 4, 9)
    (0, 6, 8)
    """
    if span is None:
        return 0
    return max(0, position - span + 1) if keep == "window" else position // span * span


@dataclass(frozen=True, slots=True)
class Column:
    """A held block, and the length of the prefix whose data it has once it is complete."""

    block: int
    length: int


def is_paged(group: Group) -> bool:
    """A ring and a state are one block that changes; the others grow by columns."""
    return group.keep not in ("ring", "state")


def lengths_kept(group: Group, length: int) -> Sequence[int]:
    """The columns that a settled request of `length` tokens needs, and no others."""
    if not is_paged(group):
        return [length] if length else []
    size = group.block_tokens
    first = first_seen(group.keep, group.span, length) // size
    return range((first + 1) * size, length + size, size)


def lengths_written(
    group: Group, options: Options, start: int, certain: int, end: int
) -> list[int]:
    """The columns that a chunk writes, in table order. Tokens from `certain` on are drafts."""
    size = group.block_tokens
    if is_paged(group):
        return [(column + 1) * size for column in range(start // size, ceil_div(end, size))]
    if group.keep == "ring":
        return [end]
    boundaries = [length for length in range(start + 1, certain) if length % size == 0]
    snapshots = boundaries[-1 - options.checkpoint_blocks :] if options.prefix_caching else []
    return [certain, *snapshots, *range(certain + 1, end + 1)]


def block_table(group: Group, columns: list[Column], length: int) -> list[int]:
    """The blocks by column, with 0 where a paged column has been released."""
    if not is_paged(group):
        return [column.block for column in columns]
    size = group.block_tokens
    table = [0] * ceil_div(length, size)
    for column in columns:
        table[column.length // size - 1] = column.block
    return table


def token_slots(group: Group, columns: list[Column], start: int, end: int) -> list[int]:
    """Where each token of a chunk is written. 0 is nowhere."""
    size, positions = group.block_tokens, range(start, end)
    blocks = {column.length: column.block for column in columns if column.length > start}
    if group.keep == "state":
        return [blocks.get(at + 1, 0) for at in positions]
    if group.keep == "ring":
        return [blocks[end] * size + at % size if at >= end - size else 0 for at in positions]
    return [blocks[(at // size + 1) * size] * size + at % size for at in positions]
