"""Hypothesis strategies for topologies and options."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from multikv_conformance.backends.candidate import REFERENCE
from multikv_conformance.judges.measures import memory_for, pools_of, without_memory_limit
from multikv_contract import (
    Cache,
    Case,
    KvCache,
    LatentCache,
    Options,
    PlanRefused,
    StateCache,
    StateTensor,
    Topology,
    Unsupported,
)
from multikv_reference.sizes import buckets, content_bytes, row_bytes

_DTYPES = ("float32", "bfloat16", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "uint8")
_PATTERNS = ("1", "10", "01", "1110", "0001", "110", "100000000000", "011111111111")


def _one_of(draw: st.DrawFn, *values: Any) -> Any:
    return draw(st.sampled_from(values))


@st.composite
def roles(draw: st.DrawFn) -> Cache:
    """A kind of cache that several layers have. Every page is a multiple of 8 bytes."""
    kind = _one_of(draw, "kv", "latent", "state")
    shared: dict[str, Any] = {
        "name": "role",
        "layer": 0,
        "block_tokens": _one_of(draw, 4, 4, 8, 2, 6, 16),
        "stride_align": _one_of(draw, 1, 1, 1, 1, 64, 96),
    }
    cache: Cache
    if kind == "state":
        conv = StateTensor(shape=(_one_of(draw, 8, 24), 3), dtype=_one_of(draw, *_DTYPES[:4]))
        matrix = StateTensor(shape=(_one_of(draw, 1, 2), 4, _one_of(draw, 4, 8)), dtype="float32")
        cache = StateCache(tensors=(conv, matrix), **shared)
    else:
        keep = _one_of(draw, "all", "all", "window", "window", "chunk", "ring")
        shared |= {
            "dtype": _one_of(draw, *_DTYPES),
            "keep": keep,
            "span": _one_of(draw, 8, 12, 5, 1, 32) if keep in ("window", "chunk") else None,
            "tokens_per_row": _one_of(draw, 1, 1, 1, 2, shared["block_tokens"]),
        }
        dim = _one_of(draw, 8, 16, 24)
        if kind == "kv":
            heads, value_dim = _one_of(draw, 1, 2), _one_of(draw, dim, dim, 8)
            cache = KvCache(heads=heads, key_dim=dim, value_dim=value_dim, **shared)
        else:
            cache = LatentCache(dim=dim, page_align=_one_of(draw, 1, 1, 72), **shared)
        if _one_of(draw, False, False, False, True):
            cache = replace(cache, row_bytes=row_bytes(cache) + 8)
    if kind != "latent" and _one_of(draw, False, False, False, True):
        cache = replace(cache, page_bytes=content_bytes(cache) + _one_of(draw, 8, 64))
    return cache


@st.composite
def topologies(draw: st.DrawFn, most_caches: int) -> Topology:
    """Layers that repeat a few roles in patterns, as real models do, published in any order."""
    kinds = draw(st.lists(st.tuples(roles(), st.sampled_from(_PATTERNS)), min_size=1, max_size=5))
    layers = _one_of(draw, 4, 2, 1, 3, 6, 9, 12)
    draft = _one_of(draw, None, None, layers - 1)
    caches = [
        replace(role, name=f"layers.{layer}.{letter}", layer=layer, draft=layer == draft)
        for layer in range(layers)
        for letter, (role, pattern) in zip("abcde", kinds, strict=False)
        if pattern[layer % len(pattern)] == "1"
    ][:most_caches] or [replace(kinds[0][0], name="layers.0.a")]
    random = draw(st.randoms(use_true_random=True))
    groups = []
    for bucket in buckets(random.sample(caches, len(caches))):
        cut = random.randrange(len(bucket))
        groups += [part for part in (bucket[:cut], bucket[cut:]) if part]
    if len(groups) > 1 and random.random() < 0.05:  # members that may not share a table
        groups[:2] = [groups[0] + groups[1]]
    return Topology(
        name="generated",
        caches=tuple(caches),
        groups=tuple(tuple(cache.name for cache in group) for group in groups),
        borrows={"borrower": random.choice(caches).name} if random.random() < 0.3 else {},
    )


@st.composite
def cases(draw: st.DrawFn, policies: Sequence[str], layouts: Sequence[str], *, runs: bool) -> Case:
    """A case that `runs` is small, and its pool holds one to three requests."""
    policy = _one_of(draw, *policies)
    topology = draw(
        topologies(5 if runs else _one_of(draw, 7, 7, 30) if policy == "optimal" else 60)
    )
    options = Options(
        policy=policy,
        layout=_one_of(draw, *layouts),
        memory_bytes=2**20 if runs else 2**26,
        max_len=_one_of(draw, 24, 33, 40) if runs else _one_of(draw, 40, 257, 4096),
        step_tokens=_one_of(draw, 8, 3, 16, 2048, 1),
        prefix_caching=_one_of(draw, True, True, False),
        draft_tokens=_one_of(draw, 2, 0, 3),
        checkpoint_blocks=_one_of(draw, 0, 1, 2),
        hybrid=_one_of(draw, *[True] * 7, False),
        max_groups=_one_of(draw, None, 2, 4, 8) if policy == "optimal" else None,
    )
    try:
        plan = REFERENCE.plan(topology, without_memory_limit(options))
    except (PlanRefused, Unsupported):
        return Case(topology=topology, options=options)
    memory = memory_for(plan, _one_of(draw, 2, 1, 3))
    spare = _one_of(
        draw, 0, 5, 3 * pools_of(plan)[0].block_bytes + 1, *([] if runs else [-1, 2**33])
    )
    return Case(topology=topology, options=replace(options, memory_bytes=memory + spare))
