"""Parts of a model, as a pipeline stage holds them."""

from collections.abc import Iterator
from dataclasses import replace

from multikv_conformance.declared import part_of
from multikv_contract import Plan, Topology


def parts(topology: Topology) -> Iterator[Topology]:
    """Its first layers and its last, for each cut; and the whole without each of its groups."""
    layers = sorted({cache.layer for cache in topology.caches})
    names = [{c.name for c in topology.caches if c.layer < cut} for cut in layers[1:]]
    every = {cache.name for cache in topology.caches}
    names += [every - first for first in names]
    names += [every - {*group} for group in topology.groups or ()]
    for kept in dict.fromkeys(map(frozenset, filter(None, names))):
        yield _named(topology, kept)


def _named(topology: Topology, names: frozenset[str]) -> Topology:
    return replace(
        part_of(topology, lambda cache: cache.name in names), name=f"{topology.name}-part"
    )


def staged(plan: Plan, part: Topology) -> Plan:
    """The whole model's plan on a stage. Its groups stay, even those with no member there."""
    names = {cache.name for cache in part.caches}
    groups = (replace(g, caches=tuple(n for n in g.caches if n in names)) for g in plan.groups)
    pages = {name: page for name, page in plan.pages.items() if name in names}
    return replace(plan, groups=tuple(groups), pages=pages)
