"""The index level. Every answer is worked out once, so that a look-up takes constant time."""

from collections.abc import Sequence

from multikv_contract import (
    Cache,
    Container,
    Entry,
    FlatIndex,
    GroupId,
    Location,
    PagedSlot,
    Plan,
    RecurrentSlot,
    Step,
    Table,
    Topology,
    UnknownCache,
    require,
)
from multikv_contract.errors import suggestion


class HashedIndex:
    """The contract's `Index`, over a hash table of names."""

    def __init__(self, topology: Topology, plan: Plan) -> None:
        homes = {
            name: GroupId(number)
            for number, group in enumerate(plan.groups)
            for name in group.caches
        }
        declared = {cache.name: cache for cache in topology.caches}
        for name in homes:
            if name not in declared:
                cause = f"the plan has {name!r}, which is no cache of {topology.name!r}"
                raise UnknownCache(cause + suggestion(name, declared))
        caches = [declared[name] for name in homes]
        locations = _locate(caches)

        self.entries: Sequence[Entry] = tuple(
            Entry(cache.name, homes[cache.name], cache.layer, location.payload, location.slot)
            for cache, location in zip(caches, locations, strict=True)
        )
        paged = [entry.group for entry in self.entries if entry.payload == "paged"]
        self.size = len(caches)
        self.num_groups = len(set(homes.values()))
        self.num_paged_groups = len(set(paged))
        self.num_published_groups = len(plan.groups)
        self.num_paged = len(paged)
        self.num_recurrent = self.size - self.num_paged

        flats = {name: FlatIndex(flat) for flat, name in enumerate(homes)}
        borrows = topology.borrows.items()
        self._flats = flats | {name: flats[owner] for name, owner in borrows if owner in flats}
        self._locations = Container(FlatIndex, locations)
        self._tables: Container[GroupId, Table] = Container(GroupId, ())

    @property
    def first_name(self) -> str:
        if not self.entries:
            raise UnknownCache("the index is empty")
        return self.entries[0].name

    @property
    def num_group_block_tables(self) -> int:
        return len(self._tables)

    def find(self, name: str) -> FlatIndex:
        try:
            return self._flats[name]
        except KeyError:
            raise UnknownCache(f"{name!r} is no cache{suggestion(name, self._flats)}") from None

    def payload_at(self, flat: FlatIndex) -> Location:
        return self._locations[flat]

    def resolve(self, name: str) -> Location:
        return self._locations[self.find(name)]

    def attach(self, step: Step) -> None:
        self._tables = Container(GroupId, step.tables)

    def block_table_for_group(self, group: GroupId) -> "Table | None":
        in_range = 0 <= require(group, GroupId).value < len(self._tables)
        return self._tables[group] if in_range else None


def _locate(caches: Sequence[Cache]) -> list[Location]:
    """Paged slots count in flat order; recurrent slots by layer, and then in flat order."""
    paged = [cache for cache in caches if cache.kind != "state"]
    states = sorted((cache for cache in caches if cache.kind == "state"), key=lambda s: s.layer)
    found = {cache.name: Location("paged", PagedSlot(slot)) for slot, cache in enumerate(paged)}
    for slot, state in enumerate(states):
        found[state.name] = Location("recurrent", RecurrentSlot(slot))
    return [found[cache.name] for cache in caches]
