"""Topologies with no model, for what the miniatures do not have."""

from typing import Any

from multikv_contract import Cache, KvCache, LatentCache, RowPart, StateCache, StateTensor, Topology

MAX_LEN = 48  # of the named cases


def published(name: str, *groups: list[Cache], borrows: dict[str, str] | None = None) -> Topology:
    """A topology that publishes these groups."""
    caches = sorted((cache for group in groups for cache in group), key=lambda cache: cache.layer)
    names = tuple(tuple(cache.name for cache in group) for group in groups)
    return Topology(name=name, caches=tuple(caches), groups=names, borrows=borrows or {})


def kv(name: str, layer: int, **fields: Any) -> KvCache:
    return KvCache(name=f"layers.{layer}.{name}", layer=layer, **fields)


def latent(name: str, layer: int, **fields: Any) -> LatentCache:
    return LatentCache(name=f"layers.{layer}.{name}", layer=layer, **fields)


def state(layer: int, **fields: Any) -> StateCache:
    tensors = (
        StateTensor(shape=(8, 3), dtype="bfloat16"),
        StateTensor(shape=(2, 4, 6), dtype="float32"),
        StateTensor(shape=(2,), dtype="int64"),
    )
    return StateCache(name=f"layers.{layer}.state", layer=layer, tensors=tensors, **fields)


AWKWARD = published(
    "awkward",
    [state(4, block_tokens=4, page_bytes=264), state(0, block_tokens=4, page_bytes=264)],
    [
        kv("attn", 1, heads=2, key_dim=8, value_dim=4, dtype="bfloat16", block_tokens=6),
        latent("side", 1, dim=12, row_bytes=16, tokens_per_row=2, dtype="uint8", block_tokens=6),
    ],
    [latent("chunk", 2, dim=8, dtype="float8_e4m3fn", keep="chunk", span=12, block_tokens=4)],
    [latent("ring", 2, dim=8, dtype="float16", keep="ring", block_tokens=12, page_align=72)],
    [
        kv(
            "attn",
            5,
            heads=1,
            key_dim=8,
            dtype="float8_e5m2",
            keep="window",
            span=7,
            block_tokens=3,
            draft=True,
        )
    ],
    borrows={"layers.3.attn": "layers.1.attn"},
)

# Windows and chunks that `hybrid: false` puts in one group with a cache that keeps all.
PROMOTED = published(
    "promoted",
    [kv("attn", 0, heads=1, key_dim=8, dtype="float32", keep="window", span=5, block_tokens=8)],
    [kv("attn", 1, heads=2, key_dim=8, dtype="float32", block_tokens=4)],
    [latent("attn", 2, dim=8, dtype="float32", keep="chunk", span=8, block_tokens=2)],
)

# Blocks of one token, so that every length is a boundary.
ONE_TOKEN = published(
    "one-token",
    [latent("attn", 0, dim=8, dtype="float32", block_tokens=1)],
    [latent("attn", 1, dim=8, dtype="float32", keep="window", span=5, block_tokens=1)],
)

# A gibibyte between blocks, so that offsets pass 32 bits, in bytes and in elements.
FAR_APART = published(
    "far-apart",
    [latent("attn", 0, dim=8, dtype="float32", block_tokens=8, stride_align=2**30)],
    [state(1, block_tokens=8)],
    [kv("attn", 2, heads=1, key_dim=8, dtype="bfloat16", block_tokens=16)],
)


def _fp8(dim: int, group: int, **fields: Any) -> RowPart:
    return RowPart(**{"dim": dim, "dtype": "float8_e4m3fn", "scale_group": group, **fields})


# Rows of mixed dtypes, with their scales inside the page: for each head, in a row, and after all.
_PLAIN = RowPart(dim=4, dtype="bfloat16")
_SCALED: dict[str, Any] = {"dtype": "bfloat16", "block_tokens": 4}
SCALED = published(
    "scaled",
    [
        kv("attn", 0, heads=2, key_dim=16, parts=(_fp8(16, 16),) * 2, row_bytes=40, **_SCALED),
        latent("attn", 1, dim=20, parts=(_fp8(16, 8), _PLAIN), row_bytes=32, **_SCALED),
        latent(
            "indexer",
            1,
            dim=8,
            tokens_per_row=2,
            parts=(_fp8(8, 8, scale="power_of_two", dtype="float8_e5m2"),),
            scales_last=True,
            row_bytes=12,
            **_SCALED,
        ),
    ],
    [
        latent(
            "attn",
            2,
            dim=28,
            keep="window",
            span=6,
            parts=(_fp8(24, 8, scale="exponent"), _PLAIN),
            scales_last=True,
            row_bytes=36,
            page_align=64,
            **_SCALED,
        )
    ],
)
