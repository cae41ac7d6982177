"""The allocate level: a backend's allocator in lockstep with the reference, under audit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from multikv_conformance.judges.audit import Audit
from multikv_conformance.judges.driver import Answer, Driver, event_name
from multikv_conformance.judges.finding import Path, differences, field_name, mismatch
from multikv_conformance.judges.ledger import History
from multikv_conformance.judges.measures import pools_of
from multikv_contract import Allocator, Batch, Chunk, Event, Free, Options, Outcome, Plan, Step
from multikv_reference.allocate import ListAllocator

_RULES = {
    "error": "An event is refused with the first error that applies, and otherwise not at all.",
    "hit": "A hit is the longest prefix, in whole blocks of every group, that every group has.",
    "starts": "A chunk starts at its request's length.",
    "tables": "Blocks are taken and released in the order that docs/life-cycle.md states.",
    "slots": "A slot follows from the group's own table and block size.",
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


class Lockstep:
    """With `exact`, every outcome must be the reference's. Without, the audit alone judges."""

    def __init__(self, plan: Plan, options: Options, allocator: Allocator, *, exact: bool) -> None:
        self._plan, self._options, self._exact = plan, options, exact
        self.model = ListAllocator(plan, options)
        self.reference = Driver(plan, self.model)
        self._driver = Driver(plan, allocator)
        self._audit = Audit(plan, options, self._driver)
        self.answers: list[Answer] = []  # the reference's

    def apply(self, event: Event, golden: Outcome | None = None) -> Iterator[Stepped]:
        """Judges one event. The caller must run each step that this yields before going on."""
        subject = event_name(len(self.answers), event)
        self.answers.append(self.reference.apply(event))
        expected, answer = self.answers[-1].outcome, self._driver.ask(event)
        if self._exact:
            whole = cast(Outcome, {"error": None, "hit": None} | dict(expected))
            self._compare(subject, whole if golden is None else golden, answer.outcome)
        errors = expected.get("error"), answer.outcome.get("error")
        if set(errors) != {"pool_full", None}:
            self._compare(subject, cast(Outcome, {"error": errors[0]}), answer.outcome)
        yield from self._audited(subject, answer)
        hits = expected.get("hit", 0), answer.outcome.get("hit", 0)
        if errors[0] == errors[1] and self._hits_must_agree():
            self._compare(subject, {"hit": hits[0]}, {"hit": hits[1]})
        if errors[0] != errors[1] or hits[0] < hits[1]:
            raise Parted
        if not isinstance(event, Batch) and hits[1] < hits[0]:
            yield from self._catch_up(subject, event.request, hits[0])

    def finish(self) -> None:
        """Frees every request: the audit then requires that all blocks are back."""
        for name in list(self._driver.requests):
            self._audit.check(f"the end (free {name})", self._driver.ask(Free(name)))

    def _audited(self, subject: str, answer: Answer) -> Iterator[Stepped]:
        self._audit.check(subject, answer)
        if isinstance(answer.event, Batch) and answer.step is not None:
            chunks = answer.event.chunks
            histories = [self._driver.requests[chunk.request] for chunk in chunks]
            yield Stepped(subject, chunks, answer.step, histories, self._audit.fresh)

    def _hits_must_agree(self) -> bool:
        """Where snapshots are taken, and what is evicted, is an allocator's own choice."""
        snapshots = any(group.keep in ("ring", "state") for group in self._plan.groups)
        smallest = min(pool.num_blocks for pool in pools_of(self._plan))
        return not snapshots and self._audit.taken < smallest

    def _catch_up(self, subject: str, request: str, length: int) -> Iterator[Stepped]:
        """After a shorter hit than the reference's, computes the difference."""
        history, most = self._driver.requests[request], self._options.step_tokens
        for start in range(len(history.tokens), length, most):
            tokens = history.prompt[start : min(start + most, length)]
            answer = self._driver.ask(Batch((Chunk(request, tokens),)))
            yield from self._audited(subject, answer)
            if "error" in answer.outcome:
                raise Parted

    def _compare(self, subject: str, expected: Outcome, got: Outcome) -> None:
        for path, wanted, given in differences(expected, got):
            if path[0] != "error" and "error" in got and "error" not in expected:
                path, wanted, given = ("error",), None, got["error"]
            rule = self._diagnose(path, wanted, given) + _RULES[str(path[0])]
            raise mismatch("allocate", subject, _field(path), wanted, given, rule)

    def _diagnose(self, path: Path, expected: Any, got: Any) -> str:
        if path[0] != "slots" or len(path) < 3 or None in (expected, got):
            return ""
        own = self._plan.groups[int(path[1])].block_tokens
        for number, group in enumerate(self._plan.groups):
            if group.block_tokens != own and got // group.block_tokens == expected // own:
                return f"{got} counts in group {number}'s blocks of {group.block_tokens}. "
        return ""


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
