"""One cache's bytes in the pool: where a row or a state's tensor is."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from multikv_contract import Group, GroupId, KvCache, Page, PagedCache, Plan, StateCache
from multikv_contract.errors import IncompatiblePages, Unsupported
from multikv_reference.rows import as_bytes, number_bytes
from multikv_reference.sizes import heads, row_bytes, tensor_bytes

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


def tensor_view(pages: Pages[StateCache], block: int, tensor: int) -> Tensor:
    """One tensor of a state: [bytes]."""
    sizes = [tensor_bytes(each) for each in pages.cache.tensors]
    return pages.block(block)[sum(sizes[:tensor]) : sum(sizes[: tensor + 1])]


def load_tensor(pages: Pages[StateCache], block: int, tensor: int) -> Tensor:
    """In its declared shape, however it stands in memory."""
    declared = pages.cache.tensors[tensor]
    numbers = tensor_view(pages, block, tensor).clone().view(getattr(torch, declared.dtype))
    if declared.transposed:
        *outer, rows, columns = declared.shape
        return numbers.view(*outer, columns, rows).mT
    return numbers.view(declared.shape)


def save_tensor(pages: Pages[StateCache], block: int, tensor: int, numbers: Tensor) -> None:
    declared = pages.cache.tensors[tensor]
    rounded = numbers.to(getattr(torch, declared.dtype)).reshape(declared.shape)
    in_order = rounded.mT if declared.transposed else rounded
    tensor_view(pages, block, tensor).copy_(as_bytes(in_order.flatten()))


def load_rows(pages: Pages[PagedCache], block: int, places: list[int]) -> Tensor:
    """The bytes of some rows of one page, each by its place there: [places, heads, row_bytes]."""
    wanted = torch.tensor(places)
    return torch.cat([area.index_select(0, wanted) for area in _areas(pages, block)], dim=2)


def save_row(pages: Pages[PagedCache], block: int, place: int, data: Tensor) -> None:
    """data [heads, bytes]. The padding after them is left as it is."""
    for area in _areas(pages, block):
        own, data = data[:, : area.shape[2]], data[:, area.shape[2] :]
        area[place, :, : own.shape[1]] = own


def _areas(pages: Pages[PagedCache], block: int) -> list[Tensor]:
    """A page's rows, and then their scales if those stand last. Each is [rows, heads, bytes]."""
    cache, rest = pages.cache, pages.block(block)
    rows, sizes = pages.group.block_tokens // cache.tokens_per_row, [row_bytes(cache)]
    if cache.scales_last:
        sizes = [number_bytes(cache), row_bytes(cache) - number_bytes(cache)]
    areas = []
    for size in sizes:
        area, rest = rest[: rows * heads(cache) * size], rest[rows * heads(cache) * size :]
        if isinstance(cache, KvCache) and cache.head_major:
            areas.append(area.view(heads(cache), rows, size).transpose(0, 1))
        else:
            areas.append(area.view(rows, heads(cache), size))
    return areas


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
