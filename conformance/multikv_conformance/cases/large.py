"""Cases that are large in one way each, as real models are and the miniatures never can be.

They outgrow a kernel's tiles, a narrow integer or an array of fixed length. Most widths leave a
last tile partly filled; some are whole vectors, to reach the fast paths.
"""

from multikv_conformance.cases.scenarios import Scenario
from multikv_conformance.cases.script import Script, text
from multikv_conformance.cases.topologies import AWKWARD, SCALED, kv, latent, published
from multikv_contract import (
    Admit,
    Batch,
    Cache,
    Dtype,
    Fork,
    Free,
    Rollback,
    StateCache,
    StateTensor,
)


def _state(layer: int) -> Cache:
    tensors = (
        StateTensor(shape=(3, 40, 72), dtype="float32"),
        StateTensor(shape=(3, 6, 128), dtype="float32"),
        StateTensor(shape=(530, 4), dtype="bfloat16"),
    )
    return StateCache(name=f"layers.{layer}.state", layer=layer, tensors=tensors, block_tokens=12)


WIDE = published(
    "wide",
    [_state(0), _state(1)],
    [
        kv("attn", 2, heads=2, key_dim=136, value_dim=24, dtype="float32", block_tokens=12),
        kv("attn", 3, heads=3, key_dim=10, row_bytes=32, dtype="int8", block_tokens=12),
    ],
    [latent("attn", 4, dim=72, dtype="bfloat16", keep="window", span=40, block_tokens=8)],
)

# A row of thousands of numbers. A ring, since it is read back without the cost of attention.
BROAD = published(
    "broad", [latent("ring", 0, dim=2100, dtype="bfloat16", keep="ring", block_tokens=8)]
)

LONG = published(
    "long",
    [kv("attn", 0, heads=2, key_dim=6, dtype="uint8", block_tokens=4)],
    [
        kv(
            "attn",
            1,
            heads=1,
            key_dim=96,
            dtype="bfloat16",
            keep="window",
            span=530,
            block_tokens=20,
        )
    ],
)


def _tensors(layer: int, *tensors: tuple[Dtype, tuple[int, ...]], block_tokens: int = 8) -> Cache:
    own = tuple(StateTensor(shape=shape, dtype=dtype) for dtype, shape in tensors)
    name = f"layers.{layer}.state"
    return StateCache(name=name, layer=layer, tensors=own, block_tokens=block_tokens)


# For numbers at the ends of their range. The judge of arithmetic knows it, and the next, by name.
EXTREME = published(
    "extreme",
    [_tensors(0, ("float32", (3, 16, 6)), ("int64", (8, 2)), ("int32", (4, 2)))],
    [_tensors(1, ("float32", (3, 16, 6)), ("float16", (16, 3)), ("bfloat16", (16, 3)))],
    [
        kv("attn", 2, heads=1, key_dim=16, dtype="bfloat16", block_tokens=8),
        latent("attn", 3, dim=32, dtype="float16", block_tokens=8),
        latent("indexer", 3, dim=16, tokens_per_row=2, dtype="float8_e4m3fn", block_tokens=8),
    ],
    [
        latent(dtype, 4, dim=16, dtype=dtype, keep="ring", block_tokens=8)
        for dtype in ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "uint8")
    ],
)

# Every kind of retention, past the 1,024, 2,048 and 4,096 rows at which kernels change their way.
CROSSED = published(
    "crossed",
    [latent("attn", 0, dim=24, dtype="bfloat16", keep="window", span=1100, block_tokens=128)],
    [
        latent("attn", 1, dim=24, dtype="float8_e4m3fn", block_tokens=256),
        latent("attn", 2, dim=24, tokens_per_row=4, dtype="bfloat16", block_tokens=256),
    ],
    [kv("attn", 3, heads=2, key_dim=16, dtype="float16", keep="chunk", span=2120, block_tokens=40)],
    [
        kv(
            "attn",
            4,
            heads=2,
            key_dim=16,
            dtype="float8_e5m2",
            keep="window",
            span=1030,
            block_tokens=64,
        )
    ],
    [latent("ring", 5, dim=16, dtype="float32", keep="ring", block_tokens=400)],
    [_tensors(6, ("float32", (1, 16, 8)), ("bfloat16", (8, 3)), block_tokens=256)],
)

# Pages and strides past 32 bits; with a few dozen requests, slots too.
VAST = published(
    "vast",
    [kv("attn", 0, heads=3, key_dim=6, dtype="bfloat16", block_tokens=2**26)],
    [latent("attn", 1, dim=40, dtype="uint8", keep="window", span=70_001, block_tokens=2**26)],
    [_state(70_000)],
)
VAST_MAX_LEN = 2**27 + 3

# More slots and groups than a byte counts. Names differ only in their case, start or far end.
_LONG_NAME = "attn." + "x" * 130
MANY = published(
    "many",
    *([_state(layer)] for layer in range(260)),
    [
        latent(name, layer, dim=8, dtype="uint8", block_tokens=12)
        for layer in range(52)
        for name in (
            "attn",
            "Attn",
            f"draft.layers.{layer}.attn",
            _LONG_NAME + "k",
            _LONG_NAME + "v",
        )
    ],
)


def long_chunks(script: Script) -> None:
    """Chunks of several tiles, from nothing and from a state, with snapshots and drafts inside."""
    script.admit("a", text(1, 53), 51)
    script.admit("b", text(2), 37)
    script.reach(a=17)
    drafted = script.chunk("a", 51, text(4, 2))
    script.do(Batch((script.chunk("b", 19), drafted)), Rollback("a", 1))
    script.reach(a=53, b=20)
    script.admit("c", text(1, 53), 50)
    script.reach(c=50)
    # At the edges: states of one token, a snapshot that ends a tile, a chunk one short of a tile.
    script.admit("d", text(5, 53), 50)
    script.admit("e", text(6), 16)
    script.reach(d=1)
    script.reach(d=16, e=1)
    script.reach(d=50, e=16, b=21)


def long_context(script: Script) -> None:
    """Short chunks and decodes after a long prompt, beside a request that has only begun."""
    script.admit("x", text(3, 600), 450)
    script.admit("a", text(1, 600), 590)
    script.admit("b", text(2), 2)
    script.reach(x=450, a=590)
    script.reach(b=2, a=593)
    script.do(Fork("a", "c"))
    script.texts["c"] = text(1, 593) + text(3, 1)
    script.reach(c=594, b=3, a=594)
    script.reach(a=595)


def chunk_and_decodes(script: Script) -> None:
    """A chunk of a few tiles, and then steps short enough for a kernel of decodes."""
    script.admit("a", text(1), 34)
    script.admit("b", text(2), 1)
    script.reach(a=34)
    script.reach(b=1, a=35)
    script.reach(a=40)


def far_context(script: Script) -> None:
    """A decode that ends a run of 128, drafts, and a chunk that passes a multiple of 2,120."""
    script.admit("a", text(1, 4250), 4223)
    script.admit("b", text(2), 2)
    script.reach(a=2100)
    script.reach(a=4223)
    script.reach(b=1, a=4224)
    script.do(Batch((script.chunk("a", 4225, text(4, 2)),)), Rollback("a", 1))
    script.reach(a=4243, b=2)


def long_prefix(script: Script) -> None:
    """Prompts that differ from a long cached one in one token, and only in its high bits."""
    known = text(1, 600)
    script.admit("a", known, 600)
    script.reach(a=600)
    for at, bit in ((0, 16), (130, 17), (300, 18), (570, 30), (599, 16)):
        script.do(Admit("b", (*known[:at], known[at] + 2**bit, *known[at + 1 :])), Free("b"))
    for name in "bc":  # the second must hit the first, however far back it parted from `a`
        script.admit(name, (known[0] + 1, *known[1:]), 600)
        script.reach(**{name: 600})


def crowd(script: Script) -> None:
    """One batch of many requests, and many forks that share one's blocks and then leave them."""
    names = [f"r{number}" for number in range(70)]
    for number, name in enumerate(names[:50]):
        script.admit(name, text(number), 1)
    script.reach(**{name: 1 + number % 3 for number, name in enumerate(names[:50])})
    for number, name in enumerate(names[50:]):
        script.do(Fork("r2", name))
        script.texts[name] = text(2, 3) + text(number)
    script.reach(**{name: script.length(name) + 1 for name in reversed(names)})


LARGE = {
    "long-chunks": Scenario(
        long_chunks,
        {"max_len": 60, "prefix_caching": True, "checkpoint_blocks": 1, "draft_tokens": 2},
    ),
    "long-context": Scenario(long_context, {"max_len": 600}),
    "chunk-and-decodes": Scenario(chunk_and_decodes),
    "far-context": Scenario(
        far_context, {"max_len": 4250, "step_tokens": 2200, "draft_tokens": 2}, requests=2
    ),
    "long-prefix": Scenario(long_prefix, {"max_len": 600, "prefix_caching": True}),
    "crowd": Scenario(crowd, {"max_len": 4}, requests=70),
}
# Each topology and the scenario on which its operations get random numbers.
ARITHMETIC = (
    (AWKWARD, "short"),
    (SCALED, "short"),
    (BROAD, "short"),
    (WIDE, "long-chunks"),
    (LONG, "long-context"),
    (EXTREME, "chunk-and-decodes"),
    (CROSSED, "far-context"),
)
# Only a thorough run gives these to a slow backend, or compares the reference with itself.
DEAR = (CROSSED,)
