"""One cache's pages in the suite's pool, as the strided tensors that vLLM's kernels take."""

from dataclasses import dataclass
from math import prod
from typing import Generic, TypeVar

import torch
from torch import Tensor

from multikv_contract import Group, KvCache, Page, PagedCache, StateCache, Unsupported
from multikv_reference.sizes import heads, row_bytes, tensor_bytes

C = TypeVar("C", PagedCache, StateCache)


class Declined(Unsupported):
    """A call is not of the kind that one kernel takes. Another kernel may take it."""


@dataclass(frozen=True)
class Pages(Generic[C]):
    """`number` is that of the cache's group."""

    cache: C
    number: int
    group: Group
    page: Page
    blocks: int
    memory: Tensor

    def block(self, block: int) -> Tensor:
        return self.memory[self.page.offset + block * self.page.stride :][: self.page.bytes]

    def view(
        self, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], start: int = 0
    ) -> Tensor:
        """[blocks, *shape], from byte `start` of each page. `strides` are in bytes."""
        offset = self.memory.storage_offset() + self.page.offset + start
        steps = (offset, self.page.stride, *strides)
        if any(step % dtype.itemsize for step in steps):
            raise Declined("the page's numbers are not aligned to their size")
        first, *own = (step // dtype.itemsize for step in steps)
        empty = torch.empty(0, dtype=dtype)
        return empty.set_(self.memory.untyped_storage(), first, (self.blocks, *shape), own)


def kv_cache(pages: Pages[PagedCache], dtype: torch.dtype, width: int) -> Tensor:
    """[blocks, heads, rows, width], in whichever order the page has its heads and rows."""
    cache = pages.cache
    count, size = heads(cache), row_bytes(cache)
    rows = pages.group.block_tokens // cache.tokens_per_row
    head_major = isinstance(cache, KvCache) and cache.head_major
    strides = (rows * size, size) if head_major else (size, count * size)
    return pages.view(dtype, (count, rows, width), (*strides, dtype.itemsize))


def state_tensor(pages: Pages[StateCache], number: int) -> Tensor:
    """[blocks, *shape], in the tensor's declared shape, however it stands in memory."""
    tensor = pages.cache.tensors[number]
    dtype, shape = getattr(torch, tensor.dtype), tensor.shape
    if tensor.transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    strides = tuple(prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    view = pages.view(dtype, shape, strides, sum(map(tensor_bytes, pages.cache.tensors[:number])))
    return view.mT if tensor.transposed else view
