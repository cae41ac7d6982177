"""Invariant 4, without listing blocks: a real plan has millions of them."""

from collections.abc import Iterator
from itertools import pairwise
from math import lcm
from typing import NamedTuple

from multikv_conformance.measures import pools_of
from multikv_contract import Plan
from multikv_reference.sizes import classes


class _Pages(NamedTuple):
    offset: int
    stride: int
    bytes: int
    blocks: int
    pool: int
    group: int
    name: str

    @property
    def end(self) -> int:
        return self.offset + (self.blocks - 1) * self.stride + self.bytes


def first_overlap(plan: Plan) -> tuple[str, str] | None:
    """A cache whose pages overlap where they must not, and a sentence that says where."""
    caches = [
        _Pages(page.offset, page.stride, page.bytes, pool.num_blocks, number, group, name)
        for number, pool in enumerate(pools_of(plan))
        for group in pool.groups
        for name in plan.groups[group].caches
        for page in [plan.pages[name]]
    ]
    for pages in caches:
        if pages.blocks > 1 and pages.stride < pages.bytes:
            return pages.name, "its block 1 overlaps its block 0"
    for first, second in _suspects(caches):
        if blocks := _clash(first, second):
            return second.name, f"its block {blocks[1]} overlaps block {blocks[0]} of {first.name}"
    return None


def _suspects(caches: list[_Pages]) -> Iterator[tuple[_Pages, _Pages]]:
    """Pairs that may clash. Caches that lie within one stride of one pool form a band."""
    bands: list[list[_Pages]] = []
    for alike in classes(sorted(caches), lambda pages: (pages.pool, pages.stride)):
        bands.append([])
        for pages in alike:
            if bands[-1] and pages.offset + pages.bytes > bands[-1][0].offset + pages.stride:
                bands.append([])
            bands[-1].append(pages)
    reaching: list[tuple[int, list[_Pages]]] = []
    for band in sorted(bands):
        # Within a band only equal block ids meet, so only neighbours in one group can clash.
        for group in classes(band, lambda pages: pages.group):
            yield from pairwise(group)
        reaching = [(end, other) for end, other in reaching if end > band[0].offset]
        for _, other in reaching:
            yield from ((first, second) for first in other for second in band)
        reaching.append((max(pages.end for pages in band), band))


def _clash(first: _Pages, second: _Pages) -> tuple[int, int] | None:
    """Blocks of the two that overlap and must not. The pattern repeats with the strides."""
    may_share = first.pool == second.pool and first.group != second.group
    start = max(0, (second.offset - first.offset - first.bytes) // max(first.stride, 1))
    period = lcm(first.stride, second.stride) // max(first.stride, 1)
    for block in range(start, min(first.blocks, start + 2 * period + 2)):
        begin = first.offset + block * first.stride - second.offset
        lowest = max(0, (begin - second.bytes) // max(second.stride, 1) + 1)
        highest = min(second.blocks - 1, (begin + first.bytes - 1) // max(second.stride, 1))
        for other in range(lowest, min(highest, lowest + 1) + 1):
            if other != block or not may_share:
                return block, other
    return None
