"""Faulty indexes."""

from dataclasses import replace

from multikv_contract import FlatIndex, PagedSlot, Plan, RecurrentSlot, Topology, UnknownCache
from multikv_reference.index import ScanningIndex


class NamelessStates(ScanningIndex):
    """States have no names, so `num_groups`, which counts by name, leaves their group out."""

    def __init__(self, topology: Topology, plan: Plan) -> None:
        super().__init__(topology, plan)
        self.num_groups = self.num_paged_groups

    def find(self, name: str) -> FlatIndex:
        flat = super().find(name)
        if self.entries[flat.value].payload == "recurrent":
            raise UnknownCache(f"no cache is named {name!r}")
        return flat


class SlotByPosition(ScanningIndex):
    """A cache is taken by position: a paged one by its flat index, a state by its layer."""

    def __init__(self, topology: Topology, plan: Plan) -> None:
        super().__init__(topology, plan)
        self.entries = [
            replace(entry, slot=PagedSlot(flat))
            if entry.payload == "paged"
            else replace(entry, slot=RecurrentSlot(entry.layer))
            for flat, entry in enumerate(self.entries)
        ]


class OneNamePerLayer(ScanningIndex):
    """A name is reduced to its layer, so it finds the layer's first cache."""

    def find(self, name: str) -> FlatIndex:
        layers = [entry.layer for entry in self.entries]
        return FlatIndex(layers.index(layers[super().find(name).value]))


class BorrowerOwns(ScanningIndex):
    """A layer that borrows another's cache gets an entry, as if it owned one."""

    def __init__(self, topology: Topology, plan: Plan) -> None:
        by_name = {cache.name: cache for cache in topology.caches}
        borrows = topology.borrows.items()
        twins = [replace(by_name[owner], name=name) for name, owner in borrows]
        groups = tuple(
            replace(g, caches=(*g.caches, *(name for name, owner in borrows if owner in g.caches)))
            for g in plan.groups
        )
        owning = Topology(name=topology.name, caches=(*topology.caches, *twins))
        super().__init__(owning, replace(plan, groups=groups))
