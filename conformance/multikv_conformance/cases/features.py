"""Counting which parts of the life cycle a run reached, as the reference lived it."""

from collections import Counter
from collections.abc import Iterator

from multikv_conformance.trace.driver import Answer
from multikv_contract import Admit, Batch, EventRefused, Outcome, Plan, Resume, Rollback
from multikv_reference.allocate import ListAllocator

_KEEPS = ("all", "window", "chunk", "ring", "state")
FEATURES = (
    "admit",
    "chunked prefill",
    "decode",
    "ragged batch",
    "separate pools",
    "window released",
    "chunk released",
    "ring wrapped",
    "state snapshot",
    *(f"hit on {keep}" for keep in _KEEPS),
    "hit over unequal blocks",
    "eviction",
    "fork",
    *(f"copy of {keep}" for keep in _KEEPS),
    "preempt",
    "resume",
    "hit on resume",
    "drafts accepted",
    "drafts rejected",
    "drafts partly accepted",
    "free",
    *(f"refused: {refusal.code}" for refusal in EventRefused.__subclasses__()),
)


class FeatureCount:
    """`see` each of the reference's answers, just after it is given."""

    def __init__(self, plan: Plan, reference: ListAllocator, counts: Counter[str]) -> None:
        self._plan, self._reference, self._counts = plan, reference, counts
        self._filed: set[tuple[int, object]] = set()
        self._drafts: dict[str, int] = {}

    def see(self, answer: Answer) -> None:
        self._counts.update({"events", *self._features(answer)})

    def _features(self, answer: Answer) -> Iterator[str]:
        event, outcome, groups = answer.event, answer.outcome, self._plan.groups
        if "error" in outcome:
            yield f"refused: {outcome['error']}"
        elif isinstance(event, Batch):
            yield from self._step_features(event, outcome)
        elif isinstance(event, Rollback):
            if drafts := self._drafts.pop(event.request, 0):
                fates = {0: "accepted", drafts: "rejected"}
                yield f"drafts {fates.get(event.tokens, 'partly accepted')}"
        else:
            self._drafts.pop(event.request, None)
            yield event.op
        if isinstance(event, (Admit, Resume)) and outcome.get("hit"):
            yield from (f"hit on {group.keep}" for group in groups)
            if isinstance(event, Resume):
                yield "hit on resume"
            if len({group.block_tokens for group in groups}) > 1:
                yield "hit over unequal blocks"

    def _step_features(self, batch: Batch, outcome: Outcome) -> Iterator[str]:
        groups, starts = self._plan.groups, outcome["starts"]
        for chunk, start in zip(batch.chunks, starts, strict=True):
            self._drafts[chunk.request] = chunk.drafts
            if start:
                yield "decode" if len(chunk.tokens) - chunk.drafts == 1 else "chunked prefill"
        if len({len(chunk.tokens) for chunk in batch.chunks}) > 1:
            yield "ragged batch"
        if self._plan.num_blocks is None:
            yield "separate pools"
        for group, table in zip(groups, outcome["tables"], strict=True):
            for chunk, start, row in zip(batch.chunks, starts, table, strict=True):
                if 0 in row:
                    yield f"{group.keep} released"
                if group.keep == "ring" and start + len(chunk.tokens) > group.block_tokens:
                    yield "ring wrapped"
                if group.keep == "state" and len(row) > 1 + chunk.drafts:
                    yield "state snapshot"
        yield from (f"copy of {groups[group].keep}" for group, _, _ in outcome["copies"])
        before, self._filed = self._filed, set()
        for pool in self._reference.pools:
            self._filed.update(pool.filed.items())
        if before - self._filed:
            yield "eviction"
