"""A case: inputs, and the answers that a backend must give. A golden file holds cases."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from typing_extensions import TypedDict

from multikv_contract.errors import BadInput, suggestion
from multikv_contract.events import Event
from multikv_contract.fields import FORMAT_VERSION, Count, Name, Positive, Record, Version
from multikv_contract.index import Payload
from multikv_contract.plan import GroupKeep, Options
from multikv_contract.topology import Topology


class ExpectedGroup(TypedDict, total=False):
    """Any of a group's fields."""

    caches: list[Name]
    keep: GroupKeep
    span: Positive
    block_tokens: Positive
    blocks_per_request: Count
    block_bytes: Count
    num_blocks: Count


class ExpectedPage(TypedDict, total=False):
    """Any of a page's fields."""

    offset: Count
    stride: Count
    bytes: Count


class ExpectedPlan(TypedDict, total=False):
    """Any of a plan's fields."""

    groups: list[ExpectedGroup]
    block_bytes: Count
    num_blocks: Count
    capacity_tokens: Count
    pages: dict[Name, ExpectedPage]


class ExpectedEntry(TypedDict, total=False):
    """Any of an entry's fields."""

    name: Name
    group: Count
    layer: Count
    payload: Payload
    slot: Count


class ExpectedIndex(TypedDict, total=False):
    """Any of the counts, and the entries in flat order."""

    size: Count
    num_groups: Count
    num_published_groups: Count
    num_paged_groups: Count
    num_paged: Count
    num_recurrent: Count
    entries: list[ExpectedEntry]


class Outcome(TypedDict, total=False):
    """What one event gave.

    `tables` is [group][chunk][column] without the padding, `slots` is [group][token], a copy is
    [group, source, target], and `free` counts the free blocks of each group's pool afterwards.
    """

    error: Name
    hit: Count
    starts: list[Count]
    tables: list[list[list[Count]]]
    slots: list[list[Count]]
    copies: list[list[Count]]
    free: list[Count]


class Expect(TypedDict, total=False):
    """Only the keys that are named are compared. The last three have an item for each event.

    `store`: for each cache, a checksum of the tags that its reads returned. `forward`: for each
    chunk, the first logits of its last token. An event that is no step has an empty list.
    """

    error: Literal["incompatible_pages", "out_of_memory"]
    plan: ExpectedPlan
    waste_at_most: float
    index: ExpectedIndex
    allocate: list[Outcome]
    store: list[list[Count]]
    forward: list[list[list[float]]]


@dataclass(frozen=True, kw_only=True)
class Case(Record):
    """`source` names what gave the expected values. Without `expect`, the invariants judge.

    `miniature` names the model that the forward level runs over the events.
    """

    multikv: Version = FORMAT_VERSION
    source: str | None = None
    miniature: Name | None = None
    topology: Topology
    options: Options
    events: tuple[Event, ...] = ()
    expect: Expect | None = None

    def __post_init__(self) -> None:
        if self.options.policy == "published" and self.topology.groups is None:
            raise BadInput("is needed by the policy 'published'", "topology.groups")
        if self.expect is None:
            return
        for field in _empty_objects(self.expect, "expect"):
            raise BadInput("is empty, so it checks nothing", field)
        if "error" in self.expect and len(self.expect) > 1:
            raise BadInput("stands in place of the other keys, not beside them", "expect.error")
        if not 1 <= self.expect.get("waste_at_most", 1) < float("inf"):
            raise BadInput("must be a finite number, at least 1", "expect.waste_at_most")
        for level, items in self.expect.items():
            if isinstance(items, list) and (not items or len(items) != len(self.events)):
                cause = f"has {len(items)} items for {len(self.events)} events"
                raise BadInput(cause, f"expect.{level}")
        if "forward" in self.expect and self.miniature is None:
            raise BadInput("is needed by expect.forward", "miniature")
        names = {cache.name for cache in self.topology.caches}
        for name in self.expect.get("plan", {}).get("pages", {}):
            if name not in names:
                cause = f"{name!r} is no cache{suggestion(name, names)}"
                raise BadInput(cause, "expect.plan.pages")


def _empty_objects(value: object, field: str) -> Iterator[str]:
    if isinstance(value, dict):
        if not value:
            yield field
        for key, item in value.items():
            yield from _empty_objects(item, f"{field}.{key}")
    elif isinstance(value, list):
        for place, item in enumerate(value):
            yield from _empty_objects(item, f"{field}[{place}]")
