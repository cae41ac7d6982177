"""One cache of real geometry in a store, with its blocks scattered over the pool."""

from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from benchmarks.timing import Disagreement
from multikv_contract import Backend, Cache, Dtype, KvCache, LatentCache, Options, Step, Topology
from multikv_reference.sizes import page_bytes

MIB = 1 << 20


@dataclass(frozen=True)
class Attention:
    """`value_dim` is None for a latent, whose row is both key and value."""

    name: str
    query_heads: int
    heads: int
    key_dim: int
    value_dim: int | None
    block_tokens: int

    @property
    def width(self) -> int:
        return self.heads * (self.key_dim + (self.value_dim or 0))

    def cache(self, dtype: Dtype) -> Cache:
        size = self.block_tokens
        if self.value_dim is None:
            return LatentCache(
                name="cache", layer=0, block_tokens=size, dtype=dtype, dim=self.key_dim
            )
        return KvCache(
            name="cache",
            layer=0,
            block_tokens=size,
            dtype=dtype,
            heads=self.heads,
            key_dim=self.key_dim,
        )


LLAMA = Attention("Llama-3.1-8B", 32, 8, 128, 128, 16)
QWEN = Attention("Qwen3.8-Flash-Next", 24, 2, 256, 256, 16)
GLM = Attention("GLM-5.3-Flash", 64, 1, 512, None, 64)
DEEPSEEK = Attention("DeepSeek-V4-Flash", 64, 1, 512, None, 64)
DEEPSEEK_V3 = Attention("DeepSeek-V3", 128, 1, 576, None, 64)
LATENT_VALUE_DIM = 512


class Scene:
    """`requests` requests, each with room for `length` tokens.

    With `distinct`, their tables name only that many blocks, over and over.
    """

    def __init__(
        self, backend: Backend, cache: Cache, requests: int, length: int, distinct: int = 0
    ) -> None:
        self._size = 1 if cache.kind == "state" else cache.block_tokens
        self._recurrent, self._requests = cache.kind == "state", requests
        columns = 1 if self._recurrent else -(-length // self._size)
        blocks = np.random.default_rng(0).permutation(requests * columns) + 1
        table = np.resize(blocks[: distinct or None], (requests, columns))
        self.table = table.astype(np.int32)
        topology = Topology(name="scene", caches=(cache,), groups=((cache.name,),))
        memory_bytes = (len(blocks) + 1) * page_bytes(cache)
        options = Options(
            policy="published", layout="block", memory_bytes=memory_bytes, max_len=length
        )
        plan = backend.plan(topology, options)
        self.index = backend.index(topology, plan)
        self.location = self.index.resolve(cache.name)
        self.memory = torch.zeros(memory_bytes, dtype=torch.uint8, device=backend.device)
        self.store = backend.store(topology, plan, self.index, self.memory)

    def begin(self, start: int, end: int) -> None:
        """Begins a step that takes every request from one length to another."""
        positions = np.arange(start, end)
        if self._recurrent:
            slots = np.where(positions == end - 1, self.table, 0)
        else:
            slots = self.table[:, positions // self._size] * self._size + positions % self._size
        starts, ends = [start] * self._requests, [end] * self._requests
        self.store.begin(Step(starts, ends, [self.table], [slots.ravel().astype(np.int64)], []))


def noise(*shape: int, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Tensor:
    """Normal numbers. They repeat with a prime period, which is quicker than drawing them all."""
    period = torch.randn(min(1_000_003, prod(shape)), device=device).to(dtype)
    return period.repeat(-(-prod(shape) // len(period)))[: prod(shape)].view(shape)


def require_close(work: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    """`tolerance` is relative to the largest of the peer's numbers."""
    error = float((ours.float() - theirs.float()).abs().max() / theirs.float().abs().max())
    if not error <= tolerance:
        raise Disagreement(f"{work}: the results differ by {error:.1e}")
