"""A case: inputs, and the answers that a backend must give. A golden file holds cases."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from typing_extensions import TypedDict

from multikv_contract.errors import BadInput, suggestion
from multikv_contract.events import Admit, Batch, Event
from multikv_contract.fields import FORMAT_VERSION, Count, Name, Positive, Record, Version, at_most
from multikv_contract.index import Payload
from multikv_contract.limits import MAX_EVENT_TOKENS, MAX_EVENTS
from multikv_contract.plan import GroupKeep, Options
from multikv_contract.topology import Topology
from multikv_contract.workload import Workload


class ExpectedGroup(TypedDict, total=False):
    """Any of a group's fields."""

    caches: list[Name]
    keep: GroupKeep
    span: Positive
    block_tokens: Positive
    blocks_per_request: Count
    block_bytes: Count
    num_blocks: Count
    shards: Positive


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

    `miniature` names the model that the forward level runs over the events. A `workload` stands in
    place of events, and is judged at the allocate level.
    """

    multikv: Version = FORMAT_VERSION
    source: str | None = None
    miniature: Name | None = None
    topology: Topology
    options: Options
    events: Annotated[tuple[Event, ...], at_most(MAX_EVENTS)] = ()
    workload: Workload | None = None
    expect: Expect | None = None

    def __post_init__(self) -> None:
        if self.options.policy == "published" and self.topology.groups is None:
            raise BadInput("is needed by the policy 'published'", "topology.groups")
        if (tokens := sum(map(len, event_tokens(self.events)))) > MAX_EVENT_TOKENS:
            cause = f"hold {tokens:,} tokens, more than the limit of {MAX_EVENT_TOKENS:,}"
            raise BadInput(cause, "events")
        if (self.events or self.workload) and (self.options.pipeline or self.options.dcp_size > 1):
            cause = "is for the levels plan and index, so it goes with no events and no workload"
            raise BadInput(cause, f"options.{'pipeline' if self.options.pipeline else 'dcp_size'}")
        if self.workload is not None:
            self._check_workload(self.workload)
        if self.expect is None:
            return
        for field in _empty_objects(self.expect, "expect"):
            if not (
                self.options.pipeline and field == "expect.plan.pages"
            ):  # a stage may have none
                raise BadInput("is empty, so it checks nothing", field)
        if self.expect.get("plan") == {"pages": {}}:
            raise BadInput("is empty, so it checks nothing", "expect.plan.pages")
        if "error" in self.expect and len(self.expect) > 1:
            raise BadInput("stands in place of the other keys, not beside them", "expect.error")
        if not 1 <= self.expect.get("waste_at_most", 1) < float("inf"):
            raise BadInput("must be a finite number, at least 1", "expect.waste_at_most")
        if "waste_at_most" in self.expect and self.options.pipeline:
            raise BadInput("is a figure of a whole model, not of a stage", "expect.waste_at_most")
        for level, items in self.expect.items():
            if isinstance(items, list) and (not items or len(items) != len(self.events)):
                cause = f"has {len(items)} items for {len(self.events)} events"
                raise BadInput(cause, f"expect.{level}")
        if "forward" in self.expect and self.miniature is None:
            raise BadInput("is needed by expect.forward", "miniature")
        names = dict.fromkeys(cache.name for cache in self.topology.caches)
        for field, name in _cache_names(self.expect):
            if name not in names:
                raise BadInput(f"{name!r:.200} is no cache{suggestion(name, names)}", field)

    def _check_workload(self, workload: Workload) -> None:
        if self.events:
            raise BadInput("stands in place of events, not beside them", "workload")
        total = 0
        for request in workload.requests:
            last = request.answers()[-1]
            total += (length := len(last.prompt) + len(last.output))
            if length > self.options.max_len:
                cause = f"{request.request!r} reaches {length} tokens, which is past max_len"
                raise BadInput(cause, "workload.actions")
        if total > MAX_EVENT_TOKENS:
            cause = f"hold {total:,} tokens, more than the limit of {MAX_EVENT_TOKENS:,}"
            raise BadInput(cause, "workload.actions")


def event_tokens(events: Iterable[object]) -> Iterator[tuple[int, ...]]:
    """The tokens of each prompt and each chunk."""
    for event in events:
        if isinstance(event, Admit):
            yield event.prompt
        elif isinstance(event, Batch):
            yield from (chunk.tokens for chunk in event.chunks)


def _cache_names(expect: Expect) -> Iterator[tuple[str, str]]:
    """Each name that must be a cache's, after its field."""
    plan = expect.get("plan", {})
    for number, group in enumerate(plan.get("groups", ())):
        field = f"expect.plan.groups[{number}].caches"
        yield from ((field, name) for name in group.get("caches", ()))
    yield from (("expect.plan.pages", name) for name in plan.get("pages", ()))
    for flat, entry in enumerate(expect.get("index", {}).get("entries", ())):
        if "name" in entry:
            yield f"expect.index.entries[{flat}].name", entry["name"]


def _empty_objects(value: object, field: str) -> Iterator[str]:
    if isinstance(value, dict):
        if not value:
            yield field
        for key, item in value.items():
            if isinstance(item, (dict, list)):
                yield from _empty_objects(item, f"{field}.{key}")
    elif isinstance(value, list):
        for place, item in enumerate(value):
            if isinstance(item, dict):
                yield from _empty_objects(item, f"{field}[{place}]")
