"""DeepSeek-V4's rows of 584 bytes: writing them, and attention over a window and a second cache."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels.batch import unwritten
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.sparse import attention, inputs, slots
from multikv_conformance.backends.vllm.kernels.sparse.inputs import Paged
from multikv_contract import PagedSlot, Reading, Selection

Read = Sequence[tuple[Paged, Selection | None]]
_SIZES = {"head_dim": 512, "nope_head_dim": 448, "rope_head_dim": 64}
_WORKERS = 3
_MOST_GATHERED = 48  # slots of a call, for the XPU's kernel takes a program for each


def insert(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    pages = _pages(call, slot)
    call.require(pages.cache.tokens_per_row == 1, "compressed rows are written by the compressor")
    call.kernel(f"{slots.CACHE_UTILS}:quantize_and_insert_k_cache")(
        inputs.exactly(call, rows, torch.bfloat16),
        inputs.bytes_of(pages),
        call.batch.slot_mapping(pages),
        inputs.block_rows(pages),
    )


def attend(
    call: Call,
    queries: Tensor,
    readings: Sequence[Reading],
    scale: float,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
) -> Tensor:
    """The batch's first requests are decodes, and the others prefills, if their kernels fit."""
    batch, read = call.batch, [(_pages(call, each.slot), each.selection) for each in readings]
    call.require(len(read) <= 2, "the kernel takes two readings at most")
    for pages, selection in read:
        slots.require_readable(call, pages, selection)
    queries = inputs.exactly(call, queries, torch.bfloat16)
    sinks = None if sinks is None else sinks.float().contiguous()
    decodes, first = inputs.leading_decodes(call)
    if first == batch.tokens or not _can_gather(call, read):
        first = len(queries)
    result = unwritten(*queries.shape)
    if first:
        result[:first] = _decode(call, queries[:first], read, scale, sinks)
    if first < len(queries):
        rows, chosen = _gathered(call, read, decodes, first)
        own = slice(first, batch.tokens)
        result[own] = attention.over_rows(call, queries[own], rows, chosen, scale, sinks)
    return result[..., :value_dim]


def _pages(call: Call, slot: PagedSlot) -> Paged:
    pages = call.paged[slot]
    call.require(inputs.has_format(pages, inputs.ATTENTION_ROW), "the kernel takes 584-byte rows")
    inputs.require_whole_rows(call, pages)
    return pages


def _decode(call: Call, queries: Tensor, read: Read, scale: float, sinks: Tensor | None) -> Tensor:
    found = [[each[: len(queries)] for each in slots.of_reading(call, *one)] for one in read]
    (near, near_counts), (far, far_counts) = found[0], found[1] if found[1:] else (None, None)
    window, second = inputs.bytes_of(read[0][0]), inputs.bytes_of(read[1][0]) if read[1:] else None
    given = queries, second, window, second is None, far, far_counts, near, near_counts
    result = unwritten(*queries.shape, dtype=torch.bfloat16)
    ways = ["whole"] + ["split"] * (queries.shape[:2].numel() <= attention.MOST_MERGED)
    ways += ["xpu"] * (sum(numbers.numel() for numbers, _ in found) <= _MOST_GATHERED)
    if (way := call.in_turn("584-byte decode", *ways)) == "xpu":
        decode = call.kernel(
            "vllm.models.deepseek_v4.xpu.xpu_sparse_decode_fp8:xpu_sparse_decode_fp8"
        )
        decode(*given, sinks, scale, **_SIZES, out=result)
        return result
    with device.on_gpu(), inputs.replaced(f"{attention.ROCM}:_ON_GFX942", way == "split"):
        decode = call.kernel(f"{attention.ROCM}:rocm_sparse_attn_decode", way)
        decode(*given, None, None, None, None, sinks, scale, **_SIZES, output=result)
    return result


def _can_gather(call: Call, read: Read) -> bool:
    """A prefill has a window of a power of two, and selects as many rows as it can."""
    (window, chosen), (last, selection) = read[0], read[-1]
    is_alone = len(read) == 1 and window.cache.keep == "window" and chosen is None
    if not (is_alone or attention.is_window_and_compressed(read)):
        return False
    if selection:
        visible = (call.batch.positions() + 1) // last.cache.tokens_per_row
        most = visible.clamp(max=selection.rows.shape[1])
        if not torch.equal(selection.counts[: len(most)].long(), most):
            return False
    return inputs.is_power_of_two(window.cache.span or 0)


def _gathered(call: Call, read: Read, decodes: int, first: int) -> tuple[Tensor, Tensor]:
    """The prefills' rows, dequantized into a workspace, and those that each token reads there."""
    batch, window, (compressed, selection) = call.batch, read[0][0], read[-1]
    span, ratio, lengths = window.cache.span or 0, compressed.cache.tokens_per_row, batch.seq_lens()
    prefills, far = len(lengths) - decodes, max(batch.ends) // ratio if read[1:] else 0
    each = far + span + max(batch.lengths)
    workspace, near = unwritten(prefills, each, 512, dtype=torch.bfloat16), inputs.stale(prefills)
    measure = device.find(f"{slots.MLA}.sparse_swa:_COMPUTE_PREFILL_METADATA_KERNEL")
    call.fitted(measure, "compute_prefill_metadata")(
        near, lengths, batch.query_start_loc(), torch.zeros_like(lengths), prefills, decodes, span
    )
    gathers = [(window, lengths, near, far), (compressed, lengths // ratio, None, 0)]
    for pages, rows, counts, offset in gathers[: len(read)]:
        with _few_workers("DequantizeAndGatherKCacheKernel"):
            call.kernel(f"{slots.CACHE_UTILS}:dequantize_and_gather_k_cache")(
                workspace,
                inputs.bytes_of(pages),
                rows[decodes:],
                counts,
                batch.block_table(pages)[decodes:],
                inputs.block_rows(pages),
                offset,
            )
    local = inputs.stale(batch.tokens, 1)
    if selection:
        local = slots.listed(selection).numbers[first:]
    elif read[1:]:
        local = slots.all_compressed(call, compressed, first)[1]
    with _few_workers("CombineTopkSwaIndicesKernel"):
        chosen, counts = call.kernel(f"{slots.CACHE_UTILS}:combine_topk_swa_indices")(
            local[: batch.tokens - first],
            batch.query_start_loc()[decodes:],
            lengths[decodes:],
            near,
            span,
            ratio,
            local.shape[1] if read[1:] else 0,
            each,
            far,
        )
    return workspace.flatten(0, 1), slots.Indices(chosen, counts).read()


def _few_workers(kernel: str) -> AbstractContextManager[Any]:
    """Of its hundreds of programs for each request, nearly all would only cost time."""
    owner = device.find(f"{slots.CACHE_UTILS}:{kernel}")
    return mock.patch.object(owner, "NUM_WORKERS", _WORKERS, create=True)
