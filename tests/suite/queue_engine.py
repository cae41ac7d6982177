"""An allocator with a free queue, as engines write them. It shares no code with the reference.

It caches prefixes only where every group is paged and has one block size. Each subclass changes
one habit, rightly or wrongly.
"""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

import multikv_contract as mk


@dataclass
class Request:
    tokens: list
    tables: list
    prompt: int = 0
    drafts: int = 0
    preempted: bool = False


def ceil(number, divisor):
    return -(-number // divisor)


class QueueAllocator:
    def __init__(self, plan, options):
        self.groups, self.options, self.requests = plan.groups, options, {}
        self.homes = [None if g.num_blocks is None else n for n, g in enumerate(plan.groups)]
        sizes = (group.num_blocks or plan.num_blocks for group in plan.groups)
        self.queues = {home: [*range(1, n)] for home, n in zip(self.homes, sizes, strict=True)}
        self.users, self.hashes, self.keys = Counter(), {}, {}
        self.paged = [group.keep not in ("ring", "state") for group in plan.groups]
        equal = len({group.block_tokens for group in plan.groups}) == 1
        self.caches = options.prefix_caching and equal and all(self.paged)

    def admit(self, request, prompt):
        self.require(request not in self.requests, mk.DuplicateRequest)
        self.require(prompt, mk.BadEvent)
        self.require(len(prompt) <= self.options.max_len, mk.TooLong)
        return self.atomically(self.start, request, list(prompt), len(prompt) - 1)

    def resume(self, request):
        known = self.known(request)
        self.require(known.preempted, mk.OutOfTurn)
        return self.atomically(self.start, request, known.tokens, self.resumable(known))

    def resumable(self, known):
        return len(known.tokens)

    def start(self, name, prompt, most):
        size, numbers = self.groups[0].block_tokens, range(len(self.groups))
        lengths = range(most // size * size * self.caches, -1, -size)
        hit = next(n for n in lengths if self.is_hit(prompt[:n]))
        tables = [[0] * (hit // size) for _ in numbers]
        for group in numbers:
            for column in self.needed(group, hit):
                tables[group][column] = self.cached(group, prompt, column)
                self.share(group, tables[group][column])
        self.requests[name] = Request(prompt[:hit], tables, len(prompt))
        return hit

    def is_hit(self, prefix):
        return all(self.has(group, prefix) for group in range(len(self.groups)))

    def has(self, group, prefix):
        return all(self.cached(group, prefix, c) for c in self.needed(group, len(prefix)))

    def needed(self, group, length):
        return range(self.first_column(group, length), length // self.groups[group].block_tokens)

    def first_column(self, group, length):
        kept = self.groups[group]
        if kept.keep == "window":
            return max(0, length - kept.span + 1) // kept.block_tokens
        return length // kept.span * kept.span // kept.block_tokens if kept.span else 0

    def cached(self, group, tokens, column):
        return self.hashes.get(self.key(group, tokens, column), 0)

    def key(self, group, tokens, column):
        return group, tuple(tokens[: (column + 1) * self.groups[group].block_tokens])

    def step(self, chunks):
        self.require(chunks, mk.BadEvent)
        options = self.options
        for number, chunk in enumerate(chunks):
            known, count = self.running(chunk.request), len(chunk.tokens)
            self.require(not known.drafts, mk.OutOfTurn)
            self.require(chunk.request not in [c.request for c in chunks[:number]], mk.BadEvent)
            self.require(chunk.drafts < count <= options.step_tokens, mk.BadEvent)
            self.require(chunk.drafts <= options.draft_tokens, mk.BadEvent)
            self.require(len(known.tokens) + count <= options.max_len, mk.TooLong)
        step = self.atomically(self.run, chunks)
        for chunk in chunks:
            if not chunk.drafts:
                self.commit(self.requests[chunk.request], 0)
        return step

    def run(self, chunks):
        batch, copies = [self.requests[chunk.request] for chunk in chunks], []
        starts, slots = [len(known.tokens) for known in batch], [[] for _ in self.groups]
        for known, chunk, start in zip(batch, chunks, starts, strict=True):
            known.tokens, known.drafts = known.tokens + list(chunk.tokens), chunk.drafts
            for group in range(len(self.groups)):
                copies += self.grow(known, group, start)
                slots[group] += [
                    self.slot(known, group, at) for at in range(start, len(known.tokens))
                ]
        tables = []
        for rows in zip(*(known.tables for known in batch), strict=True):
            width = max(map(len, rows))
            tables.append(np.array([row + [0] * (width - len(row)) for row in rows], np.int32))
        ends = [len(known.tokens) for known in batch]
        return mk.Step(starts, ends, tables, [np.array(each, np.int64) for each in slots], copies)

    def grow(self, known, group, start):
        kept, table, copies = self.groups[group], known.tables[group], []
        column = start // kept.block_tokens * self.paged[group]
        if column < len(table) and self.users[self.homes[group], table[column]] > 1:
            old, table[column] = table[column], self.take(group)
            self.release(group, old)
            copies.append(mk.Copy(mk.GroupId(group), old, table[column]))
        columns = ceil(len(known.tokens), kept.block_tokens) if self.paged[group] else 1
        while len(table) < columns + known.drafts * (kept.keep == "state"):
            table.append(self.take(group))
        return copies

    def slot(self, known, group, position):
        size, table, end = self.groups[group].block_tokens, known.tables[group], len(known.tokens)
        if self.paged[group]:
            return table[position // size] * size + position % size
        if self.groups[group].keep == "ring":
            return (table[0] * size + position % size) * (position >= end - size)
        draft = position + 1 - end + known.drafts
        return table[draft] if draft >= 0 else 0

    def rollback(self, request, tokens):
        known = self.running(request)
        self.require(tokens <= known.drafts, mk.RollbackTooFar)
        if known.drafts:
            self.commit(known, tokens)

    def commit(self, known, rejected):
        accepted, known.drafts = known.drafts - rejected, 0
        known.tokens = known.tokens[: len(known.tokens) - rejected]
        self.cache_so_far(known)
        for group, table in enumerate(known.tables):
            if self.groups[group].keep == "state":
                table.insert(0, table.pop(accepted))
            while len(table) > self.columns_kept(known, group):
                self.release(group, table.pop())
        self.slide(known)

    def columns_kept(self, known, group):
        return ceil(len(known.tokens), self.groups[group].block_tokens) if self.paged[group] else 1

    def cache_so_far(self, known):
        self.cache(known)

    def cache(self, known):
        length = len(known.tokens) - known.drafts
        for group, table in enumerate(known.tables if self.caches else ()):
            for column, block in enumerate(table[: length // self.groups[group].block_tokens]):
                key, place = self.key(group, known.tokens, column), (self.homes[group], block)
                if block and key not in self.hashes and place not in self.keys:
                    self.hashes[key], self.keys[place] = block, key

    def slide(self, known):
        for group, table in enumerate(known.tables):
            for column in range(self.first_column(group, len(known.tokens))):
                self.release(group, table[column])
                table[column] = 0

    def fork(self, request, child):
        parent = self.running(request)
        self.require(not parent.drafts, mk.OutOfTurn)
        self.require(child not in self.requests, mk.DuplicateRequest)
        self.requests[child] = deepcopy(parent)
        for group, table in enumerate(parent.tables):
            for block in filter(None, table):
                self.users[self.homes[group], block] += 1

    def preempt(self, request):
        known = self.running(request)
        self.free(request)
        tokens = known.tokens[: len(known.tokens) - known.drafts]
        self.requests[request] = Request(tokens, [[] for _ in self.groups], preempted=True)

    def free(self, request):
        known = self.known(request)
        self.cache(known)
        for group, table in enumerate(known.tables):
            for block in reversed(table):
                self.release(group, block)
        del self.requests[request]

    def block_table(self, request, group):
        return list(self.known(request).tables[group.value])

    def num_free_blocks(self, group):
        return len(self.queues[self.homes[group.value]])

    def take(self, group):
        home = self.homes[group]
        self.require(self.queues[home], mk.PoolFull)
        block = self.queues[home].pop(0)
        self.evict(self.keys.pop((home, block), None))
        self.users[home, block] = 1
        return block

    def evict(self, key):
        self.hashes.pop(key, None)

    def share(self, group, block):
        home = self.homes[group]
        if block in self.queues[home]:
            self.queues[home].remove(block)
        self.users[home, block] += bool(block)

    def release(self, group, block):
        home = self.homes[group]
        self.users[home, block] -= bool(block)
        if block and not self.users[home, block]:
            self.queues[home].append(block)

    def atomically(self, action, *arguments):
        queues = {home: list(queue) for home, queue in self.queues.items()}
        requests = {
            name: Request(**vars(known) | {"tables": [list(table) for table in known.tables]})
            for name, known in self.requests.items()
        }
        before = queues, requests, self.users.copy(), dict(self.hashes), dict(self.keys)
        try:
            return action(*arguments)
        except mk.PoolFull:
            self.queues, self.requests, self.users, self.hashes, self.keys = before
            raise

    def known(self, request):
        self.require(request in self.requests, mk.UnknownRequest)
        return self.requests[request]

    def running(self, request):
        self.require(not self.known(request).preempted, mk.OutOfTurn)
        return self.requests[request]

    @staticmethod
    def require(condition, refusal):
        if not condition:
            raise refusal("refused")


class FreesWindowsLate(QueueAllocator):
    """At the request's next step."""

    def slide(self, known):
        pass

    def run(self, chunks):
        for known in self.requests.values():
            if not known.drafts and not known.preempted:
                super().slide(known)
        return super().run(chunks)


class FreesWindowsLater(QueueAllocator):
    """Once the request's next step has its blocks."""

    def slide(self, known):
        pass

    def run(self, chunks):
        batch = [self.requests[chunk.request] for chunk in chunks]
        earlier = [Request(known.tokens, known.tables) for known in batch]
        step = super().run(chunks)
        for known in earlier:
            super().slide(known)
        return step


class ReservesPrompt(QueueAllocator):
    """Full attention takes the prompt's blocks at admission, and shows them in its table."""

    def start(self, name, prompt, most):
        hit = super().start(name, prompt, most)
        for group, table in enumerate(self.requests[name].tables):
            while len(table) < self.reserved(self.requests[name], group):
                table.append(self.take(group))
        return hit

    def reserved(self, known, group):
        kept = self.groups[group]
        return ceil(known.prompt, kept.block_tokens) * (kept.keep == "all")

    def columns_kept(self, known, group):
        return max(super().columns_kept(known, group), self.reserved(known, group))

    def fork(self, request, child):
        super().fork(request, child)
        known = self.requests[child]
        known.prompt = 0
        for group, table in enumerate(known.tables):
            while len(table) > self.columns_kept(known, group):
                self.release(group, table.pop())


class ReservesUnseen(QueueAllocator):
    """It only takes the prompt's blocks off its count."""

    def num_free_blocks(self, group):
        owed = sum(
            max(0, ceil(known.prompt, kept.block_tokens) - len(table))
            for known in self.requests.values()
            for kept, table, home in zip(self.groups, known.tables, self.homes, strict=True)
            if kept.keep == "all" and home == self.homes[group.value]
        )
        return max(0, super().num_free_blocks(group) - owed)


class CachesAtEnd(QueueAllocator):
    def cache_so_far(self, known):
        pass


class LeavesTokenOnResume(QueueAllocator):
    def resumable(self, known):
        return max(0, len(known.tokens) - 1)


class HitNotTrimmed(QueueAllocator):
    """Full attention decides the hit alone."""

    def is_hit(self, prefix):
        full = [n for n, group in enumerate(self.groups) if group.keep == "all"]
        return all(self.has(group, prefix) for group in full or range(len(self.groups)))


class WindowRoundedDown(QueueAllocator):
    def needed(self, group, length):
        kept, right = self.groups[group], super().needed(group, length)
        return right[-((kept.span - 1) // kept.block_tokens) :] if kept.keep == "window" else right


class SharedNotCounted(QueueAllocator):
    def share(self, group, block):
        if not self.users[self.homes[group], block]:
            super().share(group, block)


class EvictedStaysHashed(QueueAllocator):
    def evict(self, key):
        pass


class Leaks(QueueAllocator):
    """A block that only a rejected draft reached is forgotten."""

    def rollback(self, request, tokens):
        self.release = lambda group, block: None
        try:
            super().rollback(request, tokens)
        finally:
            del self.release


def hashing(weak):
    """An allocator whose key is this function of each block's tokens."""

    def key(self, group, tokens, column):
        size = self.groups[group].block_tokens
        return group, tuple(weak(tokens[n * size :][:size]) for n in range(column + 1))

    return type("WeakKeys", (QueueAllocator,), {"key": key})


def backend(allocator, *limits):
    fields = {"block_ids": "own", "limits": limits, "allocator": staticmethod(allocator)}
    return type("Backend", (), fields)


def __getattr__(name):
    """`--backend queue_engine:Own.Leaks` is a backend with that allocator."""
    prefix, _, allocator = name.partition(".")
    if prefix != "Own":
        raise AttributeError(name)
    return backend(globals()[allocator])
