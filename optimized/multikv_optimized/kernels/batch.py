"""A step as the arrays that kernels read.

A *recipe* is a function from a batch to one such array. Every layer of a model asks for the same
few, so each is computed once a step.

Padding becomes further chunks, as long as the longest, that start at position 0, see no row and
have no slot. So a padded decode has the arrays and the launches of a full one.

In a `Room`, the shape of every array, and all else that a launch is made from, follows from the
room alone. Each chunk then has an entry for every row and run that it could complete.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multikv_contract import BadInput, Index, Step, Unsupported
from multikv_optimized.kernels.geometry import LONGEST, Addressing, Retention, Rows

Array = NDArray[Any]
Recipe = tuple[Callable[..., Any], *tuple[Hashable, ...]]
_Maker = TypeVar("_Maker", bound=Callable[..., Any])

ELASTIC: set[Callable[..., Any]] = set()


def elastic(maker: _Maker) -> _Maker:
    """Marks an array whose last axis may be lengthened with zeros, and means the same."""
    ELASTIC.add(maker)
    return maker


class Room(NamedTuple):
    """Up to `requests` chunks, of `tokens` tokens each, that end by `longest`."""

    requests: int
    tokens: int
    longest: int

    def completions(self, run: int, again: int = 0) -> int:
        """The most runs of `run` tokens that end in one chunk, or in `again` tokens before it."""
        return -(-min(self.tokens + again, self.longest) // run)


class Batch:
    """`batch[recipe, *arguments]` is `recipe(batch, *arguments)`, remembered.

    `starts` and `ends` are the requests'. `origins`, `lengths` and the counts include the padding.
    `reach` is the length for which tables are made.
    """

    def __init__(self, step: Step, index: Index, room: Room | None = None) -> None:
        self.step, self.index, self.room = step, index, room
        self.starts = np.array(step.starts, dtype=np.int64)
        self.ends = np.array(step.ends, dtype=np.int64)
        if self.starts.shape != self.ends.shape:
            raise BadInput(f"has {len(self.ends)} entries for {len(self.starts)} starts", "ends")
        self.lengths = self.ends - self.starts
        if min(self.starts.min(initial=0), self.lengths.min(initial=0)) < 0:
            raise BadInput("must be at least 0, and no more than ends", "starts")
        self.origins, self.padding = self.starts, step.padding
        if room:
            self._require(room)
            self.padding = (room.requests - len(self.starts)) * room.tokens
        if self.padding:
            self._pad(room.tokens if room else int(self.lengths.max(initial=1)))
        self.chunks = len(self.lengths)
        self.tokens = int(self.lengths.sum())
        self.longest_chunk = int(self.lengths.max(initial=0))
        self.longest_request = int(self.ends.max(initial=0))
        if self.longest_request > LONGEST:
            raise Unsupported(f"a request is longer than {LONGEST} tokens")
        self.reach = room.longest if room else self.longest_request
        self._made: dict[Recipe, Any] = {}

    def _require(self, room: Room) -> None:
        def refusal(field: str, found: str) -> Unsupported:
            return Unsupported(f"the graph has {field}={getattr(room, field)}, and {found}")

        if len(self.starts) > room.requests:
            raise refusal("requests", f"the step has {len(self.starts)}")
        for chunk in np.flatnonzero(self.lengths != room.tokens):
            raise refusal("tokens", f"chunk {chunk} has {self.lengths[chunk]}")
        for chunk in np.flatnonzero(self.ends > room.longest):
            raise refusal("longest", f"chunk {chunk} ends at {self.ends[chunk]}")

    def _pad(self, size: int) -> None:
        if not 0 < self.padding <= LONGEST:
            raise BadInput(f"must be from 0 to {LONGEST}", "padding")
        lengths = np.minimum(np.arange(self.padding, 0, -size), size)
        self.origins = np.concatenate((self.starts, np.zeros_like(lengths)))
        self.lengths = np.concatenate((self.lengths, lengths))

    def __getitem__(self, recipe: Recipe) -> Any:
        made = self._made.get(recipe)
        if made is None:
            made = self._made[recipe] = recipe[0](self, *recipe[1:])
        return made


def power_of_two(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def _before(counts: Array) -> Array:
    before: Array = np.cumsum(counts) - counts
    return before


def _spread(counts: Array) -> tuple[Array, Array]:
    """For each of the `counts[c]` items of every chunk c: its chunk, and its place in the chunk."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - _before(counts)[owners]


def _columns(*columns: Array) -> Array:
    table = np.empty((len(columns[0]), len(columns)), dtype=np.int32)
    for number, column in enumerate(columns):
        table[:, number] = column
    return table


def chunk_spans(batch: Batch) -> Array:
    """[chunks, 3]: first token, number of tokens, first position."""
    return _columns(_before(batch.lengths), batch.lengths, batch.origins)


def token_places(batch: Batch) -> Array:
    """[tokens, 3]: chunk, place in the chunk, position."""
    chunks, places = _spread(batch.lengths)
    return _columns(chunks, places, batch.origins[chunks] + places)


def token_positions(batch: Batch) -> Array:
    """[tokens], int64."""
    positions: Array = batch[token_places,][:, 2].astype(np.int64)
    return positions


def token_tiles(batch: Batch, size: int) -> Array:
    """[tiles, 3]: first token, number of tokens (at most `size`), chunk."""
    chunks, places = _spread(-(-batch.lengths // size))
    skipped = places * size
    counts = np.minimum(batch.lengths[chunks] - skipped, size)
    return _columns(_before(batch.lengths)[chunks] + skipped, counts, chunks)


def first_tiles(batch: Batch, size: int) -> Array:
    """[chunks]: each chunk's first among `token_tiles`."""
    return _before(-(-batch.lengths // size)).astype(np.int32)


def visible_rows(batch: Batch, retention: Retention) -> Array:
    """[tokens, 2]: the first row that a token sees, and the one after its last."""
    keep, span, tokens_per_row = retention
    positions = batch[token_places,][:, 2]
    if keep == "window":
        oldest = np.maximum(positions - (span - 1), 0)
    elif keep == "chunk":
        oldest = positions - positions % span
    else:
        oldest = np.zeros_like(positions)
    visible = _columns(oldest // tokens_per_row, (positions + 1) // tokens_per_row)
    if batch.padding:
        visible[-batch.padding :] = 0
    return visible


def closing_tokens(batch: Batch, tokens_per_row: int) -> Array:
    """[new rows]: the token that completes each, or -1 for an entry that a chunk leaves unused."""
    if room := batch.room:
        places = np.arange(room.completions(tokens_per_row)) * tokens_per_row
        places = places + (-1 - batch.origins[:, None]) % tokens_per_row
        tokens = _before(batch.lengths)[:, None] + places
        closing: Array = np.where(places < room.tokens, tokens, -1).astype(np.int32)
        return closing.ravel()
    closes = (batch[token_places,][:, 2] + 1) % tokens_per_row == 0
    if batch.padding:
        closes[-batch.padding :] = True
    return np.flatnonzero(closes).astype(np.int32)


def pooled_runs(batch: Batch, tokens_per_row: int, ratio: int, again: int) -> Array:
    """[runs, 4]: chunk, first row; the chunk's first new row, and its place among the step's.

    An entry that a chunk leaves unused ends before row 0.
    """
    old, now = batch.starts // tokens_per_row, batch.ends // tokens_per_row
    first_run = np.maximum(old - again, 0) // ratio
    chunks, places = _spread(now // ratio - first_run)
    first_rows = (first_run[chunks] + places) * ratio
    if (room := batch.room) is None:
        return _columns(chunks, first_rows, old[chunks], _before(now - old)[chunks])
    each = room.completions(tokens_per_row * ratio, tokens_per_row * again)
    runs = np.zeros((batch.chunks * each, 4), np.int32)
    runs[:, 1] = -ratio
    new_before = chunks * room.completions(tokens_per_row)
    runs[chunks * each + places] = _columns(chunks, first_rows, old[chunks], new_before)
    return runs


@elastic
def block_table(batch: Batch, where: Addressing) -> Array:
    """[chunks, columns]. Columns are a power of two, so that a launch seldom changes shape."""
    field = f"tables[{where.group.value}]"
    needed, columns = (
        1 if where.one_column else -(-length // where.block_tokens)
        for length in (batch.longest_request, batch.reach)
    )
    table, requests = np.zeros((batch.chunks, power_of_two(columns)), np.int32), len(batch.starts)
    if not requests:
        return table
    given = batch.index.block_table_for_group(where.group)
    if given is None or given.ndim != 2 or len(given) != requests or given.shape[1] < needed:
        found = "none" if given is None else list(given.shape)
        raise BadInput(f"must be at least [{requests}, {needed}], not {found}", field)
    table[:requests, :needed] = given[:, :needed]
    _check_range(table[:requests, :needed], where.num_blocks, field)
    return table


def _loose_counts(batch: Batch, tokens_per_row: int) -> Array:
    """[chunks]: each one's rows among keys that no cache keeps."""
    if room := batch.room:
        return np.full(batch.chunks, room.completions(tokens_per_row, room.longest))
    counts = np.zeros(batch.chunks, np.int64)
    counts[: len(batch.ends)] = batch.ends // tokens_per_row
    return counts


def loose_count(batch: Batch, tokens_per_row: int) -> int:
    return int(batch[_loose_counts, tokens_per_row].sum())


def loose_table(batch: Batch, tokens_per_row: int) -> Array:
    """[chunks, 1]: where each request's rows start among them."""
    return _columns(_before(batch[_loose_counts, tokens_per_row]))


def table_of(cache: Rows) -> Recipe:
    if cache.addressing is None:
        return loose_table, cache.retention.tokens_per_row
    return cache.table or (block_table, cache.addressing)


def slot_mapping(batch: Batch, where: Addressing, slots_per_block: int) -> Array | Tensor:
    """[tokens], int64. One that is on a GPU stays there unread: the kernels check its range."""
    field = f"slots[{where.group.value}]"
    if where.group.value >= len(batch.step.slots):
        raise BadInput("is missing", field)
    slots = batch.step.slots[where.group.value]
    if tuple(slots.shape) != (tokens := batch.tokens - batch.padding,):
        raise BadInput(f"must be [{tokens}], not {list(slots.shape)}", field)
    if isinstance(slots, Tensor) and not slots.is_cpu:
        slots = torch.nn.functional.pad(slots, (0, batch.padding)) if batch.padding else slots
        return slots.long().contiguous()
    array = np.ascontiguousarray(slots.numpy() if isinstance(slots, Tensor) else slots, np.int64)
    if batch.padding:
        array = np.concatenate((array, np.zeros(batch.padding, np.int64)))
    _check_range(array, where.num_blocks * slots_per_block, field)
    return array


def _check_range(array: Array, limit: int, field: str) -> None:
    # Seen as unsigned, a negative number is a huge one.
    unsigned = array.view(f"u{array.itemsize}")
    if unsigned.max(initial=0) >= limit:
        culprit = array.flat[unsigned.argmax()]
        raise BadInput(f"holds {culprit}, and the pool ends before {limit}", field)
