"""The plan level: the policy groups the caches, then the layout places them."""

from multikv_contract import BadInput, IncompatiblePages, Options, Plan, Topology, Unsupported
from multikv_reference.grouping import Groups, vllm_groups
from multikv_reference.optimal import optimal_groups
from multikv_reference.placement import place
from multikv_reference.ranks import in_stage_order
from multikv_reference.sizes import content_bytes, page_bytes, table_key


def plan(topology: Topology, options: Options) -> Plan:
    if options.policy == "own":
        raise Unsupported("the reference has no policy of its own")
    for cache in topology.caches:
        if page_bytes(cache) < content_bytes(cache):
            raise IncompatiblePages(f"the page_bytes of {cache.name!r} cannot hold its content")
    if options.policy == "published":
        return place(published_groups(topology), options)
    caches = in_stage_order(topology.caches, options)
    if options.policy == "optimal" and options.hybrid:
        return place(optimal_groups(caches, options), options)
    return place(vllm_groups(caches, options), options)


def published_groups(topology: Topology) -> Groups:
    """The model's own groups, if the members of each can share a table."""
    if topology.groups is None:
        raise BadInput("is needed by the policy 'published'", "groups")
    by_name = {cache.name: cache for cache in topology.caches}
    groups = [[by_name[name] for name in names] for names in topology.groups]
    for number, (first, *others) in enumerate(groups):
        for other in others:
            for field, value in table_key(first).items():
                if table_key(other)[field] != value:
                    raise IncompatiblePages(
                        f"group {number} cannot share a table: {first.name!r} has {field} {value},"
                        f" but {other.name!r} has {table_key(other)[field]}"
                    )
    return groups
