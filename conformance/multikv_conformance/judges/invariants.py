"""The invariants, which judge any plan. docs/packing.md states them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from multikv_conformance.judges.demand import worst_request
from multikv_conformance.judges.overlap import first_overlap
from multikv_conformance.measures import pools_of
from multikv_conformance.verdict.finding import Finding, Mismatch, differences, field_name, mismatch
from multikv_contract import Cache, Group, Options, Plan, PlanRefused, StateCache, Topology
from multikv_reference.ranks import stage_caches, stage_memory
from multikv_reference.sizes import content_bytes, retention, shards

_RULES = {
    1: "Each cache is in exactly one group, and has one page.",
    2: "A group keeps what each member keeps, or all in place of a window or chunk.",
    3: "A page holds its content at its group's block size, aligned and within memory.",
    4: "Two pages overlap only as the same block id of different groups in one pool.",
    5: "A group reserves the blocks that a request needs, and one request fits beside block 0.",
    6: "The blocks fit in memory, and the capacity is no more than they hold.",
    7: "Every stage has every group, with or without a member, and the same number of blocks.",
    8: "A group's tokens are on one rank or on all; a state or a replicated cache is on each.",
}


def check_plan(topology: Topology, options: Options, plan: Plan, *, overlap: bool = True) -> None:
    """Raises `Mismatch` for the first invariant that the plan breaks. See also `check_stages`."""
    options = replace(options, memory_bytes=stage_memory(options))
    _check_membership(stage_caches(topology.caches, options), plan)
    _check_pools(options, plan)
    by_name = {cache.name: cache for cache in topology.caches}
    for pool in pools_of(plan):
        for number in pool.groups:
            group = plan.groups[number]
            for name in group.caches:
                _check_retention(by_name[name], group)
                _check_shards(by_name[name], group, options)
                _check_page(by_name[name], group, plan, pool.num_blocks, options)
            covered = group.block_tokens * (group.shards or 1)
            least = worst_request(replace(group, block_tokens=covered), options)
            if group.caches and group.blocks_per_request < least:
                got = group.blocks_per_request
                raise _broken(5, f"group {number}", "blocks_per_request", f"at least {least}", got)
    if overlap and (clash := first_overlap(plan)):
        raise Mismatch(Finding("plan", *clash, f"Invariant 4: {_RULES[4]}"))
    _check_capacity(options, plan)


def check_stages(answers: Sequence[Plan | PlanRefused]) -> None:
    """Invariant 7, on one backend's answers for all the stages of a pipeline."""
    first = _scheduled(answers[0])
    for stage, answer in enumerate(answers):
        for path, expected, got in differences(first, _scheduled(answer)):
            raise _broken(7, f"stage {stage}", field_name(path), f"{expected}, as on stage 0", got)


def _scheduled(answer: Plan | PlanRefused) -> dict[str, object]:
    """What the one scheduler of all stages goes by."""
    if isinstance(answer, PlanRefused):
        return {"answer": "a refusal"}
    fields = ("keep", "span", "block_tokens", "blocks_per_request", "num_blocks")
    return {
        "answer": "a plan",
        "number of groups": len(answer.groups),
        "groups": [
            {field: getattr(group, field) for field in fields} | {"shards": group.shards or 1}
            for group in answer.groups
        ],
        "num_blocks": answer.num_blocks,
        "capacity_tokens": answer.capacity_tokens,
    }


def _broken(invariant: int, subject: str, field: str, expected: object, got: object) -> Mismatch:
    rule = f"Invariant {invariant}: {_RULES[invariant]}"
    return mismatch("plan", subject, field, expected, got, rule)


def _check_membership(caches: Sequence[Cache], plan: Plan) -> None:
    declared = dict.fromkeys(cache.name for cache in caches)
    placed = Counter(name for group in plan.groups for name in group.caches)
    for name in [*declared, *placed, *plan.pages]:
        if placed[name] != (name in declared):
            raise _broken(1, name, "groups that hold it", int(name in declared), placed[name])
        if (name in plan.pages) != (name in declared):
            raise _broken(1, name, "pages", int(name in declared), int(name in plan.pages))


def _check_pools(options: Options, plan: Plan) -> None:
    """`block_bytes` and `num_blocks` stand in the plan, or under `pools` in each group.

    A group of states may also have a pool of its own beside the shared one.
    """
    separate = options.layout == "pools"
    holders: list[tuple[str, Plan | Group]] = [("pool", plan)]
    holders += [(f"group {number}", group) for number, group in enumerate(plan.groups)]
    for subject, holder in holders:
        wanted = isinstance(holder, Group) == separate
        if isinstance(holder, Group) and holder.keep == "state":
            wanted |= holder.num_blocks is not None
        for field, value in (
            ("block_bytes", holder.block_bytes),
            ("num_blocks", holder.num_blocks),
        ):
            if (value is not None) != wanted:
                raise _broken(6, subject, field, "a number" if wanted else None, value)


def _check_retention(cache: Cache, group: Group) -> None:
    own = retention(cache)
    allowed = [own, ("all", None)] if own[0] in ("window", "chunk") else [own]
    if (group.keep, group.span) not in allowed:
        expected, got = (f"{k} {s or ''}".strip() for k, s in (own, (group.keep, group.span)))
        raise _broken(2, cache.name, "its group's keep", expected, got)


def _check_shards(cache: Cache, group: Group, options: Options) -> None:
    allowed = sorted({1, shards(cache, options)})
    if (group.shards or 1) not in allowed:
        expected = " or ".join(map(str, allowed))
        raise _broken(8, cache.name, "its group's shards", expected, group.shards)


def _check_page(cache: Cache, group: Group, plan: Plan, num_blocks: int, options: Options) -> None:
    page, size = plan.pages[cache.name], group.block_tokens
    if not isinstance(cache, StateCache) and size < cache.tokens_per_row:
        raise _broken(3, cache.name, "block_tokens", f"at least {cache.tokens_per_row}", size)
    content = content_bytes(replace(cache, block_tokens=size))
    if page.bytes < content:
        raise _broken(3, cache.name, "bytes", f"at least {content}", page.bytes)
    if page.stride % cache.stride_align:
        raise _broken(3, cache.name, "stride", f"a multiple of {cache.stride_align}", page.stride)
    end = page.offset + (num_blocks - 1) * page.stride + page.bytes
    if end > options.memory_bytes:
        raise _broken(3, cache.name, "end of last block", f"at most {options.memory_bytes}", end)


def _check_capacity(options: Options, plan: Plan) -> None:
    pools = pools_of(plan)
    for pool in pools:
        if pool.num_blocks - 1 < pool.need:
            raise _broken(5, "pool", "num_blocks", f"at least {pool.need + 1}", pool.num_blocks)
    used = sum(pool.num_blocks * pool.block_bytes for pool in pools)
    if used > options.memory_bytes:
        most = f"at most {options.memory_bytes}"
        raise _broken(6, "pool", "num_blocks × block_bytes", most, used)
    held = [int(p.num_blocks / p.need * options.max_len) for p in pools if p.need]
    capacity = min(held, default=0)
    if plan.capacity_tokens > capacity:
        raise _broken(6, "pool", "capacity_tokens", f"at most {capacity}", plan.capacity_tokens)
