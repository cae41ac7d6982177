"""The allocate level: a backend's allocator in lockstep with the reference, under audit."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from multikv_conformance.judges.answers import check_answer, check_full, check_unchanged
from multikv_conformance.judges.audit import Audit
from multikv_conformance.judges.diagnosis import allocator_shapes
from multikv_conformance.trace.driver import Answer, Driver, event_name
from multikv_conformance.trace.ledger import History
from multikv_conformance.trace.recorder import Recorder
from multikv_conformance.verdict.finding import Path, differences, field_name, mismatch
from multikv_contract import (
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
_FREE_OF_IDS = ("error", "hit", "starts")


@dataclass(frozen=True)
class Stepped:
    """A step for the store to run. `fresh` are the (group, block) that hold nothing yet."""

    subject: str
    chunks: tuple[Chunk, ...]
    step: Step
    histories: list[History]
    fresh: list[tuple[int, int]]


@runtime_checkable
class Scheduled(Protocol):
    """An allocator with its own block ids, which gets only what an engine's scheduler would send.

    A step reaches it in passes of one request each, and a fork as a new request with the parent's
    tokens. Misuse does not reach it. `Recorder` says what else it may do.
    """

    def next_pass(self, chunk: Chunk) -> int:
        """How many of the chunk's tokens the next step takes. Drafts go with the last pass."""


class Audited:
    """An allocator whose every answer is audited. With `own`, its block ids are its own choice."""

    def __init__(
        self,
        plan: Plan,
        options: Options,
        allocator: Allocator,
        audit: Callable[[trace.Header], Audit],
        *,
        own: bool,
    ) -> None:
        self.plan, self.options, self.own = plan, options, own
        self.driver = Driver(plan, allocator)
        self.scheduled = allocator if isinstance(allocator, Scheduled) and own else None
        self._recorder = Recorder(
            plan, options, self.driver, own=own, scheduled=bool(self.scheduled)
        )
        self.audit = audit(self._recorder.header)

    def ask(self, subject: str, event: Event) -> Answer:
        try:
            return self.driver.ask(event)
        except Exception as error:
            error.add_note(f"in {subject}")
            raise

    def judge(self, subject: str, answer: Answer) -> list[Stepped]:
        """The step that it gave, if any. A store must run that before the next is judged."""
        driver, before = self.driver, self._recorder.tables
        check_answer(subject, answer, driver, self.options)
        driver.record(answer)
        self.audit.shadow.place = subject
        if isinstance(answer.event, Fork) and "error" not in answer.outcome:
            self.audit.forks.add(answer.event.child)
        records = list(self._recorder.records(answer))
        if "error" in answer.outcome:
            after = self._recorder.tables
            check_unchanged(subject, before, after, may_release=self.own)
            check_full(subject, answer, driver, self.plan, self.options)
        for record in records:
            self.audit.see(record)
        if all(history.preempted for history in driver.requests.values()):
            self.audit.require_all_counted()
        if not isinstance(answer.event, Batch) or answer.step is None:
            return []
        chunks = answer.event.chunks
        histories = [driver.requests[chunk.request] for chunk in chunks]
        return [Stepped(subject, chunks, answer.step, histories, self._recorder.fresh)]

    def finish(self) -> None:
        """Frees every request: the audit then requires that all blocks are back."""
        for name in list(self.driver.requests):
            subject = f"the end (free {name})"
            self.judge(subject, self.ask(subject, Free(name)))
        self.audit.see(trace.Idle())


class Lockstep:
    """Events go to an allocator as they stand, and each outcome must be the expected one."""

    def __init__(self, audited: Audited, golden: list[Outcome] | None) -> None:
        self._audited, self._golden = audited, golden
        self._model = ListAllocator(audited.plan, audited.options)
        self._reference = Driver(audited.plan, self._model)

    def apply(self, number: int, event: Event) -> Iterator[Stepped]:
        """The caller must run each step that this yields before going on."""
        audited, subject = self._audited, event_name(number, event)
        right, answer = self._reference.apply(event).outcome, audited.ask(subject, event)
        golden = self._golden and self._golden[number]
        expected: dict[str, Any] = dict(golden or {"error": None, "hit": None} | dict(right))
        if audited.own:
            expected = {key: expected[key] for key in _FREE_OF_IDS if key in expected}
        else:
            expected.setdefault("error", right.get("error"))

        def diagnose(path: Path, got: Any) -> Iterator[str]:
            return allocator_shapes(audited.plan, self._model, event, right, path, got)

        paths = [key for key in expected if key != "free"]
        compare(subject, {key: expected[key] for key in paths}, answer.outcome, diagnose)
        steps = audited.judge(subject, answer)  # it names the block, where a count cannot
        compare(subject, expected, answer.outcome, diagnose)
        yield from steps

    def finish(self) -> None:
        self._audited.finish()


def compare(
    subject: str,
    expected: dict[str, Any],
    got: Outcome,
    diagnose: Callable[[Path, Any], Iterable[str]] = lambda path, got: (),
) -> None:
    for path, wanted, given in differences(expected, got):
        if path[0] != "error" and "error" in got and not expected.get("error"):
            path, wanted, given = ("error",), None, got["error"]
        rule = next((f"{shape} " for shape in diagnose(path, given)), "") + _RULES[str(path[0])]
        raise mismatch("allocate", subject, _field(path), wanted, given, rule)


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
