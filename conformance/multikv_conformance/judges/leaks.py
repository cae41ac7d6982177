"""A request's holdings stay within the engine's bound, and every other block is free."""

from collections.abc import Sequence
from itertools import islice

from multikv_conformance.judges.story import block_story, broken, request_story
from multikv_conformance.trace.shadow import Block, Shadow
from multikv_contract import BadInput

_MOST_TOLD = 3


def check_holdings(shadow: Shadow) -> None:
    """The blocks that have a new holder since the last call."""
    for block in shadow.touched:
        if difference := _misuse(shadow, block):
            raise broken(shadow, "leaks", "", difference, block_story(block))
        for name, number, _ in block.holders:
            live, most = shadow.requests[name], shadow.groups[number].most_blocks
            if most is not None and (held := len(live.tables[number].blocks)) > most:
                difference = f"blocks of {name} in group {number}: at most {most}, and holds {held}"
                raise broken(shadow, "leaks", "", difference, [request_story(live, number)])
    shadow.touched.clear()


def check_free(shadow: Shadow, counts: Sequence[int], *, settled: bool) -> None:
    """Unless the engine has `settled`, a block may be neither held nor free."""
    if len(counts) != len(shadow.held):
        raise BadInput(f"has {len(counts)} counts for {len(shadow.held)} pools", "blocks")
    for number, (pool, free) in enumerate(zip(shadow.header.pools, counts, strict=True)):
        expected = pool.blocks - len(shadow.reserved[number]) - shadow.held[number]
        if free > expected or (free < expected and settled):
            difference = f"free blocks of pool {number}: expected {expected}, got {free}"
            story = _suspects(shadow, number, counted_twice=free > expected)
            raise broken(shadow, "leaks", "", difference, story)


def only_holder(shadow: Shadow, free: Sequence[int]) -> str | None:
    """The request that holds every block that is not free, if there is one."""
    holders = (r.name for r in shadow.requests.values() if any(t.blocks for t in r.tables))
    names = list(islice(holders, 2))
    sizes = [
        free + held + len(r)
        for free, held, r in zip(free, shadow.held, shadow.reserved, strict=True)
    ]
    is_settled = sizes == [pool.blocks for pool in shadow.header.pools] and not shadow.transfers
    return names[0] if len(names) == 1 and is_settled else None


def _misuse(shadow: Shadow, block: Block) -> str:
    if block.id >= shadow.header.pools[block.pool].blocks:
        return f"block {block.id} lies outside its pool"
    if len(block.holders) > 1:
        if len(groups := sorted({group for _, group, _ in block.holders})) > 1:
            return f"block {block.id} is held by groups {groups[0]} and {groups[1]}"
        if len({name for name, _, _ in block.holders}) < len(block.holders):
            return f"block {block.id} is twice in one table of group {groups[0]}"
    return ""


def _suspects(shadow: Shadow, pool: int, *, counted_twice: bool) -> list[str]:
    """A count names no block. These are the likeliest: held by a transfer alone, or last let go."""
    for transfer in shadow.transfers.values() if counted_twice else ():
        if alone := [block for block in transfer.blocks if not block.holders]:
            ids = [block.id for block in alone]
            line = f"the {transfer.kind} of {transfer.request} still runs on blocks {ids}"
            return [line, *block_story(alone[0])]
    last = [b for b in shadow.released if b.pool == pool and bool(b.holders) == counted_twice]
    return [line for block in last[-_MOST_TOLD:] for line in block_story(block)[-2:]]
