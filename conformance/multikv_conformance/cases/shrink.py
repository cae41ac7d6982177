"""Making a failing case small. Any case can be shrunk, named or generated, with no generator.

That works because every list of events is valid: one that makes no sense must be refused.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields, replace
from itertools import islice, pairwise
from typing import Any, TypeVar

from multikv_conformance.declared import part_of
from multikv_conformance.measures import memory_for, pools_of, without_memory_limit
from multikv_conformance.verdict.finding import Finding, Mismatch
from multikv_contract import Admit, BadInput, Batch, Case, Event, Level, MultikvError, Submit
from multikv_reference.plan import plan as plan_of

T = TypeVar("T")
FailureOf = Callable[[Case, Level], Mismatch | None]
SECONDS = 60.0
FEW_CACHES, FEW_EVENTS = 6, 10


def is_small(case: Case) -> bool:
    """A miniature counts as small, for its model needs every cache."""
    few = len(case.topology.caches) <= FEW_CACHES and len(case.events) <= FEW_EVENTS
    return few or case.miniature is not None


def shrink(failure: Mismatch, failure_of: FailureOf) -> Mismatch:
    """The failure of the smallest case found in time that still fails at the same level.

    It breaks the same rule, unless only a failure of another rule is small.
    """
    deadline, first = time.monotonic() + SECONDS, failure.finding
    case = failure.case
    if not case or (case.expect and not failure_of(_plain(case), first.level)):
        return failure  # a golden file's values do not carry over to a smaller case
    failure = _shrink(failure, failure_of, deadline, lambda found: _rule(found) == _rule(first))
    if failure.case and not is_small(replace(failure.case, miniature=None)):
        failure = _shrink(failure, failure_of, deadline, lambda found: True)
    return failure


def _rule(finding: Finding) -> str:
    """The rule and its diagnosis, less the numbers and names of one case."""
    return re.sub(r"\S*\d\S*", "", finding.rule + finding.difference * (finding.subject == "error"))


def _plain(case: Case) -> Case:
    return replace(case, source=None, expect=None, miniature=None)


def _shrink(
    failure: Mismatch, failure_of: FailureOf, deadline: float, wanted: Callable[[Finding], bool]
) -> Mismatch:
    reductions = (
        _fewer_events,
        _smaller_workload,
        _fewer_caches,
        _fewer_requests,
        _smaller_events,
        _simpler_setting,
        _published,
    )
    improved = True
    while improved:
        improved = False
        for reduction in reductions:
            tried = 0
            # After a success the reduction starts over, past the places that it has tried.
            while failure.case and time.monotonic() < deadline:
                smaller = next(islice(reduction(_plain(failure.case)), tried, None), None)
                if smaller is None:
                    break
                tried += 1
                again = failure_of(smaller, failure.finding.level)
                if again and wanted(again.finding):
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


def _smaller_workload(case: Case) -> Iterator[Case]:
    """Fewer actions; then simpler settings; then simpler and shorter actions."""
    if (workload := case.workload) is None:
        return
    actions, serving = workload.actions, workload.serving
    changes: list[dict[str, Any]] = [{"actions": fewer} for fewer in _without_some(actions)]
    for settings in _without_some(list(serving.settings.items())):
        changes.append({"serving": replace(serving, settings=dict(settings))})
    changes += [{"serving": simpler} for simpler in _defaulted(serving)]
    for number, action in enumerate(actions):
        simpler = list(_defaulted(action))
        if isinstance(action, Submit):
            simpler += [replace(action, output=output) for output in _shorter(action.output)]
            for prompt in _shorter(action.prompt):
                with suppress(BadInput):
                    simpler.append(replace(action, prompt=prompt))
        changes += [{"actions": (*actions[:number], s, *actions[number + 1 :])} for s in simpler]
    for change in changes:
        with suppress(BadInput):
            yield replace(case, workload=replace(workload, **change))


def _defaulted(record: Any) -> Iterator[Any]:
    """The record with one more of its fields at the default."""
    for field in fields(record):
        if field.default not in (MISSING, getattr(record, field.name)):
            yield replace(record, **{field.name: field.default})


def _fewer_requests(case: Case) -> Iterator[Case]:
    """Every event of one request goes at once, and so do its chunks."""
    for name in dict.fromkeys(e.request for e in case.events if not isinstance(e, Batch)):
        events: list[Event] = []
        for event in case.events:
            if isinstance(event, Batch):
                chunks = tuple(chunk for chunk in event.chunks if chunk.request != name)
                events += [Batch(chunks)] if chunks else []
            elif event.request != name:
                events.append(event)
        yield replace(case, events=tuple(events))


def _simpler_setting(case: Case) -> Iterator[Case]:
    """Options at their defaults, no borrowers, and a pool that fewer events can fill."""
    options = case.options
    yield from (replace(case, options=simpler) for simpler in _defaulted(options))
    if case.topology.borrows:
        yield replace(case, topology=replace(case.topology, borrows={}))
    if len(case.events) > FEW_EVENTS:
        for max_len in (options.max_len // 2, options.max_len * 3 // 4, options.max_len):
            with suppress(MultikvError):
                shorter = replace(options, max_len=max(max_len, 1))
                memory = memory_for(plan_of(case.topology, shorter), 1)
                if memory < options.memory_bytes:
                    yield replace(case, options=replace(shorter, memory_bytes=memory))


def _published(case: Case) -> Iterator[Case]:
    """The policy's groups, published, so that they no longer depend on the number of caches."""
    if case.options.policy != "published" and len(case.topology.caches) > FEW_CACHES:
        with suppress(MultikvError):
            groups = tuple(g.caches for g in plan_of(case.topology, case.options).groups)
            topology = replace(case.topology, groups=groups)
            yield replace(
                case, topology=topology, options=replace(case.options, policy="published")
            )


def _fewer_caches(case: Case) -> Iterator[Case]:
    old = case.topology
    for caches in filter(None, _without_some(old.caches)):
        topology = part_of(old, frozenset(caches).__contains__)
        smaller = replace(case, topology=topology)
        try:
            before = pools_of(plan_of(old, case.options))[0]
            plan = plan_of(topology, without_memory_limit(case.options))
        except MultikvError:
            yield smaller
            continue
        # As full a pool as before, since many faults need one; or as many blocks. The same bytes
        # could give a store millions of blocks.
        fitted = memory_for(plan, (before.num_blocks - 1) // before.need)
        as_many = memory_for(plan, 0) + (before.num_blocks - 1) * pools_of(plan)[0].block_bytes
        same = case.options.memory_bytes
        for memory in dict.fromkeys(
            (fitted, as_many) if case.events or case.workload else (same, fitted)
        ):
            yield replace(smaller, options=replace(case.options, memory_bytes=memory))


def _smaller_events(case: Case) -> Iterator[Case]:
    for number, event in enumerate(case.events):
        for smaller in _smaller(event):
            yield replace(case, events=(*case.events[:number], smaller, *case.events[number + 1 :]))
    for number, (first, second) in enumerate(pairwise(case.events)):
        if isinstance(first, Batch) and isinstance(second, Batch):
            merged = _merged(first, second)
            fewer = replace(
                case, events=(*case.events[:number], merged, *case.events[number + 2 :])
            )
            yield fewer
            longest = max((len(chunk.tokens) for chunk in merged.chunks), default=0)
            if longest > case.options.step_tokens:
                yield replace(fewer, options=replace(case.options, step_tokens=longest))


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
