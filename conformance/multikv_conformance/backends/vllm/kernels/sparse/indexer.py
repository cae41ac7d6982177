"""An indexer's keys: writing and scoring them. vLLM's top-k is CUDA, so a sort stands in for it."""

from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from multikv_conformance.backends.vllm.kernels.batch import offsets, sliced, unwritten
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.sparse import inputs, qsa, slots
from multikv_conformance.backends.vllm.kernels.sparse.attention import ROCM
from multikv_conformance.backends.vllm.kernels.sparse.inputs import Paged
from multikv_contract import PagedSlot, Pooled, Selection

_SCORING = f"{qsa.OPS}.qsa_indexer"
_LOGITS_MEGABYTES = Fraction(1, 512)  # so that a prefill is scored in several launches
_TILE = 64
_MOST_GATHERED = 256  # rows of a call, for each takes a program


def insert(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    pages = _fp8_pages(call, slot)
    rows = inputs.at_last_tokens(call.batch, rows, pages.cache.tokens_per_row)
    call.kernel(f"{ROCM}:indexer_k_quant_and_cache_triton")(
        inputs.exactly(call, rows, torch.bfloat16),
        inputs.bytes_of(pages),
        slots.of_new_rows(call, pages),
        rows.shape[1],
        "ue8m0",
        cache_layout="NORMAL",
    )


def unweighted(
    call: Call, keys: PagedSlot | Pooled, queries: Tensor, weights: Tensor, k: int
) -> Selection:
    """Qwen's scores have no weights, so they rank as the contract's if a token's are equal."""
    pages = inputs.latent(call, _kept(call, keys), (*inputs.FLOATS, "float8_e4m3fn"))
    batch, ratio = call.batch, pages.cache.tokens_per_row
    call.require(pages.cache.keep == "all", "an indexer scores a cache that keeps all rows")
    own = weights[: batch.tokens]
    is_even = ((own == own[:, :1]) & (own > 0)).all()
    call.require(is_even, "weighted scores are DeepGEMM's, but for rows of 132 bytes")
    queries = inputs.exactly(call, queries, inputs.dtype_of(pages))
    count, length = (
        len(queries),
        call.choose(inputs.decode_length(batch), inputs.decode_length(batch), 0),
    )
    idle = -(-batch.padding // length) if length else batch.padding
    step, cache = qsa.metadata_of(call, pages, idle), inputs.numbers_of(pages)
    more = idle * length - batch.padding if length else 0
    queries, visible = sliced(queries, queries.dtype, 16, more), pad(step.visible, (0, more))
    chosen = inputs.stale(len(queries), k)

    def top_k(
        logits: Tensor, seen: Tensor, _: int, __: int, into: Tensor, *_a: Any, **_k: Any
    ) -> None:
        into.copy_(_best(logits, seen, k))

    with inputs.replaced(f"{_SCORING}:_topk", top_k):
        if length:
            select = call.kernel(f"{_SCORING}:qsa_select_paged_decode")
            select(queries, cache, step.table, visible, k * ratio, ratio, length, chosen)
        else:
            with inputs.replaced("vllm.envs:VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", _LOGITS_MEGABYTES):
                call.kernel(f"{_SCORING}:qsa_select_paged_prefill")(
                    queries,
                    cache,
                    step.table,
                    batch.query_start_loc(idle) + call.choose(0, 3),  # as after some decodes
                    visible,
                    k * ratio,
                    ratio,
                    max(batch.lengths),
                    chosen,
                    max(batch.ends),
                )
    return _selection(chosen[:count])


def paged_fp8(
    call: Call, keys: PagedSlot | Pooled, queries: Tensor, weights: Tensor, k: int
) -> Selection:
    pages, batch = _scored(call, keys, queries), call.batch
    length, (count, heads, width) = inputs.decode_length(batch), queries.shape
    call.require(
        _is_paged(call, pages, queries), f"the kernel takes decodes, and blocks of {_TILE} rows"
    )
    idle = -(-batch.padding // length)
    more, table = idle * length - batch.padding, batch.block_table(pages, idle)
    queries = sliced(inputs.exactly(call, queries, inputs.FP8), inputs.FP8, 0, more)
    visible = lengths = pad(_visible(call, pages), (0, more))
    if pages.cache.tokens_per_row == 1 and call.in_turn("lengths", True, False):
        lengths = batch.seq_lens(idle)
    with inputs.replaced(f"{ROCM}:_decode_logits_workspace", unwritten):
        logits = call.kernel(f"{ROCM}:rocm_fp8_paged_mqa_logits_triton")(
            queries.view(-1, length, heads, width),
            inputs.bytes_of(pages),
            sliced(weights, torch.float32, 0, more),
            lengths,
            table,
            table.shape[1] * inputs.block_rows(pages),
        )
    return _selection(_best(logits, visible, k)[:count])


def gathered_fp8(
    call: Call, keys: PagedSlot | Pooled, queries: Tensor, weights: Tensor, k: int
) -> Selection:
    """For a prefill vLLM gathers the keys, and DeepGEMM scores them. Here torch does."""
    pages, batch = _scored(call, keys, queries), call.batch
    call.require(not _is_paged(call, pages, queries), "the kernel is not for these decodes")
    counts = [end // pages.cache.tokens_per_row for end in batch.ends]
    call.require(0 < sum(counts) <= _MOST_GATHERED, "the kernel takes from 1 to 256 rows here")
    rows, scales = unwritten(sum(counts), 128).to(inputs.FP8), unwritten(sum(counts), 1)
    call.kernel(f"{ROCM}:cp_gather_indexer_k_quant_cache_triton")(
        inputs.bytes_of(pages),
        rows,
        scales.view(torch.uint8),
        batch.block_table(pages),
        offsets(counts),
        torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).int(),
        cache_layout="NORMAL",
    )
    by_request, logits = (
        (rows.float() * scales).split_with_sizes(counts),
        unwritten(len(queries), max(counts)),
    )
    for token, request in enumerate(inputs.requests(batch)[: batch.tokens].tolist()):
        products = by_request[request] @ queries[token].float().T
        logits[token, : counts[request]] = products.relu() @ weights[token]
    return _selection(_best(logits, _visible(call, pages), k))


def _kept(call: Call, keys: PagedSlot | Pooled) -> PagedSlot:
    call.require(not isinstance(keys, Pooled), "vLLM scores only keys that a cache keeps")
    assert not isinstance(keys, Pooled)
    return keys


def _fp8_pages(call: Call, slot: PagedSlot) -> Paged:
    pages = call.paged[slot]
    call.require(inputs.has_format(pages, inputs.INDEXER_ROW), "the kernel takes 132-byte rows")
    inputs.require_whole_rows(call, pages)
    return pages


def _scored(call: Call, keys: PagedSlot | Pooled, queries: Tensor) -> Paged:
    pages = _fp8_pages(call, _kept(call, keys))
    is_whole = pages.cache.keep == "all" and queries.shape[2] == 128
    call.require(is_whole, "an indexer scores whole rows, of a cache that keeps all")
    return pages


def _is_paged(call: Call, pages: Paged, queries: Tensor) -> bool:
    fits = inputs.block_rows(pages) % _TILE == 0 and inputs.is_power_of_two(queries.shape[1])
    return fits and inputs.decode_length(call.batch) > 0


def _visible(call: Call, pages: Paged) -> Tensor:
    rows = (call.batch.positions() + 1) // pages.cache.tokens_per_row
    return pad(rows, (0, call.batch.padding)).int()


def _best(logits: Tensor, visible: Tensor, k: int) -> Tensor:
    """The k best of each token's first `visible` columns, or -1. A NaN is the best of all."""
    logits = pad(logits, (0, k))
    is_seen = torch.arange(logits.shape[1]) < visible[:, None]
    order = logits.where(is_seen, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :k]
    return order.where(is_seen.gather(1, order), -1).int()


def _selection(chosen: Tensor) -> Selection:
    last = torch.iinfo(torch.int32).max
    rows = chosen.where(chosen >= 0, last).sort(dim=1).values
    return Selection(rows.where(rows < last, 0), (rows < last).sum(dim=1).int())
