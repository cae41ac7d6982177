"""The plan level: a policy groups the caches, and a layout places them."""

from multikv_contract import BadInput, Options, Plan, Topology, Unsupported
from multikv_optimized.grouping import published_groups, vllm_groups
from multikv_optimized.layouts import place_by_block, place_by_layer, place_in_pools
from multikv_optimized.optimal import optimal_groups
from multikv_optimized.sizes import Grouping, measure

_LAYOUTS = {"block": place_by_block, "layer": place_by_layer, "pools": place_in_pools}


def plan(topology: Topology, options: Options) -> Plan:
    """The plan that docs/packing.md describes."""
    return _LAYOUTS[options.layout](_groups(topology, options), options)


def _groups(topology: Topology, options: Options) -> Grouping:
    if options.policy == "own":
        raise Unsupported("the optimized backend has no policy 'own'")
    if options.policy == "published":
        if topology.groups is None:
            raise BadInput("is needed by the policy 'published'", "topology.groups")
        return published_groups(measure(topology.caches), topology.groups)
    if options.policy == "optimal" and options.hybrid:
        return optimal_groups(measure(topology.caches), options)
    return vllm_groups(measure(topology.caches), options)
