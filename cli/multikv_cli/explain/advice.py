"""What to do about a plan that is out of memory."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from multikv_cli.explain.figures import size
from multikv_cli.launch.sizing import Refused, Sizing
from multikv_conformance import measures
from multikv_conformance.measures import plan_or_refusal
from multikv_contract import Case, GroupKeep, Options, Plan, Planner
from multikv_reference.ranks import each_stage, stage_memory
from multikv_reference.sizes import blocks_per_request

_MOST_REPLANNED = 500


def memory_advice(planner: Planner, case: Case) -> str:
    """How much memory the case needs, and the longest request that fits in what it has.

    Groups that depend on the length are planned again for each length tried, unless there are too
    many caches for that.
    """
    options = case.options
    stages = [
        (planner.plan(case.topology, measures.without_memory_limit(stage)), stage_memory(stage))
        for stage in each_stage(options)
    ]
    plan, memory = max(stages, key=lambda stage: measures.memory_for(stage[0], 1) - stage[1])
    needed = measures.memory_for(plan, 1)
    advice = (
        f"one request of {options.max_len:,} tokens needs {size(needed)} (--memory {needed}),"
        f" and there is {size(memory)}."
    )
    if options.policy in ("published", "vllm"):
        checks = [_fits_as_grouped(plan, memory, options) for plan, memory in stages]
    elif len(case.topology.caches) <= _MOST_REPLANNED:
        checks = [partial(_fits_when_replanned, planner, case)]
    else:
        return advice
    longest = bisect_left(
        range(1, options.max_len), True, key=lambda n: not all(fits(n) for fits in checks)
    )
    if not longest:
        return f"{advice} No --max-len fits."
    return f"{advice} The longest that fits is --max-len {longest}."


def vllm_refusal(sizing: Sizing) -> str:
    """vLLM's own words for it. People copy the memory from there, where block 0 is left out."""
    outcome = sizing.outcome()
    said = f"vLLM {sizing.release.name}: {outcome}."
    copied = sizing.outcome(max(map(sizing.held_back, sizing.plans)))
    if not isinstance(outcome, Refused) or not isinstance(copied, Refused):
        return said
    if copied.longest == outcome.longest:
        return said
    return f"{said} If the memory is copied from vLLM's refusal, that is {copied.longest:,}."


def _fits_when_replanned(planner: Planner, case: Case, max_len: int) -> bool:
    shorter = replace(case, options=replace(case.options, max_len=max_len))
    return isinstance(plan_or_refusal(planner, shorter), Plan)


def _fits_as_grouped(plan: Plan, memory: int, options: Options) -> Callable[[int], bool]:
    spare = memory - measures.memory_for(plan, 0)
    widths: Counter[tuple[GroupKeep, int | None, int]] = Counter()
    for group in plan.groups:
        widths[group.keep, group.span, group.block_tokens * (group.shards or 1)] += (
            group.block_bytes or plan.block_bytes or 0
        )

    def fits(max_len: int) -> bool:
        shorter = replace(options, max_len=max_len)
        return sum(w * blocks_per_request(*kept, shorter) for kept, w in widths.items()) <= spare

    return fits
