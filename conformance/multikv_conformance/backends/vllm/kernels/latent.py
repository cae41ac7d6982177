"""Attention to a latent, through vLLM's Triton MLA backend, and its merge of partial results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels.batch import sliced, unwritten
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.paged import require_plain_rows, working_dtype
from multikv_conformance.backends.vllm.kernels.pages import Pages, kv_cache
from multikv_conformance.backends.vllm.settings import StandIn
from multikv_contract import LatentCache, PagedCache, Reading, Unsupported

_MLA = "vllm.v1.attention.backends.mla.triton_mla:TritonMLAImpl"
_MERGE = "vllm.v1.attention.ops.triton_merge_attn_states:merge_attn_states"
_MOST_PROGRAMS = 256  # one for each token and query head, to decode and to merge


def attend(
    call: Call,
    queries: Tensor,
    readings: Sequence[Reading],
    scale: float,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
) -> Tensor:
    """Each reading is decoded alone. A sink is one more partial result, whose value is zero."""
    every = [call.paged[reading.slot] for reading in readings]
    call.require(all(isinstance(p.cache, LatentCache) for p in every), "MLA takes a latent")
    call.require(all(r.selection is None for r in readings), "MLA decode takes no selection")
    for pages in every:
        require_plain_rows(call, pages.cache)
        call.require(not pages.cache.parts, "MLA decode has no scales inside a row")
        call.require(pages.cache.keep != "chunk", "MLA decode has no chunks")
    call.require(len({p.cache.dtype for p in every}) == 1, "MLA decode has one dtype")
    launches = 2 * len(readings) - (sinks is None)
    call.require_few(queries.shape[:2].numel() * launches, _MOST_PROGRAMS)

    width = value_dim or queries.shape[2]
    is_fixed = {576: 512, 288: 256}.get(queries.shape[2], width) != width
    call.require(not is_fixed, "MLA decode fixes the width of a value for a key of this width")
    (result, lse), *others = (_decode(call, pages, queries, scale, width) for pages in every)
    if lse.dtype != torch.float32:
        if others or sinks is not None:
            raise Unsupported("this vLLM's MLA decode gives no float32 sums to merge")
        return result
    if sinks is not None:
        others.append((torch.zeros_like(result), sinks.float().expand_as(lse)))
    if lse.numel() <= 16 and call.choose(True, False):  # two chunks of context without keys
        empty = torch.zeros_like(result), torch.full_like(lse, -torch.inf)
        others.append(_merge(call, *empty, *empty))
    for other in others:
        result, lse = _merge(call, *call.choose((result, lse, *other), (*other, result, lse)))
    return result


def _merge(
    call: Call, one: Tensor, lse: Tensor, other: Tensor, its_lse: Tensor
) -> tuple[Tensor, Tensor]:
    merged, total = unwritten(*one.shape, dtype=one.dtype), unwritten(*lse.T.shape)
    call.kernel(_MERGE)(merged, one, lse.T, other, its_lse.T.contiguous(), total)
    return merged, total.T


def _decode(
    call: Call, pages: Pages[PagedCache], queries: Tensor, scale: float, width: int
) -> tuple[Tensor, Tensor]:
    """The backend takes requests of one length; otherwise each token is a request."""
    batch, cache = call.batch, pages.cache
    is_fp8 = cache.dtype == "float8_e4m3fn"
    kept_scale = call.choose(0.5, 4.0) if is_fp8 else 1.0
    table, lengths = batch.block_table(pages), batch.seq_lens()
    if len(set(batch.lengths)) > 1 or batch.padding % batch.lengths[0]:
        table = table.repeat_interleave(torch.tensor(batch.lengths), dim=0)
        lengths, idle = batch.positions().int() + 1, batch.padding
    else:
        idle = batch.padding // batch.lengths[0]
    decode = StandIn(
        kind="MLACommonDecodeMetadata",
        block_table=torch.cat([table, table.new_zeros(idle, table.shape[1])]),
        seq_lens=torch.cat([lengths, lengths.new_zeros(idle)]),
    )
    # A CUDA graph is captured for the longest context, which sets the number of splits.
    longest = max(*batch.ends, call.choose(0, 1024, 2048 if batch.tokens <= 8 else 0))
    metadata = StandIn(kind="MLACommonMetadata", decode=decode, max_seq_len=longest, causal=True)
    window = cache.span if cache.keep == "window" else None

    impl: Any = object.__new__(
        type("Impl", (device.find(_MLA),), {"__getattr__": StandIn.__getattr__})
    )
    vars(impl).update(kv_lora_rank=width, scale=scale / kept_scale, decode_sliding_window=window)
    vars(impl).update(kind="TritonMLAImpl", _sm_count=132, dcp_world_size=1)
    options = [*["window"] * bool(window), *["fp8"] * is_fp8]
    name = "decode_attention_fwd" + f" ({', '.join(options)})" * bool(options)
    view = kv_cache(pages, getattr(torch, cache.dtype), queries.shape[2])[:, 0]
    layer = StandIn(kind="MLAAttention", _k_scale=torch.tensor(kept_scale))
    given = sliced(queries, working_dtype(cache), call.choose(0, 16))
    result, lse = call.fitted(impl.forward_mqa, name)(given, view, metadata, layer)
    return result / kept_scale, lse
