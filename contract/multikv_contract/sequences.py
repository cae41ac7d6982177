"""The forward level for an engine that shows no blocks: events on whole sequences in, logits out.

docs/llama-cpp.md has an example.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal, Protocol

from multikv_contract.allocate import Chunk
from multikv_contract.events import Batch, Fork, Free, Rollback
from multikv_contract.fields import (
    FORMAT_VERSION,
    DraftTokens,
    Name,
    Positive,
    Record,
    TaggedBy,
    Tokens,
    Version,
    at_most,
)
from multikv_contract.limits import MAX_EVENTS
from multikv_contract.workload import Setting

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

__all__ = ["Reload", "Restore", "Room", "Save", "SequenceCase", "Sequences", "Setup"]


@dataclass(frozen=True)
class Save(Record):
    """Keeps a copy of a request's cache outside the engine's memory, under `name`."""

    request: Name
    name: Name
    op: Literal["save"] = "save"


@dataclass(frozen=True)
class Restore(Record):
    """Makes `request` what was saved under `name`, whatever it was before."""

    request: Name
    name: Name
    op: Literal["restore"] = "restore"


@dataclass(frozen=True)
class Reload(Record):
    """The engine saves its whole cache, starts anew, and restores it."""

    op: Literal["reload"] = "reload"


Event = Annotated[Batch | Rollback | Fork | Save | Restore | Reload | Free, TaggedBy("op")]


@dataclass(frozen=True, kw_only=True)
class Setup(Record):
    """How an engine is started.

    cache_tokens: the tokens of all requests together that it is asked to have room for.
    draft_tokens: how far it is asked to be able to roll a state back.
    settings: the engine's own. It ignores those that it does not know.
    """

    max_requests: Positive = 4
    cache_tokens: Tokens = 1024
    draft_tokens: DraftTokens = 0
    settings: dict[Name, Setting] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class Room(Record):
    """What an engine has once it is started. Within the first two, it refuses no step.

    cache_tokens: of all requests together, shared or not. max_len: of one request.
    step_tokens: the most that it may be sent in one step.
    draft_tokens: after a chunk of one token and up to so many drafts, it rolls back any of them.
    narrow: whether its cache or its arithmetic is narrower than float32.
    """

    cache_tokens: Tokens
    max_len: Tokens
    step_tokens: Tokens
    draft_tokens: DraftTokens = 0
    narrow: bool = False


@dataclass(frozen=True, kw_only=True)
class SequenceCase(Record):
    """A life cycle on the miniature `checkpoint`. An event that makes no sense is passed over."""

    multikv: Version = FORMAT_VERSION
    checkpoint: Name
    setup: Setup = field(default_factory=Setup)
    events: Annotated[tuple[Event, ...], at_most(MAX_EVENTS)]


class Sequences(Protocol):
    """What a backend's `sequences(folder, setup)` gives, for the checkpoint in that folder.

    It is sent only events that make sense. Any of them but `step` and `free` may raise
    `Unsupported`. An event that is refused changes nothing.
    """

    @property
    def room(self) -> Room:
        """It does not change."""

    def step(self, chunks: Sequence[Chunk]) -> "Sequence[NDArray[np.float32]]":
        """Appends each chunk to its request, which may be new. Raises `PoolFull`.

        Gives each chunk's logits, [tokens, vocabulary]: of its last `drafts` + 1 tokens, or more.
        """

    def rollback(self, request: str, length: int) -> int:
        """Keeps the first `length` tokens, or fewer, and says how many. Raises `RollbackTooFar`."""

    def fork(self, request: str, child: str) -> None:
        """Starts `child` as a copy of `request`. Raises `PoolFull`."""

    def save(self, request: str, name: str) -> None:
        """See `Save`."""

    def restore(self, request: str, name: str) -> None:
        """See `Restore`. If it raises `PoolFull`, the request is gone."""

    def reload(self) -> None:
        """See `Reload`."""

    def free(self, request: str) -> None:
        """Ends a request."""
