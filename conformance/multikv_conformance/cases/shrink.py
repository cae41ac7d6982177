"""Making a failing case small. Any case can be shrunk, named or generated, with no generator.

That works because every list of events is valid: one that makes no sense must be refused.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from typing import TypeVar

from multikv_conformance.backends.candidate import REFERENCE
from multikv_conformance.judges.finding import Mismatch
from multikv_conformance.judges.measures import memory_for, pools_of, without_memory_limit
from multikv_conformance.judges.trial import Trial
from multikv_contract import Admit, Batch, Case, Event, MultikvError, Unsupported

T = TypeVar("T")
SECONDS = 15.0


def shrink(failure: Mismatch, trial: Trial) -> Mismatch:
    """The failure of the smallest case found in time that still fails at the same level.

    `trial` gives the candidate and the judge.
    """
    deadline, level = time.monotonic() + SECONDS, failure.finding.level
    reductions, improved = (_fewer_events, _fewer_caches, _smaller_events), True
    while improved:
        improved = False
        for reduction in reductions:
            tried = 0
            # After a success the reduction starts over, past the places that it has tried.
            while failure.case and time.monotonic() < deadline:
                case = replace(failure.case, source=None, expect=None, miniature=None)
                smaller = next(islice(reduction(case), tried, None), None)
                if smaller is None:
                    break
                tried += 1
                try:
                    with suppress(Unsupported):
                        replace(trial, case=smaller).run(level)
                except Mismatch as again:
                    if again.finding.level == level:
                        failure, improved, tried = again, True, tried - 1
    return failure


def _without_some(items: Sequence[T]) -> Iterator[tuple[T, ...]]:
    """The items less one half, less one quarter, and so on down to less one; the last first."""
    size = (len(items) + 1) // 2
    while size:
        for end in range(len(items), 0, -size):
            yield (*items[: max(0, end - size)], *items[end:])
        size //= 2


def _fewer_events(case: Case) -> Iterator[Case]:
    for events in _without_some(case.events):
        yield replace(case, events=events)


def _fewer_caches(case: Case) -> Iterator[Case]:
    old = case.topology
    for caches in filter(None, _without_some(old.caches)):
        names = {cache.name for cache in caches}
        groups = (tuple(name for name in group if name in names) for group in old.groups or ())
        topology = replace(
            old,
            caches=caches,
            groups=tuple(filter(None, groups)) or None,
            borrows={name: owner for name, owner in old.borrows.items() if owner in names},
        )
        smaller = replace(case, topology=topology)
        with suppress(MultikvError):  # as full a pool as before, since many faults need one
            before = pools_of(REFERENCE.plan(old, case.options))[0]
            plan = REFERENCE.plan(topology, without_memory_limit(case.options))
            memory = memory_for(plan, (before.num_blocks - 1) // before.need)
            yield replace(smaller, options=replace(case.options, memory_bytes=memory))
        yield smaller


def _smaller_events(case: Case) -> Iterator[Case]:
    for number, event in enumerate(case.events):
        for smaller in _smaller(event):
            yield replace(case, events=(*case.events[:number], smaller, *case.events[number + 1 :]))
    for number, (first, second) in enumerate(pairwise(case.events)):
        if isinstance(first, Batch) and isinstance(second, Batch):
            merged = _merged(first, second)
            yield replace(case, events=(*case.events[:number], merged, *case.events[number + 2 :]))


def _smaller(event: Event) -> Iterator[Event]:
    if isinstance(event, Admit):
        yield from (replace(event, prompt=prompt) for prompt in _shorter(event.prompt))
    if isinstance(event, Batch):
        yield from (Batch(chunks) for chunks in _without_some(event.chunks) if chunks)
        for number, chunk in enumerate(event.chunks):
            for tokens in _shorter(chunk.tokens):
                short = replace(chunk, tokens=tokens, drafts=min(chunk.drafts, len(tokens) - 1))
                yield Batch((*event.chunks[:number], short, *event.chunks[number + 1 :]))


def _shorter(tokens: tuple[int, ...]) -> list[tuple[int, ...]]:
    lengths = sorted({1, len(tokens) // 2, len(tokens) - 1})
    return [tokens[:length] for length in lengths if 0 < length < len(tokens)]


def _merged(first: Batch, second: Batch) -> Batch:
    chunks = {chunk.request: chunk for chunk in first.chunks}
    for chunk in second.chunks:
        earlier = chunks[chunk.request].tokens if chunk.request in chunks else ()
        chunks[chunk.request] = replace(chunk, tokens=earlier + chunk.tokens)
    return Batch(tuple(chunks.values()))
