"""Faulty allocators."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

from multikv_contract import Chunk, Copy, Group, Options, Plan, PoolFull, Step
from multikv_reference.allocate import ListAllocator
from multikv_reference.blocks import Key
from multikv_reference.sizes import ceil_div
from multikv_reference.tables import Column, is_paged, lengths_kept


class _Allocator(ListAllocator):
    """The reference, with the few words that several faults need."""

    def _keeping(self, *keeps: str) -> list[int]:
        return [number for number, group in enumerate(self._groups) if group.keep in keeps]

    def _set_columns(self, request: str, group: int, columns: list[Column]) -> None:
        known = self._requests[request]
        all_columns = [*known.columns[:group], columns, *known.columns[group + 1 :]]
        self._requests[request] = replace(known, columns=all_columns)

    def _lookup(self, group: int, prefix: Sequence[int]) -> list[Column | None]:
        """The columns that one group needs for a hit, with None for each that is not filed."""
        lengths = lengths_kept(self._groups[group], len(prefix))
        blocks = [self._pool(group).find(self._key(group, prefix[:end])) for end in lengths]
        return [Column(b, end) if b else None for b, end in zip(blocks, lengths, strict=True)]

    def _exchange_states(self, request: str, first: int, second: int) -> None:
        """Takes the state at one length for that at another."""
        other = {first: second, second: first}
        for number in self._keeping("state"):
            columns = self._requests[request].columns[number]
            relabelled = [Column(c.block, other.get(c.length, c.length)) for c in columns]
            self._set_columns(request, number, relabelled)


def _with_windows(plan: Plan, changed: list[Group]) -> Plan:
    pairs = zip(plan.groups, changed, strict=True)
    return replace(plan, groups=tuple(new if old.keep == "window" else old for old, new in pairs))


class WindowNeverFrees(_Allocator):
    """A window never frees the blocks behind it."""

    def __init__(self, plan: Plan, options: Options) -> None:
        endless = [replace(group, span=options.max_len + 1) for group in plan.groups]
        super().__init__(_with_windows(plan, endless), options)


class AdmissionIgnoresWindow(_Allocator):
    """Admission asks a window for the whole prompt, and refuses a request that fits."""

    def __init__(self, plan: Plan, options: Options) -> None:
        whole = [
            replace(group, blocks_per_request=ceil_div(options.max_len, group.block_tokens))
            for group in plan.groups
        ]
        super().__init__(_with_windows(plan, whole), options)


class ForeignBlockSize(_Allocator):
    """Every paged table is read in the largest block size among them."""

    def _describe(self, requests: list[str], starts: list[int], copies: list[Copy]) -> Step:
        step, paged = super()._describe(requests, starts, copies), self._keeping("all", "window")
        spans = list(enumerate(zip(step.starts, step.ends, strict=True)))
        for number in paged:
            size = max(self._groups[other].block_tokens for other in paged)
            tokens = ((row, at) for row, (start, end) in spans for at in range(start, end))
            for token, (row, at) in enumerate(tokens):
                step.slots[number][token] = step.tables[number][row, at // size] * size + at % size
        return step


class WrongStateDivisor(_Allocator):
    """After a hit, a state's column is found by dividing by the largest block size."""

    def _filed_columns(self, prefix: Sequence[int]) -> list[list[Column]] | None:
        columns = super()._filed_columns(prefix)
        divisor = max(group.block_tokens for group in self._groups)
        for number in self._keeping("state") if columns is not None and prefix else ():
            length = len(prefix) // divisor * self._groups[number].block_tokens
            (found,) = self._lookup(number, prefix[:length])
            if columns is None or found is None:
                return None
            columns[number] = [Column(found.block, len(prefix))]
        return columns


class SnapshotOffBoundary(_Allocator):
    """A state's snapshot is taken one token before the boundary that it is filed under."""

    def step(self, chunks: Sequence[Chunk]) -> Step:
        step = super().step(chunks)
        ends = accumulate(len(chunk.tokens) for chunk in chunks)
        for chunk, end in zip(chunks, ends, strict=True):
            for slots in (step.slots[number] for number in self._keeping("state")):
                for token in range(end - len(chunk.tokens) + 1, end - chunk.drafts - 1):
                    slots[token - 1], slots[token] = slots[token] or slots[token - 1], 0
        return step


class HitFromOneGroup(_Allocator):
    """The first paged group decides a prefix hit, though another may lack it."""

    def _filed_columns(self, prefix: Sequence[int]) -> list[list[Column]] | None:
        found = [self._lookup(number, prefix) for number in range(len(self._groups))]
        deciding = next((n for n, group in enumerate(self._groups) if is_paged(group)), 0)
        return None if None in found[deciding] else [list(filter(None, own)) for own in found]


class HitWithoutRing(_Allocator):
    """A prefix hit leaves the ring out."""

    def _lookup(self, group: int, prefix: Sequence[int]) -> list[Column | None]:
        return [] if self._groups[group].keep == "ring" else super()._lookup(group, prefix)

    def _filed_columns(self, prefix: Sequence[int]) -> list[list[Column]] | None:
        found = [self._lookup(number, prefix) for number in range(len(self._groups))]
        complete = all(None not in own for own in found)
        return [list(filter(None, own)) for own in found] if complete else None


class StateSurvivesPreemption(_Allocator):
    """A state's column survives preemption, and a resumed request goes on from it."""

    def preempt(self, request: str) -> None:
        before = self._running(request, drafts_allowed=True).columns
        for number in self._keeping("state"):
            self._set_columns(request, number, before[number][1:])
        super().preempt(request)
        for number in self._keeping("state"):
            self._set_columns(request, number, before[number][:1])

    def resume(self, request: str) -> int:
        stale = self._known(request).columns
        hit = super().resume(request)
        for number in self._keeping("state"):
            for column in self._requests[request].columns[number]:
                self._pool(number).release(column.block)
            self._set_columns(request, number, stale[number])
        return hit


class HashOfRows(_Allocator):
    """A compressed block is filed under as many tokens as it has rows, not under all of them.

    An allocator sees no caches, so a paged block longer than the shortest counts as compressed.
    """

    def _key(self, group: int, prefix: Sequence[int]) -> Key:
        if not is_paged(self._groups[group]):
            return super()._key(group, prefix)
        size = self._groups[group].block_tokens
        rows = min(other.block_tokens for other in self._groups)
        return group, tuple(token for at, token in enumerate(prefix) if at % size < rows)


class RefusalLeaks(_Allocator):
    """A refused step puts its requests back, but keeps the blocks that it had taken."""

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = dict(self._requests)
        try:
            yield
        except PoolFull:
            self._requests = before
            raise


class WindowFreedTwice(_Allocator):
    """A block that left a window is released again when its request ends."""

    def __init__(self, plan: Plan, options: Options) -> None:
        super().__init__(plan, options)
        self._behind: dict[str, list[tuple[int, int]]] = {}

    def _settle(self, request: str, length: int) -> None:
        before = self._requests[request].columns
        super()._settle(request, length)
        for number in self._keeping("window"):
            kept = self._requests[request].columns[number]
            left = [c.block for c in before[number] if c not in kept and c.length <= length]
            self._behind.setdefault(request, []).extend((number, block) for block in left)

    def free(self, request: str) -> None:
        super().free(request)
        for number, block in self._behind.pop(request, ()):
            if block in self._pool(number).holds:  # a reference count stops at zero
                self._pool(number).release(block)


class SideCacheOutOfStep(_Allocator):
    """When a shared block is made private, the main cache is copied and a side cache is not."""

    def _grow(self, chunk: Chunk) -> list[Copy]:
        sides = self._keeping("all")[1:]
        return [copy for copy in super()._grow(chunk) if copy.group.value not in sides]


class RollbackLeavesState(_Allocator):
    """A rollback trims the pages, and keeps the state that followed the last draft."""

    def _settle(self, request: str, length: int) -> None:
        self._exchange_states(request, length, len(self._requests[request].tokens))
        super()._settle(request, length)


class InheritedAcceptance(_Allocator):
    """A new request inherits the accepted-draft count of the request that ended before it.

    The count picks the state that its first rollback keeps.
    """

    def __init__(self, plan: Plan, options: Options) -> None:
        super().__init__(plan, options)
        self._accepted: dict[str, int] = {}
        self._inherited: dict[str, int] = {}
        self._vacant: list[int] = []

    def admit(self, request: str, prompt: Sequence[int]) -> int:
        hit = super().admit(request, prompt)
        self._inherited[request] = self._vacant.pop() if self._vacant else 0
        return hit

    def rollback(self, request: str, tokens: int) -> None:
        known = self._running(request, drafts_allowed=True)
        if known.drafts and 0 <= tokens <= known.drafts:
            length, extra = len(known.tokens) - tokens, self._inherited.pop(request, 0)
            self._exchange_states(request, length, length + min(extra, tokens))
            self._accepted[request] = known.drafts - tokens
        super().rollback(request, tokens)

    def free(self, request: str) -> None:
        super().free(request)
        self._vacant.append(self._accepted.pop(request, 0))
