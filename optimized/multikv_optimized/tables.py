"""What each kind of group does to its block tables: one class for each kind of retention.

A *row* is one request's table in one group. In a decode step most rows need nothing, so each class
first picks out those that do, from the lengths of the whole batch at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from multikv_contract import Group, GroupId, Options, SlotMapping, Table
from multikv_optimized.blocks import Pool
from multikv_optimized.matrix import Matrix
from multikv_optimized.prefixes import Digests
from multikv_optimized.sizes import ceil_div
from multikv_optimized.slots import Lengths, MapSlots

Row: TypeAlias = list[int]
Mask: TypeAlias = NDArray[np.bool_]
_Position = TypeVar("_Position", int, Lengths)

Span: TypeAlias = tuple[int, int]
"""The length of one request after its last step, without the drafts and with them."""


class Spans(NamedTuple):
    """For each chunk of a batch: its request's length before, without the drafts, and after."""

    starts: Lengths
    certain: Lengths
    ends: Lengths


class GroupRule(ABC):
    """The rule of one group. `digests` is empty when there is no prefix caching."""

    def __init__(
        self, number: int, group: Group, pool: Pool, options: Options, map_slots: MapSlots
    ) -> None:
        self.number = number
        self.id = GroupId(number)
        self.pool = pool
        self.rows = Matrix()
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
    def claims(self, spans: Spans, forked: Mask) -> tuple[Mask, Lengths]:
        """Which chunks write to a last block that may not be private, and how many each appends.

        `forked` marks the requests in a fork since their last step. A step leaves its last block
        private. Only a fork can then share it, and only a length that is a multiple of the block
        size can file it.
        """

    @abstractmethod
    def slots(self, table: Table, spans: Spans) -> SlotMapping:
        """The batch's slot mapping."""

    @abstractmethod
    def unsettled(self, spans: Spans) -> Mask:
        """The chunks for which `settle` may have work, if they have no drafts."""

    @abstractmethod
    def settle(self, seat: int, span: Span, length: int, digests: Digests) -> None:
        """Files and releases, now that the last step has left `length` tokens."""

    def hold(self, seat: int, row: Row) -> None:
        self.rows.put(seat, row)
        for block in filter(None, row):
            self.pool.hold(block)

    def release(self, row: Row) -> None:
        for block in filter(None, reversed(row)):
            self.pool.release(block)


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
        return [0] * first + [self.pool.filed[digests[end] + self._tag] for end in ends]

    def claims(self, spans: Spans, forked: Mask) -> tuple[Mask, Lengths]:
        missing = (spans.ends - 1) // self.block_tokens - (spans.starts - 1) // self.block_tokens
        return forked & (spans.starts % self.block_tokens > 0), missing

    def slots(self, table: Table, spans: Spans) -> SlotMapping:
        return self._map_slots(table, spans.starts, spans.ends, self.block_tokens, False)

    def unsettled(self, spans: Spans) -> Mask:
        bounds = np.array((spans.starts, spans.ends))
        # The columns filed and those released: the sum rises when either does.
        filed = bounds // self.block_tokens if self._options.prefix_caching else 0
        before, after = filed + self._first_column(bounds)
        risen: Mask = before < after
        return risen

    def settle(self, seat: int, span: Span, length: int, digests: Digests) -> None:
        pool, block_tokens, rows = self.pool, self.block_tokens, self.rows
        cells, before = rows.cells, seat * rows.stride - 1
        for end in digests:
            if end % block_tokens == 0:
                pool.file(cells[before + end // block_tokens], digests[end] + self._tag)
        while length < span[1] and (rows.widths[seat] - 1) * block_tokens >= length:
            pool.release(rows.pop(seat))
        cell = before + self._first_column(length)
        while cell > before and (block := cells[cell]):
            pool.release(block)
            cells[cell] = 0
            cell -= 1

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
        return [self.pool.filed[digests[length] + self._tag]]

    def claims(self, spans: Spans, forked: Mask) -> tuple[Mask, Lengths]:
        empty = spans.starts == 0
        rewrites = ~empty & (forked | (spans.starts % self.block_tokens == 0))
        return rewrites, empty + self._further_blocks(spans)

    def _further_blocks(self, spans: Spans) -> Lengths:
        return np.zeros_like(spans.starts)

    def _file(self, block: int, length: int, digests: Digests) -> None:
        if digests and length % self.block_tokens == 0:
            self.pool.file(block, digests[length] + self._tag)


class RingRule(_OneBlockRule):
    """`ring`: position p goes to place p % block_tokens."""

    def slots(self, table: Table, spans: Spans) -> SlotMapping:
        return self._map_slots(table, spans.starts, spans.ends, self.block_tokens, True)

    def unsettled(self, spans: Spans) -> Mask:
        full: Mask = spans.ends % self.block_tokens == 0
        return full & self._options.prefix_caching

    def settle(self, seat: int, span: Span, length: int, digests: Digests) -> None:
        self._file(self.rows.last(seat), length, digests)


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

    def unsettled(self, spans: Spans) -> Mask:
        crossed = spans.starts // self.block_tokens < spans.ends // self.block_tokens
        return crossed & self._options.prefix_caching

    def settle(self, seat: int, span: Span, length: int, digests: Digests) -> None:
        row, (certain, end) = self.rows.row(seat), span
        checkpoints = len(row) - 1 - (end - certain)
        first = (ceil_div(certain, self.block_tokens) - checkpoints) * self.block_tokens
        lengths = [certain, *range(first, certain, self.block_tokens), *range(certain + 1, end + 1)]
        for block, state_length in zip(row, lengths, strict=True):
            if state_length <= length:
                self._file(block, state_length, digests)
        self.rows.put(seat, [row.pop(lengths.index(length))])
        self.release(row)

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
