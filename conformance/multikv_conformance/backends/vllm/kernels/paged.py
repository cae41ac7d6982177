"""Keys and values: written and attended to through vLLM's Triton attention backends."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import log
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import pad

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels import faults
from multikv_conformance.backends.vllm.kernels.batch import sliced, unwritten
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.pages import Pages, kv_cache
from multikv_conformance.backends.vllm.settings import StandIn
from multikv_contract import KvCache, PagedCache, PagedSlot, Reading, RowPart

FP8 = torch.float8_e4m3fn
_PLAIN = "vllm.v1.attention.backends.triton_attn"
_DIFFKV = "vllm.v1.attention.backends.triton_attn_diffkv"
_TABLE_TOKENS = 128  # the model runner makes a table's width a multiple of this
_MOST_SPLIT_PROGRAMS = 64  # to reduce: one for each token and query head


class _Layer(NamedTuple):
    """An attention layer on one cache.

    A per-tensor scale is a power of two, and the layer's keys and values are that many times the
    suite's. The bytes in the pool are then those that the contract prescribes.
    """

    backend: Any
    cache: KvCache
    kv_cache: Tensor
    quantization: str
    dtype: torch.dtype
    key_scale: float
    value_scale: float

    @property
    def is_diffkv(self) -> bool:
        return bool(self.backend.get_name() != "TRITON_ATTN")

    def scales(self, query: float = 1.0) -> Any:
        scales = {"_q_scale": query, "_k_scale": self.key_scale, "_v_scale": self.value_scale}
        return StandIn(kind="Attention", **{n: torch.tensor(s) for n, s in scales.items()})


def write(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    pages = call.paged[slot]
    with _layer(call, pages, "vLLM writes a latent's rows in CUDA") as layer:
        call.require_few(len(rows))
        cache, numbers = layer.cache, rows.float().view(len(rows), layer.cache.heads, -1)
        keys, values = torch.split(numbers, [cache.key_dim, cache.value_dim], dim=2)
        is_exact = numbers.to(layer.dtype).float().nan_to_num().equal(numbers.nan_to_num())
        # Rounding to 16 bits on the way to 8 would round twice.
        dtype = layer.dtype if is_exact or layer.quantization == "auto" else torch.float32
        impl = _impl(call, layer, cache.heads, 1.0)
        name = "triton_reshape_and_cache_flash" + "_diffkv" * layer.is_diffkv
        name += "_per_token_head_quant" if cache.parts else " (fp8)" * (layer.dtype != _kept(cache))
        call.fitted(impl.do_kv_cache_update, name)(
            layer.scales(),
            sliced(keys * layer.key_scale, dtype, call.gap(len(rows))),
            sliced(values * layer.value_scale, dtype, call.gap(len(rows))),
            layer.kv_cache,
            call.batch.slot_mapping(pages),
        )


def attend(
    call: Call,
    queries: Tensor,
    readings: Sequence[Reading],
    scale: float,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
) -> Tensor:
    pages = call.paged[readings[0].slot]
    with _layer(call, pages, "unified attention takes keys and values") as layer:
        is_whole = all(r.selection is None and r.slot == readings[0].slot for r in readings)
        call.require(is_whole, "unified attention reads all that is visible of one cache")
        cache, (count, heads, _) = layer.cache, queries.shape
        is_local = cache.keep == "chunk" and cache.span and cache.span % cache_block(pages) == 0
        is_local = bool(
            is_local and (layer.is_diffkv or call.in_turn(cache.name, True, False, True))
        )
        call.require(cache.keep != "chunk" or is_local or not layer.is_diffkv, _NO_CHUNKS)

        batch = _metadata(call, pages, count, is_local=is_local)
        may_split = count * heads <= _MOST_SPLIT_PROGRAMS and max(call.batch.lengths) <= 8
        is_split = may_split and call.in_turn(f"{cache.name} {sinks is None}", True, False)
        vars(batch).update(_segments(call, count, heads, cache.value_dim, is_split=is_split))
        # With one key the logits do not matter, so they may be capped and biased.
        is_lone = batch.max_seq_len == 1 and sinks is None
        impl = _impl(
            call,
            layer,
            heads,
            scale / layer.key_scale,
            sliding_window=None if is_local else cache.span,
            # To read every row twice is to halve the weight of a sink.
            sinks=None if sinks is None else sinks - log(len(readings)),
            logits_soft_cap=1e-3 if is_lone else None,
            alibi_slopes=[0.5] * heads if is_lone else None,
            chunk_lookback=0 if cache.keep == "chunk" and not is_local else -1,
        )
        given, query_scale = _queries(call, layer, queries.float())
        result = unwritten(count, heads, cache.value_dim, dtype=layer.dtype)
        options = [
            *["split" if is_split else "whole"],
            *[cache.keep] * (cache.keep != "all"),
            *[layer.quantization] * (layer.quantization != "auto"),
        ]
        name = f"unified_attention{'_diffkv' * layer.is_diffkv} ({', '.join(options)})"
        if not layer.is_diffkv:
            vars(batch).update(_same_mask(call, batch))
        metadata = call.fitted(device.find(f"{_PLAIN}:TritonAttentionMetadata"), "")(**vars(batch))
        with faults.in_attention(call, heads // cache.heads, batch, cache_block(pages)):
            forward = call.fitted(impl.forward, name)
            forward(layer.scales(query_scale), given, None, None, layer.kv_cache, metadata, result)
        faults.after_attention(call, pages, result, is_local=is_local)
        return result.float() / layer.value_scale


_NO_CHUNKS = "the attention for unequal keys and values has no chunks that end inside a block"


def cache_block(pages: Pages[PagedCache]) -> int:
    return pages.group.block_tokens


def require_plain_rows(call: Call, cache: PagedCache) -> None:
    call.require(cache.tokens_per_row == 1, "vLLM's dense attention has no compressed rows")
    call.require(cache.keep != "ring", "vLLM's dense attention has no rings")
    has_dtype = cache.parts or cache.dtype in ("float32", "bfloat16", "float16", "float8_e4m3fn")
    call.require(has_dtype, f"vLLM's dense attention keeps no {cache.dtype}")


def working_dtype(cache: PagedCache) -> torch.dtype:
    """That of the model's activations."""
    return torch.bfloat16 if _kept(cache).itemsize == 1 else _kept(cache)


def _kept(cache: PagedCache) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, cache.parts[0].dtype if cache.parts else cache.dtype)
    return dtype


@contextmanager
def _layer(call: Call, pages: Pages[PagedCache], otherwise: str) -> Iterator[_Layer]:
    cache = pages.cache
    call.require(isinstance(cache, KvCache), otherwise)
    assert isinstance(cache, KvCache)
    require_plain_rows(call, cache)
    width, scales = cache.key_dim + cache.value_dim, (1.0, 1.0)
    if cache.parts:
        part = RowPart(dim=cache.key_dim, dtype="float8_e4m3fn", scale_group=cache.key_dim)
        is_usual = cache.parts == (part, part) and not cache.scales_last and part.dim % 4 == 0
        call.require(is_usual, "vLLM's keys and values have one float32 scale each, after them")
        width, quantization = width + 8, "fp8_per_token_head"
    elif _kept(cache) == FP8:
        quantization, scales = "fp8", call.choose((0.5, 4.0), (8.0, 0.25))
    else:
        quantization = "auto"
    view = kv_cache(pages, _kept(cache) if quantization == "auto" else torch.uint8, width)
    if cache.key_dim == cache.value_dim:
        backend = device.find(f"{_PLAIN}:TritonAttentionBackend")
        yield _Layer(backend, cache, view, quantization, working_dtype(cache), *scales)
        return
    backend = device.find(f"{_DIFFKV}:TritonAttentionDiffKVBackend")
    with mock.patch.object(backend, "head_size_v", cache.value_dim, create=True):
        yield _Layer(backend, cache, view, quantization, working_dtype(cache), *scales)


def _impl(call: Call, layer: _Layer, heads: int, scale: float, **options: Any) -> Any:
    return call.fitted(layer.backend.get_impl_cls(), "")(
        num_heads=heads,
        head_size=layer.cache.key_dim,
        scale=scale,
        num_kv_heads=layer.cache.heads,
        kv_cache_dtype=layer.quantization,
        **{"sliding_window": None, "alibi_slopes": None, **options},
    )


def _queries(call: Call, layer: _Layer, queries: Tensor) -> tuple[Tensor, float]:
    """In fp8, as on a GPU, only if they are so large that a softmax's weights are exact in it."""
    gap, sizes = call.gap(len(queries)), queries.nan_to_num().abs()
    if layer.quantization == "fp8":
        narrow = (queries / 2**7).to(FP8).float()
        if (narrow.nan_to_num().abs() * 2**7).equal(sizes) and not (sizes % 2**8).any():
            call.note("fp8 queries")
            return sliced(narrow, FP8, gap), 2.0**7
    return sliced(queries, layer.dtype, gap), 1.0


def _metadata(call: Call, pages: Pages[PagedCache], count: int, *, is_local: bool) -> Any:
    """A table is now and then no wider than its longest request needs."""
    batch, block = call.batch, cache_block(pages)
    idle = call.choose(0, 2) if batch.padding and not is_local else 0
    longest = max(batch.ends)
    roomy = -(-longest // _TABLE_TOKENS) * _TABLE_TOKENS
    columns = -(-call.choose(longest, *[roomy] * 7) // block)
    table = batch.block_table(pages, idle, columns)[:, :columns].clone()
    fields = {
        "num_actual_tokens": call.choose(count, count, batch.tokens),
        "max_query_len": max(batch.lengths),
        "query_start_loc": batch.query_start_loc(idle),
        "max_seq_len": longest,
        "seq_lens": batch.seq_lens(idle),
        "slot_mapping": batch.slot_mapping(pages),
        "causal": True,
    }
    if not is_local:
        return SimpleNamespace(block_table=table, **fields)
    common = call.fitted(device.find("vllm.v1.attention.backend:CommonAttentionMetadata"), "")(
        query_start_loc_cpu=fields["query_start_loc"],
        num_reqs=len(table),
        block_table_tensor=table,
        **fields,
    )
    cut = call.kernel("vllm.v1.attention.backends.utils:make_local_attention_virtual_batches")
    local = cut(pages.cache.span, common, block)[0]
    table = local.block_table_tensor
    # A real chunk is a whole number of tiles, so that no read passes the end of its table.
    table = pad(table, (0, _TABLE_TOKENS // block))
    return SimpleNamespace(block_table=table, **{name: getattr(local, name) for name in fields})


def _same_mask(call: Call, batch: Any) -> dict[str, Any]:
    """Options that change which keys a token sees, set so that they change nothing.

    A request of one token sees the same with no causal mask, and an empty range holds no media.
    """
    is_longer = batch.query_start_loc.diff() > 1
    options: dict[str, dict[str, Any]] = {
        "causal by request": {"causal": is_longer},
        "not causal": {} if is_longer.any() else {"causal": False},
        "media ranges": {"mm_prefix_range_tensor": torch.zeros(len(is_longer), 1, 2).int()},
    }
    return options.get(call.choose(*options, "not causal", *[""] * 6), {})


def _segments(call: Call, count: int, heads: int, width: int, *, is_split: bool) -> dict[str, Any]:
    """Fewer segments than vLLM's 16 give each several tiles, as only a long context would."""
    segments = call.choose(2, 2, 4, 16 if count * heads <= 8 else 4)
    shape = (count, heads, segments)
    return {
        "seq_threshold_3D": 128 if is_split else 0,
        "num_par_softmax_segments": segments,
        "softmax_segm_output": unwritten(*shape, 1 << (width - 1).bit_length()),
        "softmax_segm_max": unwritten(*shape),
        "softmax_segm_expsum": unwritten(*shape),
    }
