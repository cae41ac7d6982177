"""One Triton kernel under the suite: `multikv check --backend examples.python.kernel:Mine`."""

import os
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

import torch
import triton
import triton.language as tl

from multikv_contract import Container, Index, PagedSlot, Plan, Step, Topology, Unsupported
from multikv_reference.store import RowStore


@triton.jit  # type: ignore[untyped-decorator]
def scatter(pool: Any, rows: Any, slots: Any, stride: int, size: int, WIDTH: tl.constexpr) -> None:
    token, place = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    slot = tl.load(slots + token)  # an int64, so that no offset overflows
    row = tl.load(rows + token * WIDTH + place, mask=place < WIDTH)
    start = slot // size * stride + slot % size * WIDTH
    tl.store(pool + start + place, row, mask=(place < WIDTH) & (slot != 0))  # slot 0 is none


class Store(RowStore):
    kernel = "scatter"

    def __init__(self, topology: Topology, plan: Plan, index: Index, memory: torch.Tensor) -> None:
        super().__init__(topology, plan, index, memory)
        caches: dict[str, Any] = {cache.name: cache for cache in topology.caches}
        paged = [(caches[e.name], e.group.value) for e in index.entries if e.payload == "paged"]
        self.caches, self.plan, self.memory = Container(PagedSlot, paged), plan, memory

    def begin(self, step: Step) -> None:
        super().begin(step)
        self.slots = step.slots

    def write(self, slot: PagedSlot, rows: torch.Tensor) -> None:
        cache, group = self.caches[slot]
        if cache.tokens_per_row > 1 or cache.row_bytes:
            raise Unsupported("its rows are compressed or padded")  # the reference serves these
        page, size = self.plan.pages[cache.name], self.plan.groups[group].block_tokens
        data = rows.to(getattr(torch, cache.dtype)).contiguous().view(torch.uint8)
        pool, slots = self.memory[page.offset :], torch.as_tensor(self.slots[group])
        scatter[(len(data),)](pool, data, slots, page.stride, size, data.shape[1])


class Mine:
    store, interpreted = Store, True
