"""The caches of sparse attention, in the formats of the real models' rows.

A model's own kernels take no other format. The judge of arithmetic knows these topologies by name,
and a cache's part in the model by the end of its name.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from multikv_conformance.cases.scenarios import Scenario
from multikv_conformance.cases.script import Script, text
from multikv_conformance.cases.topologies import kv, latent, published
from multikv_contract import Batch, Free, Rollback, RowPart, StateCache, StateTensor, Topology

_FP8: dict[str, Any] = {"dtype": "float8_e4m3fn"}
_BF16: dict[str, Any] = {"dtype": "bfloat16"}
_ROWS_584: dict[str, Any] = {
    "dim": 512,
    "parts": (RowPart(dim=448, scale_group=64, scale="exponent", **_FP8), RowPart(dim=64, **_BF16)),
    "scales_last": True,
    "row_bytes": 584,
    "page_align": 576,
    **_BF16,
}
_ROWS_132: dict[str, Any] = {
    "dim": 128,
    "parts": (RowPart(dim=128, scale_group=128, scale="power_of_two", **_FP8),),
    "scales_last": True,
    "row_bytes": 132,
    **_BF16,
}
_RING: dict[str, Any] = {"keep": "ring", "block_tokens": 8, **_BF16}
_WINDOW: dict[str, Any] = {"keep": "window", "span": 8, "block_tokens": 8}


def _state(layer: int, *tensors: StateTensor) -> StateCache:
    return StateCache(name=f"layers.{layer}.state", layer=layer, tensors=tensors, block_tokens=8)


_SHORT = StateTensor(shape=(48, 3), dtype="bfloat16")
_GLM = published(
    "glm-rows",
    [
        latent("attn", 0, dim=64, block_tokens=8, stride_align=128, **_BF16),
        *(latent("indexer", n, tokens_per_row=4, block_tokens=8, **_ROWS_132) for n in (1, 2, 3)),
    ],
    [latent("indexer", 0, block_tokens=64, **_ROWS_132)],
    [kv("tail", layer, heads=2, key_dim=64, head_major=True, **_RING) for layer in range(3)],
    [_state(4, _SHORT, replace(_SHORT, transposed=True))],
)

_HISTORIES = (
    StateTensor(shape=(520, 9), dtype="bfloat16"),
    StateTensor(shape=(12, 9), dtype="float32", transposed=True),
)
_QWEN = published(
    "qwen-rows",
    [
        kv("attn", 0, heads=2, key_dim=32, block_tokens=8, **_BF16),
        kv("attn", 1, heads=1, key_dim=16, block_tokens=8, **_FP8),
        latent("indexer", 0, dim=32, tokens_per_row=4, block_tokens=8, **_BF16),
        latent("indexer", 1, dim=16, tokens_per_row=4, block_tokens=8, **_FP8),
        latent("indexer", 2, dim=24, block_tokens=8, **_BF16),
    ],
    [latent("tail", 0, dim=32, **_RING)],
    [_state(3, *_HISTORIES)],
)

_DEEPSEEK = published(
    "deepseek-rows",
    [latent("window", 0, **_WINDOW, **_ROWS_584), latent("window", 1, dim=32, **_WINDOW, **_BF16)],
    [
        latent("selected", 0, tokens_per_row=4, block_tokens=16, **_ROWS_584),
        latent("compressed", 0, tokens_per_row=8, block_tokens=16, **_ROWS_584),
        latent("selected", 1, dim=32, tokens_per_row=4, block_tokens=16, **_BF16),
        latent("compressed", 1, dim=32, tokens_per_row=8, block_tokens=16, **_BF16),
        latent("unread", 2, dim=512, tokens_per_row=8, block_tokens=16, **_FP8),
    ],
    [latent("compressor", 3, dim=64, dtype="float32", **_WINDOW)],
)


def _every_batch(script: Script, prompt: int) -> None:
    """Prefills, decodes, drafts and mixed batches, which begin and end anywhere in a run."""

    def grow(**more: int) -> None:
        script.reach(**{name: script.length(name) + tokens for name, tokens in more.items()})

    def draft(*names: str) -> None:
        chunks = (script.chunk(name, script.length(name) + 1, text(9, 2)) for name in names)
        script.do(Batch(tuple(chunks)))

    script.admit("a", text(1, 96), prompt + 7)
    script.admit("b", text(2), 3)
    script.admit("c", text(3), 10)
    grow(a=prompt, b=3)
    grow(b=1, a=7, c=10)
    grow(a=1, b=1, c=1)
    grow(c=1, a=1)
    draft("a", "b")
    script.do(Rollback("a", 2), Rollback("b", 1))
    draft("c", "a")
    script.do(Rollback("c", 0), Rollback("a", 0))
    grow(c=1, b=3)
    script.do(Free("c"))
    script.admit("d", text(4), 9)
    grow(a=1, d=9, b=6)
    script.admit("e", text(5), 1)
    grow(e=1, b=1)
    grow(d=1, a=1, b=1, e=1)


def _scenario(prompt: int) -> Scenario:
    options = {"max_len": prompt + 22, "draft_tokens": 2}
    return Scenario(partial(_every_batch, prompt=prompt), options, requests=4)


def far_apart(topology: Topology) -> Topology:
    """With blocks about a gibibyte apart, so that offsets pass 32 bits, in elements too."""
    first, *others = topology.caches
    return replace(topology, caches=(replace(first, stride_align=2**30 - 640), *others))


# An indexer scores 64 rows at a time, so the first two have a longer prompt than that.
SPARSE = ((_GLM, _scenario(66)), (_QWEN, _scenario(66)), (_DEEPSEEK, _scenario(22)))
