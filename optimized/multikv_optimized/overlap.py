"""Invariant 4: two pages overlap only if they have the same block id in two groups of one pool."""

from typing import TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from multikv_contract import IncompatiblePages, Plan

Ints: TypeAlias = NDArray[np.int64]
_BLOCKS_AT_ONCE = 1 << 18


def pool_blocks(plan: Plan) -> list[int]:
    """For each group, the blocks of the pool that it draws from."""
    return [cast(int, plan.num_blocks or group.num_blocks) for group in plan.groups]


def check_overlap(plan: Plan) -> None:
    """Raises `IncompatiblePages`, naming two blocks that share bytes and must not."""
    names = [name for group in plan.groups for name in group.caches]
    pages = [plan.pages[name] for name in names]
    offsets, strides, sizes = np.array([(page.offset, page.stride, page.bytes) for page in pages]).T
    groups = np.repeat(range(len(plan.groups)), [len(group.caches) for group in plan.groups])
    counts = np.array(pool_blocks(plan))[groups]
    ends = offsets + (counts - 1) * strides + sizes

    for this, (name, page) in enumerate(zip(names, pages, strict=True)):
        if counts[this] > 1 and page.stride < page.bytes:
            raise IncompatiblePages(f"block 0 of {name} overlaps its block 1")
        may_share = (groups[:this] != groups[this]) & (plan.num_blocks is not None)
        # With equal strides only the difference of two block ids matters, so block 0 of this cache
        # stands for all of them, against the others' blocks and as many before their first.
        alike = strides[:this] == page.stride
        least, greatest = _met(page.offset - offsets[:this], page.bytes, sizes[:this], page.stride)
        least = np.maximum(least, 1 - counts[this])
        least += may_share & (least == 0)
        for other in np.flatnonzero(alike & (least <= np.minimum(greatest, counts[:this] - 1))):
            raise IncompatiblePages(
                f"block {max(-least[other], 0)} of {name} overlaps"
                f" block {max(least[other], 0)} of {names[other]}"
            )

        near = (offsets[:this] < ends[this]) & (page.offset < ends[:this])
        for other in np.flatnonzero(near & ~alike):
            for first in range(0, counts[this], _BLOCKS_AT_ONCE):
                blocks = np.arange(first, min(first + _BLOCKS_AT_ONCE, counts[this]))
                gaps = page.offset + blocks * page.stride - offsets[other]
                least, greatest = _met(gaps, page.bytes, sizes[other], strides[other])
                least = np.maximum(least, 0)
                least += may_share[other] & (least == blocks)
                for at in np.flatnonzero(least <= np.minimum(greatest, counts[other] - 1)):
                    raise IncompatiblePages(
                        f"block {blocks[at]} of {name} overlaps block {least[at]} of {names[other]}"
                    )


def _met(gaps: Ints, size: int, other_size: Ints | int, stride: int) -> tuple[Ints, Ints]:
    """The first and last blocks of another cache that `size` bytes meet, `gaps` past its start."""
    stride = max(stride, 1)
    return (gaps - other_size) // stride + 1, (gaps + size - 1) // stride
