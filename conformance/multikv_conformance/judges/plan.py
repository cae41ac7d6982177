"""The plan level: a backend's answer against the expected one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from multikv_conformance.judges.changes import plan_changes
from multikv_conformance.measures import pools_of
from multikv_conformance.verdict.finding import Mismatch, Path, differences, field_name, mismatch
from multikv_contract import Cache, Case, Expect, Plan, PlanRefused, StateCache
from multikv_contract.formats import to_json
from multikv_reference.ranks import stage_caches, stage_memory
from multikv_reference.sizes import ceil_div, content_bytes, page_bytes

Shapes = Iterator[tuple[int, str]]
_EFFECTS = ("bytes", "block_bytes", "num_blocks", "capacity_tokens", "stride", "offset")
_RULES = {
    "caches": "The policy decides each group's caches, and their order.",
    "keep": "A group keeps what its caches keep, unless the policy promotes them.",
    "span": "A group of windows or chunks has their span, and no other group has one.",
    "block_tokens": "A group has its caches' block size, after any growth by the policy.",
    "blocks_per_request": "A group reserves the most blocks that a request of max_len holds.",
    "shards": "Decode context parallelism shards tokens, but no state and no replicated cache.",
    "block_bytes": "A block is as wide as the widest group that it may belong to.",
    "num_blocks": "A pool has the blocks that fit in memory, block 0 included.",
    "capacity_tokens": "Capacity is num_blocks over the sum of every group's need, times max_len.",
    "offset": "A page follows those before it in its group, caches of one shape together.",
    "stride": "The layout sets the stride, which includes all padding.",
    "bytes": "A page is the cache's content and padding; a state's does not grow with its block.",
}


def compare_plan(case: Case, expect: Expect, answer: Plan | PlanRefused) -> None:
    """Compares the keys that `expect` names."""
    if isinstance(answer, PlanRefused) or "error" in expect:
        got = answer.code if isinstance(answer, PlanRefused) else "a plan"
        if got != expect.get("error"):
            rule = "Only pages that cannot be packed, or too little memory, refuse a plan."
            detail = f"{got} ({answer if isinstance(answer, PlanRefused) else _room(answer)})"
            field = f"answer for {stage_memory(case.options):,} bytes"
            raise mismatch("plan", "refusal", field, expect.get("error", "a plan"), detail, rule)
        return
    expected, given = dict(expect.get("plan", {})), to_json(answer)
    for path, wanted, found in sorted(differences(expected, given), key=_causes_first):
        if path[0] == "groups" and path[-1] == "shards":  # to leave it out is to say 1
            wanted, found = wanted or 1, found or 1
            if wanted == found:
                continue
        cause = _homeless(case, answer) or _off_stage(case, expect, answer)
        finding = (cause or _explain(case, answer, path, wanted, found)).finding
        raise Mismatch(replace(finding, changes=tuple(plan_changes(expected, given))))


def _room(plan: Plan) -> str:
    pool = min(pools_of(plan), key=lambda pool: pool.num_blocks - pool.need)
    blocks = f"{pool.num_blocks} blocks of {pool.block_bytes:,} bytes"
    return f"{blocks}, the null block among them; one request needs {pool.need}"


def with_absent_fields(plan: dict[str, Any]) -> dict[str, Any]:
    """A whole plan, naming also the fields that it must not have."""
    pool = {"block_bytes": None, "num_blocks": None}
    groups = [group | ({"span": None, "shards": None} | pool | group) for group in plan["groups"]]
    return plan | (pool | plan) | {"groups": groups}


def _causes_first(difference: tuple[Path, object, object]) -> int:
    """Groups and pages decide the pool, and the pool decides the addresses."""
    fields = [step for step in difference[0] if step in _EFFECTS]
    return _EFFECTS.index(str(fields[-1])) if fields else -1


def _homeless(case: Case, plan: Plan) -> Mismatch | None:
    placed = {name for group in plan.groups for name in group.caches}
    for cache in stage_caches(case.topology.caches, case.options):
        if cache.name not in placed:
            rule = (
                "This cache is a draft model's. " * cache.draft
                + "Each cache is in exactly one group."
            )
            return mismatch("plan", cache.name, "groups that hold it", 1, 0, rule)
    return None


def _off_stage(case: Case, expect: Expect, plan: Plan) -> Mismatch | None:
    """A stage with another's cache, or with a group too few, would show only as wrong members."""
    if case.options.pipeline is None:
        return None
    subject = f"stage {case.options.pipeline.stage}"
    own = {cache.name for cache in stage_caches(case.topology.caches, case.options)}
    for name in (name for group in plan.groups for name in group.caches if name not in own):
        rule = "A stage has the caches of its own layers, and the last stage the draft model's."
        return mismatch("plan", subject, f"groups that hold {name}", 0, 1, rule)
    groups = len(expect.get("plan", {}).get("groups", plan.groups))
    if groups != len(plan.groups):
        rule = "The whole model is grouped, and a stage keeps even a group with no member there."
        return mismatch("plan", subject, "groups", groups, len(plan.groups), rule)
    return None


def _explain(case: Case, plan: Plan, path: Path, expected: object, got: object) -> Mismatch:
    if path[0] == "groups" and len(path) == 2:
        return mismatch("plan", f"group {path[1]}", "group", expected, got, _RULES["caches"])
    if path[0] == "pages" and len(path) == 2:
        return mismatch("plan", str(path[1]), "page", expected, got, "Every cache has a page.")
    if path[0] == "pages":
        cache = next(cache for cache in case.topology.caches if cache.name == path[1])
        subject, path = cache.name, path[2:]
        shapes = _page_shapes(cache, plan, str(path[0]))
    else:
        subject, path = (f"group {path[1]}", path[2:]) if path[0] == "groups" else ("pool", path)
        shapes = _pool_shapes(case, plan, str(path[0]), expected)
    known = next((f"{got} is {shape}. " for value, shape in shapes if value == got), "")
    return mismatch("plan", subject, field_name(path), expected, got, known + _RULES[str(path[0])])


def _page_shapes(cache: Cache, plan: Plan, field: str) -> Shapes:
    """What engines have put in this field instead."""
    if field == "offset":
        return
    yield content_bytes(cache), "this cache's unpadded content"
    yield page_bytes(cache), "this cache's declared page"
    if isinstance(cache, StateCache):
        for size in (page_bytes(cache), content_bytes(cache)):
            yield size * cache.block_tokens, "this state's page times its block size"
    if field == "stride":
        for width in _widths(plan):
            yield width, "the unpadded stride, a group's pages side by side"


def _pool_shapes(case: Case, plan: Plan, field: str, expected: object) -> Shapes:
    options, groups = case.options, plan.groups
    if field == "block_tokens":
        yield from ((c.block_tokens, f"the block size of {c.name}") for c in case.topology.caches)
    for group in groups:
        if field == "blocks_per_request" and group.span:
            yield ceil_div(options.max_len, group.block_tokens), "the need of a group without span"
        if field == "blocks_per_request" and group.keep == "all" and options.dcp_size > 1:
            whole = ceil_div(options.max_len, group.block_tokens)
            yield whole, "the need of a group that is not sharded"
            yield ceil_div(whole, options.dcp_size), "the need of a sharded group"
        if field == "capacity_tokens" and plan.num_blocks:
            share = plan.num_blocks // len(groups)
            yield share * group.block_tokens, "the capacity of an even share of the blocks"
    if field == "block_bytes":
        yield from ((width, "the unpadded width of a group") for width in _widths(plan))
    if field == "num_blocks":
        if options.pipeline and plan.block_bytes:
            alone = stage_memory(options) // plan.block_bytes
            yield alone, "what fits on this stage, but all stages take the least that fits on any"
        if isinstance(expected, int):
            yield expected - 1, "the blocks without block 0"
        for cache in case.topology.caches:
            for count in sorted({1, len(case.topology.caches), *(len(g.caches) for g in groups)}):
                size = max(count, 1) * page_bytes(cache)
                yield (
                    options.memory_bytes // size,
                    f"memory over {count} × the page of {cache.name}",
                )


def _widths(plan: Plan) -> list[int]:
    pages = plan.pages
    return [sum(pages[n].bytes for n in group.caches if n in pages) for group in plan.groups]
