"""Making a failing case small. Any case can be shrunk, named or generated, with no generator.

That works because every list of events is valid: one that makes no sense must be refused.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

from multikv_conformance.cases import sequences
from multikv_conformance.cases.ranks import simpler_ranks
from multikv_conformance.cases.reductions import defaulted, shorter, smaller_event, without_some
from multikv_conformance.declared import part_of
from multikv_conformance.measures import memory_for, pools_of, without_memory_limit
from multikv_conformance.verdict.finding import AnyCase, Finding, Mismatch
from multikv_contract import BadInput, Batch, Case, Event, Level, MultikvError, Submit
from multikv_contract.sequences import SequenceCase
from multikv_reference.plan import plan as plan_of

FailureOf = Callable[[AnyCase, Level], Mismatch | None]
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
    if isinstance(case, Case) and case.expect and not failure_of(_plain(case), first.level):
        return failure  # a golden file's values do not carry over to a smaller case
    failure = _shrink(failure, failure_of, deadline, lambda found: _rule(found) == _rule(first))
    if isinstance(failure.case, Case) and not is_small(replace(failure.case, miniature=None)):
        failure = _shrink(failure, failure_of, deadline, lambda found: True)
    return failure


def _rule(finding: Finding) -> str:
    """The rule and its diagnosis, less the numbers and names of one case."""
    return re.sub(r"\S*\d\S*", "", finding.rule + finding.difference * (finding.subject == "error"))


def _plain(case: AnyCase) -> AnyCase:
    if isinstance(case, SequenceCase):
        return case
    return replace(case, source=None, expect=None, miniature=None)


def _shrink(
    failure: Mismatch, failure_of: FailureOf, deadline: float, wanted: Callable[[Finding], bool]
) -> Mismatch:
    reductions: Sequence[Callable[[Any], Iterator[AnyCase]]] = (
        _fewer_events,
        _smaller_workload,
        _fewer_caches,
        _fewer_requests,
        _smaller_events,
        _simpler_setting,
        simpler_ranks,
        _published,
    )
    if isinstance(failure.case, SequenceCase):
        reductions = sequences.REDUCTIONS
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


def _fewer_events(case: Case) -> Iterator[Case]:
    for events in without_some(case.events):
        yield replace(case, events=events)


def _smaller_workload(case: Case) -> Iterator[Case]:
    """Fewer actions; then simpler settings; then simpler and shorter actions."""
    if (workload := case.workload) is None:
        return
    actions, serving = workload.actions, workload.serving
    changes: list[dict[str, Any]] = [{"actions": fewer} for fewer in without_some(actions)]
    for settings in without_some(list(serving.settings.items())):
        changes.append({"serving": replace(serving, settings=dict(settings))})
    changes += [{"serving": simpler} for simpler in defaulted(serving)]
    for number, action in enumerate(actions):
        simpler = list(defaulted(action))
        if isinstance(action, Submit):
            simpler += [replace(action, output=output) for output in shorter(action.output)]
            for prompt in shorter(action.prompt):
                with suppress(BadInput):
                    simpler.append(replace(action, prompt=prompt))
        changes += [{"actions": (*actions[:number], s, *actions[number + 1 :])} for s in simpler]
    for change in changes:
        with suppress(BadInput):
            yield replace(case, workload=replace(workload, **change))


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
    yield from (replace(case, options=simpler) for simpler in defaulted(options))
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
            whole = replace(without_memory_limit(case.options), pipeline=None)
            groups = tuple(g.caches for g in plan_of(case.topology, whole).groups)
            topology = replace(case.topology, groups=groups)
            yield replace(
                case, topology=topology, options=replace(case.options, policy="published")
            )


def _fewer_caches(case: Case) -> Iterator[Case]:
    old = case.topology
    for caches in filter(None, without_some(old.caches)):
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
            if memory:  # a stage with no cache needs none
                yield replace(smaller, options=replace(case.options, memory_bytes=memory))


def _smaller_events(case: Case) -> Iterator[Case]:
    for number, event in enumerate(case.events):
        for smaller in smaller_event(event):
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


def _merged(first: Batch, second: Batch) -> Batch:
    chunks = {chunk.request: chunk for chunk in first.chunks}
    for chunk in second.chunks:
        earlier = chunks[chunk.request].tokens if chunk.request in chunks else ()
        chunks[chunk.request] = replace(chunk, tokens=earlier + chunk.tokens)
    return Batch(tuple(chunks.values()))
