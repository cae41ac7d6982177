"""A case's events, for an allocator that makes its own choices.

The events were written for the reference's hits and its pool. This sends what a scheduler would,
to bring each request to where the reference has it: it computes what a hit lacks, and frees other
requests when the pool is full. So another valid choice never ends a case.
"""

from collections.abc import Collection, Generator, Iterator
from contextlib import suppress

from multikv_conformance.judges.allocate import Audited, Stepped, compare
from multikv_conformance.measures import pools_of
from multikv_conformance.trace.driver import Driver, event_name
from multikv_conformance.trace.ledger import History
from multikv_conformance.verdict.behaviours import model_kind
from multikv_conformance.verdict.finding import Notes
from multikv_contract import Admit, Batch, Chunk, Event, Fork, Free, Outcome, Preempt
from multikv_reference.allocate import ListAllocator


class _NoRoom(Exception):
    """The pool is full, and no other request can give way."""


class Follower:
    """Its methods yield steps, which the caller must run before going on."""

    def __init__(self, audited: Audited, limits: Collection[str], notes: Notes) -> None:
        self._audited, self._limits, self._notes = audited, limits, notes
        self._requests, plan = audited.driver.requests, audited.plan
        self._reference = Driver(plan, ListAllocator(plan, audited.options))
        self._wanted: dict[str, History] = {}  # the reference's requests before this event
        self._number = 0
        self._event: Event | None = None
        self._ended: list[tuple[int, ...]] = []
        self._hit = self._due = self._most_used = 0

    def apply(self, number: int, event: Event) -> Iterator[Stepped]:
        self._number, self._event, self._wanted = number, event, dict(self._reference.requests)
        right, plan = self._reference.apply(event).outcome, self._audited.plan
        used = (p.num_blocks - 1 - right["free"][p.groups[0]] for p in pools_of(plan) if p.groups)
        self._most_used = max(self._most_used, sum(used))
        if "error" in right:
            with suppress(_NoRoom):
                yield from self._attempt(event, right["error"])
            return
        try:
            yield from self._carry_out(event, right)
        except _NoRoom:
            self._notes.skipped["a request alone outgrew the pool, so an event was left out"] += 1

    def finish(self) -> None:
        audited = self._audited
        for name in list(self._requests):
            list(self._read_hit(name))  # audited, and of no use to a store
        audited.finish()
        model = model_kind(audited.plan.groups)
        self._notes.measure("reuse", model, self._hit, self._due)
        self._notes.measure("density", model, self._most_used, audited.audit.most_used)

    def _attempt(self, event: Event, error: str) -> Iterator[Stepped]:
        """What the reference refuses. If only its pool was full, either answer is right."""
        alone = isinstance(event, Batch) and len(event.chunks) == 1
        if self._audited.scheduled and not (alone and error == "pool_full"):
            return
        if isinstance(event, Fork) and "no_fork" in self._limits:
            return
        yield from self._align_all(_names(event))
        for each in self._passes(event):
            if "error" in (yield from self._ask(each, None if error == "pool_full" else error)):
                return

    def _carry_out(self, event: Event, right: Outcome) -> Iterator[Stepped]:
        if isinstance(event, Free):
            yield from self._free(event.request)
        elif isinstance(event, Batch):
            yield from self._step(event)
        elif isinstance(event, Fork) and (self._audited.scheduled or "no_fork" in self._limits):
            return  # the child is computed anew when an event names it
        else:
            yield from self._align_all(_names(event))
            outcome = yield from self._send(event, _names(event))
            if isinstance(event, Admit) and self._could_hit(event.prompt[: right["hit"]]):
                self._hit += min(outcome["hit"], right["hit"])
                self._due += right["hit"]

    def _could_hit(self, prefix: tuple[int, ...]) -> bool:
        """Whether the allocator's declared way of caching could have kept it."""
        if "caches_at_end" not in self._limits:
            return "no_prefix_caching" not in self._limits
        keeps_all = all(group.keep == "all" for group in self._audited.plan.groups)
        return prefix in (tokens[: len(prefix)] if keeps_all else tokens for tokens in self._ended)

    def _step(self, batch: Batch) -> Iterator[Stepped]:
        """Together if there is room, and otherwise one by one."""
        if not self._audited.scheduled:
            with suppress(_NoRoom):
                yield from self._align_all(_names(batch))
                yield from self._send(batch, _names(batch))
                return
        for chunk in batch.chunks:
            yield from self._align_all([chunk.request])
            yield from self._grow(chunk, [chunk.request])

    def _align_all(self, names: list[str]) -> Iterator[Stepped]:
        for name in dict.fromkeys(names):
            yield from self._align(name, names)

    def _align(self, name: str, kept: list[str]) -> Iterator[Stepped]:
        """Brings a request to its state before the event. The `kept` ones do not give way."""
        wanted, has = self._wanted.get(name), self._requests.get(name)
        if _state(wanted) == _state(has):
            return
        if wanted is None:
            yield from self._free(name)
            return
        # Drafts follow a token that is none, in one chunk.
        tokens, last = wanted.tokens, wanted.drafts and wanted.drafts + 1
        certain = tokens[: len(tokens) - last]
        if has is None or _state(has) != (certain[: len(has.tokens)], 0, False):
            yield from self._free(name)
            prompt = (tokens + wanted.prompt[len(tokens) :])[: len(certain) + 1]
            yield from self._send(Admit(name, prompt or (0,)), kept)
        most = self._audited.options.step_tokens
        for start in range(len(self._requests[name].tokens), len(certain), most):
            yield from self._grow(Chunk(name, certain[start : start + most]), kept)
        if last:
            yield from self._grow(Chunk(name, tokens[-last:], wanted.drafts), kept)
        if wanted.preempted:
            yield from self._send(Preempt(name), kept)

    def _free(self, name: str) -> Iterator[Stepped]:
        if name in self._requests:
            yield from self._read_hit(name)
            self._ended.append(self._requests[name].tokens)
            yield from self._ask(Free(name))

    def _read_hit(self, name: str) -> Iterator[Stepped]:
        """A wrong hit shows only in a step, so one that has had none gets a token."""
        has = self._requests[name]
        if not has.preempted and 0 < has.hit == len(has.tokens) < len(has.prompt):
            yield from self._ask(Batch((Chunk(name, (has.prompt[has.hit],)),)))

    def _grow(self, chunk: Chunk, kept: list[str]) -> Iterator[Stepped]:
        for each in self._passes(Batch((chunk,))):
            yield from self._send(each, kept)

    def _passes(self, event: Event) -> Iterator[Event]:
        """Each pass must have run before the next is asked for."""
        scheduled = self._audited.scheduled
        if scheduled is not None and isinstance(event, Batch):
            (rest,) = event.chunks
            while (length := scheduled.next_pass(rest)) < len(rest.tokens):
                assert 0 < length < len(rest.tokens) - rest.drafts, f"a pass of {length} tokens"
                yield Batch((Chunk(rest.request, rest.tokens[:length]),))
                rest = Chunk(rest.request, rest.tokens[length:], rest.drafts)
            event = Batch((rest,))
        yield event

    def _send(self, event: Event, kept: list[str]) -> Generator[Stepped, None, Outcome]:
        """While the pool is full, the youngest request that is not `kept` is freed."""
        while "error" in (outcome := (yield from self._ask(event))):
            others = [n for n, has in self._requests.items() if n not in kept and not has.preempted]
            if not others:
                raise _NoRoom
            yield from self._ask(Free(others[-1]))
        return outcome

    def _ask(self, event: Event, error: str | None = None) -> Generator[Stepped, None, Outcome]:
        """Without an `error` that it must give, it may give only `pool_full`."""
        subject = event_name(self._number, event, scripted=event == self._event)
        answer = self._audited.ask(subject, event)
        if error or answer.outcome.get("error") != "pool_full" or isinstance(event, Free | Preempt):
            compare(subject, {"error": error}, answer.outcome)
        yield from self._audited.judge(subject, answer)
        return answer.outcome


def _state(history: History | None) -> tuple[tuple[int, ...], int, bool] | None:
    return (history.tokens, history.drafts, history.preempted) if history else None


def _names(event: Event) -> list[str]:
    if isinstance(event, Batch):
        return [chunk.request for chunk in event.chunks]
    return [event.request, event.child] if isinstance(event, Fork) else [event.request]
