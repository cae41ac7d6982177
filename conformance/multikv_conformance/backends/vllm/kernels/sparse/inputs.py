"""What the kernels of sparse attention take: tensors for each token, and caches of one format."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import pad

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels.batch import Batch, unwritten
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.pages import Pages, kv_cache
from multikv_contract import LatentCache, PagedCache, PagedSlot, RowPart
from multikv_reference.sizes import head_width, row_bytes

Paged = Pages[PagedCache]
FLOATS = ("float32", "bfloat16", "float16")
FP8 = torch.float8_e4m3fn
LONGEST_DECODE = 4  # tokens: one, and its drafts
# An RMS norm with this epsilon and this weight changes no `moderate` number.
NEUTRAL_EPSILON, NEUTRAL_WEIGHT = 2.0**90, 2.0**45
# The parts and the bytes of DeepSeek-V4's rows, and of those of its indexer and GLM's.
ATTENTION_ROW = (
    (
        RowPart(dim=448, dtype="float8_e4m3fn", scale_group=64, scale="exponent"),
        RowPart(dim=64, dtype="bfloat16"),
    ),
    584,
)
INDEXER_ROW = (
    (RowPart(dim=128, dtype="float8_e4m3fn", scale_group=128, scale="power_of_two"),),
    132,
)
STALE = 2**20  # in a buffer of indices, before a kernel fills it


def latent(call: Call, slot: PagedSlot, dtypes: Collection[str] = FLOATS) -> Paged:
    pages = call.paged[slot]
    call.require(isinstance(pages.cache, LatentCache), "the kernel takes a latent cache")
    require_plain(call, pages, dtypes)
    return pages


def require_plain(call: Call, pages: Paged, dtypes: Collection[str]) -> None:
    call.require(not pages.cache.parts, "no kernel takes this format of rows")
    call.require(pages.cache.dtype in dtypes, f"no kernel takes {pages.cache.dtype} here")
    require_whole_rows(call, pages)


def require_whole_rows(call: Call, pages: Paged) -> None:
    cache = pages.cache
    is_whole = pages.group.block_tokens % cache.tokens_per_row == 0
    is_whole &= cache.keep != "ring" or cache.tokens_per_row == 1
    call.require(is_whole, "vLLM has no compressed ring, and no block that ends inside a row")


def has_format(pages: Paged, row: tuple[tuple[RowPart, ...], int]) -> bool:
    cache = pages.cache
    is_alike = cache.scales_last and (cache.parts, cache.row_bytes) == row
    is_aligned = pages.page.stride % 4 == pages.page.offset % 4 == 0
    return is_alike and is_aligned and isinstance(cache, LatentCache) and cache.keep != "ring"


def is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def block_rows(pages: Paged) -> int:
    return pages.group.block_tokens // pages.cache.tokens_per_row


def dtype_of(pages: Paged) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, pages.cache.dtype)
    return dtype


def numbers_of(pages: Paged) -> Tensor:
    """[blocks, rows, heads, width]."""
    return kv_cache(pages, dtype_of(pages), head_width(pages.cache)).transpose(1, 2)


def bytes_of(pages: Paged) -> Tensor:
    """[blocks, rows, bytes], which is vLLM's shape even for a page whose scales stand last."""
    size = row_bytes(pages.cache)
    return pages.view(torch.uint8, (block_rows(pages), size), (size, 1))


def requests(batch: Batch) -> Tensor:
    """Each token's request. Padding has the first."""
    own = torch.arange(len(batch.lengths)).repeat_interleave(torch.tensor(batch.lengths))
    return pad(own, (0, batch.padding)).int()


def positions(batch: Batch) -> Tensor:
    return pad(batch.positions(), (0, batch.padding))


def is_real(batch: Batch) -> Tensor:
    return torch.arange(batch.tokens + batch.padding) < batch.tokens


def run_ends(batch: Batch, ratio: int) -> Tensor:
    """The tokens that complete a run, by their numbers in the step."""
    return ((batch.positions() + 1) % ratio == 0).nonzero()[:, 0]


def at_last_tokens(batch: Batch, rows: Tensor, ratio: int) -> Tensor:
    """A row for each token and the padding: the new row that it completes, or NaN."""
    ends, spread = run_ends(batch, ratio), unwritten(batch.tokens + batch.padding, rows.shape[1])
    spread[ends] = rows[: len(ends)].float()
    return spread


def decode_length(batch: Batch) -> int:
    """The length of every chunk, if the step is a uniform decode; or 0."""
    is_uniform = len(set(batch.lengths)) == 1 and batch.lengths[0] <= LONGEST_DECODE
    return batch.lengths[0] if is_uniform else 0


def leading_decodes(call: Call) -> tuple[int, int]:
    """The requests and the tokens that count as decodes. vLLM puts them first in a batch."""
    lengths, longest = call.batch.lengths, call.choose(1, LONGEST_DECODE)
    count = next((n for n, length in enumerate(lengths) if length > longest), len(lengths))
    return count, sum(lengths[:count])


def exactly(call: Call, numbers: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = numbers.to(dtype).contiguous()
    is_kept = (narrow.float() == numbers.float()) | numbers.float().isnan()
    name = str(dtype).removeprefix("torch.")
    call.require(is_kept.all(), f"the kernel takes {name}, which would round an argument")
    return narrow


def require_moderate(call: Call, pages: Paged, rows: Tensor) -> None:
    sizes = rows.float().nan_to_num(0, torch.inf, torch.inf).abs()
    largest = torch.finfo(FP8).max if pages.cache.dtype == "float8_e4m3fn" else 2**30
    is_moderate = (sizes == 0) | (sizes >= 2**-60) & (sizes <= largest)
    call.require(is_moderate.all(), "the kernel would saturate or normalize so extreme a number")


def no_rotation(batch: Batch, width: int, dtype: torch.dtype) -> Tensor:
    """A cache of cosines and sines, [positions, width], whose angles are all zero."""
    return (torch.arange(width) < width // 2).to(dtype).repeat(max(batch.ends), 1)


def stale(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.full(shape, STALE, dtype=dtype)


def replaced(path: str, value: Any) -> AbstractContextManager[Any]:
    """While it lasts, vLLM's `module:name` is `value`."""
    device.find(path)
    module, _, name = path.partition(":")
    return mock.patch.object(device.find(module), name, value)
