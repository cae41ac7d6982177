"""Figures that follow from a plan, whoever made it, and what a scheduler offers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from multikv_contract import (
    BadInput,
    Case,
    Options,
    PagedCache,
    Plan,
    Planner,
    PlanRefused,
    Topology,
)
from multikv_contract.workload import Setting
from multikv_reference.placement import POOL_ALIGN
from multikv_reference.sizes import blocks_needed, ceil_div, content_bytes, page_bytes


@dataclass(frozen=True)
class Offer:
    """What a scheduler can do, and the values of its own settings besides their defaults.

    It is far slower with its `slow_settings`, which a workload has all of or none. Its
    `tight_settings` take away its margins, for the workloads that run up to a limit.
    """

    abilities: Sequence[str]
    settings: Mapping[str, Sequence[Setting]]
    slow_settings: Mapping[str, Sequence[Setting]] = field(default_factory=dict)
    tight_settings: Mapping[str, Sequence[Setting]] = field(default_factory=dict)


@dataclass(frozen=True)
class PoolShape:
    """One pool: the groups that draw from it, and the blocks that one request needs of it."""

    groups: tuple[int, ...]
    block_bytes: int
    num_blocks: int
    need: int


def pools_of(plan: Plan) -> list[PoolShape]:
    """The shared pool, if there is one, and then each group's own."""
    own = [
        PoolShape((n,), g.block_bytes or 0, g.num_blocks, g.blocks_per_request)
        for n, g in enumerate(plan.groups)
        if g.num_blocks is not None
    ]
    if plan.num_blocks is None:
        return own
    sharing = tuple(n for n, group in enumerate(plan.groups) if group.num_blocks is None)
    need = sum(plan.groups[number].blocks_per_request for number in sharing)
    return [PoolShape(sharing, plan.block_bytes or 0, plan.num_blocks, need), *own]


def requests_that_fit(plan: Plan) -> int:
    """Requests of `max_len` tokens. Unlike `capacity_tokens`, this does not count block 0."""
    return min((pool.num_blocks - 1) // pool.need for pool in pools_of(plan) if pool.need)


def with_late_blocks(plan: Plan, options: Options) -> Plan:
    """The plan with the needs of an allocator that releases a window or a chunk a step late."""
    groups = []
    for group in plan.groups:
        late = ceil_div(options.step_tokens, group.block_tokens) if group.span else 0
        need = min(group.blocks_per_request + late, ceil_div(options.max_len, group.block_tokens))
        groups.append(replace(group, blocks_per_request=max(need, group.blocks_per_request)))
    return replace(plan, groups=tuple(groups))


def request_bytes(plan: Plan) -> int:
    """The memory that one request of `max_len` tokens takes."""
    return sum(pool.block_bytes * pool.need for pool in pools_of(plan))


def needed_bytes(topology: Topology, options: Options) -> int:
    """What that request's caches need, as they are declared."""
    return sum(page_bytes(cache) * blocks_needed(cache, options) for cache in topology.caches)


def waste(topology: Topology, options: Options, plan: Plan) -> float:
    return request_bytes(plan) / needed_bytes(topology, options)


def memory_for(plan: Plan, requests: int) -> int:
    """The least memory in which this grouping and layout hold so many requests."""
    pools = pools_of(plan)
    reserved = sum(pool.block_bytes for pool in pools) + POOL_ALIGN * (len(pools) - 1)
    return reserved + requests * request_bytes(plan)


def without_memory_limit(options: Options) -> Options:
    """No grouping depends on memory, so this finds the groups of a plan that does not fit."""
    pipeline = options.pipeline and replace(options.pipeline, memory_bytes=None)
    return replace(options, memory_bytes=2**256, pipeline=pipeline)


def underestimated_groups(plan: Plan) -> list[int]:
    """Chunks that begin inside a block, and so can hold one more than `blocks_per_request`."""
    return [
        number
        for number, group in enumerate(plan.groups)
        if group.keep == "chunk" and (group.span or 0) % group.block_tokens
    ]


def plan_or_refusal(planner: Planner, case: Case) -> Plan | PlanRefused:
    try:
        return planner.plan(case.topology, case.options)
    except PlanRefused as refusal:
        return refusal


def has_slack(cache: PagedCache) -> bool:
    """Padding, or tokens left over after the last row: neither grows in step with the block."""
    leftover = cache.block_tokens % cache.tokens_per_row
    return bool(cache.page_bytes or leftover) or page_bytes(cache) > content_bytes(cache)


def check_page_sizes(topology: Topology) -> None:
    """The rules of a valid topology that need page sizes."""
    for place, cache in enumerate(topology.caches):
        if content_bytes(cache) >= 2**63:
            raise BadInput("has a page whose size does not fit in 64 bits", f"caches[{place}]")
        if page_bytes(cache) < content_bytes(cache):
            cause = f"is {cache.page_bytes}, but the page's content is {content_bytes(cache)} bytes"
            raise BadInput(cause, f"caches[{place}].page_bytes")
