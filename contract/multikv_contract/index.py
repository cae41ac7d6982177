"""The index level: from a cache's name to its group, payload and slot; and the counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from multikv_contract.allocate import Step, Table
from multikv_contract.places import FlatIndex, GroupId, PagedSlot, RecurrentSlot, require

Payload = Literal["paged", "recurrent"]


@dataclass(frozen=True, slots=True)
class Location:
    """Where a cache lives: the container of its payload, and its slot in that container."""

    payload: Payload
    slot: PagedSlot | RecurrentSlot

    @property
    def paged(self) -> PagedSlot:
        """The slot of a cache that must be paged."""
        return require(self.slot, PagedSlot)

    @property
    def recurrent(self) -> RecurrentSlot:
        """The slot of a cache that must be a state."""
        return require(self.slot, RecurrentSlot)


@dataclass(frozen=True, slots=True)
class Entry:
    """One cache in the index."""

    name: str
    group: GroupId
    layer: int
    payload: Payload
    slot: PagedSlot | RecurrentSlot


class Index(Protocol):
    """The index level of a backend. docs/index.md has a worked example.

    That of a pipeline stage has only the caches in the stage's plan.
    """

    @property
    def entries(self) -> Sequence[Entry]:
        """In flat order: group by group, each in its own order."""

    @property
    def size(self) -> int:
        """Caches, of both payloads."""

    @property
    def num_groups(self) -> int:
        """Distinct group ids over every cache, paged or recurrent."""

    @property
    def num_paged_groups(self) -> int:
        """Distinct group ids over the paged caches only."""

    @property
    def num_published_groups(self) -> int:
        """Groups in the plan, with or without a member."""

    @property
    def num_paged(self) -> int:
        """Paged caches."""

    @property
    def num_recurrent(self) -> int:
        """States."""

    @property
    def first_name(self) -> str:
        """The name of the first entry. Raises `UnknownCache` on a stage that has no cache."""

    @property
    def num_group_block_tables(self) -> int:
        """Block tables of the attached step: none before the first, then one for each group."""

    def find(self, name: str) -> FlatIndex:
        """The flat index of a cache, or of the cache that `name` borrows. Raises `UnknownCache`."""

    def payload_at(self, flat: FlatIndex) -> Location:
        """Raises `WrongIndexType` for any other index type, and `UnknownCache` out of range."""

    def resolve(self, name: str) -> Location:
        """`payload_at(find(name))`."""

    def attach(self, step: Step) -> None:
        """Makes this step's block tables the current ones."""

    def block_table_for_group(self, group: GroupId) -> "Table | None":
        """None before the first step, or out of range. Raises `WrongIndexType`."""
