"""The allocate level. docs/life-cycle.md states these rules in words."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import lcm

import numpy as np

from multikv_contract import (
    BadEvent,
    Chunk,
    Copy,
    DuplicateRequest,
    GroupId,
    Options,
    OutOfTurn,
    Plan,
    PoolFull,
    RollbackTooFar,
    Step,
    TooLong,
    UnknownRequest,
    require,
)
from multikv_reference.blocks import Key, Pool
from multikv_reference.prefixes import Prefix
from multikv_reference.sizes import ceil_div, pool_of, pool_sizes
from multikv_reference.tables import (
    Column,
    block_table,
    is_paged,
    lengths_kept,
    lengths_written,
    token_slots,
)


@dataclass(frozen=True)
class Request:
    tokens: Sequence[int]  # drafts included
    columns: list[list[Column]]  # for each group
    settled: int  # the length when it last settled
    drafts: int = 0
    preempted: bool = False


class ListAllocator:
    """Requests are never changed in place, so a refusal only has to put the old ones back."""

    def __init__(self, plan: Plan, options: Options) -> None:
        self._groups, self._options = plan.groups, options
        self._requests: dict[str, Request] = {}
        self.pools = [Pool(size) for size in pool_sizes(plan)]
        self._homes = [pool_of(plan, group) for group in range(len(plan.groups))]
        self._last_lacking = [0] * len(plan.groups)

    def admit(self, request: str, prompt: Sequence[int]) -> int:
        self._check_new(request)
        if not prompt:
            raise BadEvent(f"the prompt of {request!r} is empty")
        self._check_length(request, len(prompt))
        return self._start(request, Prefix.of(prompt), longest_hit=len(prompt) - 1)

    def resume(self, request: str) -> int:
        known = self._known(request)
        if not known.preempted:
            raise OutOfTurn(f"{request!r} is not preempted")
        return self._start(request, known.tokens, longest_hit=len(known.tokens))

    def step(self, chunks: Sequence[Chunk]) -> Step:
        if not chunks:
            raise BadEvent("a step needs at least one chunk")
        earlier: set[str] = set()
        for chunk in chunks:
            self._check_chunk(chunk, earlier)
            earlier.add(chunk.request)
        starts = [len(self._requests[chunk.request].tokens) for chunk in chunks]
        with self._all_or_nothing():
            copies = [copy for chunk in chunks for copy in self._grow(chunk)]
        step = self._describe([chunk.request for chunk in chunks], starts, copies)
        for chunk, end in zip(chunks, step.ends, strict=True):
            if not chunk.drafts:
                self._settle(chunk.request, end)
        return step

    def rollback(self, request: str, tokens: int) -> None:
        known = self._running(request, drafts_allowed=True)
        if tokens < 0:
            raise BadEvent(f"cannot roll {request!r} back by {tokens} tokens")
        if tokens > known.drafts:
            raise RollbackTooFar(f"{request!r} has {known.drafts} drafts, not {tokens}")
        if known.drafts:
            self._settle(request, len(known.tokens) - tokens)

    def fork(self, request: str, child: str) -> None:
        parent = self._running(request, drafts_allowed=False)
        self._check_new(child)
        for group, columns in enumerate(parent.columns):
            for column in columns:
                self._pool(group).hold(column.block)
        self._requests[child] = parent

    def preempt(self, request: str) -> None:
        known = self._running(request, drafts_allowed=True)
        self.free(request)
        tokens = known.tokens[: len(known.tokens) - known.drafts]
        self._requests[request] = Request(tokens, [[] for _ in self._groups], 0, preempted=True)

    def free(self, request: str) -> None:
        for group, columns in enumerate(self._known(request).columns):
            for column in reversed(columns):
                self._pool(group).release(column.block)
        del self._requests[request]

    def block_table(self, request: str, group: GroupId) -> list[int]:
        known, number = self._known(request), require(group, GroupId).value
        length = 0 if known.preempted else len(known.tokens)
        return block_table(self._groups[number], known.columns[number], length)

    def num_free_blocks(self, group: GroupId) -> int:
        return self._pool(require(group, GroupId).value).num_free()

    def _start(self, request: str, prompt: Sequence[int], longest_hit: int) -> int:
        """Holds the longest prefix that every group has, if the whole prompt could then run."""
        unit = lcm(*(group.block_tokens for group in self._groups))
        hit = longest_hit // unit * unit if self._options.prefix_caching else 0
        while (columns := self._filed_columns(prompt[:hit])) is None:
            hit -= unit
        wanted, available = Counter[int](), [pool.num_free() for pool in self.pools]
        for group, home, held in zip(self._groups, self._homes, columns, strict=True):
            whole = ceil_div(len(prompt), group.block_tokens) if is_paged(group) else 1
            wanted[home] += min(whole, group.blocks_per_request)
            available[home] += sum(column.block in self.pools[home].holds for column in held)
        for home, most in enumerate(available):
            if wanted[home] > most:
                raise PoolFull(f"{request!r} wants {wanted[home]} blocks, and can have {most}")
        for number, held in enumerate(columns):
            for column in held:
                self._pool(number).hold(column.block)
        self._requests[request] = Request(prompt[:hit], columns, settled=hit)
        return hit

    def _filed_columns(self, prefix: Sequence[int]) -> list[list[Column]] | None:
        """None if one is lacking. The order of looking only serves to find that out soon.

        Short tables go first, and in each group the column that was lacking last time.
        """
        kept = [lengths_kept(group, len(prefix)) for group in self._groups]
        columns: list[list[Column]] = [[] for _ in self._groups]
        for number in sorted(range(len(kept)), key=lambda number: len(kept[number])):
            pool, suspect = self._pool(number), self._last_lacking[number]
            if suspect in kept[number] and pool.find(self._key(number, prefix[:suspect])) is None:
                return None
            for length in kept[number]:
                block = pool.find(self._key(number, prefix[:length]))
                if block is None:
                    self._last_lacking[number] = length
                    return None
                columns[number].append(Column(block, length))
        return columns

    def _grow(self, chunk: Chunk) -> list[Copy]:
        """Gives the request a private block for every column that the chunk writes."""
        known = self._requests[chunk.request]
        start, end = len(known.tokens), len(known.tokens) + len(chunk.tokens)
        copies, all_columns = [], []
        for number, group in enumerate(self._groups):
            pool, columns = self._pool(number), list(known.columns[number])
            written = lengths_written(group, self._options, start, end - chunk.drafts, end)
            if columns and (not is_paged(group) or columns[-1].length == written[0]):
                old = new = columns.pop().block
                if not pool.is_private(old):
                    pool.release(old)
                    new = pool.take()
                if new != old:
                    copies.append(Copy(GroupId(number), old, new))
                columns.append(Column(new, written.pop(0)))
            for length in written:
                columns.append(Column(pool.take(), length))
            all_columns.append(columns)
        tokens = Prefix.of(known.tokens) + chunk.tokens
        self._requests[chunk.request] = replace(
            known, tokens=tokens, columns=all_columns, drafts=chunk.drafts
        )
        return copies

    def _settle(self, request: str, length: int) -> None:
        """Files the blocks that are now complete, and releases those no longer needed."""
        known = self._requests[request]
        all_columns = []
        for number, group in enumerate(self._groups):
            pool, columns = self._pool(number), known.columns[number]
            if group.keep == "ring":
                columns = [Column(columns[0].block, length)]
            for column in [new for new in columns if known.settled < new.length <= length]:
                if self._options.prefix_caching and column.length % group.block_tokens == 0:
                    pool.file(column.block, self._key(number, known.tokens[: column.length]))
            kept = lengths_kept(group, length)
            first, last = (kept[0], kept[-1]) if kept else (1, 0)
            for column in reversed([old for old in columns if not first <= old.length <= last]):
                pool.release(column.block)
            all_columns.append([column for column in columns if first <= column.length <= last])
        self._requests[request] = Request(known.tokens[:length], all_columns, settled=length)

    def _describe(self, requests: list[str], starts: list[int], copies: list[Copy]) -> Step:
        ends = [len(self._requests[request].tokens) for request in requests]
        tables, slots = [], []
        for number, group in enumerate(self._groups):
            rows = [self.block_table(request, GroupId(number)) for request in requests]
            width = max(len(row) for row in rows)
            tables.append(np.array([row + [0] * (width - len(row)) for row in rows], np.int32))
            mapping = []
            for request, start, end in zip(requests, starts, ends, strict=True):
                columns = self._requests[request].columns[number]
                mapping += token_slots(group, columns, start, end)
            slots.append(np.array(mapping, np.int64))
        return Step(starts, ends, tables, slots, copies)

    def _key(self, group: int, prefix: Sequence[int]) -> Key:
        """A block is filed under every token up to its end, not only under its own."""
        return group, Prefix.of(prefix).digest

    def _pool(self, group: int) -> Pool:
        return self.pools[self._homes[group]]

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = dict(self._requests), [pool.copy() for pool in self.pools]
        try:
            yield
        except PoolFull:
            self._requests, self.pools = before
            raise

    def _known(self, request: str) -> Request:
        if request not in self._requests:
            raise UnknownRequest(f"{request!r} was never admitted, or is already freed")
        return self._requests[request]

    def _running(self, request: str, *, drafts_allowed: bool) -> Request:
        known = self._known(request)
        if known.preempted:
            raise OutOfTurn(f"{request!r} is preempted")
        if known.drafts and not drafts_allowed:
            raise OutOfTurn(f"{request!r} has drafts, and awaits a rollback")
        return known

    def _check_new(self, request: str) -> None:
        if request in self._requests:
            raise DuplicateRequest(f"{request!r} is already in use")

    def _check_length(self, request: str, length: int) -> None:
        if length > self._options.max_len:
            raise TooLong(f"{request!r} would have {length} tokens of {self._options.max_len}")

    def _check_chunk(self, chunk: Chunk, earlier: Collection[str]) -> None:
        known = self._running(chunk.request, drafts_allowed=False)
        if chunk.request in earlier:
            raise BadEvent(f"{chunk.request!r} is twice in one step")
        if not 1 <= len(chunk.tokens) <= self._options.step_tokens:
            raise BadEvent(f"a chunk has 1 to {self._options.step_tokens} tokens")
        if not 0 <= chunk.drafts <= min(self._options.draft_tokens, len(chunk.tokens) - 1):
            raise BadEvent(f"this chunk of {chunk.request!r} cannot have {chunk.drafts} drafts")
        self._check_length(chunk.request, len(known.tokens) + len(chunk.tokens))
