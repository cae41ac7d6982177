"""The index level. Every answer comes from one list of entries."""

from multikv_contract import Entry, Location, Plan, StateCache, Step, Table, Topology
from multikv_contract.errors import UnknownCache, suggestion
from multikv_contract.places import FlatIndex, GroupId, PagedSlot, RecurrentSlot, require


def list_entries(topology: Topology, plan: Plan) -> list[Entry]:
    """Flat order is group order, then each group's own.

    Paged slots count the paged caches in flat order. Recurrent slots count the states by
    ascending layer, ties in flat order.
    """
    by_name = {cache.name: cache for cache in topology.caches}
    flat = [by_name[name] for group in plan.groups for name in group.caches]
    paged = [cache.name for cache in flat if not isinstance(cache, StateCache)]
    by_layer = sorted(flat, key=lambda cache: cache.layer)
    states = [cache.name for cache in by_layer if isinstance(cache, StateCache)]
    paged_slots = {name: PagedSlot(slot) for slot, name in enumerate(paged)}
    recurrent_slots = {name: RecurrentSlot(slot) for slot, name in enumerate(states)}
    entries = []
    for number, group in enumerate(plan.groups):
        for name in group.caches:
            home, layer = GroupId(number), by_name[name].layer
            if name in paged_slots:
                entries.append(Entry(name, home, layer, "paged", paged_slots[name]))
            else:
                entries.append(Entry(name, home, layer, "recurrent", recurrent_slots[name]))
    return entries


class ScanningIndex:
    """docs/index.md shows every accessor at work. A group of states counts like any other."""

    def __init__(self, topology: Topology, plan: Plan) -> None:
        self.entries = list_entries(topology, plan)
        paged = [entry for entry in self.entries if entry.payload == "paged"]
        self.size = len(self.entries)
        self.num_groups = len({entry.group for entry in self.entries})
        self.num_paged_groups = len({entry.group for entry in paged})
        self.num_published_groups = len(plan.groups)
        self.num_paged = len(paged)
        self.num_recurrent = self.size - len(paged)
        self._places = {entry.name: FlatIndex(flat) for flat, entry in enumerate(self.entries)}
        self._borrows = topology.borrows
        self._tables: list[Table] = []

    @property
    def first_name(self) -> str:
        if not self.entries:
            raise UnknownCache("this stage has no cache")
        return self.entries[0].name

    @property
    def num_group_block_tables(self) -> int:
        return len(self._tables)

    def find(self, name: str) -> FlatIndex:
        owner = self._borrows.get(name, name)
        if owner not in self._places:
            raise UnknownCache(f"no cache is named {name!r}{suggestion(name, self._places)}")
        return self._places[owner]

    def payload_at(self, flat: FlatIndex) -> Location:
        if not 0 <= require(flat, FlatIndex).value < len(self.entries):
            raise UnknownCache(f"{flat!r} is out of range: there are {len(self.entries)}")
        entry = self.entries[flat.value]
        return Location(entry.payload, entry.slot)

    def resolve(self, name: str) -> Location:
        return self.payload_at(self.find(name))

    def attach(self, step: Step) -> None:
        self._tables = list(step.tables)

    def block_table_for_group(self, group: GroupId) -> "Table | None":
        number = require(group, GroupId).value
        return self._tables[number] if 0 <= number < len(self._tables) else None
