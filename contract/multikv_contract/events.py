"""What can happen to a request, as data: one type for each method of `Allocator`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from multikv_contract.allocate import Chunk
from multikv_contract.fields import Count, Name, Record, TaggedBy


@dataclass(frozen=True)
class Admit(Record):
    """Starts a request."""

    request: Name
    prompt: tuple[Count, ...]
    op: Literal["admit"] = "admit"


@dataclass(frozen=True)
class Batch(Record):
    """One step."""

    chunks: tuple[Chunk, ...]
    op: Literal["step"] = "step"


@dataclass(frozen=True)
class Rollback(Record):
    """Drops the last `tokens` drafts, and accepts the others."""

    request: Name
    tokens: Count
    op: Literal["rollback"] = "rollback"


@dataclass(frozen=True)
class Fork(Record):
    """Starts `child` as a copy of `request`."""

    request: Name
    child: Name
    op: Literal["fork"] = "fork"


@dataclass(frozen=True)
class Preempt(Record):
    """Takes a request's blocks away."""

    request: Name
    op: Literal["preempt"] = "preempt"


@dataclass(frozen=True)
class Resume(Record):
    """Restarts a preempted request."""

    request: Name
    op: Literal["resume"] = "resume"


@dataclass(frozen=True)
class Free(Record):
    """Ends a request."""

    request: Name
    op: Literal["free"] = "free"


Event = Annotated[Admit | Batch | Rollback | Fork | Preempt | Resume | Free, TaggedBy("op")]
