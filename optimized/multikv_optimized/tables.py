"""What each kind of group does to its block tables: one class for each kind of retention.

A *row* is one request's table in one group. In a decode step most rows need nothing, so each class
first picks out those that do, from the lengths of the whole batch at once.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from multikv_contract import Group, GroupId, Options, SlotMapping, Table
from multikv_optimized.blocks import Pool
from multikv_optimized.prefixes import Digests
from multikv_optimized.sizes import ceil_div
from multikv_optimized.slots import Lengths, MapSlots

Row: TypeAlias = "array[int]"
Mask: TypeAlias = NDArray[np.bool_]
_Position = TypeVar("_Position", int, Lengths)

Claim: TypeAlias = tuple[int, int, bool, int]
"""A chunk's place in the batch, a group's number, whether the step writes to a last block that may
not be private, and the number of blocks to append. Claims sort into the order of taking.
"""


class Spans(NamedTuple):
    """For each chunk of a batch: its request's length before, without the drafts, and after."""

    starts: Lengths
    certain: Lengths
    ends: Lengths


def new_row(blocks: Sequence[int] = ()) -> Row:
    """A row of int32, so that a step's table is made by copying bytes."""
    return array("i", blocks)


def stack(rows: Sequence[Row]) -> Table:
    """A copy of the rows, padded with 0 to the widest."""
    widths = list(map(len, rows))
    distinct = set(widths)
    widest = max(distinct)
    pieces: list[Row | bytes] = list(rows)
    if len(distinct) > 1:
        padding = {width: bytes(rows[0].itemsize * (widest - width)) for width in distinct}
        pieces += rows
        pieces[::2], pieces[1::2] = rows, map(padding.__getitem__, widths)
    return np.frombuffer(bytearray().join(pieces), np.int32).reshape(len(rows), widest)


class GroupRule(ABC):
    """The rule of one group. `digests` is empty when there is no prefix caching."""

    def __init__(
        self, number: int, group: Group, pool: Pool, options: Options, map_slots: MapSlots
    ) -> None:
        self.number = number
        self.id = GroupId(number)
        self.pool = pool
        self.block_tokens = group.block_tokens
        self._group = group
        self._options = options
        self._map_slots = map_slots
        self._tag = b"%d" % number

    @abstractmethod
    def wanted(self, prompt_tokens: int) -> int:
        """The blocks that admission asks for."""

    @abstractmethod
    def hits(self, lengths: Sequence[int], digests: Digests) -> list[int]:
        """Those of the ascending `lengths` for which this group has filed what it needs."""

    @abstractmethod
    def hit_row(self, length: int, digests: Digests) -> Row:
        """The row of a hit."""

    @abstractmethod
    def claims(self, spans: Spans, forked: Mask) -> list[Claim]:
        """What the batch's rows need. `forked` marks the requests in a fork since their last step.

        A step leaves its last block private. Only a fork can then share it, and only a length
        that is a multiple of the block size can file it.
        """

    @abstractmethod
    def slots(self, table: Table, spans: Spans) -> SlotMapping:
        """The batch's slot mapping."""

    @abstractmethod
    def unsettled(self, spans: Spans) -> list[int]:
        """The chunks for which `settle` may have work, if they have no drafts."""

    @abstractmethod
    def settle(self, row: Row, span: tuple[int, int, int], length: int, digests: Digests) -> None:
        """Files and releases, now that the step over `span` has left `length` tokens."""

    def hold(self, row: Row) -> None:
        for block in filter(None, row):
            self.pool.hold(block)

    def release(self, row: Row) -> None:
        for block in filter(None, reversed(row)):
            self.pool.release(block)

    def _claims(self, rewrites: Mask, counts: Lengths) -> list[Claim]:
        (chunks,) = (rewrites | counts).nonzero()
        claimed = chunks.tolist(), rewrites[chunks].tolist(), counts[chunks].tolist()
        return [
            (chunk, self.number, rewrite, count)
            for chunk, rewrite, count in zip(*claimed, strict=True)
        ]


class PagedRule(GroupRule):
    """`all`, `window` and `chunk`: column c holds the tokens from c * block_tokens."""

    def wanted(self, prompt_tokens: int) -> int:
        return min(self._group.blocks_per_request, ceil_div(prompt_tokens, self.block_tokens))

    def hits(self, lengths: Sequence[int], digests: Digests) -> list[int]:
        found = []
        column = filed_from = 0
        for length in lengths:
            while column * self.block_tokens < length:
                column += 1
                if digests[column * self.block_tokens] + self._tag not in self.pool.filed:
                    filed_from = column
            if filed_from <= self._first_column(length):
                found.append(length)
            elif self._group.keep == "all":
                break
        return found

    def hit_row(self, length: int, digests: Digests) -> Row:
        first = self._first_column(length)
        ends = range((first + 1) * self.block_tokens, length + 1, self.block_tokens)
        return new_row([0] * first + [self.pool.filed[digests[end] + self._tag] for end in ends])

    def claims(self, spans: Spans, forked: Mask) -> list[Claim]:
        missing = (spans.ends - 1) // self.block_tokens - (spans.starts - 1) // self.block_tokens
        return self._claims(forked & (spans.starts % self.block_tokens > 0), missing)

    def slots(self, table: Table, spans: Spans) -> SlotMapping:
        return self._map_slots(table, spans.starts, spans.ends, self.block_tokens, False)

    def unsettled(self, spans: Spans) -> list[int]:
        bounds = np.array((spans.starts, spans.ends))
        # The columns filed and those released: the sum rises when either does.
        filed = bounds // self.block_tokens if self._options.prefix_caching else 0
        before, after = filed + self._first_column(bounds)
        return _places(before < after)

    def settle(self, row: Row, span: tuple[int, int, int], length: int, digests: Digests) -> None:
        pool, block_tokens = self.pool, self.block_tokens
        for end in digests:
            if end % block_tokens == 0:
                pool.file(row[end // block_tokens - 1], digests[end] + self._tag)
        while (len(row) - 1) * block_tokens >= length:
            pool.release(row.pop())
        column = self._first_column(length) - 1
        while column >= 0 and row[column]:
            pool.release(row[column])
            row[column] = 0
            column -= 1

    def _first_column(self, position: _Position) -> _Position:
        """The column of the first token that `position` sees."""
        span = self._group.span
        if span is None:
            return 0 * position
        first = position - (span - 1 if self._group.keep == "window" else position % span)
        return first * (first > 0) // self.block_tokens


class _OneBlockRule(GroupRule):
    """Between steps a request holds one block, which stands for all its tokens."""

    def wanted(self, prompt_tokens: int) -> int:
        return 1

    def hits(self, lengths: Sequence[int], digests: Digests) -> list[int]:
        return [length for length in lengths if digests[length] + self._tag in self.pool.filed]

    def hit_row(self, length: int, digests: Digests) -> Row:
        return new_row([self.pool.filed[digests[length] + self._tag]])

    def claims(self, spans: Spans, forked: Mask) -> list[Claim]:
        empty = spans.starts == 0
        rewrites = ~empty & (forked | (spans.starts % self.block_tokens == 0))
        return self._claims(rewrites, empty + self._further_blocks(spans))

    def _further_blocks(self, spans: Spans) -> Lengths:
        return np.zeros_like(spans.starts)

    def _file(self, block: int, length: int, digests: Digests) -> None:
        if digests and length % self.block_tokens == 0:
            self.pool.file(block, digests[length] + self._tag)


class RingRule(_OneBlockRule):
    """`ring`: position p goes to place p % block_tokens."""

    def slots(self, table: Table, spans: Spans) -> SlotMapping:
        return self._map_slots(table, spans.starts, spans.ends, self.block_tokens, True)

    def unsettled(self, spans: Spans) -> list[int]:
        return _places(spans.ends % self.block_tokens == 0) if self._options.prefix_caching else []

    def settle(self, row: Row, span: tuple[int, int, int], length: int, digests: Digests) -> None:
        self._file(row[0], length, digests)


class StateRule(_OneBlockRule):
    """`state`: during a step, the row has a further block for each checkpoint and each draft."""

    def slots(self, table: Table, spans: Spans) -> SlotMapping:
        # The state at length n of a chunk follows the token at place origin + n of the batch.
        token_ends = (spans.ends - spans.starts).cumsum()
        origins = token_ends - spans.ends - 1
        slots = np.zeros(token_ends[-1], np.int64)
        slots[origins + spans.certain] = table[:, 0]
        if table.shape[1] > 1:
            chunks, further = table[:, 1:].nonzero()
            certain, checkpoints = spans.certain[chunks], self._checkpoints(spans)[chunks]
            lengths = np.where(
                further < checkpoints,
                ((certain - 1) // self.block_tokens + 1 - checkpoints + further)
                * self.block_tokens,
                certain + 1 + further - checkpoints,
            )
            slots[origins[chunks] + lengths] = table[chunks, 1 + further]
        return slots

    def unsettled(self, spans: Spans) -> list[int]:
        crossed = spans.starts // self.block_tokens < spans.ends // self.block_tokens
        return _places(crossed) if self._options.prefix_caching else []

    def settle(self, row: Row, span: tuple[int, int, int], length: int, digests: Digests) -> None:
        _, certain, end = span
        checkpoints = len(row) - 1 - (end - certain)
        first = (ceil_div(certain, self.block_tokens) - checkpoints) * self.block_tokens
        lengths = [certain, *range(first, certain, self.block_tokens), *range(certain + 1, end + 1)]
        for block, state_length in zip(row, lengths, strict=True):
            if state_length <= length:
                self._file(block, state_length, digests)
        kept = row.pop(lengths.index(length))
        self.release(row)
        row[:] = new_row([kept])

    def _further_blocks(self, spans: Spans) -> Lengths:
        return self._checkpoints(spans) + spans.ends - spans.certain

    def _checkpoints(self, spans: Spans) -> Lengths:
        """How many multiples of the block size, strictly inside each chunk, get a state."""
        inside = (spans.certain - 1) // self.block_tokens - spans.starts // self.block_tokens
        most = 1 + self._options.checkpoint_blocks if self._options.prefix_caching else 0
        taken: Lengths = np.minimum(inside, min(most, self._options.step_tokens))
        return taken


RULES: dict[str, type[GroupRule]] = {
    "all": PagedRule,
    "window": PagedRule,
    "chunk": PagedRule,
    "ring": RingRule,
    "state": StateRule,
}


def _places(mask: Mask) -> list[int]:
    places: list[int] = mask.nonzero()[0].tolist()
    return places
