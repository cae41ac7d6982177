"""Slot mappings, computed on the device."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from multikv_contract import Table
from multikv_optimized.kernels.batch import Array
from multikv_optimized.kernels.gpu.runtime import kernel
from multikv_optimized.kernels.gpu.staging import upload

_CHUNKS, _TOKENS = 8, 64


@kernel(writes="slots", varying="chunks columns")
def map_slots(
    slots: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,
    chunks: tl.tensor,
    columns: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    RING: tl.constexpr,
    CHUNKS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    chunk = (tl.program_id(1) * CHUNKS + tl.arange(0, CHUNKS))[:, None]
    first = tl.load(spans + 3 * chunk, mask=chunk < chunks, other=0)
    length = tl.load(spans + 3 * chunk + 1, mask=chunk < chunks, other=0)
    start = tl.load(spans + 3 * chunk + 2, mask=chunk < chunks, other=0)
    place = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[None, :]
    position, live = start + place, place < length
    if RING:
        column, kept = position * 0, live & (length - place <= BLOCK_TOKENS)
    else:
        column, kept = position // BLOCK_TOKENS, live
    block = tl.load(table + chunk.to(tl.int64) * columns + column, mask=kept & (column < columns))
    slot = block.to(tl.int64) * BLOCK_TOKENS + position % BLOCK_TOKENS
    tl.store(slots + first + place, tl.where(kept & (column < columns), slot, 0), mask=live)


class SlotMapper:
    """The allocator's `map_slots`: one paged or ring group's slots, as a tensor on `device`."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)

    def __call__(
        self, table: Table, starts: Array, ends: Array, block_tokens: int, ring: bool
    ) -> Tensor:
        lengths = ends - starts
        slots = torch.empty(int(lengths.sum()), dtype=torch.int64, device=self._device)
        if len(slots):
            spans = np.stack((np.cumsum(lengths) - lengths, lengths, starts), axis=1)
            map_slots(
                -(-int(lengths.max()) // _TOKENS),
                -(-len(lengths) // _CHUNKS),
                slots=slots,
                table=upload(table, self._device),
                spans=upload(spans, self._device),
                chunks=len(lengths),
                columns=table.shape[1],
                BLOCK_TOKENS=block_tokens,
                RING=ring,
                CHUNKS=_CHUNKS,
                TOKENS=_TOKENS,
            )
        return slots
