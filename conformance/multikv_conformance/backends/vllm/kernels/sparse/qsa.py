"""Qwen's indexer keeps raw keys in a ring, and the mean of each run in a compressed cache."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels.batch import sliced, unwritten
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.sparse import inputs
from multikv_conformance.backends.vllm.kernels.sparse.inputs import Paged
from multikv_contract import KvCache, PagedSlot, Pooling

OPS = "vllm.models.qwen4_exp.nvidia.ops"
RATIO = 4
_FUSED_DTYPES = ("bfloat16", "float8_e4m3fn")
_MOST_FUSED = 32  # tokens of a step, for each takes several programs


class Metadata(NamedTuple):
    """vLLM's account of one cache of the indexer. All but the last two run over the tokens."""

    requests: Tensor
    positions: Tensor
    visible: Tensor
    slots: Tensor
    table: Tensor
    work: Tensor | None


class _Cache(NamedTuple):
    numbers: Tensor  # [blocks, rows, 1, width]
    metadata: Metadata


def metadata(
    call: Call, table: Tensor, slots: Tensor, rows: int, ratio: int, *, ring: bool = False
) -> Metadata:
    """`table` has a row for each idle request too, and `slots` are those of the tokens."""
    batch, count, idle = call.batch, len(slots), len(table) - len(call.batch.lengths)
    step = SimpleNamespace(
        num_actual_tokens=count,
        query_start_loc=batch.query_start_loc(idle),
        seq_lens=batch.seq_lens(idle),
        slot_mapping=slots,
        block_table_tensor=table,
    )
    buffers = [inputs.stale(count, dtype=dtype) for dtype in (torch.int32, torch.int64) * 2]
    work = inputs.stale(count // ratio + len(table), 2) if ratio > 1 else None
    built = call.kernel("vllm.models.qwen4_exp.common.qsa_indexer:build_qsa_metadata_triton")(
        step,
        *buffers,
        storage_block_size=rows,
        compress_ratio=ratio,
        circular_buffer_size=rows if ring else 0,
        k_work_metadata_buffer=work,
    )
    return Metadata._make((*built, table, work))


def metadata_of(call: Call, pages: Paged, idle: int) -> Metadata:
    table, slots = call.batch.block_table(pages, idle), call.batch.slot_mapping(pages)
    rows, cache = inputs.block_rows(pages), pages.cache
    return metadata(call, table, slots, rows, cache.tokens_per_row, ring=cache.keep == "ring")


def store_rows(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    pages = inputs.latent(call, slot, (*inputs.FLOATS, "float8_e4m3fn"))
    call.require_few(call.batch.tokens)
    rows = inputs.at_last_tokens(call.batch, rows, pages.cache.tokens_per_row)
    if (dtype := inputs.dtype_of(pages)) == inputs.FP8:
        inputs.require_moderate(call, pages, rows)
        dtype = inputs.exactly(call, rows, torch.bfloat16).dtype
    cache = _in_pool(call, pages)
    with device.on_gpu():
        store = call.kernel(f"{OPS}.qsa:qsa_store_cache_rows")
        store(cache.numbers, cache.metadata.slots, sliced(rows, dtype, 8))


def compress_groups(call: Call, slot: PagedSlot, rows: Tensor, pooling: Pooling) -> Tensor:
    pages, batch = _mean_of_ring(call, slot, pooling, inputs.FLOATS), call.batch
    call.require_few(batch.tokens)
    ring = _in_pool(call, pages)
    compressed = _scratch_rows(call, rows.shape[1], pooling.ratio)
    with device.on_gpu():
        pooled, _ = call.kernel(f"{OPS}.qsa:qsa_compress_groups_with_ratio")(
            sliced(rows, ring.numbers.dtype, 8)[:, None],
            ring.metadata.positions.view(-1, 1, 1).expand(-1, 1, 3),
            ring.numbers,
            ring.metadata.table,
            ring.metadata.requests,
            batch.query_start_loc(batch.padding),
            ring.metadata.positions,
            compressed.metadata.slots,
            pooling.ratio,
        )
    result: Tensor = pooled[inputs.run_ends(batch, pooling.ratio), 0].float()
    return result


def prepare_pooled(call: Call, slot: PagedSlot, rows: Tensor, pooling: Pooling) -> Tensor:
    """The ring's slots are left empty, so the fused kernel only reads it."""
    pages, ratio = _mean_of_ring(call, slot, pooling, ("bfloat16",)), pooling.ratio
    _require_fusable(call, pages, rows, ratio)
    ring, compressed = _in_pool(call, pages), _scratch_rows(call, rows.shape[1], ratio)
    ring.metadata.slots.fill_(-1)
    _prepare(call, "pooling", rows, ratio, ring, compressed)
    slots = compressed.metadata.slots[inputs.run_ends(call.batch, ratio)]
    return compressed.numbers.flatten(0, 2)[slots].float()


def prepare_ring(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    pages = inputs.latent(call, slot, ("bfloat16",))
    is_ring = pages.cache.keep == "ring" and inputs.block_rows(pages) >= RATIO
    call.require(is_ring, "the kernel keeps raw keys in a ring")
    _require_fusable(call, pages, rows, RATIO)
    compressed = _scratch_rows(call, rows.shape[1], RATIO)
    _prepare(call, "the ring", rows, RATIO, _in_pool(call, pages), compressed)


def prepare_compressed(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    """Each row is given as a run of equal raw keys, of which the earlier wait in a spare ring."""
    pages, batch = inputs.latent(call, slot, _FUSED_DTYPES), call.batch
    ratio = pages.cache.tokens_per_row
    call.require(ratio > 1, "the kernel writes a compressed cache")
    _require_fusable(call, pages, rows, ratio)
    last, ring = (
        inputs.at_last_tokens(batch, rows, ratio),
        _scratch_ring(call, rows.shape[1], ratio),
    )
    raw, where, owners = last.clone(), batch.positions().tolist(), inputs.requests(batch).tolist()
    for token in inputs.run_ends(batch, ratio).tolist():
        for back in range(ratio):
            if (position := where[token] - back) >= batch.starts[owners[token]]:
                raw[token - back] = last[token]
            else:
                block = ring.metadata.table[owners[token], 0]
                ring.numbers[block, position % ring.numbers.shape[1], 0] = last[token]
    _prepare(call, "the compressed cache", raw, ratio, ring, _in_pool(call, pages))


def prepare_keys_and_values(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    pages, batch = call.paged[slot], call.batch
    cache = pages.cache
    is_even = isinstance(cache, KvCache) and cache.key_dim == cache.value_dim
    is_raw = cache.tokens_per_row == 1 and cache.keep == "all"
    call.require(is_even and is_raw, "the kernel takes keys and values of one length")
    inputs.require_plain(call, pages, _FUSED_DTYPES)
    numbers = inputs.numbers_of(pages)
    by_head = rows.float().reshape(len(rows), numbers.shape[2], 2, -1)
    _require_fusable(call, pages, by_head, RATIO)
    width = by_head.shape[3]
    ring, compressed = _scratch_ring(call, width, RATIO), _scratch_rows(call, width, RATIO)
    main = by_head.transpose(1, 2).flatten(1), numbers, batch.slot_mapping(pages)
    raw = torch.zeros(len(rows), width)
    _prepare(call, "keys and values", raw, RATIO, ring, compressed, main)


def _mean_of_ring(call: Call, slot: PagedSlot, pooling: Pooling, dtypes: tuple[str, ...]) -> Paged:
    call.require(not pooling.again, "no kernel pools the runs of an earlier step again")
    call.require(pooling.bias is None and pooling.ratio > 1, "the kernel takes a mean of rows")
    pages = inputs.latent(call, slot, dtypes)
    is_ring = pages.cache.keep == "ring" and inputs.block_rows(pages) >= pooling.ratio
    call.require(is_ring, "only a ring is pooled by its mean")
    return pages


def _require_fusable(call: Call, pages: Paged, rows: Tensor, ratio: int) -> None:
    width = rows.shape[-1]
    fits = inputs.is_power_of_two(width) and inputs.is_power_of_two(ratio) and width >= 16
    call.require(fits, "the kernel takes widths and runs that are powers of two")
    call.require_few(call.batch.tokens, _MOST_FUSED)
    inputs.exactly(call, rows, torch.bfloat16)
    inputs.require_moderate(call, pages, rows)


def _in_pool(call: Call, pages: Paged) -> _Cache:
    return _Cache(inputs.numbers_of(pages), metadata_of(call, pages, call.batch.padding))


def _scratch_rows(call: Call, width: int, ratio: int) -> _Cache:
    return _scratch(call, width, 2, max(call.batch.ends) // ratio // 2 + 1, ratio, ring=False)


def _scratch_ring(call: Call, width: int, ratio: int) -> _Cache:
    return _scratch(call, width, 2 * ratio, 1, 1, ring=True)


def _scratch(call: Call, width: int, rows: int, columns: int, ratio: int, *, ring: bool) -> _Cache:
    """A cache outside the pool, for what a fused kernel does besides the call."""
    batch, blocks = call.batch, len(call.batch.lengths) * columns
    table = torch.zeros(len(batch.lengths) + batch.padding, columns, dtype=torch.int32)
    table.view(-1)[:blocks] = torch.arange(blocks, 0, -1)
    slots = inputs.is_real(batch).long() - 1
    numbers = unwritten(blocks + 1, rows, 1, width, dtype=torch.bfloat16)
    return _Cache(numbers, metadata(call, table, slots, rows, ratio, ring=ring))


def _prepare(
    call: Call,
    purpose: str,
    raw: Tensor,
    ratio: int,
    ring: _Cache,
    compressed: _Cache,
    main: tuple[Tensor, Tensor, Tensor] | None = None,
) -> None:
    """`main` is the keys and values, the cache and the slots of the attention layer."""
    batch, (count, width), narrow = call.batch, raw.shape, torch.bfloat16
    nowhere = torch.full((count,), -1)
    unused = torch.zeros(count, 2 * width), unwritten(1, 1, 1, 2 * width, dtype=narrow), nowhere
    keys_and_values, main_cache, main_slots = main or unused
    queries_and_gates = torch.zeros(count, 2 * width)
    weight = torch.full((width,), inputs.NEUTRAL_WEIGHT, dtype=narrow)
    call.kernel(f"{OPS}.qsa_prepare:qsa_prepare", purpose)(
        torch.zeros(count, width, dtype=narrow),
        sliced(raw, narrow, width),
        inputs.positions(batch),
        inputs.no_rotation(batch, width // 2, narrow),
        weight,
        weight,
        inputs.NEUTRAL_EPSILON,
        unwritten(count, 1, width, dtype=narrow),
        ring.numbers,
        ring.metadata.slots,
        ring.metadata.table,
        batch.query_start_loc(batch.padding),
        ring.metadata.positions,
        compressed.numbers,
        compressed.metadata.slots,
        compressed.metadata.work,
        compress_ratio=ratio,
        main_qkv=sliced(torch.cat([queries_and_gates, keys_and_values], 1), narrow, 8),
        main_q_norm_weight=weight,
        main_k_norm_weight=weight,
        main_eps=inputs.NEUTRAL_EPSILON,
        main_kv_cache=main_cache,
        main_slot_mapping=main_slots,
        main_k_scale=1.0,
        main_v_scale=1.0,
        mrope_section=None,
        rope_pos_offset=None,
    )
