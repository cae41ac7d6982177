"""How large a page is, which caches can share a table, and how many blocks a request needs."""

from collections.abc import Callable, Hashable, Iterable
from math import prod
from typing import TypeVar

from multikv_contract import (
    Cache,
    Dtype,
    GroupKeep,
    KvCache,
    LatentCache,
    Options,
    PagedCache,
    Plan,
    StateCache,
    StateTensor,
)

T = TypeVar("T")

DTYPE_BYTES: dict[Dtype, int] = {
    "int64": 8,
    "int32": 4,
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "int8": 1,
    "uint8": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}


def ceil_div(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def classes(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Items with equal keys together, everything in order of first appearance.

    >>> classes(["bb", "a", "cc"], len)
    [['bb', 'cc'], ['a']]
    """
    found: dict[Hashable, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def heads(cache: PagedCache) -> int:
    """A latent has one head."""
    return cache.heads if isinstance(cache, KvCache) else 1


def head_width(cache: PagedCache) -> int:
    """The numbers that one head keeps in one row."""
    return cache.key_dim + cache.value_dim if isinstance(cache, KvCache) else cache.dim


def row_bytes(cache: PagedCache) -> int:
    """One head's row. Quantization may set it."""
    return cache.row_bytes or head_width(cache) * DTYPE_BYTES[cache.dtype]


def tensor_bytes(tensor: StateTensor) -> int:
    return prod(tensor.shape) * DTYPE_BYTES[tensor.dtype]


def content_bytes(cache: Cache) -> int:
    """What one block must hold. A state's content does not depend on its block size."""
    if isinstance(cache, StateCache):
        return sum(tensor_bytes(tensor) for tensor in cache.tensors)
    return heads(cache) * (cache.block_tokens // cache.tokens_per_row) * row_bytes(cache)


def page_bytes(cache: Cache) -> int:
    """The content with its padding.

    >>> cache = LatentCache(name="c", layer=0, dim=34, dtype="int8", block_tokens=4, page_align=64)
    >>> content_bytes(cache), page_bytes(cache)
    (136, 192)
    """
    if cache.page_bytes is not None:
        return cache.page_bytes
    if isinstance(cache, LatentCache):
        return round_up(content_bytes(cache), cache.page_align)
    return content_bytes(cache)


def retention(cache: Cache) -> tuple[GroupKeep, int | None]:
    """What a cache keeps, and its span."""
    return ("state", None) if isinstance(cache, StateCache) else (cache.keep, cache.span)


def is_replicated(cache: Cache) -> bool:
    """Whether it is a paged cache that every rank of decode context parallelism keeps whole."""
    return not isinstance(cache, StateCache) and cache.replicated


def shards(cache: Cache, options: Options) -> int:
    """The ranks that share out a cache's tokens. A state has no tokens to share out."""
    return 1 if isinstance(cache, StateCache) or cache.replicated else options.dcp_size


def table_key(cache: Cache) -> dict[str, object]:
    """Caches can share a block table when they agree on all of this."""
    keep, span = retention(cache)
    page = page_bytes(cache) if keep == "state" else None
    key: dict[str, object] = {"keep": keep, "span": span, "block_tokens": cache.block_tokens}
    return key | {"page": page, "replicated": is_replicated(cache)}


def buckets(caches: Iterable[Cache]) -> list[list[Cache]]:
    """The classes of caches that can share a table."""
    return classes(caches, lambda cache: tuple(table_key(cache).values()))


def blocks_per_request(keep: GroupKeep, span: int | None, block: int, options: Options) -> int:
    """The most blocks that one request holds in a group with `block` tokens to a block.

    A window or a chunk holds a step's own tokens too, and a window may begin inside a block.

    >>> options = Options(policy="vllm", layout="block", memory_bytes=1, max_len=64, step_tokens=8)
    >>> blocks_per_request("all", None, 4, options), blocks_per_request("window", 9, 4, options)
    (16, 5)
    """
    if keep == "state":
        snapshots = 1 + options.checkpoint_blocks if options.prefix_caching else 0
        return 1 + options.draft_tokens + snapshots
    if keep == "ring":
        return 1
    if span is None:
        return ceil_div(options.max_len, block)
    if keep == "window":
        return ceil_div(min(span - 1 + options.step_tokens, options.max_len), block) + 1
    return ceil_div(min(span + options.step_tokens, options.max_len), block)


def blocks_needed(cache: Cache, options: Options) -> int:
    """Blocks per request of any group that keeps what this cache keeps.

    A sharded block holds `block_tokens` tokens on each rank.
    """
    covered = cache.block_tokens * shards(cache, options)
    return blocks_per_request(*retention(cache), covered, options)


def pool_sizes(plan: Plan) -> list[int]:
    """The blocks of the shared pool, if there is one, and then of each group's own."""
    sizes = [plan.num_blocks, *(group.num_blocks for group in plan.groups)]
    return [size for size in sizes if size is not None]


def pool_of(plan: Plan, group: int) -> int:
    """Which of those pools a group draws from."""
    if plan.groups[group].num_blocks is None:
        return 0
    if plan.num_blocks is None:
        return group
    return 1 + sum(other.num_blocks is not None for other in plan.groups[:group])
