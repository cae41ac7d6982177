"""Recognising vLLM's known failures at the allocate level, each by its symptom and its input."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from multikv_conformance.measures import pools_of
from multikv_conformance.trace.play import play
from multikv_conformance.verdict.finding import Finding
from multikv_contract import Case, Options, Plan, Serving, Tick, Workload, trace
from multikv_reference.plan import plan as reference_plan
from multikv_reference.sizes import ceil_div

_DEPARTURE = r"[^:]*, the real model runner: "


def kind_in_workload(case: Case, finding: Finding, start: Callable[..., Any]) -> str | None:
    """`start` makes a scheduler, for a kind whose cause shows only when the case is run again."""
    if (workload := case.workload) is None or not finding.checker:
        return None
    if "worker" in workload.serving.settings:
        first = (*finding.changes, "")[0] if finding.checker != "stand-in" else finding.difference
        if re.match(_DEPARTURE, first):
            return _kind_of_departure(case, first)
        if any("v1/worker/" in line for line in finding.log) or ", program (" in finding.difference:
            return _kind_of_crash(workload.serving.settings, finding.difference)
    options, serving, plan = (
        case.options,
        workload.serving,
        reference_plan(case.topology, case.options),
    )
    sizes = {group.block_tokens for group in plan.groups}
    states = [g.block_tokens for g in plan.groups if g.keep == "state" and options.prefix_caching]
    named = re.search(r"request ([^,]+)(?:, token \d+, group (\d+))?", finding.subject)
    request = next((r for r in workload.requests if named and r.request == named[1]), None)
    if named and _recomputes_in_flight(workload) and request and request.remote:
        return "failed-load-token"
    hits_unwritten = False
    if named and named[2] and finding.checker in ("reads", "writes"):
        group = plan.groups[int(named[2])]
        runs_ahead = options.draft_tokens or serving.steps_in_flight > 1
        if group.keep in ("state", "ring") and request and request.turns and runs_ahead:
            return "session-state"
        if group.keep == "state" and states and options.draft_tokens >= group.block_tokens:
            return "drafts-outrun-state"
        if group.keep == "chunk" and (group.span or 0) % group.block_tokens:
            return "hit-before-chunk" if options.prefix_caching else None
        hits_unwritten = options.prefix_caching and ": hit 0," not in finding.changes[-1]
    if serving.priorities and (hits_unwritten or "in which zeroing uses" in finding.difference):
        scheduler = start(case.topology, plan, options, serving)
        return "unrun-victim" if _preempts_a_scheduled_request(scheduler, workload) else None
    if finding.checker == "reuse" and states and len(sizes) > 1:
        has_spans = any(group.span for group in plan.groups)
        is_split = options.checkpoint_blocks or has_spans or max(sizes) > states[0]
        return "split-grid" if is_split else None
    if "Cannot get" in finding.difference and serving.settings.get("connector") == "synchronous":
        return (
            "uncounted-state-load" if states and any(r.remote for r in workload.requests) else None
        )
    caller, callee = ["", "", *(line for line in finding.log if line.startswith("  File"))][-2:]
    if "IndexError" in finding.difference and "find_longest_cache_hit" in callee:
        is_multi_module = serving.settings.get("drafter") == "multi_module_mtp"
        is_bounded = any(group.keep == "all" for group in plan.groups)
        is_bounded &= "find_longest_cache_hit_per_group" not in caller
        return "lookahead-hashes" if is_multi_module and not is_bounded else None
    if finding.difference.startswith(("never ends", "is preempted")):
        return _kind_of_stall(plan, options, workload, states, finding)
    return None


def _kind_of_departure(case: Case, departure: str) -> str | None:
    options, groups = case.options, reference_plan(case.topology, case.options).groups
    if options.draft_tokens and options.prefix_caching:
        if "on its running state" in departure:
            return "checkpoint-on-state"
        outruns = any(g.keep == "state" and options.draft_tokens >= g.block_tokens for g in groups)
        if outruns and "the convolution window" in departure:
            return "drafts-outrun-state"
    if slots := re.search(r"compute_slot_mappings .* the slot (\S+) .*, for (\d+)$", departure):
        got, due = map(int, slots.groups())
        return "slots-wrap" if due >= 2**31 and (due - got) % 2**32 == 0 else None
    state = re.search(
        r": (\w+)\.build lets .+ from token (\d+) .*\(row (\d+) of (.+)\)$", departure
    )
    if not state or not options.draft_tokens:
        return None
    *before, own = state[4].split()[: int(state[3]) + 1]
    if state[2] == "0":
        is_padded = own == f"1+{options.draft_tokens}" and "start from block" not in departure
        return "padded-first-token" if is_padded else None
    is_late = own == "1+0" and f"{1 + options.draft_tokens}+0" in before
    return "decode-as-prefill" if is_late and state[1].startswith("Mamba2") else None


def _kind_of_crash(settings: Mapping[str, object], error: str) -> str | None:
    if re.search("_copy_runs_kernel.* an address in no tensor", error):
        return None if settings.get("pinned_memory", True) else "unpinned-copies"
    is_dynamic = "dynamic_drafts" in settings and settings.get("state_builder") == "mamba2"
    return "dynamic-capture" if is_dynamic and "max_query_len == 1 +" in error else None


def _recomputes_in_flight(workload: Workload) -> bool:
    wanted = {"connector": "synchronous", "kv_load_failure_policy": "recompute"}
    fails = any(isinstance(action, Tick) and action.fail for action in workload.actions)
    serving = workload.serving
    return fails and serving.steps_in_flight > 1 and wanted.items() <= serving.settings.items()


def _preempts_a_scheduled_request(scheduler: Any, workload: Workload) -> bool:
    """Whether a request is given slots and then preempted, within one call of `schedule`."""
    blocks, given = scheduler.real.kv_cache_manager, set()
    allocate = blocks.allocate_slots

    def watched(request: Any, *arguments: Any, **keywords: Any) -> Any:
        if (slots := allocate(request, *arguments, **keywords)) is not None:
            given.add(request.request_id)
        return slots

    blocks.allocate_slots = watched
    with suppress(Exception):  # vLLM may stop after the failure that is being looked into
        for record in play(scheduler, workload):
            if isinstance(record, trace.Release) and record.for_room and record.request in given:
                return True
            if isinstance(record, trace.Free):
                given.clear()
    return False


def _kind_of_stall(
    plan: Plan, options: Options, workload: Workload, states: list[int], finding: Finding
) -> str | None:
    """All but the first two need a tight pool."""
    serving, (pool,) = workload.serving, pools_of(plan)
    drafter = serving.settings.get("drafter") if states and serving.lookahead else None
    smallest = min((g.block_tokens for g in plan.groups if g.keep != "ring"), default=0)
    never_ends, drafts = finding.difference.startswith("never ends"), options.draft_tokens
    if drafter == "multi_module_mtp" and never_ends and drafts > 1:
        # Any request may be the one that stops, and a preempted one's prefill includes its output.
        turns = (turn for request in workload.requests for turn in request.answers())
        lengths = (len(t.prompt) + output for t in turns for output in range(len(t.output)))
        if any(0 < length % smallest < drafts for length in lengths):
            return "lookahead-stall"
    if drafter == "draft_model" and options.step_tokens // serving.steps_in_flight == smallest:
        return "draft-slot-stall"
    spare = pool.num_blocks - 1 - pool.need
    unplanned = _unplanned(plan, options, serving, bool(states))
    is_alone = not never_ends or f"[{pool.num_blocks - 1}] blocks free" in finding.difference
    if is_alone and spare < unplanned:
        return "unplanned-blocks"
    if is_alone and drafts and serving.transfers and any(r.remote for r in workload.requests):
        step = 1 + options.draft_tokens + serving.lookahead
        reserve = sum(ceil_div(step, g.block_tokens) for g in plan.groups if g.keep != "state")
        if spare < unplanned + reserve:
            return "load-reserve"
    loads = serving.transfers * sum(request.remote > 0 for request in workload.requests)
    has_spans = any(group.keep in ("window", "chunk") for group in plan.groups)
    if (has_spans or states) and not is_alone and spare < (loads - 1) * (pool.need + unplanned):
        return "load-deadlock"
    sessions = sum(bool(request.turns) for request in workload.requests)
    if never_ends and sessions and spare < unplanned + sessions * (pool.need + unplanned):
        return "session-deadlock"
    return None


def _unplanned(plan: Plan, options: Options, serving: Serving, states: bool) -> int:
    """States of earlier steps in flight, a copy for a hit inside a block, a window's lookahead."""
    blocks = 0
    for group in plan.groups:
        if group.keep == "state" and states:
            blocks += (serving.steps_in_flight - 1) * (1 + options.checkpoint_blocks) + 1
        elif group.keep in ("window", "chunk"):
            blocks += ceil_div(serving.lookahead, group.block_tokens)
        elif group.keep == "all" and states:
            is_even = len({each.block_tokens for each in plan.groups}) == 1
            blocks += not is_even or "half_match_unit" in serving.settings
    return blocks
