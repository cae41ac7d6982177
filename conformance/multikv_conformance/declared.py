"""The limits and the parallelism that a backend may declare, and cases brought inside them."""

from collections.abc import Callable, Collection
from dataclasses import replace
from math import lcm

from multikv_conformance.verdict.finding import Inapplicable
from multikv_contract import Cache, LatentCache, Options, Plan, StateCache, Topology
from multikv_reference.sizes import is_replicated, retention, round_up

OPTIONAL_COUNTS = ("num_published_groups", "num_paged_groups", "num_paged", "num_recurrent")
# Each limit, and what a backend that declares it lacks.
LIMITS = {
    "equal_blocks": "unequal block sizes",
    "no_alignment": "alignment",
    **{f"no_{keep}": f"{keep}s" for keep in ("window", "chunk", "ring", "state")},
    "state_slots": "states in the block pool",
    "caches_at_end": "caching before a request ends",
    "no_prefix_caching": "prefix caching",
    "no_fork": "fork",
    **{f"no_{count}": count for count in OPTIONAL_COUNTS},
}
OWN_CHOICES = frozenset(("caches_at_end", "no_prefix_caching", "no_fork"))  # and so own block ids
PARALLELISM = ("pipeline", "dcp")


def parallelism_of(backend: object) -> tuple[str, ...]:
    """What it declares. One that replaces `plan` or `index` inherits no declaration."""
    for owner in (backend, *type(backend).__mro__):
        members = getattr(owner, "__dict__", {})
        if "parallelism" in members:
            words = getattr(backend, "parallelism", ())
            return tuple(map(str, words if isinstance(words, tuple | list | set) else [words]))
        if "plan" in members or "index" in members:
            break
    return ()


def parallelism_used(topology: Topology, options: Options) -> list[str]:
    """What a backend must declare to be given this case."""
    has_dcp = options.dcp_size > 1 or any(map(is_replicated, topology.caches))
    return ["pipeline"] * bool(options.pipeline) + ["dcp"] * has_dcp


def within(topology: Topology, limits: Collection[str]) -> Topology:
    """The nearest topology inside the limits. Raises `Inapplicable` if no cache is left."""
    if not limits:
        return topology
    topology = part_of(topology, lambda cache: f"no_{retention(cache)[0]}" not in limits)
    caches = topology.caches
    if "no_alignment" in limits:
        plain = (replace(c, page_align=1) if isinstance(c, LatentCache) else c for c in caches)
        caches = tuple(replace(cache, stride_align=1) for cache in plain)
    if "equal_blocks" in limits and len({cache.block_tokens for cache in caches}) > 1:
        paged = [cache for cache in caches if not isinstance(cache, StateCache)]
        rings = [cache.block_tokens for cache in paged if cache.keep == "ring"]  # may only grow
        least = max([min(cache.block_tokens for cache in caches), *rings])
        size = round_up(least, lcm(*(cache.tokens_per_row for cache in paged)))
        caches = tuple(_resized(cache, size) for cache in caches)
    return replace(topology, caches=caches)


def part_of(topology: Topology, is_kept: Callable[[Cache], bool]) -> Topology:
    """Some of its caches, with their groups and borrowers."""
    caches = tuple(filter(is_kept, topology.caches))
    if not caches:
        raise Inapplicable("the backend lacks every kind of cache in the topology")
    names = {cache.name for cache in caches}
    groups = (tuple(name for name in group if name in names) for group in topology.groups or ())
    return replace(
        topology,
        caches=caches,
        groups=tuple(filter(None, groups)) or None,
        borrows={name: owner for name, owner in topology.borrows.items() if owner in names},
    )


def with_state_slots(plan: Plan) -> Plan:
    """The same bytes, with the shared pool's last blocks as a pool for each group of states."""
    states = [n for n, g in enumerate(plan.groups) if g.keep == "state" and g.num_blocks is None]
    if plan.num_blocks is None or len(states) in (0, len(plan.groups)):
        return plan
    groups, pages, end = list(plan.groups), dict(plan.pages), plan.num_blocks
    requests = (end - 1 - len(states)) // sum(group.blocks_per_request for group in groups)
    if requests < 1:
        raise Inapplicable("the memory has no room for a pool of states")
    for number in states:
        slots = 1 + requests * groups[number].blocks_per_request
        groups[number] = replace(groups[number], block_bytes=plan.block_bytes, num_blocks=slots)
        end -= slots
        for name in groups[number].caches:
            pages[name] = replace(pages[name], offset=pages[name].offset + end * pages[name].stride)
    return replace(plan, groups=tuple(groups), num_blocks=end, pages=pages)


def _resized(cache: Cache, size: int) -> Cache:
    """A padding that was chosen for another block size goes."""
    keeps_page = isinstance(cache, StateCache) or cache.block_tokens == size
    return replace(cache, block_tokens=size, page_bytes=cache.page_bytes if keeps_page else None)
