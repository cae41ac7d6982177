"""The limits that depend on a plan: what its numbers, its blocks and its store may come to."""

from collections import Counter
from collections.abc import Sequence

from multikv_contract import (
    Admit,
    BadInput,
    Batch,
    Cache,
    Case,
    Chunk,
    Event,
    Fork,
    Level,
    Plan,
    Resume,
    StateCache,
    Unsupported,
    limits,
)
from multikv_reference.sizes import ceil_div, head_width, heads
from multikv_reference.tables import is_paged


def check_integers(plan: Plan, file: str = "") -> None:
    """A plan that is written must be readable. Memory bounds all its numbers but these."""
    largest = max(plan.capacity_tokens, *(group.block_tokens for group in plan.groups))
    if largest > limits.MAX_INTEGER:
        raise BadInput(f"gives a plan with {largest:,} tokens, past 64 bits", file=file)


def require_bounded(case: Case, plan: Plan, level: Level) -> None:
    """Raises `Unsupported` if the case's events would cost too much at this level."""
    if level in ("plan", "index"):
        return
    require_few_blocks(plan, case.events)
    if level == "allocate":
        return
    chunks, caches = _chunks(case.events), {cache.name: cache for cache in case.topology.caches}
    _require("a store's memory in bytes", case.options.memory_bytes, limits.MAX_STORE_BYTES)
    written = sum(
        max(_blocks(chunks, group.block_tokens), 1)
        * max(plan.pages[name].bytes, _raw_numbers(caches[name], group.block_tokens))
        for group in plan.groups
        for name in group.caches
    )
    _require("the bytes that the steps write", written, limits.MAX_WRITTEN_BYTES)
    longest = min(case.options.max_len, sum(len(chunk.tokens) for chunk in chunks))
    _require("a request's tokens in a store", longest, limits.MAX_STORED_TOKENS)


def require_few_blocks(plan: Plan, events: Sequence[Event]) -> None:
    """A fork or a resumption counts as a request that holds all that it can."""
    chunks = _chunks(events)
    slots = len(plan.groups) * (len(events) + sum(1 + len(chunk.tokens) for chunk in chunks))
    _require("the slots of the steps", slots, limits.MAX_SLOTS)
    blocks, restarts = 0, sum(isinstance(event, Fork | Resume) for event in events)
    for group in plan.groups:
        written = _blocks(chunks, group.block_tokens)
        blocks += written + restarts * min(written, group.blocks_per_request)
    _require("the blocks of the steps", blocks, limits.MAX_BLOCKS)
    lengths = _lengths_stepped(events)
    cells = sum(lengths // group.block_tokens for group in plan.groups if is_paged(group))
    _require("the cells in the tables of the steps", cells, limits.MAX_STEP_CELLS)


def _lengths_stepped(events: Sequence[Event]) -> int:
    """The sum over all chunks of the most tokens that their table can stand for."""
    lengths, total = Counter[str](), 0
    for event in events:
        if isinstance(event, Admit):
            lengths[event.request] = max(lengths[event.request], len(event.prompt))
        elif isinstance(event, Fork):
            lengths[event.child] = max(lengths[event.child], lengths[event.request])
        elif isinstance(event, Batch):
            for chunk in event.chunks:
                lengths[chunk.request] += len(chunk.tokens)
                total += lengths[chunk.request]
    return total


def _chunks(events: Sequence[Event]) -> list[Chunk]:
    return [chunk for event in events if isinstance(event, Batch) for chunk in event.chunks]


def _blocks(chunks: list[Chunk], block_tokens: int) -> int:
    """A chunk may begin a block, and a draft may take one."""
    return sum(ceil_div(len(c.tokens), block_tokens) + min(c.drafts, len(c.tokens)) for c in chunks)


def _raw_numbers(cache: Cache, block_tokens: int) -> int:
    """What a block's tokens come to before compression and quantization."""
    return 0 if isinstance(cache, StateCache) else block_tokens * heads(cache) * head_width(cache)


def _require(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise Unsupported(f"{what} would be {amount:,}, more than the limit of {limit:,}")
