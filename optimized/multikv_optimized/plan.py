"""The plan level: a policy groups the caches, and a layout places them."""

from collections.abc import Sequence

from multikv_contract import (
    BadInput,
    Cache,
    IncompatiblePages,
    Options,
    Plan,
    Topology,
    Unsupported,
)
from multikv_optimized.grouping import published_groups, vllm_groups
from multikv_optimized.layouts import place_by_block, place_by_layer, place_in_pools
from multikv_optimized.optimal import optimal_groups
from multikv_optimized.sizes import Form, Grouping, measure
from multikv_optimized.stages import Stage, cut, stage_numbers

_LAYOUTS = {"block": place_by_block, "layer": place_by_layer, "pools": place_in_pools}


def plan(topology: Topology, options: Options) -> Plan:
    """The plan that docs/packing.md describes."""
    if options.pipeline is None:
        groups = _groups(topology, topology.caches, options)
        own = Stage(groups, options.memory_bytes)
        stages = [own]
    else:
        homes = stage_numbers(topology.caches, options.pipeline)
        groups = _groups(topology, sorted(topology.caches, key=lambda c: homes[c.name]), options)
        own, stages = cut(groups, homes, options.pipeline, options.memory_bytes)
    forms = [group[0][1] for group in groups]
    _require_shardable(forms, options)
    return _LAYOUTS[options.layout](forms, own, stages, options)


def _groups(topology: Topology, caches: Sequence[Cache], options: Options) -> Grouping:
    if options.policy == "own":
        raise Unsupported("the optimized backend has no policy 'own'")
    if options.policy == "published":
        if topology.groups is None:
            raise BadInput("is needed by the policy 'published'", "topology.groups")
        return published_groups(measure(caches), topology.groups)
    if options.policy == "optimal" and options.hybrid:
        return optimal_groups(measure(caches), options)
    return vllm_groups(measure(caches), options)


def _require_shardable(forms: list[Form], options: Options) -> None:
    for form in forms:
        if form.keep != "all" and form.shards(options) > 1:
            raise IncompatiblePages(
                f"{form.cache.name!r} ({form}) must be replicated: "
                "decode context parallelism shards only caches that keep 'all'"
            )
