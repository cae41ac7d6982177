"""Invariant 4: two pages overlap only if they have the same block id in two groups of one pool."""

from collections.abc import Iterator

import numpy as np

from multikv_contract import IncompatiblePages, Page, Plan

_BLOCKS_AT_ONCE = 1 << 18


def check_overlap(plan: Plan) -> None:
    """Raises `IncompatiblePages`, naming two blocks that share bytes and must not."""
    caches = [
        (name, number, group.num_blocks or plan.num_blocks or 0)
        for number, group in enumerate(plan.groups)
        for name in group.caches
    ]
    pages = [plan.pages[name] for name, _, _ in caches]
    columns = [
        (p.offset, p.stride, p.bytes, c[1], c[2]) for p, c in zip(pages, caches, strict=True)
    ]
    offsets, strides, sizes, groups, counts = np.array(columns, dtype=np.int64).reshape(-1, 5).T
    ends = offsets + (counts - 1) * strides + sizes
    one_pool = plan.num_blocks is not None

    for this, ((name, group, count), page) in enumerate(zip(caches, pages, strict=True)):
        if count > 1 and page.stride < page.bytes:
            raise IncompatiblePages(f"block 0 of {name} overlaps its block 1")
        may_share = (groups[:this] != group) & one_pool
        # With equal strides, only the difference of two block ids matters: these are the least
        # and the greatest at which the pages meet.
        gap, stride = page.offset - offsets[:this], max(page.stride, 1)
        least, greatest = (gap - sizes[:this]) // stride + 1, (gap + page.bytes - 1) // stride
        harmless = (least > greatest) | (may_share & (least == 0) & (greatest == 0))
        suspects = (offsets[:this] < ends[this]) & (page.offset < ends[:this])
        suspects &= ~(harmless & (strides[:this] == page.stride))
        for other in np.flatnonzero(suspects):
            other_name, _, other_count = caches[other]
            shared = bool(may_share[other])
            for mine, theirs in _meetings(page, count, pages[other], other_count, shared):
                raise IncompatiblePages(
                    f"block {mine} of {name} overlaps block {theirs} of {other_name}"
                )


def _meetings(
    page: Page, count: int, other: Page, other_count: int, may_share: bool
) -> Iterator[tuple[int, int]]:
    """Pairs of blocks of the two caches that overlap and must not."""
    stride = max(other.stride, 1)
    for first in range(0, count, _BLOCKS_AT_ONCE):
        blocks = np.arange(first, min(first + _BLOCKS_AT_ONCE, count))
        gap = page.offset + blocks * page.stride - other.offset
        least = np.maximum((gap - other.bytes) // stride + 1, 0)
        greatest = np.minimum((gap + page.bytes - 1) // stride, other_count - 1)
        if may_share:
            least += least == blocks
        for place in np.flatnonzero(least <= greatest):
            yield int(blocks[place]), int(least[place])
