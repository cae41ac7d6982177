"""The kinds of shape that served models have, and so the only ones that many kernels take.

A store that is interpreted gets few of the other cases, and these instead.
"""

from multikv_conformance.cases.scenarios import Scenario
from multikv_conformance.cases.script import Script, text
from multikv_conformance.cases.topologies import kv, latent, published
from multikv_contract import Batch, Cache, Dtype, Free, Rollback, RowPart, StateCache, StateTensor

_FP8: Dtype = "float8_e4m3fn"
_SCALED = (RowPart(dim=16, dtype=_FP8, scale_group=16),) * 2


def _state(layer: int, *tensors: tuple[Dtype, tuple[int, ...]], block_tokens: int = 16) -> Cache:
    own = tuple(StateTensor(shape=shape, dtype=dtype) for dtype, shape in tensors)
    name = f"layers.{layer}.state"
    return StateCache(name=name, layer=layer, tensors=own, block_tokens=block_tokens)


# Keys and values in each dtype and retention; a head and a block that are no power of two.
KEYS_AND_VALUES = published(
    "served-kv",
    [kv("attn", 0, heads=2, key_dim=24, dtype="float32", block_tokens=48)],
    [kv("attn", 1, heads=2, key_dim=16, dtype="float32", keep="window", span=31, block_tokens=8)],
    [kv("attn", 2, heads=2, key_dim=16, dtype=_FP8, keep="window", span=63, block_tokens=16)],
    [kv("attn", 3, heads=1, key_dim=16, dtype="bfloat16", keep="chunk", span=16, block_tokens=8)],
)
UNEQUAL = published(
    "served-unequal",
    [kv("attn", 0, heads=2, key_dim=24, value_dim=16, dtype=_FP8, block_tokens=16)],
    [
        kv(
            "attn",
            1,
            heads=2,
            key_dim=24,
            value_dim=12,
            dtype="float32",
            keep="window",
            span=31,
            block_tokens=16,
        )
    ],
    [
        kv(
            "attn",
            2,
            heads=2,
            key_dim=16,
            dtype=_FP8,
            parts=_SCALED,
            row_bytes=40,
            keep="window",
            span=40,
            block_tokens=16,
        )
    ],
)
# A value of a power of two, and a few more numbers in the key.
LATENTS = published(
    "served-latents",
    [latent("attn", 0, dim=35, dtype="float32", block_tokens=16)],
    [latent("attn", 1, dim=35, dtype=_FP8, keep="window", span=40, block_tokens=16)],
)
# Convolutions of each usual width. The first layer's decay is for a head, the others' for a key.
STATES = published(
    "served-states",
    [_state(0, ("float32", (2, 16, 40)), ("float32", (260, 3)), ("bfloat16", (8, 1)))],
    [_state(1, ("float32", (2, 16, 16)), ("float32", (12, 2)), ("float16", (8, 4)))],
    [_state(2, ("float32", (8, 5)), ("float32", (8, 6)))],
)
# A gibibyte between blocks, for every kind of kernel; and a row of more than one tile.
FAR = published(
    "served-far",
    [
        kv("attn", 2, heads=3, key_dim=704, dtype="bfloat16", block_tokens=16, stride_align=2**30),
        kv("attn", 3, heads=1, key_dim=16, value_dim=8, dtype="bfloat16", block_tokens=16),
        kv(
            "attn", 4, heads=1, key_dim=16, dtype=_FP8, parts=_SCALED, row_bytes=40, block_tokens=16
        ),
        latent("attn", 5, dim=16, dtype="bfloat16", block_tokens=16),
    ],
    [
        _state(0, ("float32", (1, 8, 8)), ("bfloat16", (8, 3))),
        _state(1, ("float32", (1, 8, 8)), ("float32", (4, 3))),
    ],
)


def _drafts(script: Script, **counts: int) -> None:
    """One step of a token and so many drafts for each request, of which the last is rejected."""
    chunks = (
        script.chunk(name, script.length(name) + 1, text(9, count))
        for name, count in counts.items()
    )
    script.do(Batch(tuple(chunks)), *(Rollback(name, 1) for name in counts if counts[name]))


def _decodes(script: Script, *names: str) -> None:
    script.reach(**{name: script.length(name) + 1 for name in names})


def serving(script: Script) -> None:
    """Prefills, decodes and drafts, alone and mixed, in a context of a few tiles.

    The decodes take the ends of windows of 31 and 63, and of the context, across a tile's edge.
    """
    script.admit("a", text(1, 120), 92)
    script.admit("b", text(2), 2)
    script.admit("c", text(3), 10)
    script.reach(a=57, b=1)
    script.reach(b=2, a=92)
    _decodes(script, "a", "b")
    _decodes(script, "b", "a")
    script.reach(a=95, c=9, b=7)
    _decodes(script, "a")
    _decodes(script, "c", "a", "b")
    _drafts(script, b=1, a=2)
    script.reach(c=13, b=12)
    _drafts(script, a=1, c=2)


def far_blocks(script: Script) -> None:
    """Short steps of each kind, after the first eight blocks have been used up."""
    for number in range(4):
        script.admit(f"x{number}", text(4), 1)
    script.reach(**{f"x{number}": 1 for number in range(4)})
    script.admit("a", text(1), 5)
    script.admit("b", text(2), 1)
    script.reach(a=2, b=1)
    script.do(*(Free(f"x{number}") for number in range(4)))
    for end in (5, 7, 9):
        script.reach(a=end)
        _decodes(script, "b", "a")
    _drafts(script, a=1)
    for _ in range(3):
        _decodes(script, "a")


_SERVING = Scenario(
    serving,
    {"max_len": 120, "prefix_caching": True, "checkpoint_blocks": 1, "draft_tokens": 2},
    requests=3,
)
_FAR_BLOCKS = Scenario(far_blocks, {"max_len": 16, "draft_tokens": 1}, requests=6)
# For tagged reads, and then for arithmetic.
SERVED_TAGGED = (KEYS_AND_VALUES, UNEQUAL)
SERVED = (
    *((topology, _SERVING) for topology in (KEYS_AND_VALUES, UNEQUAL, LATENTS, STATES)),
    (FAR, _FAR_BLOCKS),
)
