"""Where a cache's numbers stand in the pool. Every stride here is in bytes."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from multikv_contract import (
    Group,
    GroupId,
    IncompatiblePages,
    Keep,
    KvCache,
    Page,
    PagedCache,
    RowPart,
    StateCache,
    Unsupported,
)
from multikv_optimized.kernels.parts import number_bytes, scale_bytes

LONGEST = 2**30
"""Kernels count tokens and rows in 32 bits, so a request may be no longer than this."""


class Retention(NamedTuple):
    """All that decides which rows a token sees."""

    keep: Keep
    span: int
    tokens_per_row: int


class Addressing(NamedTuple):
    """Whose table and slots lead to a cache's pages, and what they may hold."""

    group: GroupId
    num_blocks: int
    block_tokens: int
    one_column: bool


@dataclass(frozen=True, eq=False)
class Rows:
    """A paged cache. Head h of row j starts at this byte of `data`:

        table[j // block_rows] * block_stride + j % block_rows * row_stride + h * head_stride

    Keys that no cache keeps have no `addressing`: each request's rows then count as one long block.
    A cache with `parts` is reached only through its `sections`, which are rows of bytes: one, or
    with `scales_last` the numbers and the scales. `table` is a recipe in the place of the group's.
    """

    name: str
    data: Tensor
    dtype: torch.dtype
    addressing: Addressing | None
    retention: Retention
    block_rows: int
    block_stride: int
    row_stride: int
    head_stride: int
    heads: int
    key_dim: int
    value_dim: int | None
    flaw: str | None = None
    parts: tuple[RowPart, ...] = ()
    sections: tuple["Rows", ...] = ()
    table: Any = None

    @property
    def head_width(self) -> int:
        """The numbers in one head: a key, and a value unless the cache is a latent."""
        return self.key_dim + (self.value_dim or 0)

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    @property
    def scattered(self) -> bool:
        """Whether other bytes stand between the heads of a row."""
        return self.heads > 1 and self.head_stride != self.head_width * self.dtype.itemsize

    @property
    def paged_by(self) -> Addressing:
        assert self.addressing is not None
        return self.addressing

    def as_bytes(self, used: int) -> "Rows":
        """The first `used` bytes of each head."""
        return replace(self, dtype=torch.uint8, key_dim=used, value_dim=None)

    def usable(self) -> "Rows":
        if self.flaw:
            raise Unsupported(f"{self.name}: {self.flaw}")
        return self


@dataclass(frozen=True, eq=False)
class States:
    """One tensor of a state cache: block b's starts at byte `b * block_stride` of `data`."""

    name: str
    data: Tensor
    dtype: torch.dtype
    addressing: Addressing
    block_stride: int
    shape: tuple[int, ...]
    transposed: bool

    @property
    def last_stride(self) -> int:
        """The numbers between two neighbours along the last axis."""
        return self.shape[-2] if self.transposed else 1


def addressing(group_id: GroupId, group: Group, num_blocks: int) -> Addressing:
    return Addressing(group_id, num_blocks, group.block_tokens, group.keep in ("ring", "state"))


def paged_rows(cache: PagedCache, page: Page, where: Addressing, memory: Tensor) -> Rows:
    dtype: torch.dtype = torch.float32 if cache.parts else getattr(torch, cache.dtype)
    heads, key_dim, value_dim, head_major = (
        (cache.heads, cache.key_dim, cache.value_dim, cache.head_major)
        if isinstance(cache, KvCache)
        else (1, cache.dim, None, False)
    )
    numbers = sum(map(number_bytes, cache.parts)) or (key_dim + (value_dim or 0)) * dtype.itemsize
    scales = sum(map(scale_bytes, cache.parts))
    room = cache.row_bytes or numbers
    block_rows, leftover = divmod(where.block_tokens, cache.tokens_per_row)
    _check_content(cache.name, page, block_rows * heads * room)
    flaw = None
    if room < numbers + scales:
        flaw = f"row_bytes is {room}, and a row's numbers take {numbers + scales}"
    elif leftover:
        flaw = (
            f"a block of {where.block_tokens} tokens is not a whole number of rows "
            f"of {cache.tokens_per_row} tokens"
        )

    def laid_out(skipped: int, pitch: int) -> Rows:
        """Heads of `pitch` bytes each, after `skipped` bytes for each head of the page."""
        return Rows(
            name=cache.name,
            data=memory[page.offset + skipped * block_rows * heads :],
            dtype=dtype,
            addressing=where,
            retention=Retention(cache.keep, min(cache.span or 0, LONGEST), cache.tokens_per_row),
            block_rows=block_rows,
            block_stride=page.stride,
            row_stride=pitch if head_major else heads * pitch,
            head_stride=block_rows * pitch if head_major else pitch,
            heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            flaw=flaw,
        )

    rows = laid_out(0, room)
    if not cache.parts:
        return rows
    sections: tuple[Rows, ...] = (rows.as_bytes(numbers + scales),)
    if cache.scales_last:
        front, back = laid_out(0, numbers), laid_out(numbers, room - numbers)
        sections = front.as_bytes(numbers), back.as_bytes(scales)
    return replace(rows, parts=cache.parts, sections=sections)


def loose_rows(rows: Tensor, tokens_per_row: int) -> Rows:
    """Contiguous float32 keys [rows, width], request after request."""
    width = rows.shape[1]
    return Rows(
        name="pooled keys",
        data=rows.reshape(-1).view(torch.uint8),
        dtype=torch.float32,
        addressing=None,
        retention=Retention("all", 0, tokens_per_row),
        block_rows=LONGEST,
        block_stride=4 * width,
        row_stride=4 * width,
        head_stride=4 * width,
        heads=1,
        key_dim=width,
        value_dim=None,
    )


def state_tensors(cache: StateCache, page: Page, where: Addressing, memory: Tensor) -> list[States]:
    tensors, used = [], 0
    for number, tensor in enumerate(cache.tensors):
        dtype: torch.dtype = getattr(torch, tensor.dtype)
        name, data = f"{cache.name}, tensor {number}", memory[page.offset + used :]
        tensors.append(
            States(name, data, dtype, where, page.stride, tensor.shape, tensor.transposed)
        )
        used += prod(tensor.shape) * dtype.itemsize
    _check_content(cache.name, page, used)
    return tensors


def _check_content(name: str, page: Page, content: int) -> None:
    if content > page.bytes:
        raise IncompatiblePages(f"{name}: its page of {page.bytes} bytes cannot hold {content}")
