"""One cache's bytes in the pool: where a row or a state's tensor is."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from multikv_contract import Dtype, Group, GroupId, Page, PagedCache, Plan, StateCache
from multikv_contract.errors import IncompatiblePages, Unsupported
from multikv_reference.sizes import DTYPE_BYTES, head_width, heads, row_bytes, tensor_bytes

MOST_PAGES = 2**18
C = TypeVar("C", PagedCache, StateCache)


@dataclass(frozen=True)
class Pages(Generic[C]):
    """A cache, and where the plan put it."""

    cache: C
    group_id: GroupId
    group: Group
    page: Page
    memory: Tensor

    def block(self, block: int) -> Tensor:
        """A view of this cache's bytes in one block."""
        start = self.page.offset + block * self.page.stride
        return self.memory[start : start + self.page.bytes]


def row_view(pages: Pages[PagedCache], block: int, position: int) -> Tensor:
    """The row that the token at `position` belongs to: [heads, bytes]."""
    cache = pages.cache
    size = heads(cache) * row_bytes(cache)
    start = position % pages.group.block_tokens // cache.tokens_per_row * size
    padded = pages.block(block)[start : start + size].view(heads(cache), row_bytes(cache))
    return padded[:, : head_width(cache) * DTYPE_BYTES[cache.dtype]]


def tensor_view(pages: Pages[StateCache], block: int, tensor: int) -> Tensor:
    """One tensor of a state: [bytes]."""
    sizes = [tensor_bytes(each) for each in pages.cache.tensors]
    return pages.block(block)[sum(sizes[:tensor]) : sum(sizes[: tensor + 1])]


def load(view: Tensor, dtype: Dtype) -> Tensor:
    """The numbers in these bytes, as one vector."""
    return view.flatten().clone().view(getattr(torch, dtype))


def save(view: Tensor, dtype: Dtype, numbers: Tensor) -> None:
    rounded = numbers.to(getattr(torch, dtype)).flatten().contiguous()
    view.copy_(rounded.view(torch.uint8).view(view.shape))


def check_no_overlap(plan: Plan) -> None:
    """Two pages may share bytes only as the same block of different groups in one pool."""
    spans = []
    sharing = {number for number, group in enumerate(plan.groups) if group.num_blocks is None}
    for number, group in enumerate(plan.groups):
        for name in group.caches:
            page = plan.pages[name]
            for block in range(group.num_blocks or plan.num_blocks or 0):
                start = page.offset + block * page.stride
                spans.append((start, start + page.bytes, block, number, name))
                if len(spans) > MOST_PAGES:
                    raise Unsupported(f"the reference's store lists every page, up to {MOST_PAGES}")
    still_open: list[tuple[int, int, int, str]] = []
    for start, end, block, number, name in sorted(spans):
        still_open = [other for other in still_open if other[0] > start]
        for _, its_block, its_group, other in still_open:
            if its_block != block or its_group == number or not {number, its_group} <= sharing:
                raise IncompatiblePages(
                    f"block {block} of {name!r} overlaps block {its_block} of {other!r}"
                )
        still_open.append((end, block, number, name))
