"""The allocate level: a backend's allocator in lockstep with the reference, under audit."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, cast, runtime_checkable

from multikv_conformance.judges.answers import check_answer, check_full, check_unchanged
from multikv_conformance.judges.audit import Audit
from multikv_conformance.judges.diagnosis import allocator_shapes
from multikv_conformance.measures import pools_of
from multikv_conformance.trace.driver import Answer, Driver, event_name
from multikv_conformance.trace.ledger import History
from multikv_conformance.trace.recorder import Recorder
from multikv_conformance.verdict.finding import Path, differences, field_name, mismatch
from multikv_contract import (
    Admit,
    Allocator,
    Batch,
    Chunk,
    Event,
    Fork,
    Free,
    Options,
    Outcome,
    Plan,
    Step,
    trace,
)
from multikv_reference.allocate import ListAllocator

_RULES = {
    "error": "An event is refused with the first error that applies, and otherwise not at all.",
    "hit": "A hit is the longest prefix, in whole blocks of every group, that every group has.",
    "starts": "A chunk starts at its request's length.",
    "tables": "Blocks are taken and released in the order that docs/life-cycle.md states.",
    "slots": "A slot follows from the token's position, and its group's table and block size.",
    "copies": "A shared or filed block is copied before it is written.",
    "free": "A block is free as soon as no request needs it, and not before.",
}


@dataclass(frozen=True)
class Stepped:
    """A step for the store to run. `fresh` are the (group, block) that hold nothing yet."""

    subject: str
    chunks: tuple[Chunk, ...]
    step: Step
    histories: list[History]
    fresh: list[tuple[int, int]]


class Parted(Exception):
    """An allocator with its own block ids rightly differs, so later events no longer apply."""


@runtime_checkable
class Scheduled(Protocol):
    """An allocator with its own block ids, which gets only what an engine's scheduler would send.

    A step reaches it in passes of one request each, and a fork as a new request with the parent's
    tokens. Misuse does not reach it. Its passes file blocks sooner, so its hits may be longer than
    the reference's. It may release blocks as it refuses; `Recorder` says what else it may do.
    """

    def next_pass(self, chunk: Chunk) -> int:
        """How many of the chunk's tokens the next step takes. Drafts go with the last pass."""


class Lockstep:
    """With `exact`, every outcome must be the reference's. Without, the audit alone judges."""

    def __init__(
        self,
        plan: Plan,
        options: Options,
        allocator: Allocator,
        audit: Callable[[trace.Header], Audit],
        *,
        exact: bool,
    ) -> None:
        self._plan, self._options, self._exact = plan, options, exact
        self.model = ListAllocator(plan, options)
        self.reference = Driver(plan, self.model)
        self._driver = Driver(plan, allocator)
        self._scheduled = allocator if isinstance(allocator, Scheduled) and not exact else None
        self._recorder = Recorder(plan, options, self._driver, scheduled=bool(self._scheduled))
        self._audit = audit(self._recorder.header)
        self.answers: list[Answer] = []  # the reference's

    def apply(self, event: Event, golden: Outcome | None = None) -> Iterator[Stepped]:
        """Judges one event. The caller must run each step that this yields before going on."""
        subject = event_name(len(self.answers), event)
        self.answers.append(self.reference.apply(event))
        expected = self.answers[-1].outcome
        if self._scheduled is not None and not _would_be_scheduled(event, expected):
            return
        if self._scheduled is not None and isinstance(event, Fork):
            yield from self._recompute(subject, event)
            return
        passes = self._passes(event)
        answer = self._driver.ask(next(passes))
        if self._exact:
            whole = cast(Outcome, {"error": None, "hit": None} | dict(expected))
            self._compare(subject, whole if golden is None else golden, answer.outcome)
        errors = expected.get("error"), answer.outcome.get("error")
        if set(errors) != {"pool_full", None}:
            self._compare(subject, cast(Outcome, {"error": errors[0]}), answer.outcome)
        yield from self._audited(subject, answer)
        hits = expected.get("hit", 0), answer.outcome.get("hit", 0)
        may_be_longer = self._scheduled is not None and hits[1] > hits[0]
        if errors[0] == errors[1] and not may_be_longer and self._hits_must_agree():
            self._compare(subject, {"hit": hits[0]}, {"hit": hits[1]})
        if errors[0] != errors[1]:
            raise Parted
        if errors[0] is None and isinstance(event, Batch):
            yield from self._run(subject, passes)
        elif not isinstance(event, Batch) and hits[0] != hits[1]:
            yield from self._catch_up(subject, event.request, hits[0])

    def finish(self) -> None:
        """Frees every request: the audit then requires that all blocks are back."""
        for name in list(self._driver.requests):
            self._check(f"the end (free {name})", self._driver.ask(Free(name)))
        self._audit.see(trace.Idle())

    def _check(self, subject: str, answer: Answer) -> None:
        check_answer(subject, answer, self._driver, self._options)
        self._driver.record(answer)
        self._audit.shadow.place, before = subject, self._recorder.tables
        records = list(self._recorder.records(answer))
        if "error" in answer.outcome:
            after = self._recorder.tables
            check_unchanged(subject, before, after, may_release=bool(self._scheduled))
            check_full(subject, answer, self._driver, self._plan)
        for record in records:
            self._audit.see(record)

    def _audited(self, subject: str, answer: Answer) -> Iterator[Stepped]:
        self._check(subject, answer)
        if isinstance(answer.event, Batch) and answer.step is not None:
            chunks = answer.event.chunks
            histories = [self._driver.requests[chunk.request] for chunk in chunks]
            yield Stepped(subject, chunks, answer.step, histories, self._recorder.fresh)

    def _hits_must_agree(self) -> bool:
        """Where snapshots are taken, and what is evicted, is an allocator's own choice.

        So is, for a scheduled one, a hit on a window of one token, which needs no block at all.
        """
        if self._scheduled and any((g.keep, g.span) == ("window", 1) for g in self._plan.groups):
            return False
        snapshots = any(group.keep in ("ring", "state") for group in self._plan.groups)
        smallest = min(pool.num_blocks for pool in pools_of(self._plan))
        return not snapshots and self._recorder.taken < smallest

    def _catch_up(self, subject: str, request: str, length: int) -> Iterator[Stepped]:
        """Brings a request from its own hit to the reference's `length`."""
        if len(self._driver.requests[request].tokens) > length:
            yield from self._fall_back(subject, request, length)
        history, most = self._driver.requests[request], self._options.step_tokens
        for start in range(len(history.tokens), length, most):
            tokens = history.prompt[start : min(start + most, length)]
            yield from self._run(subject, self._passes(Batch((Chunk(request, tokens),))))

    def _fall_back(self, subject: str, request: str, length: int) -> Iterator[Stepped]:
        """Reads a hit longer than `length` with one token, and starts again on a shorter prompt."""
        history = self._driver.requests[request]
        following = history.prompt[len(history.tokens) :][:1]
        steps = self._run(subject, [Batch((Chunk(request, following),))] if following else [])
        if self._scheduled is None:
            list(steps)  # audited, and of no use to a store
            raise Parted
        yield from steps
        yield from self._run(subject, [Free(request), Admit(request, history.prompt[: length + 1])])

    def _recompute(self, subject: str, fork: Fork) -> Iterator[Stepped]:
        parent = self._driver.requests[fork.request]
        prompt = parent.tokens or parent.prompt[:1] or (0,)
        yield from self._run(subject, [Admit(fork.child, prompt)])
        yield from self._catch_up(subject, fork.child, len(parent.tokens))

    def _passes(self, event: Event) -> Iterator[Event]:
        """Each pass must have run before the next is asked for."""
        if self._scheduled is None or not isinstance(event, Batch):
            yield event
            return
        for rest in event.chunks:
            while (length := self._scheduled.next_pass(rest)) < len(rest.tokens):
                assert 0 < length < len(rest.tokens) - rest.drafts, f"a pass of {length} tokens"
                yield Batch((Chunk(rest.request, rest.tokens[:length]),))
                rest = Chunk(rest.request, rest.tokens[length:], rest.drafts)
            yield Batch((rest,))

    def _run(self, subject: str, events: Iterable[Event]) -> Iterator[Stepped]:
        """Events that the reference does not see."""
        for event in events:
            answer = self._driver.ask(event)
            yield from self._audited(subject, answer)
            if "error" in answer.outcome:
                raise Parted

    def _compare(self, subject: str, expected: Outcome, got: Outcome) -> None:
        for path, wanted, given in differences(expected, got):
            if path[0] != "error" and "error" in got and "error" not in expected:
                path, wanted, given = ("error",), None, got["error"]
            rule = self._diagnose(path, given) + _RULES[str(path[0])]
            raise mismatch("allocate", subject, _field(path), wanted, given, rule)

    def _diagnose(self, path: Path, got: Any) -> str:
        right = self.answers[-1]
        shapes = allocator_shapes(self._plan, self.model, right.event, right.outcome, path, got)
        return next((f"{shape} " for shape in shapes), "")


def _would_be_scheduled(event: Event, expected: Outcome) -> bool:
    """Of what the reference refuses, a scheduler tries only one request's step in a full pool."""
    alone = isinstance(event, Batch) and len(event.chunks) == 1
    return "error" not in expected or (expected["error"] == "pool_full" and alone)


def _field(path: Path) -> str:
    """
    >>> _field(("tables", 1, 0, 3)), _field(("slots", 2, 5))
    ('table of group 1, chunk 0, column 3', 'slot in group 2, token 5')
    """
    words = {
        "tables": ("table of group", "chunk", "column"),
        "slots": ("slot in group", "token"),
        "free": ("free blocks of group",),
    }.get(str(path[0]))
    if words is None or len(path) == 1:
        return field_name(path)
    return ", ".join(f"{word} {number}" for word, number in zip(words, path[1:], strict=False))
