"""A trace: what an engine does to its cache, in the order in which the device would act.

Each class is one line of a trace file, but for the parts of a line. docs/traces.md has an example.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

from multikv_contract import fields
from multikv_contract.errors import BadInput
from multikv_contract.fields import FORMAT_VERSION, Count, Name, Positive, TaggedBy, Tokens, Version
from multikv_contract.plan import GroupKeep
from multikv_contract.workload import Media, Submit, Tick

__all__ = [
    "Arrived",
    "Chunk",
    "Copy",
    "Done",
    "End",
    "Free",
    "Group",
    "Header",
    "Idle",
    "Load",
    "Pool",
    "Record",
    "Release",
    "Request",
    "Reset",
    "Reuse",
    "Rollback",
    "Scheduler",
    "Send",
    "State",
    "Step",
    "Table",
    "Zero",
]

Blocks = tuple[Count | None, ...]


@dataclass(frozen=True)
class Pool(fields.Record):
    """Block ids run from 0 to `blocks` - 1. A `reserved` one means none, and holds nothing."""

    blocks: Positive
    reserved: tuple[Count, ...] = ()


@dataclass(frozen=True)
class Group(fields.Record):
    """Caches that share a block table. A ring's `span` is the tokens before a step that it serves.

    most_blocks: the most that one request holds.
    restarts: a ring that starts empty at a prefix hit.
    reads_ahead: a drafter's cache, whose row also depends on the next token.
    """

    keep: GroupKeep
    block_tokens: Tokens
    span: Count | None = None
    pool: Count = 0
    most_blocks: Count | None = None
    restarts: bool = False
    reads_ahead: bool = False

    def __post_init__(self) -> None:
        if (self.span is None) != (self.keep in ("all", "state")):
            raise BadInput("goes with a window, a chunk or a ring, and each needs it", "span")
        if self.span == 0 and self.keep != "ring":
            raise BadInput("must be greater than 0", "span")


@dataclass(frozen=True)
class Reuse(fields.Record):
    """The prefixes that an engine keeps for later requests, each a multiple of `unit` tokens.

    keeps: `all` of them; the longest one of each `prompt` that leaves it a token to run; the one
        nearest each prompt's `end`; or each `junction`, at which a request found its prefix in
        the groups that keep all, and not in the others.
    ahead: the tokens after a prefix that a request must share too.
    lru: it evicts the least recently released first. Otherwise only what it keeps before the pool
        is used up counts.
    promised: a lost hit is a failure, and not a warning.
    margin: how many tokens a hit may fall short of what was computed, and of the longest allowed.
    media: false if it keeps a request with media apart, even in the tokens before them.
    """

    unit: Tokens
    keeps: tuple[Literal["all", "prompt", "end", "junction"], ...] = ("all",)
    ahead: Count = 0
    lru: bool = False
    promised: bool = False
    margin: Count = 0
    media: bool = True


@dataclass(frozen=True, kw_only=True)
class Header(fields.Record):
    """Begins a trace.

    steps_in_flight: above 1, a step runs until `done`, or until that many later ones have begun.
    late_free: a block that nobody holds may take a while to count as free.
    """

    multikv: Version = FORMAT_VERSION
    op: Literal["trace"] = "trace"
    pools: tuple[Pool, ...]
    groups: tuple[Group, ...]
    steps_in_flight: Positive = 1
    late_free: bool = False
    reuse: Reuse | None = None

    def __post_init__(self) -> None:
        if not self.groups:
            raise BadInput("is empty", "groups")
        for number, group in enumerate(self.groups):
            if group.pool >= len(self.pools):
                cause = f"is {group.pool}, and there are {len(self.pools)} pools"
                raise BadInput(cause, f"groups[{number}].pool")


@dataclass(frozen=True)
class Request(fields.Record):
    """A request's prompt and identity. Given again, it states the prompt anew."""

    request: Name
    tokens: tuple[Count, ...]
    adapter: Name | None = None
    salt: Name | None = None
    media: tuple[Media, ...] = ()
    max_hit: Count | None = None
    op: Literal["request"] = "request"


@dataclass(frozen=True)
class Table(fields.Record):
    """The blocks that a request holds in a group: all, or some from `column` on. null is none."""

    request: Name
    group: Count
    blocks: Blocks
    column: Count | None = None
    op: Literal["table"] = "table"


@dataclass(frozen=True)
class State(fields.Record):
    """The block with the state before a chunk, and each [length, block] that receives a state.

    reads_first: a chunk from position 0 reads that block too, which must then hold zeros.
    """

    group: Count
    read: Count | None = None
    saved: tuple[tuple[Count, Count], ...] = ()
    reads_first: bool = False


@dataclass(frozen=True)
class Chunk(fields.Record):
    """The tokens that a step runs for one request. The last `drafts` may be rolled back.

    tables: each group's whole table, in place of `table` lines.
    slots: for each group, each token's block * block_tokens + offset. For null, the table tells.
    states: one for each group of states.
    lookahead: how many slots after the last token a drafter writes.
    """

    request: Name
    start: Count
    tokens: tuple[Count, ...]
    drafts: Count = 0
    tables: tuple[Blocks, ...] = ()
    slots: tuple[Blocks | None, ...] = ()
    states: tuple[State, ...] = ()
    lookahead: fields.DraftTokens = 0


@dataclass(frozen=True)
class Step(fields.Record):
    """One forward pass. `padding` has each [group, slot] that its padding tokens write."""

    chunks: tuple[Chunk, ...]
    padding: tuple[tuple[Count, Count], ...] = ()
    op: Literal["step"] = "step"


@dataclass(frozen=True)
class Done(fields.Record):
    """The engine has seen the oldest step in flight end."""

    op: Literal["done"] = "done"


@dataclass(frozen=True)
class Rollback(fields.Record):
    """The last `tokens` drafts were rejected, and the others accepted."""

    request: Name
    tokens: Count
    op: Literal["rollback"] = "rollback"


@dataclass(frozen=True)
class Copy(fields.Record):
    """One block is copied to another, as part of the next step or, if `late`, of the last."""

    source: Count
    target: Count
    pool: Count = 0
    late: bool = False
    op: Literal["copy"] = "copy"


@dataclass(frozen=True)
class Zero(fields.Record):
    """Blocks are zeroed. With `discard` nothing is written, but their content no longer counts."""

    blocks: tuple[Count, ...]
    pool: Count = 0
    op: Literal["zero", "discard"] = "zero"


@dataclass(frozen=True)
class Load(fields.Record):
    """A transfer begins to write tokens from `start` to `end` through a request's tables.

    states: each [group, block] that receives the state after `end` tokens.
    ordered: the device waits for it, so it cannot race with a step.
    """

    request: Name
    start: Count
    end: Count
    states: tuple[tuple[Count, Count], ...] = ()
    ordered: bool = False
    op: Literal["load"] = "load"


@dataclass(frozen=True)
class Send(fields.Record):
    """A transfer begins to read the rows that a request needs after `end` tokens."""

    request: Name
    end: Count
    op: Literal["send"] = "send"


@dataclass(frozen=True)
class Arrived(fields.Record):
    """A request's transfer ends. A load that failed wrote nothing right from `failed_at` on."""

    request: Name
    failed_at: Count | None = None
    op: Literal["arrived"] = "arrived"


@dataclass(frozen=True)
class Release(fields.Record):
    """A request is preempted: it holds nothing, and its drafts are dropped.

    for_room: the pool was full. False for any other cause, such as a reset.
    """

    request: Name
    for_room: bool = True
    op: Literal["release"] = "release"


@dataclass(frozen=True)
class End(fields.Record):
    """A request ends. Only its transfer still holds blocks. `output` is what the client got."""

    request: Name
    reason: Literal["finished", "aborted", "failed"] = "finished"
    output: tuple[Count, ...] | None = None
    op: Literal["end"] = "end"


@dataclass(frozen=True)
class Free(fields.Record):
    """For each pool, the blocks that the engine counts as free or evictable."""

    blocks: tuple[Count, ...]
    op: Literal["free"] = "free"


@dataclass(frozen=True)
class Reset(fields.Record):
    """The weights have changed, so nothing that is cached may be read again."""

    op: Literal["reset"] = "reset"


@dataclass(frozen=True)
class Idle(fields.Record):
    """The engine has done all that it will do. A whole trace ends with this."""

    op: Literal["idle"] = "idle"


Record = Annotated[
    Header
    | Request
    | Table
    | Step
    | Done
    | Rollback
    | Copy
    | Zero
    | Load
    | Send
    | Arrived
    | Release
    | End
    | Free
    | Reset
    | Idle,
    TaggedBy("op"),
]


class Scheduler(Protocol):
    """The allocate level of an engine that schedules itself. docs/traces.md has the rules."""

    @property
    def header(self) -> Header:
        """The first line of its trace."""

    def submit(self, request: Submit) -> None:
        """Queues a request. The caller writes its `request` line."""

    def abort(self, request: str) -> None:
        """Ends a request that has not ended."""

    def tick(self, tick: Tick) -> Sequence[Record]:
        """Turns the engine's loop once. Returns all that it has done since the last tick."""
