"""Faulty planners."""

from dataclasses import replace

from multikv_contract import Options, Plan, StateCache, Topology
from multikv_optimized import OptimizedBackend
from multikv_reference.placement import place
from multikv_reference.plan import plan
from multikv_reference.sizes import buckets, page_bytes


def scaled_state(topology: Topology, options: Options) -> Plan:
    """A state's page is multiplied by its block size, as if it held tokens."""
    caches = tuple(
        replace(cache, page_bytes=page_bytes(cache) * cache.block_tokens)
        if isinstance(cache, StateCache)
        else cache
        for cache in topology.caches
    )
    return plan(replace(topology, caches=caches), options)


class OneLayerGroups(OptimizedBackend):
    """A bucket of one layer makes every group one layer: a valid plan, but a costly one."""

    policies = ("own",)

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def plan(self, topology: Topology, options: Options) -> Plan:
        size = min(map(len, buckets(topology.caches)))
        groups = [
            bucket[first : first + size]
            for bucket in buckets(topology.caches)
            for first in range(0, len(bucket), size)
        ]
        return place(groups, options)


def placeholder_budget(topology: Topology, options: Options) -> Plan:
    """Blocks are counted as if every cache of a group had the first cache's page."""
    right = plan(topology, options)
    if right.num_blocks is None:
        return right
    placeholder = page_bytes(topology.caches[0]) * max(len(g.caches) for g in right.groups)
    return replace(right, num_blocks=options.memory_bytes // placeholder)


def even_capacity(topology: Topology, options: Options) -> Plan:
    """Capacity gives each group an equal share of the blocks, whatever it needs."""
    right = plan(topology, options)
    if right.num_blocks is None or len(right.groups) == 1:
        return right
    shortest = min(group.block_tokens for group in right.groups)
    return replace(right, capacity_tokens=right.num_blocks // len(right.groups) * shortest)


def without_draft_group(topology: Topology, options: Options) -> Plan:
    """A group that holds only the draft model's caches is dropped."""
    right = plan(topology, options)
    drafts = {cache.name for cache in topology.caches if cache.draft}
    groups = tuple(group for group in right.groups if not drafts.issuperset(group.caches))
    pages = {name: right.pages[name] for group in groups for name in group.caches}
    return replace(right, groups=groups, pages=pages)
