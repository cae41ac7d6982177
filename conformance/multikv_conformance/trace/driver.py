"""Feeding events to an allocator, and stating what each gave."""

from dataclasses import dataclass
from functools import cache

from multikv_conformance.trace.ledger import History, record
from multikv_conformance.verdict.finding import mismatch
from multikv_conformance.verdict.words import listed
from multikv_contract import (
    Admit,
    Allocator,
    Batch,
    Event,
    EventRefused,
    Fork,
    Free,
    GroupId,
    Outcome,
    Plan,
    Preempt,
    Resume,
    Rollback,
    Step,
)

_MOST_NAMED = 5


def perform(allocator: Allocator, event: Event) -> int | Step | None:
    """Calls the method that the event stands for."""
    match event:
        case Admit(request, prompt):
            return allocator.admit(request, prompt)
        case Resume(request):
            return allocator.resume(request)
        case Batch(chunks):
            return allocator.step(chunks)
        case Rollback(request, tokens):
            allocator.rollback(request, tokens)
        case Fork(request, child):
            allocator.fork(request, child)
        case Preempt(request):
            allocator.preempt(request)
        case Free(request):
            allocator.free(request)
    return None


@dataclass(frozen=True)
class Answer:
    """One event and what it gave. Only a step that was not refused has `step`."""

    event: Event
    outcome: Outcome
    step: Step | None


class Driver:
    """An allocator and the histories of its requests."""

    def __init__(self, plan: Plan, allocator: Allocator) -> None:
        self.allocator = allocator
        self.groups = [GroupId(number) for number in range(len(plan.groups))]
        self.requests: dict[str, History] = {}

    def ask(self, event: Event) -> Answer:
        """Performs the event. `record` must follow, once the answer has been judged."""
        outcome, step = Outcome(), None
        try:
            result = perform(self.allocator, event)
        except EventRefused as refusal:
            outcome["error"] = refusal.code
        else:
            if isinstance(result, Step):
                _check_step(event, result)
                outcome, step = step_outcome(result), result
            elif result is not None:
                outcome["hit"] = result
        outcome["free"] = [self.allocator.num_free_blocks(group) for group in self.groups]
        return Answer(event, outcome, step)

    def record(self, answer: Answer) -> None:
        if "error" not in answer.outcome:
            record(self.requests, answer.event, answer.outcome.get("hit", 0))

    def apply(self, event: Event) -> Answer:
        answer = self.ask(event)
        self.record(answer)
        return answer


def _check_step(event: Event, step: Step) -> None:
    """What an outcome leaves out. A slot in a narrower type overflows only in a large pool."""
    assert isinstance(event, Batch)
    ends = [start + len(c.tokens) for start, c in zip(step.starts, event.chunks, strict=False)]
    if list(step.ends) != ends:
        rule = "A chunk ends after its last token, drafts included."
        raise mismatch("allocate", "a step", "ends", ends, list(step.ends), rule)
    for field, arrays, dtype in (("tables", step.tables, "int32"), ("slots", step.slots, "int64")):
        for found in {_dtype_name(array.dtype) for array in arrays} - {dtype}:
            rule = "Tables are int32, and slot mappings int64."
            raise mismatch("allocate", "a step", f"dtype of {field}", dtype, found, rule)


@cache
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def step_outcome(step: Step) -> Outcome:
    return {
        "starts": list(step.starts),
        "tables": [[_unpadded(row) for row in table.tolist()] for table in step.tables],
        "slots": [slots.tolist() for slots in step.slots],
        "copies": [[copy.group.value, copy.source, copy.target] for copy in step.copies],
    }


def _unpadded(row: list[int]) -> list[int]:
    while row and not row[-1]:
        row.pop()
    return row


def event_name(number: int, event: Event, *, scripted: bool = True) -> str:
    """An event that is not `scripted` was sent on the way to that of this number, or in its place.

    >>> event_name(3, Free("a")), event_name(3, Free("a"), scripted=False)
    ('event 3 (free a)', 'for event 3 (free a)')
    """
    names = [c.request for c in event.chunks] if isinstance(event, Batch) else [event.request]
    return (
        "for " * (not scripted)
        + f"event {number} ({event.op} {', '.join(listed(names, _MOST_NAMED))})"
    )
