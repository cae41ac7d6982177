"""A request's holdings stay within the engine's bound, and every other block is free."""

from collections.abc import Sequence
from itertools import islice

from multikv_conformance.judges.story import block_story, broken, request_story
from multikv_conformance.trace.shadow import Block, Shadow
from multikv_contract import BadInput

_MOST_TOLD, _MOST_KEPT = 3, 16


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


class FreeCount:
    """A count names no block, so this remembers where it went wrong, and what was released then."""

    def __init__(self, shadow: Shadow) -> None:
        pools = zip(shadow.header.pools, shadow.reserved, strict=True)
        self._shadow, self.sizes = shadow, [pool.blocks - len(ids) for pool, ids in pools]
        self._short = [0] * len(self.sizes)
        self._since = [""] * len(self.sizes)
        self._suspects: list[list[Block]] = [[] for _ in self.sizes]

    def check(self, counts: Sequence[int], *, settled: bool) -> None:
        """Unless the engine has `settled`, a block may be neither held nor free."""
        shadow = self._shadow
        if len(counts) != len(self.sizes):
            raise BadInput(f"has {len(counts)} counts for {len(self.sizes)} pools", "blocks")
        for pool, free in enumerate(counts):
            expected = self.sizes[pool] - shadow.held[pool]
            self._follow(pool, expected - free)
            if free > expected or (free < expected and settled):
                difference = f"free blocks of pool {pool}: expected {expected}, got {free}"
                raise broken(shadow, "leaks", "", difference, self._story(pool))
        shadow.released.clear()

    def _follow(self, pool: int, short: int) -> None:
        """A block that is taken again had not leaked."""
        suspects = [b for b in self._suspects[pool] if not b.holders] if short > 0 else []
        if short > self._short[pool] or short < 0:
            released = (block for block in self._shadow.released if block.pool == pool)
            suspects += [block for block in released if bool(block.holders) == (short < 0)]
        if short and not self._short[pool]:
            self._since[pool] = self._shadow.now
        self._short[pool], self._suspects[pool] = short, list(dict.fromkeys(suspects))[:_MOST_KEPT]

    def _story(self, pool: int) -> list[str]:
        short, suspects = self._short[pool], self._suspects[pool]
        for transfer in self._shadow.transfers.values() if short < 0 else ():
            if alone := [block for block in transfer.blocks if not block.holders]:
                ids = [block.id for block in alone]
                line = f"the {transfer.kind} of {transfer.request} still runs on blocks {ids}"
                return [line, *block_story(alone[0])]
        ids, since = [block.id for block in suspects], self._since[pool]
        if short < 0:
            line = f"released by one holder, and still held by another: blocks {ids}"
            line = line if ids else "no shared block was released, so one is counted twice"
        else:
            line = f"short since {since}; released, and not seen again: blocks {ids}"
            line = line if ids else f"short since {since}, by blocks that no table has shown"
        return [line, *(told for b in suspects[:_MOST_TOLD] for told in block_story(b)[-2:])]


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
