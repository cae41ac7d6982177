"""Decode attention, writes and gathers, beside torch on contiguous memory."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.scene import (
    DEEPSEEK,
    GLM,
    LLAMA,
    MIB,
    QWEN,
    Attention,
    Scene,
    device_time,
    noise,
    on_device,
    require_close,
)
from benchmarks.shares import Profile, profile
from benchmarks.timing import Disagreement, Line, Peer, Target, race
from multikv_contract import Backend, Dtype, Pooling, Reading

_BOTH: tuple[Dtype, ...] = ("float32", "bfloat16")
_RESIDENT_BYTES = 256 << 10


def _sizes(device: str) -> tuple[int, int]:
    """Bytes of cache: more than the processor's own, and ten times that."""
    return (64 * MIB, 640 * MIB) if device == "cpu" else (512 * MIB, 5120 * MIB)


def _shape(model: Attention, dtype: torch.dtype, size: int, device: str) -> tuple[int, int]:
    requests = 8 if device == "cpu" else 64
    return requests, size // (requests * model.width * dtype.itemsize)


def decode(backend: Backend) -> Iterator[Line | Profile]:
    cases: list[tuple[Attention, Dtype]] = [*product((LLAMA, QWEN, GLM), _BOTH)]
    for model, dtype in [*cases, (LLAMA, "float8_e4m3fn"), (DEEPSEEK, "float8_e4m3fn")]:
        for size in _sizes(backend.device):
            yield from decode_lines(backend, model, dtype, size)


def decode_lines(
    backend: Backend, model: Attention, name: Dtype, size: int
) -> Iterator[Line | Profile]:
    """SDPA has no fp8, so it reads those rows as bfloat16, and they count as that size."""
    dtype, device = getattr(torch, name), backend.device
    wide = torch.float32 if dtype == torch.float32 else torch.bfloat16
    requests, length = _shape(model, wide, size, device)
    scene = Scene(backend, model.cache(name), requests, length)
    rows = noise(requests * length, model.width, dtype=dtype, device=device)
    scene.begin(0, length)
    scene.store.write(scene.location.paged, rows)
    scene.begin(length - 1, length)

    by_head = rows.to(wide).view(requests, length, model.heads, -1).transpose(1, 2)
    keys = by_head[..., : model.key_dim].contiguous()
    values = by_head[..., model.key_dim :].contiguous() if model.value_dim else keys
    queries = noise(requests, model.query_heads, model.key_dim, dtype=wide, device=device)
    # A group's heads count as SDPA's query length, which is much faster than `enable_gqa`.
    folded = queries.view(requests, model.heads, -1, model.key_dim)
    readings = [Reading(scene.location.paged)]

    def ours(scene: Scene = scene) -> torch.Tensor:
        return scene.store.attend(queries, readings, model.key_dim**-0.5)

    def sdpa() -> torch.Tensor:
        return scaled_dot_product_attention(folded, keys, values)

    work = f"Decode, {model.name}, {name}, {requests} × {length:,} tokens"
    require_close(work, ours(), sdpa().flatten(1, 2), 1e-4 if wide == torch.float32 else 2e-2)
    if device != "cpu":
        # A copy moves every byte twice, so 80% of its bandwidth is 1 / 1.6 of its time.
        spare = torch.empty_like(scene.memory)
        copy = Peer("copy", on_device(lambda: spare.copy_(scene.memory), device), Target(0.625))
        peer = Peer("SDPA", on_device(sdpa, device), Target(1))
        yield from race(work, on_device(ours, device), peer, copy, clock=device_time)
        return

    target = {"float32": Target(0.6), "bfloat16": Target(0.35)}.get(name)
    read = Peer("one read", scene.memory.view(torch.int64).sum, Target(1.5))
    lines = race(work, ours, Peer("SDPA", sdpa, target), *([read] if target else []))
    yield from lines
    if any(line.missed for line in lines):
        distinct = _RESIDENT_BYTES // (model.block_tokens * model.width * dtype.itemsize)
        resident = Scene(backend, model.cache(name), requests, length, distinct)
        resident.begin(length - 1, length)
        yield profile(lines, ours, partial(ours, resident), read, _arithmetic(queries, length))


def _arithmetic(queries: torch.Tensor, length: int) -> float:
    """The least time of both products' multiply-adds. Where the CPU takes pairs, a pair is one."""
    from benchmarks.peak import multiply_add_seconds
    from multikv_optimized.kernels.cpu.vectors import PAIRS

    values = queries.numel() * length
    scores = values // 2 if PAIRS and queries.dtype == torch.bfloat16 else values
    return (scores + values) * multiply_add_seconds()


def rows(backend: Backend) -> Iterator[Line]:
    cases: list[tuple[Attention, Dtype]] = [(LLAMA, "float32"), (GLM, "bfloat16")]
    for model, dtype in [*cases, (DEEPSEEK, "float8_e4m3fn")]:
        for size in _sizes(backend.device):
            yield from row_lines(backend, model, dtype, size)


def row_lines(backend: Backend, model: Attention, name: Dtype, size: int) -> list[Line]:
    """Rows come and go as float32. The peer copies as many bytes; to new memory, for a gather."""
    dtype, device = getattr(torch, name), backend.device
    requests, length = _shape(model, torch.float32, size, device)
    scene = Scene(backend, model.cache(name), requests, length + 1)
    slot, target = scene.location.paged, Target(1.3) if device == "cpu" else None
    given = noise(requests * length, model.width, device=device)
    spare = given.clone()
    what = f"{model.name}, {name}, {len(given):,} rows"

    scene.begin(0, length)
    scene.store.write(slot, given)
    write = on_device(lambda: scene.store.write(slot, given), device)
    copy = Peer("memcpy", on_device(lambda: spare.copy_(given), device), target)
    lines = race(f"Write, {what}", write, copy, clock=device_time)

    scene.begin(length, length + 1)
    newest = given[:requests].to(dtype)

    def gather() -> torch.Tensor:
        return scene.store.pool(slot, newest, Pooling(1, again=length))

    gathered = gather().view(requests, length + 1, -1)[:, :length]
    if not torch.equal(gathered, given.to(dtype).float().view(requests, length, -1)):
        raise Disagreement(f"{what}: the rows gathered are not those written")
    del gathered
    # A virtual machine's first touch of a page can take many times its usual time, on either side.
    copy = Peer("memcpy", on_device(given.clone, device), target)
    return lines + race(
        f"Gather, {what}", on_device(gather, device), copy, clock=device_time, least=9
    )
