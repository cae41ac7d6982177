"""Attention over selected rows, in caches that keep plain numbers."""

from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels.batch import sliced, unwritten
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.sparse import inputs, qsa, slots, tail
from multikv_conformance.backends.vllm.kernels.sparse.inputs import Paged
from multikv_contract import KvCache, Reading, Selection
from multikv_reference.sizes import head_width, round_up, row_bytes

ROCM = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
MOST_MERGED = 48  # tokens times heads, for a kernel that merges splits takes a program for each
_TILE = 128  # vLLM's buffers of selected rows are whole tiles wide


def grouped(
    call: Call,
    queries: Tensor,
    readings: Sequence[Reading],
    scale: float,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
) -> Tensor:
    """Qwen's attention, below the wrapper that fixes its scale, and with its gate wide open."""
    pages, selection, batch = call.paged[readings[0].slot], readings[0].selection, call.batch
    cache, width = pages.cache, queries.shape[2]
    call.require(isinstance(cache, KvCache) and selection, "the kernel takes selected keys")
    assert selection is not None
    call.require(len(readings) == 1 and sinks is None, "sparse GQA has one reading and no sinks")
    inputs.require_plain(call, pages, (*inputs.FLOATS, "float8_e4m3fn"))
    fits = head_width(cache) == 2 * width and inputs.is_power_of_two(width) and width >= 16
    call.require(fits and cache.tokens_per_row == 1, "sparse GQA takes heads of a power of two")
    slots.require_readable(call, pages, selection)
    dtype = torch.float16 if cache.dtype == "float8_e4m3fn" else inputs.dtype_of(pages)
    queries = sliced(inputs.exactly(call, queries, dtype), dtype, 16)
    table, owners = batch.block_table(pages), inputs.requests(batch)
    if (runs := slots.whole_runs(batch, selection)) is None:
        rows, counts = slots.listed(selection)
        packed = torch.cat([rows, counts[:, None]], 1)
    else:
        real = inputs.is_real(batch).long() - 1
        step = qsa.metadata(call, table, real, inputs.block_rows(pages), slots.RUN)
        packed, owners = inputs.stale(len(runs), (runs.shape[1] + 1) * slots.RUN), step.requests
        call.kernel(f"{qsa.OPS}.qsa_indexer:expand_qsa_block_indices")(
            runs, step.positions, step.visible, slots.RUN, runs.shape[1] * slots.RUN, packed
        )
    if queries.shape[:2].numel() <= MOST_MERGED and call.choose(True, False):
        wider = pad(packed[:, :-1], (0, _TILE), value=-1)  # so that it is split, and merged
        packed = torch.cat([wider, packed[:, -1:]], 1)
    result: Tensor = call.kernel(f"{qsa.OPS}.qsa:_qsa_sparse_paged_splitk")(
        queries,
        *inputs.numbers_of(pages).chunk(2, 3),
        packed,
        table,
        owners,
        not inputs.decode_length(batch),
        unwritten(*queries.shape, dtype=dtype),
        torch.full(queries.shape, 64, dtype=dtype),
        scale,
        1.0,
        valid_counts=None,
    )
    return result.float()


def flat_rows(
    call: Call,
    queries: Tensor,
    readings: Sequence[Reading],
    scale: float,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
) -> Tensor:
    """GLM's way: selected runs become tokens, and those become rows of a flat view of the cache."""
    selection, batch = readings[0].selection, call.batch
    call.require(len(readings) == 1 and selection, "the kernel takes one selection")
    assert selection is not None
    pages = inputs.latent(call, readings[0].slot)
    slots.require_readable(call, pages, selection)
    queries = inputs.exactly(call, queries, inputs.dtype_of(pages))
    rows, size = _expanded(call, selection), inputs.block_rows(pages)
    rows = pad(rows, (0, round_up(rows.shape[1], _TILE) - rows.shape[1]), value=-1)
    cache, apart = inputs.numbers_of(pages)[:, :, 0], size
    if is_flat := cache.stride(1) == cache.shape[2] and cache.stride(0) % cache.shape[2] == 0:
        cache, apart = call.kernel(f"{slots.MLA}.sparse_utils:flat_kv_row_view")(cache, size)
        call.require(len(cache) < 2**31, "vLLM numbers a cache's rows in 32 bits")
    counted = call.choose(True, False)
    found = call.kernel(f"{slots.MLA}.sparse_utils:triton_convert_req_index_to_global_index")(
        inputs.requests(batch),
        batch.block_table(pages),
        rows,
        BLOCK_SIZE=size,
        BLOCK_STRIDE_ROWS=apart,
        NUM_TOPK_TOKENS=rows.shape[1],
        return_valid_counts=counted,
    )
    found = slots.Indices(*found).read() if counted else found
    if not is_flat:
        cache, found = _in_one_view(call, [(pages, found, size)])
    return over_rows(call, queries, cache, found, scale, sinks)[..., :value_dim]


def latents(
    call: Call,
    queries: Tensor,
    readings: Sequence[Reading],
    scale: float,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
) -> Tensor:
    """DeepSeek's way: the slots of a window, and those of selected or of all compressed rows."""
    call.require(len(readings) > 1, "the kernel takes several readings")
    read = [(inputs.latent(call, each.slot), each.selection) for each in readings]
    for pages, selection in read:
        slots.require_readable(call, pages, selection)
    call.require(len({pages.cache.dtype for pages, _ in read}) == 1, "the kernel takes one dtype")
    queries = inputs.exactly(call, queries, inputs.dtype_of(read[0][0]))
    if is_window_and_compressed(read) and call.choose(True, False):
        found = _for_flashinfer(call, read[0][0], *read[1])
    else:
        found = [
            (pages, slots.of_reading(call, pages, selection).read(), inputs.block_rows(pages))
            for pages, selection in read
        ]
    return over_rows(call, queries, *_in_one_view(call, found), scale, sinks)[..., :value_dim]


def is_window_and_compressed(read: Sequence[tuple[Paged, Selection | None]]) -> bool:
    kinds = [(pages.cache.keep, pages.cache.tokens_per_row > 1) for pages, _ in read]
    return kinds == [("window", False), ("all", True)] and read[0][1] is None


def over_rows(
    call: Call, queries: Tensor, rows: Tensor, chosen: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """`chosen` [tokens, n] numbers the `rows` [rows, width] that a token reads, or is -1."""
    count, _, width = queries.shape
    result, counts = unwritten(*queries.shape, dtype=queries.dtype), torch.full((count,), 2**20)
    sinks = None if sinks is None else sinks.float().contiguous()
    sizes = {"head_dim": width, "nope_head_dim": width, "rope_head_dim": 0}
    shared = {"q": queries, "kv": rows[:, None], "scale": scale, "attn_sink": sinks, **sizes}
    can_split = queries.shape[:2].numel() <= MOST_MERGED and inputs.is_power_of_two(width)
    with device.on_gpu():
        if can_split and call.in_turn("split rows", True, False, False):
            ragged = call.kernel(f"{ROCM}:build_ragged_indices_from_dense")(chosen, counts)
            call.kernel(f"{ROCM}:rocm_sparse_attn_decode_bf16")(
                **shared,
                output=result,
                ragged_indices=ragged[0],
                ragged_indptr=ragged[1],
                num_splits=call.choose(2, 3),
            )
        else:
            prefill = call.kernel(f"{ROCM}:rocm_sparse_attn_prefill")
            prefill(**shared, output=result, indices=chosen, topk_length=counts)
    return result.float()


def _expanded(call: Call, selection: Selection) -> Tensor:
    if (runs := slots.whole_runs(call.batch, selection)) is None:
        return slots.listed(selection).numbers
    module, vendor = tail.pooling_module(call, "expansion")
    lengths = pad(call.batch.positions() + 1, (0, call.batch.padding))
    expand = call.kernel(f"{module}:expand_pools_and_append_tail", vendor)
    tokens: Tensor = expand(runs, lengths, slots.RUN)
    return tokens


def _for_flashinfer(
    call: Call, window: Paged, compressed: Paged, selection: Selection | None
) -> list[tuple[Paged, Tensor, int]]:
    """One list for both caches, in which blocks stand further apart than their rows need."""
    batch, decodes = call.batch, inputs.leading_decodes(call)[1]
    if selection:
        rows = slots.listed(selection).numbers[: batch.tokens]
        early, counts, late = rows[:decodes], None, rows[decodes:]
    else:
        (early, counts), late = slots.all_compressed(call, compressed, decodes)
    near = slots.of_reading(call, window, None).numbers[:decodes]
    call.require(near.shape[1] == window.cache.span, "the window is too long for the interpreter")
    spans = [inputs.block_rows(pages) + 3 for pages in (window, compressed)]
    found = call.kernel(f"{slots.CACHE_UTILS}:build_flashinfer_mixed_sparse_indices")(
        near,
        early,
        counts,
        late[: batch.tokens - decodes],
        batch.query_start_loc(),
        batch.seq_lens(),
        inputs.requests(batch),
        batch.block_table(window),
        inputs.block_rows(window),
        batch.block_table(compressed),
        inputs.block_rows(compressed),
        near.shape[1],
        compressed.cache.tokens_per_row,
        late.shape[1],
        decode_compressed_indices_are_local=bool(selection),
        decode_is_valid_token=inputs.is_real(batch),
        swa_block_span=spans[0],
        compressed_block_span=spans[1],
    )
    both = pad(slots.Indices(*found).read(), (0, 0, 0, batch.padding), value=-1).tensor_split(
        [near.shape[1]], 1
    )
    return list(zip((window, compressed), both, spans, strict=True))


def _in_one_view(call: Call, found: Sequence[tuple[Paged, Tensor, int]]) -> tuple[Tensor, Tensor]:
    """The pool as rows that may overlap, and slots of `size` to a block as numbers of those."""
    places = [(pages.page.offset, pages.page.stride, row_bytes(pages.cache)) for pages, *_ in found]
    unit, chosen = gcd(*(step for place in places for step in place)), []
    for (offset, stride, length), (_, own, size) in zip(places, found, strict=True):
        address = offset + own.long() // size * stride + own % size * length
        chosen.append((address // unit).where(own >= 0, -1))
    pages = found[0][0]
    dtype, width = inputs.dtype_of(pages), head_width(pages.cache)
    count = (len(pages.memory) - width * dtype.itemsize) // unit + 1
    call.require(unit % dtype.itemsize == 0, "the page's numbers are not aligned to their size")
    call.require(count < 2**31, "vLLM numbers a cache's rows in 32 bits")
    numbers = pages.memory[: len(pages.memory) // dtype.itemsize * dtype.itemsize].view(dtype)
    rows = numbers.as_strided((count, width), (unit // dtype.itemsize, 1))
    return rows, torch.cat(chosen, 1).int()
