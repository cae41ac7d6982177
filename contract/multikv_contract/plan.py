"""The plan level: a topology and options in; groups, byte addresses and capacity out."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, Protocol

from multikv_contract.errors import BadInput
from multikv_contract.fields import (
    CheckpointBlocks,
    Count,
    DraftTokens,
    Name,
    Positive,
    Ranks,
    Record,
    Size,
    Tokens,
    at_most,
)
from multikv_contract.limits import MAX_RANKS
from multikv_contract.topology import Topology

Policy = Literal["published", "vllm", "optimal", "own"]
Layout = Literal["block", "layer", "pools"]
GroupKeep = Literal["all", "window", "chunk", "ring", "state"]


@dataclass(frozen=True, kw_only=True)
class Pipeline(Record):
    """How many `layers` each pipeline stage has, and the `stage` whose plan is wanted.

    `memory_bytes` gives each stage a memory of its own, in place of the options'.
    """

    layers: Annotated[tuple[Count, ...], at_most(MAX_RANKS)]
    stage: Count = 0
    memory_bytes: Annotated[tuple[Size, ...], at_most(MAX_RANKS)] | None = None

    def __post_init__(self) -> None:
        stages = len(self.layers)
        if not stages:
            raise BadInput("is empty", "layers")
        if not 0 <= self.stage < stages:
            raise BadInput(f"is {self.stage}, and the stages are 0 to {stages - 1}", "stage")
        if self.memory_bytes is not None and len(self.memory_bytes) != stages:
            raise BadInput(
                f"has {len(self.memory_bytes)} items for {stages} stages", "memory_bytes"
            )


@dataclass(frozen=True, kw_only=True)
class Options(Record):
    """What a plan depends on besides the topology.

    `dcp_size` counts the ranks of decode context parallelism, which all have the same plan.
    """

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
    pipeline: Pipeline | None = None
    dcp_size: Ranks = 1


@dataclass(frozen=True, kw_only=True)
class Group(Record):
    """Caches that share one block table. On a pipeline stage there may be none.

    Only a group with a pool of its own has `block_bytes` and `num_blocks`. Only under decode
    context parallelism are there `shards`: a block holds `block_tokens` tokens on each of them.
    """

    caches: tuple[Name, ...]
    keep: GroupKeep
    span: Positive | None = None
    block_tokens: Positive
    blocks_per_request: Count
    block_bytes: Count | None = None
    num_blocks: Count | None = None
    shards: Ranks | None = None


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
