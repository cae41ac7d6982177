"""Cases that outgrow a kernel's tiles, as real models do and the miniatures never can.

No width is a power of two, so that the last tile of every loop is only partly filled.
"""

from multikv_conformance.cases.scenarios import Scenario
from multikv_conformance.cases.script import Script, text
from multikv_conformance.cases.topologies import kv, latent, published
from multikv_contract import Batch, Fork, Rollback, StateCache, StateTensor


def _state(layer: int) -> StateCache:
    tensors = (
        StateTensor(shape=(3, 20, 72), dtype="float32"),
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

LONG = published(
    "long",
    [kv("attn", 0, heads=2, key_dim=6, dtype="uint8", block_tokens=48)],
    [
        kv(
            "attn",
            1,
            heads=1,
            key_dim=40,
            dtype="bfloat16",
            keep="window",
            span=530,
            block_tokens=20,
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


def long_context(script: Script) -> None:
    """Short chunks and decodes after a long prompt, beside a request that has only begun."""
    script.admit("a", text(1, 600), 590)
    script.admit("b", text(2), 2)
    script.reach(a=590)
    script.reach(b=2, a=593)
    script.do(Fork("a", "c"))
    script.texts["c"] = text(1, 593) + text(3, 1)
    script.reach(c=594, b=3, a=594)
    script.reach(a=595)


LARGE = {
    "long-chunks": Scenario(
        long_chunks,
        {"max_len": 60, "prefix_caching": True, "checkpoint_blocks": 1, "draft_tokens": 2},
    ),
    "long-context": Scenario(long_context, {"max_len": 600}),
}
