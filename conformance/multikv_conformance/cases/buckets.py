"""Caches for the packing rules alone: buckets of chosen lengths, with pages of a few bytes.

Sizes this small often tie, divide one another or differ by one, which is where the rules branch.
"""

from dataclasses import replace
from random import Random
from typing import Any

from multikv_contract import Cache, KvCache, LatentCache, StateCache, StateTensor, Topology
from multikv_reference.sizes import content_bytes

_KEEPS = ("all", "all", "window", "window", "window", "chunk", "ring", "state")


def bucketed_caches(random: Random, *, few: bool) -> list[Cache]:
    """With `few`, at most six caches, each with a page size of its own, as for bin packing."""
    block_tokens, caches = random.choice((1, 2, 4)), list[Cache]()
    keeps = random.choice((_KEEPS, _KEEPS, _KEEPS[:5], _KEEPS[:6]))
    kinds = random.choice((("kv",), ("latent",), ("kv", "latent")))
    for bucket in range(random.choice((1, 1, 2, 2, 3) if few else (2, 2, 3, 3, 4, 5))):
        keep = random.choice(keeps if bucket else ("all", "all", *keeps))
        shared = {
            "block_tokens": block_tokens if keep == "all" else random.choice((1, 2, 4, 6)),
            "draft": random.random() < (0.3 if keep == "window" else 0.1),
        }
        span = random.choice((3, 8, 9)) if keep in ("window", "chunk") else None
        length = 1 if few else random.randint(1, 9)
        for _ in range(random.randint(1, 6) if few else random.choice((1, 1, 1, 2, 2, 3))):
            column = _cache(random, random.choice(kinds), keep, span, shared)
            for layer in range(length + (random.random() < 0.1)):
                caches.append(replace(column, name=f"layers.{layer}.{len(caches)}", layer=layer))
    if random.random() < 0.5:
        caches.sort(key=lambda cache: cache.layer)
    return caches[:6] if few else caches


def tight_caches(random: Random) -> list[Cache]:
    """Pages of a few bytes in few buckets: the best width is often one byte from a rival's."""
    retentions = ({}, _WINDOW, {"keep": "ring"})[: random.randint(1, 3)]
    largest = random.choice((2, 3, 5, 9))
    columns = [
        (1, _paged(random.randint(1, largest), 1, "latent", **random.choice(retentions)))
        for _ in range(random.randint(3, 6))
    ]
    return list(_rules(*columns).caches)


def _cache(random: Random, kind: str, keep: Any, span: int | None, shared: dict[str, Any]) -> Cache:
    size = random.randint(1, 7)
    fields: dict[str, Any] = shared | {"name": "column", "layer": 0}
    if keep == "state":
        return StateCache(tensors=(StateTensor(shape=(3 * size,), dtype="uint8"),), **fields)
    run = min(random.choice((1, 1, 1, 2, 3)), shared["block_tokens"])
    fields |= {"dtype": "uint8", "keep": keep, "span": span, "tokens_per_row": run}
    cache: Cache
    if kind == "kv":
        cache = KvCache(heads=1, key_dim=size, value_dim=random.choice((1, size)), **fields)
    else:
        cache = LatentCache(dim=size, page_align=random.choice((1, 1, 4, 8)), **fields)
    if random.random() < 0.15:
        cache = replace(cache, page_bytes=content_bytes(cache) + random.randint(0, 9))
    return cache


def _paged(dim: int, block_tokens: int, kind: str = "kv", **fields: Any) -> Cache:
    fields |= {"name": "column", "layer": 0, "dtype": "uint8", "block_tokens": block_tokens}
    if kind == "latent":
        return LatentCache(dim=dim, **fields)
    return KvCache(heads=1, key_dim=dim - 1, value_dim=1, **fields)


def _rules(*columns: tuple[int, Cache]) -> Topology:
    caches = (
        replace(cache, name=f"layers.{layer}.{number}", layer=layer)
        for number, (length, cache) in enumerate(columns)
        for layer in range(length)
    )
    return Topology(name="rules", caches=tuple(caches))


_WINDOW: dict[str, Any] = {"keep": "window", "span": 8}
_STATE = StateCache(
    name="column", layer=0, block_tokens=4, tensors=(StateTensor(shape=(12,), dtype="uint8"),)
)
# Rule 2: a page that keeps its padding, one that loses it, and two with `page_bytes`.
EVERY_PROMOTION = _rules(
    (1, _paged(2, 4)),
    (1, _paged(3, 6, "latent", page_align=8, **_WINDOW)),
    (1, _paged(2, 6, "latent", page_align=8, **_WINDOW)),
    (1, _paged(2, 2, page_bytes=5, **_WINDOW)),
    (1, _paged(2, 8, page_bytes=17, keep="chunk", span=8)),
)
# Rule 3 with a depth: a bucket of two columns, a longer one that is cut, and two flexible ones.
EVERY_CUT = _rules(
    (2, _paged(2, 2)),
    (2, _paged(3, 2)),
    (4, _paged(5, 2, **_WINDOW)),
    (6, _STATE),
    (4, _paged(6, 2, keep="ring")),
)
# Rule 4: the largest page, two that grow, two that are padded, and a draft model's window.
EVERY_RESIZING = _rules(
    (4, _paged(6, 4)),
    (3, _paged(3, 2, "latent", keep="chunk", span=8)),
    (3, _paged(2, 4, **_WINDOW)),
    (4, _paged(5, 2, keep="ring")),
    (3, _STATE),
    (1, _paged(6, 4, keep="window", span=5, draft=True)),
)
# Rule 4 and not rule 3, which would leave the longer bucket whole.
EQUAL_PAGES = replace(_rules((6, _paged(2, 4)), (2, _paged(2, 4, **_WINDOW))), name="equal-pages")
# Nine caches, the most that `optimal` pins. First fit needs a group more than the best packing.
HARD_TO_PACK = _rules(
    *((1, _paged(dim, 1, "latent")) for dim in (2, 2, 3, 3, 5)),
    *((1, _paged(dim, 1, "latent", **_WINDOW)) for dim in (1, 1, 4, 4)),
)
