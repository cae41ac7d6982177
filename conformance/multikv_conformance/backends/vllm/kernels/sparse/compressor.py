"""DeepSeek's compressor saves raw values and gates, and pools each run of them into a row.

vLLM adds the bias to a gate when it saves it, and the contract when it pools. So the kernels that
pool read a spare cache, which vLLM's own kernel fills, and whose blocks are as far apart as the
pool's.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels.batch import sliced, unwritten
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.sparse import inputs, slots
from multikv_conformance.backends.vllm.kernels.sparse.inputs import Paged
from multikv_conformance.memory import new_pool
from multikv_contract import PagedSlot, Pooling

_OPS = "vllm.models.deepseek_v4.common.ops"
_FUSED = f"{_OPS}.fused_compress_quant_cache:compress_norm_rope_store"
_BLOCK, _ROPE, _OVERLAPPING = 4, 64, 4
_SHUT, _DECOY = -(2.0**14), 99.0  # a gate that leaves no weight, and the value behind it


class _Saved(NamedTuple):
    cache: Tensor
    table: Tensor


def save_states(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    pages, batch = inputs.latent(call, slot, ("float32",)), call.batch
    is_raw = pages.cache.keep == "window" and pages.cache.tokens_per_row == 1
    call.require(is_raw and rows.shape[1] % 2 == 0, "the kernel writes a window of raw rows")
    call.require_few(batch.tokens)
    cache, bias = inputs.numbers_of(pages)[:, :, 0], torch.zeros(_OVERLAPPING, rows.shape[1] // 2)
    _save(call, rows, bias, inputs.positions(batch), cache, batch.slot_mapping(pages))


def gated_pool(call: Call, slot: PagedSlot, rows: Tensor, pooling: Pooling) -> Tensor:
    """The first of the two stages leaves its result unrounded. The second is given no slots."""
    batch, ratio, bias = call.batch, pooling.ratio, pooling.bias
    call.require(bias is not None, "no kernel pools by the mean, but in a ring")
    assert bias is not None
    pages, width = inputs.latent(call, slot), bias.shape[1]
    call.require(not pooling.overlap, "the kernels that pool with overlap round to 8 or 16 bits")
    fits = inputs.is_power_of_two(ratio) and inputs.is_power_of_two(width) and width >= 4
    call.require(fits and pages.cache.tokens_per_row == 1, "the kernel takes powers of two")
    firsts = [max(0, start - pooling.again) // ratio * ratio for start in batch.starts]
    spans = [range(*span) for span in zip(firsts, batch.ends, strict=True)]
    call.require_few(sum(map(len, spans)))
    saved = _spare(call, pages, spans, _raw_rows(call, pages, rows, firsts)[:, : 2 * width], bias)
    owners, where = (pad(each, (0, batch.padding)) for each in tokens_of_spans(spans))
    is_real = torch.arange(len(where)) < len(where) - batch.padding
    pooled = unwritten(len(where), width)
    with device.on_gpu():
        call.kernel(f"{_FUSED}_two_stage_triton", "pooling")(
            **_shared(call, saved, owners, where, is_real, width, ratio),
            kv_cache=torch.zeros(1, 1, 2 * width, dtype=torch.uint8),
            k_cache_metadata=SimpleNamespace(slot_mapping=torch.full_like(where, -1)),
            rope_head_dim=width // 2,
            quant_block=width // 2,
            token_stride=width // 2 * 3,
            scale_dim=2,
            overlap=False,
            num_decode_tokens=0,
            compress_scratch=pooled,
        )
    return pooled[is_real & ((where + 1) % ratio == 0)]


def compress_and_insert(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    """Each row is given as a run of raw rows, whose gates take each channel from another."""
    pages, batch, width = call.paged[slot], call.batch, rows.shape[1]
    ratio = pages.cache.tokens_per_row
    call.require(ratio > 1 and inputs.is_power_of_two(ratio), "the kernel writes compressed rows")
    target = _target(call, pages, width)
    inputs.exactly(call, rows, torch.bfloat16)
    inputs.require_moderate(call, pages, rows)
    overlap = ratio == _OVERLAPPING
    firsts = [max(0, start // ratio - overlap) * ratio for start in batch.starts]
    spans = [range(*span) for span in zip(firsts, batch.ends, strict=True)]
    call.require_few(sum(map(len, spans)))
    raw, bias = runs_that_give(call, rows.float(), spans, ratio, overlap=overlap)
    saved = _spare(call, pages, spans, raw, bias)
    tokens = inputs.requests(batch), inputs.positions(batch), inputs.is_real(batch)
    target |= _shared(call, saved, *tokens, width, ratio)
    target["k_cache_metadata"] = SimpleNamespace(slot_mapping=slots.of_new_rows(call, pages))
    name = f"{_FUSED}_triton"
    if width == 512 and not overlap:
        name = f"{_FUSED}_two_stage_triton"
        target["num_decode_tokens"] = inputs.leading_decodes(call)[1]
        target["compress_scratch"] = unwritten(batch.tokens + batch.padding, width)
    with device.on_gpu():
        call.kernel(name)(**target, overlap=overlap, rope_head_dim=_ROPE)


def _target(call: Call, pages: Paged, width: int) -> dict[str, Any]:
    """The arguments that describe the compressed cache."""
    inputs.require_whole_rows(call, pages)
    names = ("kv_cache", "quant_block", "token_stride", "scale_dim", "fp8_scale")
    if inputs.has_format(pages, inputs.INDEXER_ROW):
        return dict(zip(names, (inputs.bytes_of(pages), 128, 128, 4, None), strict=True))
    if inputs.has_format(pages, inputs.ATTENTION_ROW):
        return dict(zip(names, (inputs.bytes_of(pages), 64, 576, 8, None), strict=True))
    inputs.require_plain(call, pages, ("float8_e4m3fn",))
    numbers = inputs.numbers_of(pages)
    call.require(numbers.shape[2:] == (1, 512) == (1, width), "the kernel takes rows of 512")
    return dict(zip(names, (numbers[:, :, 0], 64, 576, 8, torch.ones(1)), strict=True))


def _shared(
    call: Call,
    saved: _Saved,
    owners: Tensor,
    where: Tensor,
    is_real: Tensor,
    width: int,
    ratio: int,
) -> dict[str, Any]:
    """The arguments that describe the raw rows, and that turn the norm and the rotation off."""
    state_slots = saved.table[owners, where // _BLOCK].long() * _BLOCK + where % _BLOCK
    return {
        "state_cache": saved.cache,
        "num_actual": len(where),
        "token_to_req_indices": owners,
        "positions": where,
        "slot_mapping": state_slots.where(is_real, -1),
        "block_table": saved.table,
        "block_size": _BLOCK,
        "state_width": saved.cache.shape[2] // 2,
        "cos_sin_cache": inputs.no_rotation(call.batch, _ROPE, torch.float32),
        "pdl_kwargs": {},
        "head_dim": width,
        "compress_ratio": ratio,
        "use_fp4_cache": False,
        "rms_norm_weight": torch.full((width,), inputs.NEUTRAL_WEIGHT),
        "rms_norm_eps": inputs.NEUTRAL_EPSILON,
    }


def tokens_of_spans(spans: Sequence[range]) -> tuple[Tensor, Tensor]:
    """The request and the position of each raw row."""
    owners = [chunk for chunk, span in enumerate(spans) for _ in span]
    return torch.tensor(owners).int(), torch.tensor([each for span in spans for each in span])


def _raw_rows(call: Call, pages: Paged, rows: Tensor, firsts: Sequence[int]) -> Tensor:
    """Each request's rows from its first: those in the pool, and then the step's own."""
    batch, size, found = call.batch, inputs.block_rows(pages), []
    kept, table = inputs.numbers_of(pages)[:, :, 0], batch.block_table(pages)
    for chunk, own in enumerate(rows[: batch.tokens].split_with_sizes(batch.lengths)):
        earlier = torch.arange(firsts[chunk], batch.starts[chunk])
        columns = earlier // size * (pages.cache.keep != "ring")
        found += [kept[table[chunk, columns], earlier % size], own.to(kept.dtype)]
    return torch.cat(found).float()


def runs_that_give(
    call: Call, rows: Tensor, spans: Sequence[range], ratio: int, *, overlap: bool
) -> tuple[Tensor, Tensor]:
    """Raw rows for the spans, and a bias, that pool to exactly `rows`."""
    halves, channels = 1 + overlap, torch.arange(rows.shape[1])
    bias = -2 * _SHUT * torch.arange(ratio)[:, None].expand(-1, halves * len(channels))
    bias = bias.contiguous()
    remaining, found = iter(rows), []
    for start, span in zip(call.batch.starts, spans, strict=True):
        values = torch.full((len(span), halves, len(channels)), _DECOY)
        gates = torch.full_like(values, _SHUT)
        for run in range(start // ratio, span.stop // ratio):
            back = (channels + run) % (ratio * (halves if run else 1))
            place = (run + 1) * ratio - 1 - back - span.start, halves - 1 - back // ratio, channels
            values[place], gates[place] = next(remaining), 0
        unbiased = gates.flatten(1) - bias[torch.tensor(span) % ratio]
        found.append(torch.cat([values.flatten(1), unbiased], 1))
    return torch.cat(found), bias


def _spare(call: Call, pages: Paged, spans: Sequence[range], raw: Tensor, bias: Tensor) -> _Saved:
    owners, where = tokens_of_spans(spans)
    table = torch.zeros(len(spans), max(call.batch.ends) // _BLOCK + 1, dtype=torch.int32)
    table[owners, where // _BLOCK] = 1
    used = int(table.sum())
    blocks = max(used + 1, 16)  # 4 GiB are 2**30 float32, so far blocks must have high numbers
    table[table == 1] = torch.arange(blocks - 1, blocks - 1 - used, -1).int()
    width = raw.shape[1]
    stride = max(_BLOCK * width + 16, pages.page.stride // 4)
    memory = new_pool(4 * blocks * stride, 0, "cpu").view(torch.float32)
    cache = memory.as_strided((blocks, _BLOCK, width), (stride, width, 1)).fill_(torch.nan)
    state_slots = table[owners, where // _BLOCK].long() * _BLOCK + where % _BLOCK
    idle = 0, call.batch.padding
    raw, bias = pad(raw, (0, 0, *idle), value=torch.nan), bias.float().contiguous()
    _save(call, raw, bias, pad(where, idle), cache, pad(state_slots, idle, value=-1))
    return _Saved(cache, table)


def _save(call: Call, raw: Tensor, bias: Tensor, where: Tensor, cache: Tensor, at: Tensor) -> None:
    values, gates = sliced(raw, torch.float32, 0).chunk(2, 1)
    kernel = device.find(f"{_OPS}.save_partial_states:_SAVE_PARTIAL_STATES_KERNEL")
    call.fitted(kernel, "save_partial_states")(
        kv=values,
        score=gates,
        ape=bias,
        positions=where,
        state_cache=cache,
        slot_mapping=at,
        block_size=cache.shape[1],
        state_width=values.shape[1],
        compress_ratio=len(bias),
    )
