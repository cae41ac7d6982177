"""A scheduler over any allocator. docs/traces.md states these rules in words."""

from dataclasses import dataclass, field
from math import lcm
from typing import Literal

from multikv_contract import (
    Allocator,
    Chunk,
    GroupId,
    Options,
    Plan,
    PoolFull,
    Serving,
    Step,
    Submit,
    Tick,
    Turn,
    trace,
)
from multikv_reference import tracing
from multikv_reference.sizes import pool_of

_PADDED_TO = 4  # a step's tokens, as for a captured graph
_FIRST_KEY = 2**30  # above any real token


@dataclass(eq=False)
class Job:
    """A request. `turns` are those that it has yet to answer, and `tokens` all that it knows."""

    given: Submit
    turns: list[Turn]
    tokens: list[int]
    output: list[int] = field(default_factory=list)
    computed: int = 0
    sampling: bool = False  # a step in flight samples its next token
    loads: bool = False  # it has yet to try its load
    private: bool = False  # nobody else may hit its blocks
    ended: bool = False

    @property
    def name(self) -> str:
        return self.given.request


@dataclass(frozen=True)
class Sample:
    """What a step in flight will give: `right` of its `drafts` are accepted."""

    job: Job
    right: int
    drafts: int
    lookahead: int


class ListScheduler:
    """First come, first served. When the pool is full, the youngest request is preempted."""

    def __init__(self, allocator: Allocator, plan: Plan, options: Options, serving: Serving):
        self._allocator, self._plan, self._options = allocator, plan, options
        self._serving = serving
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._loading: list[Job] = []
        self._sending: list[Job] = []
        self._in_flight: list[list[Sample]] = []  # the oldest step first
        self._stepped = False
        self._resets = 0
        self._keys: dict[object, int] = {}
        self._tables: tracing.Tables = {}
        self._trace: list[trace.Record] = []
        paged = all(group.keep not in ("ring", "state") for group in plan.groups)
        unit = lcm(*(group.block_tokens for group in plan.groups))
        self.header = trace.Header(
            pools=tracing.pools(plan),
            groups=tracing.groups(plan, options),
            steps_in_flight=serving.steps_in_flight,
            late_free=serving.transfers,
            reuse=trace.Reuse(unit) if options.prefix_caching and paged else None,
        )

    def submit(self, request: Submit) -> None:
        job = Job(request, request.answers(), list(request.prompt))
        has_remote = request.remote > 0 and len(request.prompt) > 1 and request.max_hit is None
        job.loads = has_remote and self._serving.transfers
        self._waiting.append(job)

    def abort(self, request: str) -> None:
        for job in self._waiting + self._running + self._loading:
            if job.name == request and not job.ended:
                self._end(job, "aborted")

    def tick(self, tick: Tick) -> list[trace.Record]:
        full = len(self._in_flight) == self._serving.steps_in_flight
        if self._in_flight and (full or not self._stepped):
            self._trace.append(trace.Done())
            for sample in self._in_flight.pop(0):
                self._accept(sample)
        for job in self._loading + self._sending:
            if job.name in tick.finish + tick.fail:
                self._end_transfer(job, failed=job.name in tick.fail and job in self._loading)
        if tick.reset and not self._serving.transfers:
            self._reset()
        self._stepped = self._admit() and self._step(tick.accept or (0,))
        for job in self._running + self._loading:
            self._report_tables(job)
        groups = {pool_of(self._plan, g): GroupId(g) for g in range(len(self._plan.groups))}
        free = [self._allocator.num_free_blocks(groups[pool]) for pool in sorted(groups)]
        lines, self._trace = [*self._trace, trace.Free(tuple(free))], []
        return lines

    def _admit(self) -> bool:
        """Starts waiting requests in order, while the step has room.

        A load is not ordered with the device, so it waits until no step is in flight. Returns
        False to hold the next step back for it.
        """
        while self._waiting and len(self._running + self._loading) < self._serving.max_requests:
            job = self._waiting[0]
            wanted = [len(j.tokens) - j.computed for j in self._running if not j.sampling]
            if sum(wanted) + len(wanted) * self._options.draft_tokens >= self._options.step_tokens:
                break
            if job.loads and self._in_flight:
                return False
            job.private = job.loads
            most = len(job.tokens) if job.given.max_hit is None else job.given.max_hit + 1
            most = 1 if job.loads else most  # a hit leaves a token of what is admitted
            try:
                job.computed = self._allocator.admit(job.name, self._keyed(job, job.tokens)[:most])
            except PoolFull:
                break
            if job.loads and not self._load(job):
                break
            (self._loading if job.private else self._running).append(self._waiting.pop(0))
            self._report_tables(job)
        return True

    def _load(self, job: Job) -> bool:
        """Takes the blocks for a remote prefix, if they are there. It leaves a token to compute."""
        end, most = min(job.given.remote, len(job.tokens) - 1), self._options.step_tokens
        keys = self._keyed(job, job.tokens[:end])
        try:
            for start in range(job.computed, end, most):
                self._allocator.step([Chunk(job.name, keys[start : start + most])])
        except PoolFull:
            self._allocator.free(job.name)
            return False
        for each in (*self._running, *self._loading, job):
            self._report_tables(each)
        tables = enumerate(zip(self._plan.groups, self._tables[job.name], strict=True))
        states = tuple((n, table[0]) for n, (group, table) in tables if group.keep == "state")
        self._trace.append(trace.Load(job.name, 0, end, states))
        job.computed, job.loads = end, False
        return True

    def _end_transfer(self, job: Job, *, failed: bool) -> None:
        """Only now may the blocks of an ended request be freed. A failed load is computed here."""
        self._trace.append(trace.Arrived(job.name, 0 if failed else None))
        (self._loading if job in self._loading else self._sending).remove(job)
        if job.ended:
            self._allocator.free(job.name)
        else:
            self._running.append(job)
            if failed:
                self._preempt(job, for_room=False)

    def _step(self, accept: tuple[int, ...]) -> bool:
        """Runs every request that is not waiting for its token. Returns whether there was one."""
        while batch := self._batch(accept):
            keyed = [
                Chunk(c.request, self._keyed(s.job, c.tokens, s.job.computed), c.drafts)
                for c, s in batch
            ]
            try:
                step = self._allocator.step(keyed)
            except PoolFull:
                self._preempt(self._running[-1], for_room=True)
                continue
            for job in self._running + self._loading:  # an allocator may release their blocks now
                if all(sample.job is not job for _, sample in batch):
                    self._report_tables(job)
            self._report_step(batch, step)
            for chunk, sample in batch:
                sample.job.computed += len(chunk.tokens) - chunk.drafts
                sample.job.sampling = sample.job.computed == len(sample.job.tokens)
                self._report_tables(sample.job)
            self._in_flight.append([sample for _, sample in batch if sample.job.sampling])
            return True
        return False

    def _batch(self, accept: tuple[int, ...]) -> list[tuple[Chunk, Sample]]:
        """A chunk that reaches a request's last token goes on with drafts, and then lookahead.

        To the allocator, lookahead slots are drafts that are always rejected.
        """
        batch: list[tuple[Chunk, Sample]] = []
        budget = self._options.step_tokens
        for job in self._running:
            tokens = job.tokens[job.computed :][:budget]
            if job.sampling or not tokens:
                continue
            end, spare = job.computed + len(tokens), 0
            if end == len(job.tokens):
                room = min(self._options.max_len - end, budget - len(tokens))
                spare = min(self._options.draft_tokens, room)
            lookahead = min(self._serving.lookahead, spare)
            coming = (job.turns[0].prompt + job.turns[0].output)[end:]
            right = min(accept[len(batch) % len(accept)], spare - lookahead, len(coming) - 1)
            wrong = coming[right] ^ 1
            tokens += [*coming[:right], *[wrong] * (spare - right)] if spare else []
            sample = Sample(job, right, spare - lookahead, lookahead)
            batch.append((Chunk(job.name, tuple(tokens), spare), sample))
            budget -= len(tokens)
        return batch

    def _accept(self, sample: Sample) -> None:
        """A step has ended: the request gains its right drafts, and one sampled token."""
        job, rejected = sample.job, sample.drafts - sample.right
        self._allocator.rollback(job.name, rejected + sample.lookahead)
        self._trace.append(trace.Rollback(job.name, rejected))
        self._report_tables(job)
        whole = job.turns[0].prompt + job.turns[0].output
        gained = whole[job.computed :][: sample.right + 1]
        job.tokens, job.output = [*job.tokens, *gained], [*job.output, *gained]
        job.computed, job.sampling = job.computed + sample.right, False
        if len(job.tokens) == len(whole):
            job.turns.pop(0)
            if job.turns:
                job.tokens, given = list(job.turns[0].prompt), job.given
                identity = given.adapter, given.salt, given.media, given.max_hit
                self._trace.append(trace.Request(job.name, tuple(job.tokens), *identity))
            else:
                self._end(job, "finished")

    def _end(self, job: Job, reason: Literal["finished", "aborted"]) -> None:
        """The device runs steps in order, so blocks that one in flight uses may be freed."""
        job.ended = True
        if job in self._waiting:
            self._waiting.remove(job)
        elif job in self._running:
            self._leave(job)
            if reason == "finished" and job.given.sends and self._serving.transfers:
                self._trace.append(trace.Send(job.name, job.computed))
                self._sending.append(job)
            else:
                self._allocator.free(job.name)
        self._trace.append(trace.End(job.name, reason, tuple(job.output)))

    def _preempt(self, job: Job, *, for_room: bool) -> None:
        self._leave(job)
        self._allocator.free(job.name)
        self._trace.append(trace.Release(job.name, for_room))
        self._waiting.insert(0, job)

    def _leave(self, job: Job) -> None:
        """What a step in flight samples for it is dropped."""
        self._running.remove(job)
        self._in_flight = [[s for s in step if s.job is not job] for step in self._in_flight]
        job.sampling = False
        del self._tables[job.name]

    def _reset(self) -> None:
        for job in self._running[::-1]:
            self._preempt(job, for_room=False)
        self._resets += 1
        self._trace.append(trace.Reset())

    def _keyed(
        self, job: Job, tokens: list[int] | tuple[int, ...], start: int = 0
    ) -> tuple[int, ...]:
        """An allocator knows only tokens, so a token that carries identity gets a key of its own.

        The first carries the adapter and the salt; a placeholder, its part of the media. A loaded
        prefix is private, for it is in the prefix cache before it has arrived.
        """
        keys = []
        for position, token in enumerate(tokens, start):
            identity: list[object] = []
            if position == 0:
                private = job.name if job.private else None
                identity += [job.given.adapter, job.given.salt, private, self._resets]
            for media in job.given.media:
                if media.offset <= position < media.offset + media.length:
                    identity += [media.id, position - media.offset]
            if any(identity):
                token = self._keys.setdefault((token, *identity), _FIRST_KEY + len(self._keys))
            keys.append(token)
        return tuple(keys)

    def _report_step(self, batch: list[tuple[Chunk, Sample]], step: Step) -> None:
        """Copies come first, then new blocks are zeroed. Padding goes to block 0."""
        plan, chunks = self._plan, [chunk for chunk, _ in batch]
        during = tracing.step_tables(chunks, step)
        self._trace += tracing.changed_tables(self._tables, during)
        self._trace += tracing.copies(plan, step)
        for group, block in tracing.fresh_blocks(plan, self._tables, during, step):
            self._trace.append(trace.Zero((block,), pool_of(plan, group)))
        self._tables |= during
        traced = tuple(tracing.traced_chunks(plan, chunks, step, [s.lookahead for _, s in batch]))
        is_padded = sum(len(chunk.tokens) for chunk in traced) % _PADDED_TO > 0
        padding = tuple((group, 0) for group in range(len(plan.groups)) if is_padded)
        self._trace.append(trace.Step(traced, padding))

    def _report_tables(self, job: Job) -> None:
        groups = map(GroupId, range(len(self._plan.groups)))
        now = {job.name: [self._allocator.block_table(job.name, group) for group in groups]}
        self._trace += tracing.changed_tables(self._tables, now)
        self._tables |= now
