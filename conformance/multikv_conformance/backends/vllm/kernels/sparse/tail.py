"""GLM's indexer keeps a raw key and its gates in a ring, as the two heads of a head-major page."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels.batch import sliced, unwritten
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.sparse import compressor, inputs, slots
from multikv_contract import PagedSlot

_RATIO, _WIDTH, _POOLED_BLOCK = 4, 128, 16
_NVIDIA = "vllm.models.glm5next.nvidia.ops.kpool_compress", "nvidia"
_AMD = "vllm.models.glm5next.amd.ops.kpool_compress", "amd"


def pooling_module(call: Call, use: str) -> tuple[str, str]:
    """One vendor's copy of GLM's kernels, and the vendor."""
    return call.in_turn(f"GLM's {use}", _NVIDIA, _AMD)


def seed(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    """It keeps a chunk's last run only, so a longer chunk is said to have runs of a whole ring."""
    ring, rows, ring_slots = _tail(call, slot, rows)
    run = _RATIO if max(call.batch.lengths) <= _RATIO else ring.shape[2]
    module, vendor = pooling_module(call, "seed")
    keys, gates = (half.contiguous() for half in rows.chunk(2, 1))
    call.kernel(f"{module}:kpool_seed_tail_cache", vendor)(
        ring, keys, gates, ring_slots, run, _WIDTH
    )


def update(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    """The runs that it pools on the way go to a spare cache."""
    batch = call.batch
    call.require(max(batch.lengths) <= inputs.LONGEST_DECODE, "the kernel takes decodes")
    ring, rows, ring_slots = _tail(call, slot, rows)
    ends = inputs.run_ends(batch, _RATIO)
    pooled_slots = torch.full_like(ring_slots, -1).index_copy(0, ends, torch.arange(len(ends)))
    pooled = torch.zeros(len(ends) // _POOLED_BLOCK + 1, _POOLED_BLOCK, _WIDTH + 4).byte()
    bias = torch.zeros(_RATIO, _WIDTH)
    kernels = pooling_module(call, "update")
    _decode(call, kernels, rows, bias, (ring, ring_slots), (pooled, pooled_slots))


def pool_and_insert(call: Call, slot: PagedSlot, rows: Tensor) -> None:
    """The kernel rotates what it pools, so each row is given as a run that pools to its rotation.

    That is rounded to bfloat16. The fp8 that is kept hides this, if the row is exact in fp8 and has
    no number far below its largest.
    """
    pages, batch = call.paged[slot], call.batch
    is_glm = inputs.has_format(pages, inputs.INDEXER_ROW) and pages.cache.tokens_per_row == _RATIO
    call.require(is_glm, f"the kernel pools {_RATIO} tokens into 132 bytes")
    inputs.require_whole_rows(call, pages)
    rows = rows[: len(inputs.run_ends(batch, _RATIO))].float()
    sizes = inputs.exactly(call, rows, inputs.FP8).float().abs()
    call.require(
        (4 * sizes > sizes.amax(1, True)).all(), "the kernel's rotation blurs a small number"
    )
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 7) / _WIDTH**0.5
    firsts = [max(0, start // _RATIO - 2) * _RATIO for start in batch.starts]
    spans = [range(*span) for span in zip(firsts, batch.ends, strict=True)]
    raw, bias = compressor.runs_that_give(call, rows @ hadamard, spans, _RATIO, overlap=False)
    owners, where = compressor.tokens_of_spans(spans)
    raw, is_new = raw.bfloat16(), where >= torch.tensor(batch.starts)[owners]
    pooled = inputs.bytes_of(pages), slots.of_new_rows(call, pages)
    if max(batch.lengths) > inputs.LONGEST_DECODE:
        runs = (is_new.nonzero() + torch.arange(1 - _RATIO, 1)).clamp(min=0)
        keys, gates = pad(raw[runs], (0, 0, 0, 0, 0, batch.padding), value=torch.nan).chunk(2, 2)
        insert = call.kernel(f"{_NVIDIA[0]}:kpool_compress_and_write_cache")
        insert(pooled[0], keys, gates, bias, pooled[1], _RATIO, write_mask=pooled[1] >= 0)
        return
    ring = unwritten(len(spans) + 1, 3, 2 * _RATIO, _WIDTH, dtype=torch.bfloat16)[:, :2]
    ring_slots = (len(spans) - owners) * 2 * _RATIO + where % (2 * _RATIO)
    keys, gates = (half.contiguous() for half in raw[~is_new].chunk(2, 1))
    call.kernel(f"{_NVIDIA[0]}:kpool_seed_tail_cache")(
        ring, keys, gates, ring_slots[~is_new], _RATIO
    )
    own = sliced(raw[is_new], torch.bfloat16, 0, batch.padding)
    ring_slots = pad(ring_slots[is_new], (0, batch.padding), value=-1)
    _decode(call, _NVIDIA, own, bias, (ring, ring_slots), pooled)


def _decode(
    call: Call,
    kernels: tuple[str, str],
    rows: Tensor,
    bias: Tensor,
    ring: tuple[Tensor, Tensor],
    pooled: tuple[Tensor, Tensor],
) -> None:
    """`ring` and `pooled` are each a cache and its slots."""
    batch, (module, vendor) = call.batch, kernels

    def by_request(numbers: Tensor, fill: float = -1) -> Tensor:
        chunks = numbers.split_with_sizes([*batch.lengths, *[1] * batch.padding])
        return pad_sequence(list(chunks), batch_first=True, padding_value=fill)

    keys, gates = by_request(rows, torch.nan).chunk(2, 2)
    call.kernel(f"{module}:kpool_decode_update_and_maybe_write_cache_batched", vendor)(
        pooled[0],
        ring[0],
        by_request(ring[1]),
        keys,
        gates,
        bias,
        by_request(pooled[1]),
        by_request(inputs.positions(batch)).int(),
        _RATIO,
        _WIDTH,
    )


def _tail(call: Call, slot: PagedSlot, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The ring as [blocks, 2, rows, width], the step's rows, and vLLM's slots for them."""
    pages, batch = call.paged[slot], call.batch
    call.require(pages.cache.keep == "ring", "the kernel writes a ring")
    inputs.require_plain(call, pages, ("bfloat16",))
    ring = inputs.numbers_of(pages).transpose(1, 2)
    _, heads, size, width = ring.shape
    is_glm = (heads, width, ring.stride(2), size % _RATIO) == (2, _WIDTH, _WIDTH, 0)
    call.require(is_glm, f"the kernel takes a head-major ring of two heads of {_WIDTH} numbers")
    with device.on_gpu():
        found = call.kernel(
            "vllm.v1.attention.backends.mla.indexer:compute_kpool_tail_slot_mapping"
        )(
            batch.slot_mapping(pages),
            batch.block_table(pages, batch.padding),
            batch.query_start_loc(batch.padding),
            inputs.positions(batch),
            batch.tokens + call.choose(0, batch.padding),
            len(batch.lengths) + batch.padding,
            size,
        )
    return ring, sliced(rows, torch.bfloat16, 0), found
