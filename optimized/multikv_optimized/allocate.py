"""The allocate level: docs/life-cycle.md, with tables that are kept from step to step.

Every event is checked in full, its need for blocks included, before it changes anything.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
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
from multikv_optimized.slots import MapSlots, map_slots_with_numpy
from multikv_optimized.tables import RULES, Claim, GroupRule, Row, Spans, new_row, stack


@dataclass(slots=True)
class _Request:
    """`tokens` ends with the `drafts` of the last step, which began at length `start`.

    `forked` says that it has been the parent or the child of a fork since that step.
    """

    tokens: list[int]
    rows: list[Row]
    prefix: PrefixHash = field(default_factory=PrefixHash)
    start: int = 0
    drafts: int = 0
    forked: bool = False
    preempted: bool = False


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

    def admit(self, request: str, prompt: Sequence[int]) -> int:
        self._require_unused(request)
        if len(prompt) == 0:
            raise BadEvent(f"the prompt of {request!r} is empty")
        if len(prompt) > self._options.max_len:
            raise self._too_long(request, len(prompt))
        return self._start(request, prompt, longest_hit=len(prompt) - 1)

    def step(self, chunks: Sequence[Chunk]) -> Step:
        requests = self._check_batch(chunks)
        starts = [len(request.tokens) for request in requests]
        ends = [start + len(chunk.tokens) for start, chunk in zip(starts, chunks, strict=True)]
        drafts, end_array = np.array([chunk.drafts for chunk in chunks]), np.array(ends)
        spans = Spans(np.array(starts), end_array - drafts, end_array)
        forked = np.array([request.forked for request in requests])
        by_request: list[Row] = []
        for request in requests:
            by_request += request.rows
        rows = [by_request[rule.number :: len(self._rules)] for rule in self._rules]
        claims = sorted(chain.from_iterable(rule.claims(spans, forked) for rule in self._rules))
        self._require_room(claims, rows)

        copies = self._take(claims, rows)
        for request, chunk, start in zip(requests, chunks, starts, strict=True):
            request.tokens.extend(chunk.tokens)
            request.start, request.drafts, request.forked = start, chunk.drafts, False
        tables = [stack(group_rows) for group_rows in rows]
        slots = [rule.slots(tables[rule.number], spans) for rule in self._rules]
        self._settle_batch(requests, spans)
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
            length = len(running.tokens) - tokens
            self._settle(running, self._rules, length)
            del running.tokens[length:]
            running.drafts = 0

    def fork(self, request: str, child: str) -> None:
        parent = self._settled(request)
        self._require_unused(child)
        rows = [new_row(row) for row in parent.rows]
        self._add(child, _Request(parent.tokens.copy(), rows, parent.prefix.fork(), forked=True))
        parent.forked = True

    def preempt(self, request: str) -> None:
        running = self._running(request)
        self._release(running)
        remembered = running.tokens[: len(running.tokens) - running.drafts]
        self._requests[request] = _Request(remembered, self._empty_rows(), preempted=True)

    def resume(self, request: str) -> int:
        known = self._known(request)
        if not known.preempted:
            raise OutOfTurn(f"{request!r} is running, so it cannot be resumed")
        return self._start(request, known.tokens, longest_hit=len(known.tokens))

    def free(self, request: str) -> None:
        self._release(self._known(request))
        del self._requests[request]

    def block_table(self, request: str, group: GroupId) -> list[int]:
        return self._known(request).rows[self._groups[group].number].tolist()

    def num_free_blocks(self, group: GroupId) -> int:
        return self._groups[group].pool.num_free

    def _known(self, name: str) -> _Request:
        if name not in self._requests:
            raise UnknownRequest(f"{name!r} was never admitted, or is already freed")
        return self._requests[name]

    def _running(self, name: str) -> _Request:
        request = self._known(name)
        if request.preempted:
            raise OutOfTurn(f"{name!r} is preempted: it can only be resumed or freed")
        return request

    def _settled(self, name: str) -> _Request:
        request = self._requests.get(name)
        if request is None or request.preempted or request.drafts:
            self._running(name)
            raise OutOfTurn(f"{name!r} has drafts: a rollback must come first")
        return request

    def _require_unused(self, name: str) -> None:
        if name in self._requests:
            raise DuplicateRequest(f"{name!r} is already the name of a request")

    def _too_long(self, name: str, length: int) -> TooLong:
        return TooLong(f"{name!r} would have {length} tokens; max_len is {self._options.max_len}")

    def _check_batch(self, chunks: Sequence[Chunk]) -> list[_Request]:
        if not chunks:
            raise BadEvent("the batch is empty")
        options = self._options
        requests: dict[str, _Request] = {}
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
            if len(request.tokens) + size > options.max_len:
                raise self._too_long(name, len(request.tokens) + size)
            requests[name] = request
        return list(requests.values())

    def _start(self, name: str, prompt: Sequence[int], longest_hit: int) -> int:
        """Starts a request on its longest hit, if admission allows."""
        hit, rows = self._find_hit(prompt, longest_hit)
        wanted: Counter[Pool] = Counter()
        for rule, row in zip(self._rules, rows, strict=True):
            held_by_others = sum(rule.pool.holders[block] > 0 for block in row)
            wanted[rule.pool] += rule.wanted(len(prompt)) - held_by_others
        self._require_free(wanted, repr(name))
        self._add(name, _Request(list(prompt[:hit]), rows))
        return hit

    def _find_hit(self, prompt: Sequence[int], longest: int) -> tuple[int, list[Row]]:
        if not self._options.prefix_caching:
            return 0, self._empty_rows()
        digests = PrefixHash().advance(prompt, 0, longest, self._digest_step)
        lengths: Sequence[int] = range(self._hit_multiple, longest + 1, self._hit_multiple)
        for rule in self._rules:
            lengths = rule.hits(lengths, digests)
        if not lengths:
            return 0, self._empty_rows()
        return lengths[-1], [rule.hit_row(lengths[-1], digests) for rule in self._rules]

    def _require_room(self, claims: list[Claim], rows: Sequence[Sequence[Row]]) -> None:
        """Counts what `_take` would take.

        The last holder of a block frees it before it takes the copy, which then costs nothing.
        """
        wanted = [0] * len(self._rules)
        leaving: Counter[tuple[int, int]] = Counter()
        for chunk, group, rewrites, count in claims:
            wanted[group] += count
            if rewrites:
                block = rows[group][chunk][-1]
                holders = self._rules[group].pool.holders[block]
                if holders > 1:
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

    def _take(self, claims: list[Claim], rows: Sequence[Sequence[Row]]) -> list[Copy]:
        copies = []
        for chunk, group, rewrites, count in claims:
            rule, row = self._rules[group], rows[group][chunk]
            pool = rule.pool
            if rewrites and not pool.is_private(source := row[-1]):
                pool.release(source)
                row[-1] = pool.take()
                if row[-1] != source:
                    copies.append(Copy(rule.id, source, row[-1]))
            for _ in range(count):
                row.append(pool.take())
        return copies

    def _settle_batch(self, requests: list[_Request], spans: Spans) -> None:
        due: defaultdict[int, list[GroupRule]] = defaultdict(list)
        for rule in self._rules:
            for chunk in rule.unsettled(spans):
                due[chunk].append(rule)
        for chunk in sorted(due):
            request = requests[chunk]
            if not request.drafts:
                self._settle(request, due[chunk], len(request.tokens))

    def _settle(self, request: _Request, rules: Iterable[GroupRule], length: int) -> None:
        """Settles the request's last step at `length` tokens, in these groups."""
        start, end = request.start, len(request.tokens)
        span = start, end - request.drafts, end
        digests: Digests = {}
        if self._options.prefix_caching:
            digests = request.prefix.advance(request.tokens, start, length, self._digest_step)
        for rule in rules:
            rule.settle(request.rows[rule.number], span, length, digests)

    def _add(self, name: str, request: _Request) -> None:
        for rule, row in zip(self._rules, request.rows, strict=True):
            rule.hold(row)
        self._requests[name] = request

    def _release(self, request: _Request) -> None:
        for rule, row in zip(self._rules, request.rows, strict=True):
            rule.release(row)

    def _empty_rows(self) -> list[Row]:
        return [new_row() for _ in self._rules]
