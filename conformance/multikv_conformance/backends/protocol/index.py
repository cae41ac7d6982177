"""An engine's index."""

from collections.abc import Sequence
from typing import Any

from multikv_conformance.answers import COUNTS
from multikv_conformance.backends.protocol.connection import Connection
from multikv_conformance.backends.protocol.fields import Field
from multikv_conformance.backends.protocol.messages import (
    location_json,
    read_location,
    read_table,
    tables_json,
)
from multikv_conformance.declared import OPTIONAL_COUNTS
from multikv_contract import (
    Container,
    Entry,
    FlatIndex,
    GroupId,
    Index,
    Location,
    Plan,
    Step,
    Table,
    Topology,
    UnknownCache,
    require,
)


def index_json(index: Index) -> dict[str, Any]:
    entries = [
        {"name": entry.name, "group": entry.group.value, "layer": entry.layer}
        | location_json(Location(entry.payload, entry.slot))
        for entry in index.entries
    ]
    return {name: getattr(index, name) for name in COUNTS} | {"entries": entries}


class ListedIndex:
    """The counts and entries that an engine listed. Every accessor follows from them."""

    size: int
    num_groups: int
    num_published_groups: int
    num_paged_groups: int
    num_paged: int
    num_recurrent: int

    def __init__(
        self, answer: Field, topology: Topology, plan: Plan, limits: Sequence[str]
    ) -> None:
        counts = answer.about("counts")
        for name in COUNTS:
            if name not in OPTIONAL_COUNTS or f"no_{name}" not in limits:
                setattr(self, name, counts[name].count())
        planned = dict(enumerate(name for group in plan.groups for name in group.caches))
        self.entries = [
            _entry(entry.about(planned.get(flat, f"flat index {flat}")))
            for flat, entry in enumerate(answer["entries"].items())
        ]
        self._by_flat = Container(FlatIndex, self.entries)
        self._flat = {entry.name: FlatIndex(flat) for flat, entry in enumerate(self.entries)}
        self._borrows = topology.borrows
        self._tables: Sequence[Table] = ()

    @property
    def first_name(self) -> str:
        return self._by_flat[FlatIndex(0)].name

    @property
    def num_group_block_tables(self) -> int:
        return len(self._tables)

    def find(self, name: str) -> FlatIndex:
        flat = self._flat.get(self._borrows.get(name, name))
        if flat is None:
            raise UnknownCache(f"the engine lists no cache named {name!r}")
        return flat

    def payload_at(self, flat: FlatIndex) -> Location:
        entry = self._by_flat[flat]
        return Location(entry.payload, entry.slot)

    def resolve(self, name: str) -> Location:
        return self.payload_at(self.find(name))

    def attach(self, step: Step) -> None:
        self._tables = step.tables

    def block_table_for_group(self, group: GroupId) -> "Table | None":
        number = require(group, GroupId).value
        return self._tables[number] if 0 <= number < len(self._tables) else None


class AskedIndex(ListedIndex):
    """The index of an engine with the feature `accessors`, which answers each of them itself.

    `borrows` holds the borrowers that the engine was not told of.
    """

    def __init__(
        self,
        answer: Field,
        topology: Topology,
        plan: Plan,
        limits: Sequence[str],
        connection: Connection,
        borrows: dict[str, str],
    ) -> None:
        super().__init__(answer, topology, plan, limits)
        self._connection, self._borrows = connection, borrows
        self._resolved: dict[str, Location] = {}

    @property
    def first_name(self) -> str:
        return self._connection.ask("first_name", {}, [UnknownCache])["name"].text()

    @property
    def num_group_block_tables(self) -> int:
        return self._connection.ask("num_group_block_tables")["count"].count()

    def find(self, name: str) -> FlatIndex:
        return FlatIndex(self._ask_about(name, "find")["flat"].count())

    def payload_at(self, flat: FlatIndex) -> Location:
        number = require(flat, FlatIndex).value
        answer = self._connection.ask("payload_at", {"flat": number}, [UnknownCache])
        return read_location(answer.about(f"flat index {number}"))

    def resolve(self, name: str) -> Location:
        if name not in self._resolved:  # the store level asks again for every operation
            self._resolved[name] = read_location(self._ask_about(name, "resolve"))
        return self._resolved[name]

    def attach(self, step: Step) -> None:
        self._resolved.clear()
        self._connection.ask("attach", {"tables": tables_json(step.tables)})

    def block_table_for_group(self, group: GroupId) -> "Table | None":
        number = require(group, GroupId).value
        answer = self._connection.ask("block_table_for_group", {"group": number})
        table = answer.about(f"group {number}")["table"]
        return read_table(table) if table else None

    def _ask_about(self, name: str, op: str) -> Field:
        asked: dict[str, object] = {"name": self._borrows.get(name, name)}
        return self._connection.ask(op, asked, [UnknownCache]).about(name)


def _entry(entry: Field) -> Entry:
    name, group, layer = entry["name"].text(), entry["group"].count(), entry["layer"].count()
    location = read_location(entry)
    return Entry(name, GroupId(group), layer, location.payload, location.slot)
