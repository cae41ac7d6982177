"""The token mixers of real models, as caches and the store calls that one step makes on them.

They stand in for whole models where only the shapes matter, as in compiling.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import torch

from multikv_contract import (
    Backend,
    Cache,
    Chunk,
    Convolves,
    Dtype,
    Index,
    KvCache,
    LatentCache,
    Options,
    Pooled,
    Pooling,
    Reading,
    RowPart,
    StateCache,
    StateTensor,
    Step,
    Store,
    Topology,
)
from multikv_contract.topology import Keep


@dataclass(frozen=True)
class Calls:
    """Store calls by cache name, with inputs of the right shapes. `dtype` is the model's."""

    caches: dict[str, Cache]
    index: Index
    store: Store
    step: Step
    dtype: torch.dtype

    def new(self, *shape: int, per: int = 1) -> torch.Tensor:
        """One entry for each `per` tokens that the step completes."""
        spans = zip(self.step.starts, self.step.ends, strict=True)
        count = sum(end // per - start // per for start, end in spans)
        return torch.zeros((count, *shape), dtype=self.dtype)

    def write(self, name: str, width: int, per: int = 1) -> Reading:
        slot = self.index.resolve(name).paged
        self.store.write(slot, self.new(width, per=per))
        return Reading(slot)

    def pool(self, name: str, width: int, pooling: Pooling) -> torch.Tensor:
        pooled = self.store.pool(self.index.resolve(name).paged, self.new(width), pooling)
        self.write(name, width)
        return pooled

    def recur(self, per_channel: bool) -> None:
        slot, state = self.index.resolve("state").recurrent, self.caches["state"]
        assert isinstance(state, StateCache)
        for number, tensor in enumerate(state.tensors):
            if len(tensor.shape) == 3:
                heads, dim, _ = tensor.shape
                vectors, decay = self.new(heads, dim), self.new(heads, dim if per_channel else 1)
                self.store.delta(slot, number, vectors, vectors, vectors, decay, self.new(heads))
            else:
                values, (channels, history) = self.new(tensor.shape[0]), tensor.shape
                self.store.taps(slot, number, values)
                if "float" in tensor.dtype:
                    weight = torch.zeros(channels, history + 1)
                    bias = None if per_channel else torch.zeros(channels)
                    cast(Convolves, self.store).convolve(slot, number, values, weight, bias, True)


@dataclass(frozen=True)
class Layer:
    name: str
    dtype: torch.dtype
    caches: tuple[Cache, ...]
    mix: Callable[[Calls], object]

    def rehearse(self, backend: Backend, earlier: int = 1024) -> None:
        """Runs a prefill and, after a fork, a decode. The `earlier` tokens' rows are garbage."""
        groups = tuple((cache.name,) for cache in self.caches)
        topology = Topology(name=self.name, caches=self.caches, groups=groups)
        size, longest = (earlier + 32) << 17, earlier + 64
        options = Options(policy="published", layout="pools", memory_bytes=size, max_len=longest)
        plan = backend.plan(topology, options)
        index, allocator = backend.index(topology, plan), backend.allocator(plan, options)
        memory = torch.empty(options.memory_bytes, dtype=torch.uint8, device=backend.device)
        store = backend.store(topology, plan, index, memory)
        allocator.admit("parent", [0])
        if earlier:
            allocator.step([Chunk("parent", (0,) * earlier)])
        for request, length in ("parent", 35), ("child", 1):
            if request == "child":
                allocator.fork("parent", "child")
            step = allocator.step([Chunk(request, (0,) * length)])
            store.begin(step)
            self.mix(
                Calls({cache.name: cache for cache in self.caches}, index, store, step, self.dtype)
            )


def _latent(
    name: str, dim: int, dtype: Dtype, block: int, keep: Keep = "all", span: int = 0, per: int = 1
) -> LatentCache:
    return LatentCache(
        name=name,
        layer=0,
        dim=dim,
        dtype=dtype,
        block_tokens=block,
        keep=keep,
        span=span or None,
        tokens_per_row=per,
        stride_align=16,
    )


def _state(*tensors: tuple[tuple[int, ...], Dtype]) -> StateCache:
    parts = tuple(StateTensor(shape=shape, dtype=dtype) for shape, dtype in tensors)
    return StateCache(name="state", layer=0, block_tokens=64, tensors=parts, stride_align=16)


def _model_dtype(dtype: Dtype) -> torch.dtype:
    return {"float32": torch.float32, "float16": torch.float16}.get(dtype, torch.bfloat16)


def _choose(
    calls: Calls, keys: Reading | Pooled, heads: int, dim: int, k: int, of: Reading
) -> Reading:
    source = keys.slot if isinstance(keys, Reading) else keys
    chosen = calls.store.select(source, calls.new(heads, dim), calls.new(heads), k)
    return Reading(of.slot, chosen)


def llama(name: str, dtype: Dtype, queries: torch.dtype | None = None) -> Layer:
    def mix(calls: Calls) -> None:
        calls.store.attend(calls.new(32, 128), [calls.write("kv", 2048)], 1.0)

    cache = KvCache(name="kv", layer=0, heads=8, key_dim=128, dtype=dtype, block_tokens=16)
    return Layer(name, queries or _model_dtype(dtype), (cache,), mix)


def glm(
    name: str,
    dtype: Dtype,
    block: int,
    heads: int,
    dim: int,
    index: int,
    k: int,
    state: tuple[int, int],
) -> Layer:
    def mix(calls: Calls) -> None:
        calls.recur(per_channel=True)
        pooling = Pooling(4, torch.zeros(4, index), again=2**30)
        keys = Pooled(calls.pool("raw", 2 * index + 1, pooling), 4)
        reading = _choose(calls, keys, 32, index, k, calls.write("latent", dim))
        calls.store.attend(calls.new(heads, dim), [reading], 1.0)

    state_heads, state_dim = state
    caches = (
        _latent("latent", dim, dtype, block),
        _latent("raw", 2 * index + 1, dtype, block),
        _state(
            ((3 * state_heads * state_dim, 3), dtype),
            ((state_heads, state_dim, state_dim), "float32"),
        ),
    )
    return Layer(name, _model_dtype(dtype), caches, mix)


def qwen(
    name: str,
    dtype: Dtype,
    block: int,
    heads: int,
    dim: int,
    index: tuple[int, int],
    k: int,
    state: tuple[int, int, int],
) -> Layer:
    def mix(calls: Calls) -> None:
        calls.recur(per_channel=False)
        calls.pool("ring", index[1], Pooling(4))
        keys = calls.write("keys", index[1], per=4)
        reading = _choose(calls, keys, *index, k, calls.write("kv", 4 * dim))
        calls.store.attend(calls.new(heads, dim), [reading], 1.0)

    channels, state_heads, state_dim = state
    caches = (
        KvCache(name="kv", layer=0, heads=2, key_dim=dim, dtype=dtype, block_tokens=block),
        _latent("keys", index[1], dtype, block, per=4),
        _latent("ring", index[1], dtype, block, "ring"),
        _state(
            ((channels, 9), dtype),
            ((state_heads, state_dim, state_dim), "float32"),
            ((1, 2), "int64"),
        ),
    )
    return Layer(name, _model_dtype(dtype), caches, mix)


def deepseek(
    name: str,
    dtype: Dtype,
    block: int,
    heads: int,
    dim: int,
    index: tuple[int, int],
    k: int,
    heavy: int,
) -> Layer:
    def mix(calls: Calls) -> None:
        calls.pool("sparse", 4 * dim, Pooling(4, torch.zeros(4, 2 * dim), overlap=True))
        calls.pool("heavy", 2 * dim, Pooling(heavy, torch.zeros(heavy, dim)))
        keys, rows = calls.write("keys", index[1], per=4), calls.write("rows", dim, per=4)
        readings = [calls.write("window", dim), _choose(calls, keys, *index, k, rows)]
        calls.store.attend(calls.new(heads, dim), readings, 1.0, torch.zeros(heads))

    caches = (
        _latent("window", dim, dtype, block, "window", heavy),
        _latent("rows", dim, dtype, 4 * block, per=4),
        _latent("keys", index[1], dtype, 4 * block, per=4),
        _latent("sparse", 4 * dim, "float32", 4, "window", 8),
        _latent("heavy", 2 * dim, "float32", 8, "window", heavy),
    )
    return Layer(name, _model_dtype(dtype), caches, mix)


def dense_latent(name: str, dtype: Dtype, queries: torch.dtype) -> Layer:
    def mix(calls: Calls) -> None:
        calls.store.attend(calls.new(128, 576), [calls.write("latent", 576)], 1.0, value_dim=512)

    return Layer(name, queries, (_latent("latent", 576, dtype, 64),), mix)


def turned(layer: Layer) -> Layer:
    """With head-major pages and transposed states."""

    def turn(cache: Cache) -> Cache:
        if isinstance(cache, StateCache):
            return replace(cache, tensors=tuple(replace(t, transposed=True) for t in cache.tensors))
        return replace(cache, head_major=True) if isinstance(cache, KvCache) else cache

    return replace(layer, name=f"{layer.name}, turned", caches=tuple(map(turn, layer.caches)))


def scaled(layer: Layer, name: str, row_bytes: int, *parts: RowPart) -> Layer:
    """With one cache's rows in parts, and their scales last."""
    caches = (
        replace(cache, parts=parts, row_bytes=row_bytes, scales_last=True)
        if isinstance(cache, LatentCache) and cache.name == name
        else cache
        for cache in layer.caches
    )
    return replace(layer, name=f"{layer.name}, scaled {name}", caches=tuple(caches))


_GLM = glm("GLM-5.3-Flash", "bfloat16", 64, heads=64, dim=512, index=128, k=512, state=(64, 128))
_QWEN = qwen("Qwen3.8-Flash-Next", "bfloat16", 16, 24, 256, (4, 128), 512, (10240, 48, 128))
_DEEPSEEK = deepseek("DeepSeek-V4-Flash", "float8_e4m3fn", 64, 64, 512, (64, 128), 512, heavy=128)
_EXPONENTS = RowPart(dim=448, dtype="float8_e4m3fn", scale_group=64, scale="exponent")
LAYERS = (
    *(_GLM, turned(_GLM), _QWEN, turned(_QWEN), _DEEPSEEK),
    scaled(_DEEPSEEK, "rows", 584, _EXPONENTS, RowPart(dim=64, dtype="bfloat16")),
    scaled(_DEEPSEEK, "keys", 132, RowPart(dim=128, dtype="float8_e4m3fn", scale_group=128)),
    dense_latent("DeepSeek-V3", "bfloat16", torch.bfloat16),
    dense_latent("DeepSeek-V3, float32 queries", "bfloat16", torch.float32),
    dense_latent("DeepSeek-V3, float32", "float32", torch.float32),
    llama("Llama-3.1-8B", "bfloat16"),
    turned(llama("Llama-3.1-8B", "bfloat16")),
    llama("Llama-3.1-8B, float32", "float32"),
    llama("Llama-3.1-8B, float16", "float16"),
    llama("Llama-3.1-8B, e5m2", "float8_e5m2"),
    llama("Llama-3.1-8B, int8", "int8", torch.float32),
)
