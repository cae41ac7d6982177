"""Decode attention, writes and gathers on a CPU, beside peers on contiguous memory."""

from collections.abc import Iterator
from ctypes import c_float
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import ggml
from benchmarks.floor import Floor
from benchmarks.scene import DEEPSEEK, GLM, LLAMA, MIB, QWEN, Attention, Scene, noise, require_close
from benchmarks.shares import Profile, profile
from benchmarks.timing import Disagreement, Line, Peer, Target, race
from multikv_contract import Backend, Dtype, Pooling, Reading

_BOTH: tuple[Dtype, ...] = ("float32", "bfloat16")
_SIZES = 64 * MIB, 640 * MIB
"""Bytes of cache: more than the processor's own, and ten times that."""
_REQUESTS = 8
_RESIDENT_BYTES = 256 << 10


def _length(model: Attention, dtype: torch.dtype, size: int) -> int:
    return size // (_REQUESTS * model.width * dtype.itemsize)


def decode(backend: Backend) -> Iterator[Line | Profile]:
    cases: list[tuple[Attention, Dtype]] = [*product((LLAMA, QWEN, GLM), _BOTH)]
    for model, dtype in [*cases, (LLAMA, "float8_e4m3fn"), (DEEPSEEK, "float8_e4m3fn")]:
        for size in _SIZES:
            yield from decode_lines(backend, model, dtype, size)
    ggml.report_absence()


def decode_lines(
    backend: Backend, model: Attention, name: Dtype, size: int
) -> Iterator[Line | Profile]:
    """The peers read fp8 rows in 16 bits, and they count as that size."""
    dtype = getattr(torch, name)
    wide = torch.float32 if dtype == torch.float32 else torch.bfloat16
    length = _length(model, wide, size)
    scene = Scene(backend, model.cache(name), _REQUESTS, length)
    rows = noise(_REQUESTS * length, model.width, dtype=dtype)
    scene.begin(0, length)
    scene.store.write(scene.location.paged, rows)
    scene.begin(length - 1, length)

    by_head = rows.to(wide).view(_REQUESTS, length, model.heads, -1).transpose(1, 2)
    keys = by_head[..., : model.key_dim].contiguous()
    values = by_head[..., model.key_dim :].contiguous() if model.value_dim else keys
    del rows, by_head
    queries = noise(_REQUESTS, model.query_heads, model.key_dim, dtype=wide)
    # A group's heads count as the query length, which both peers are much faster at.
    folded = queries.view(_REQUESTS, model.heads, -1, model.key_dim)
    readings, scale = [Reading(scene.location.paged)], model.key_dim**-0.5

    def ours(scene: Scene = scene) -> Tensor:
        return scene.store.attend(queries, readings, scale)

    def sdpa() -> Tensor:
        return scaled_dot_product_attention(folded, keys, values)

    work = f"Decode, {model.name}, {name}, {_REQUESTS} × {length:,} tokens"
    found, tolerance = ours().view_as(folded), 1e-4 if wide == torch.float32 else 2e-2
    require_close(work, found, sdpa(), tolerance)
    peers = [Peer("SDPA", sdpa, Target(1))]
    if ggml.absence() is None:
        flash = _flash_attention(folded, keys, values, scale)
        require_close(work, found, flash.result(found.transpose(1, 2)).transpose(1, 2), tolerance)
        peers.append(Peer("llama.cpp", flash, Target(1)))
    floor = Floor(scene.memory, _multiply_adds(queries, length, dtype))
    lines = floor.race(work, ours, Target(1.4), *peers)
    yield from lines
    if any(line.missed for line in lines):
        distinct = _RESIDENT_BYTES // (model.block_tokens * model.width * dtype.itemsize)
        resident = Scene(backend, model.cache(name), _REQUESTS, length, distinct)
        resident.begin(length - 1, length)
        yield profile(work, ours, partial(ours, resident))


def _flash_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> ggml.Operation:
    """With 16-bit rows in float16, llama.cpp's default and the fastest of its narrow types."""
    if keys.dtype != torch.float32:
        halves = keys.half()
        keys, values = halves, halves if values is keys else values.half()
    options = map(c_float, (scale, 0, 0))
    return ggml.Operation("flash_attn_ext", queries.float(), keys, values, None, *options)


def _multiply_adds(queries: Tensor, length: int, dtype: torch.dtype) -> int:
    """Those of both products. Where the CPU takes a score's in pairs, a pair is one."""
    from multikv_optimized.kernels.cpu.vectors import PAIRS

    values = queries.numel() * length
    return values + (values // 2 if PAIRS and dtype == torch.bfloat16 else values)


def rows(backend: Backend) -> Iterator[Line]:
    cases: list[tuple[Attention, Dtype]] = [(LLAMA, "float32"), (GLM, "bfloat16")]
    for model, dtype in [*cases, (DEEPSEEK, "float8_e4m3fn")]:
        yield from row_lines(backend, model, dtype, _SIZES[0])


def row_lines(backend: Backend, model: Attention, name: Dtype, size: int) -> list[Line]:
    """Rows come and go as float32. The peer copies as many bytes; to new memory, for a gather."""
    dtype, length = getattr(torch, name), _length(model, torch.float32, size)
    scene = Scene(backend, model.cache(name), _REQUESTS, length + 1)
    slot, target = scene.location.paged, Target(1.3)
    given = noise(_REQUESTS * length, model.width)
    spare = given.clone()
    what = f"{model.name}, {name}, {len(given):,} rows"

    scene.begin(0, length)
    write = partial(scene.store.write, slot, given)
    write()
    lines = race(f"Write, {what}", write, Peer("memcpy", lambda: spare.copy_(given), target))

    scene.begin(length, length + 1)
    gather = partial(scene.store.pool, slot, given[:_REQUESTS].to(dtype), Pooling(1, again=length))
    gathered = gather().view(_REQUESTS, length + 1, -1)[:, :length]
    if not torch.equal(gathered, given.to(dtype).float().view(_REQUESTS, length, -1)):
        raise Disagreement(f"{what}: the rows gathered are not those written")
    del gathered
    # A virtual machine's first touch of a page can take many times its usual time, on either side.
    return lines + race(f"Gather, {what}", gather, Peer("memcpy", given.clone, target), least=9)
