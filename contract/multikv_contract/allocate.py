"""The allocate level: request events in; block tables, slot mappings and prefix hits out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

from multikv_contract.fields import Count, Name, Record
from multikv_contract.places import GroupId

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

Table: TypeAlias = "NDArray[np.int32]"
SlotMapping: TypeAlias = "NDArray[np.int64] | Tensor"


@dataclass(frozen=True, slots=True)
class Chunk(Record):
    """The tokens that one step appends to one request. The last `drafts` may be rolled back."""

    request: Name
    tokens: tuple[Count, ...]
    drafts: Count = 0


@dataclass(frozen=True, slots=True)
class Copy:
    """Every page of `group` in block `source` is copied to block `target`."""

    group: GroupId
    source: int
    target: int


@dataclass(frozen=True, eq=False)
class Step:
    """Where a batch reads and writes. Its tokens stand chunk after chunk.

    Block 0 is never handed out, so 0 means "none" in a table and in a slot mapping.

    starts, ends: [chunks], each request's length before and after the step.
    tables: for each group, [chunks, columns], padded with 0.
        Paged: column c holds tokens from c * block_tokens. A ring has one column.
        States: column 0 holds the state before the step; the others receive further states.
    slots: for each group, [tokens].
        Paged: block * block_tokens + position % block_tokens.
        States: the block that receives the state after this token.
    copies: to be made first, in order.
    padding: tokens after the last chunk's that have no request and no slot, as in a CUDA graph.
    """

    starts: Sequence[int]
    ends: Sequence[int]
    tables: Sequence[Table]
    slots: Sequence[SlotMapping]
    copies: Sequence[Copy]
    padding: int = 0


class Allocator(Protocol):
    """The allocate level of a backend. docs/life-cycle.md states the rules.

    A method that raises an `EventRefused` has changed nothing. The store must run each step
    before it begins the next.
    """

    def admit(self, request: str, prompt: Sequence[int]) -> int:
        """Starts a request. Returns the prefix hit: its first step begins at that token."""

    def step(self, chunks: Sequence[Chunk]) -> Step:
        """Grows every request of the batch, or none."""

    def rollback(self, request: str, tokens: int) -> None:
        """Drops the last `tokens` drafts of the request's last step, and accepts the others."""

    def fork(self, request: str, child: str) -> None:
        """Starts `child` with the tokens and blocks of `request`."""

    def preempt(self, request: str) -> None:
        """Releases the request's blocks and drops its drafts. It keeps its other tokens."""

    def resume(self, request: str) -> int:
        """Restarts a preempted request. Returns the prefix hit: the rest must be stepped again."""

    def free(self, request: str) -> None:
        """Releases the request's blocks and forgets it."""

    def block_table(self, request: str, group: GroupId) -> list[int]:
        """The blocks that the request holds now in this group, by column."""

    def num_free_blocks(self, group: GroupId) -> int:
        """Blocks that no request holds, in the pool that this group draws from."""
