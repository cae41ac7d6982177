"""The allocate level: docs/life-cycle.md, with tables that are kept from step to step.

Every event is checked in full, its need for blocks included, before it changes anything.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import gcd, lcm

import numpy as np

from multikv_contract import (
    BadEvent,
    Chunk,
    Container,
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
)
from multikv_optimized.blocks import Pool
from multikv_optimized.prefixes import Digests, PrefixHash
from multikv_optimized.slots import Lengths, MapSlots, map_slots_with_numpy
from multikv_optimized.tables import RULES, Mask, Row, Spans

_NO_SEAT = -1


@dataclass(slots=True)
class _Request:
    """`tokens` ends with the `drafts` of the last step, which began at length `start`.

    `forked` says that it has been the parent or the child of a fork since that step. `seat` is its
    row in every group's matrix; a preempted request has none.
    """

    tokens: list[int]
    seat: int = _NO_SEAT
    prefix: PrefixHash = field(default_factory=PrefixHash)
    start: int = 0
    drafts: int = 0
    forked: bool = False


class TableAllocator:
    """The contract's `Allocator`. `map_slots` computes the slots of paged groups and rings."""

    def __init__(self, plan: Plan, options: Options, map_slots: MapSlots | None = None) -> None:
        shared = None if plan.num_blocks is None else Pool(plan.num_blocks)
        self._rules = [
            RULES[group.keep](
                number,
                group,
                shared or Pool(group.num_blocks or 1),
                options,
                map_slots or map_slots_with_numpy,
            )
            for number, group in enumerate(plan.groups)
        ]
        self._groups = Container(GroupId, self._rules)
        self._options = options
        sizes = {group.block_tokens for group in plan.groups}
        self._hit_multiple, self._digest_step = lcm(*sizes), gcd(*sizes)
        self._requests: dict[str, _Request] = {}
        self._seats = 0
        self._empty_seats: list[int] = []

    def admit(self, request: str, prompt: Sequence[int]) -> int:
        self._require_unused(request)
        if len(prompt) == 0:
            raise BadEvent(f"the prompt of {request!r} is empty")
        if len(prompt) > self._options.max_len:
            raise self._too_long(request, len(prompt))
        return self._start(request, prompt, longest_hit=len(prompt) - 1)

    def step(self, chunks: Sequence[Chunk]) -> Step:
        requests, starts, ends = self._check_batch(chunks)
        drafts, end_array = _lengths([chunk.drafts for chunk in chunks]), _lengths(ends)
        spans = Spans(_lengths(starts), end_array - drafts, end_array)
        seats = [request.seat for request in requests]
        forked = np.array([request.forked for request in requests], bool)
        claims = [rule.claims(spans, forked) for rule in self._rules]
        rewrites, counts = (np.array(by_group).T for by_group in zip(*claims, strict=True))
        self._require_room(seats, rewrites, counts)

        copies = self._take(seats, rewrites, counts)
        for request, chunk, start in zip(requests, chunks, starts, strict=True):
            request.tokens.extend(chunk.tokens)
            request.start, request.drafts, request.forked = start, chunk.drafts, False
        seat_array = _lengths(seats)
        tables = [rule.rows.stack(seat_array) for rule in self._rules]
        slots = [rule.slots(tables[rule.number], spans) for rule in self._rules]
        unsettled = np.array([rule.unsettled(spans) for rule in self._rules]) & (drafts == 0)
        self._settle_batch(requests, unsettled.T)
        return Step(starts, ends, tables, slots, copies)

    def rollback(self, request: str, tokens: int) -> None:
        running = self._running(request)
        if tokens < 0:
            raise BadEvent(f"a rollback of {request!r} cannot drop {tokens} tokens")
        if tokens > running.drafts:
            raise RollbackTooFar(
                f"{request!r} has {running.drafts} drafts, so a rollback cannot drop {tokens}"
            )
        if running.drafts:
            end = len(running.tokens)
            span, length = (end - running.drafts, end), end - tokens
            digests = self._new_digests(running, length)
            for rule in self._rules:
                rule.settle(running.seat, span, length, digests)
            del running.tokens[length:]
            running.drafts = 0

    def fork(self, request: str, child: str) -> None:
        parent = self._settled(request)
        self._require_unused(child)
        twin = _Request(parent.tokens.copy(), prefix=parent.prefix.fork(), forked=True)
        self._add(child, twin, [rule.rows.row(parent.seat) for rule in self._rules])
        parent.forked = True

    def preempt(self, request: str) -> None:
        running = self._running(request)
        self._release(running)
        remembered = running.tokens[: len(running.tokens) - running.drafts]
        self._requests[request] = _Request(remembered)

    def resume(self, request: str) -> int:
        known = self._known(request)
        if known.seat != _NO_SEAT:
            raise OutOfTurn(f"{request!r} is running, so it cannot be resumed")
        return self._start(request, known.tokens, longest_hit=len(known.tokens))

    def free(self, request: str) -> None:
        self._release(self._known(request))
        del self._requests[request]

    def block_table(self, request: str, group: GroupId) -> list[int]:
        seat, rows = self._known(request).seat, self._groups[group].rows
        return [] if seat == _NO_SEAT else rows.row(seat)

    def num_free_blocks(self, group: GroupId) -> int:
        return self._groups[group].pool.num_free

    def _known(self, name: str) -> _Request:
        if name not in self._requests:
            raise UnknownRequest(f"{name!r} was never admitted, or is already freed")
        return self._requests[name]

    def _running(self, name: str) -> _Request:
        request = self._known(name)
        if request.seat == _NO_SEAT:
            raise OutOfTurn(f"{name!r} is preempted: it can only be resumed or freed")
        return request

    def _settled(self, name: str) -> _Request:
        request = self._requests.get(name)
        if request is None or request.seat == _NO_SEAT or request.drafts:
            self._running(name)
            raise OutOfTurn(f"{name!r} has drafts: a rollback must come first")
        return request

    def _require_unused(self, name: str) -> None:
        if name in self._requests:
            raise DuplicateRequest(f"{name!r} is already the name of a request")

    def _too_long(self, name: str, length: int) -> TooLong:
        return TooLong(f"{name!r} would have {length} tokens; max_len is {self._options.max_len}")

    def _check_batch(self, chunks: Sequence[Chunk]) -> tuple[list[_Request], list[int], list[int]]:
        """The batch's requests, and their lengths before and after."""
        if not chunks:
            raise BadEvent("the batch is empty")
        options = self._options
        requests: dict[str, _Request] = {}
        starts, ends = [], []
        for chunk in chunks:
            name, size, drafts = chunk.request, len(chunk.tokens), chunk.drafts
            request = self._settled(name)
            if name in requests:
                raise BadEvent(f"{name!r} is in the batch twice")
            if not 0 < size <= options.step_tokens:
                raise BadEvent(
                    f"the chunk of {name!r} has {size} tokens; "
                    f"it must have from 1 to step_tokens ({options.step_tokens})"
                )
            if drafts and not 0 < drafts <= min(options.draft_tokens, size - 1):
                raise BadEvent(
                    f"the chunk of {name!r} has {drafts} drafts; it must have from 0 to "
                    f"draft_tokens ({options.draft_tokens}), and fewer than its {size} tokens"
                )
            start = len(request.tokens)
            if (end := start + size) > options.max_len:
                raise self._too_long(name, end)
            requests[name] = request
            starts.append(start)
            ends.append(end)
        return list(requests.values()), starts, ends

    def _start(self, name: str, prompt: Sequence[int], longest_hit: int) -> int:
        """Starts a request on its longest hit, if admission allows."""
        hit, rows = self._find_hit(prompt, longest_hit)
        wanted: Counter[Pool] = Counter()
        for rule, row in zip(self._rules, rows, strict=True):
            held_by_others = sum(rule.pool.holders[block] > 0 for block in row)
            wanted[rule.pool] += rule.wanted(len(prompt)) - held_by_others
        self._require_free(wanted, repr(name))
        self._add(name, _Request(list(prompt[:hit])), rows)
        return hit

    def _find_hit(self, prompt: Sequence[int], longest: int) -> tuple[int, list[Row]]:
        if not self._options.prefix_caching:
            return 0, [[]] * len(self._rules)
        digests = PrefixHash().advance(prompt, 0, longest, self._digest_step)
        lengths: Sequence[int] = range(self._hit_multiple, longest + 1, self._hit_multiple)
        for rule in self._rules:
            lengths = rule.hits(lengths, digests)
        if not lengths:
            return 0, [[]] * len(self._rules)
        return lengths[-1], [rule.hit_row(lengths[-1], digests) for rule in self._rules]

    def _require_room(self, seats: list[int], rewrites: Mask, counts: Lengths) -> None:
        """Counts what `_take` would take.

        The last holder of a block frees it before it takes the copy, which then costs nothing.
        """
        wanted = counts.sum(axis=0).tolist()
        leaving: Counter[tuple[int, int]] = Counter()
        for chunk, group in _marked(rewrites):
            rule = self._rules[group]
            block = rule.rows.last(seats[chunk])
            if (holders := rule.pool.holders[block]) > 1:
                leaving[group, block] += 1
                wanted[group] += leaving[group, block] < holders
        by_pool: Counter[Pool] = Counter()
        for rule in self._rules:
            by_pool[rule.pool] += wanted[rule.number]
        self._require_free(by_pool, "the step")

    def _require_free(self, wanted: Counter[Pool], who: str) -> None:
        for rule in self._rules:
            if wanted[rule.pool] > rule.pool.num_free:
                raise PoolFull(
                    f"{who} wants {wanted[rule.pool]} blocks, "
                    f"and the pool of group {rule.number} has {rule.pool.num_free} free"
                )

    def _take(self, seats: list[int], rewrites: Mask, counts: Lengths) -> list[Copy]:
        """`rewrites` and `counts` are [chunks, groups], which is the order of taking."""
        copies, wanting = [], rewrites | (counts > 0)
        claims = _marked(wanting), rewrites[wanting].tolist(), counts[wanting].tolist()
        for (chunk, group), rewrite, count in zip(*claims, strict=True):
            rule, seat = self._rules[group], seats[chunk]
            pool, rows = rule.pool, rule.rows
            if rewrite and not pool.is_private(source := rows.last(seat)):
                pool.release(rows.pop(seat))
                rows.append(seat, target := pool.take())
                if target != source:
                    copies.append(Copy(rule.id, source, target))
            for _ in range(count):
                rows.append(seat, pool.take())
        return copies

    def _settle_batch(self, requests: list[_Request], unsettled: Mask) -> None:
        previous = None
        for chunk, group in _marked(unsettled):
            if chunk != previous:
                previous, request = chunk, requests[chunk]
                length = len(request.tokens)
                digests = self._new_digests(request, length)
            self._rules[group].settle(request.seat, (length, length), length, digests)

    def _new_digests(self, request: _Request, length: int) -> Digests:
        if not self._options.prefix_caching or length - length % self._digest_step <= request.start:
            return {}
        return request.prefix.advance(request.tokens, request.start, length, self._digest_step)

    def _add(self, name: str, request: _Request, rows: Sequence[Row]) -> None:
        request.seat = self._empty_seats.pop() if self._empty_seats else self._seats
        self._seats += request.seat == self._seats
        for rule, row in zip(self._rules, rows, strict=True):
            rule.hold(request.seat, row)
        self._requests[name] = request

    def _release(self, request: _Request) -> None:
        if request.seat != _NO_SEAT:
            for rule in self._rules:
                rule.release(rule.rows.row(request.seat))
            self._empty_seats.append(request.seat)


def _lengths(numbers: list[int]) -> Lengths:
    return np.fromiter(numbers, np.int64, len(numbers))


def _marked(mask: Mask) -> Iterator[tuple[int, int]]:
    """The row and the column of each true entry, row by row."""
    rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
    return zip(rows.tolist(), columns.tolist(), strict=True)
