"""The plan level: a topology and options in; groups, byte addresses and capacity out."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from multikv_contract.fields import (
    CheckpointBlocks,
    Count,
    DraftTokens,
    Name,
    Positive,
    Record,
    Size,
    Tokens,
)
from multikv_contract.topology import Topology

Policy = Literal["published", "vllm", "optimal", "own"]
Layout = Literal["block", "layer", "pools"]
GroupKeep = Literal["all", "window", "chunk", "ring", "state"]


@dataclass(frozen=True, kw_only=True)
class Options(Record):
    """What a plan depends on besides the topology."""

    policy: Policy
    layout: Layout
    memory_bytes: Size
    max_len: Tokens
    step_tokens: Tokens = 2048
    prefix_caching: bool = False
    draft_tokens: DraftTokens = 0
    checkpoint_blocks: CheckpointBlocks = 0
    hybrid: bool = True
    max_groups: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class Group(Record):
    """Caches that share one block table. Only a group with a pool of its own has the last two."""

    caches: tuple[Name, ...]
    keep: GroupKeep
    span: Positive | None = None
    block_tokens: Positive
    blocks_per_request: Count
    block_bytes: Count | None = None
    num_blocks: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Page(Record):
    """Block b of a cache is the `bytes` bytes at `offset + b * stride`."""

    offset: Count
    stride: Count
    bytes: Count


@dataclass(frozen=True, kw_only=True)
class Plan(Record):
    """Under layout `pools`, `block_bytes` and `num_blocks` are None here and set in each group."""

    groups: tuple[Group, ...]
    block_bytes: Count | None = None
    num_blocks: Count | None = None
    capacity_tokens: Count
    pages: dict[Name, Page] = field(hash=False)


class Planner(Protocol):
    """The plan level of a backend. docs/packing.md states the rules."""

    def plan(self, topology: Topology, options: Options) -> Plan:
        """Raises `IncompatiblePages` or `OutOfMemory` when there is no plan."""
