"""The `vllm` policy: the default grouping of vLLM 0.35.0."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from multikv_contract import Cache, IncompatiblePages, LatentCache, Options, StateCache
from multikv_reference.sizes import (
    buckets,
    ceil_div,
    classes,
    content_bytes,
    is_replicated,
    page_bytes,
    retention,
    round_up,
)

Groups: TypeAlias = list[list[Cache]]
Rule = Literal["single", "promoted", "packed", "uniform"]


def vllm_rule(caches: Sequence[Cache], options: Options) -> Rule:
    """The first of the four rules that applies."""
    if len(buckets(caches)) == 1:
        return "single"
    if not options.hybrid:
        return "promoted"
    if options.layout == "block" and len({page_bytes(cache) for cache in caches}) > 1:
        return "packed"
    return "uniform"


def vllm_groups(caches: Sequence[Cache], options: Options) -> Groups:
    """The groups, whose caches may have grown or been padded."""
    if not options.hybrid and len(classes(caches, is_replicated)) > 1:
        return vllm_groups(promoted_apart(caches), replace(options, hybrid=True))
    rules = {"single": buckets, "promoted": promoted, "packed": packed, "uniform": uniform}
    return rules[vllm_rule(caches, options)](caches)


def keeps(cache: Cache, *kinds: str) -> bool:
    return retention(cache)[0] in kinds


def promoted(caches: Sequence[Cache]) -> Groups:
    """One group: windows and chunks keep everything, in the block size of the caches that do."""
    sizes = {cache.block_tokens for cache in caches if keeps(cache, "all")}
    if len(sizes) != 1:
        raise IncompatiblePages(
            f"one group needs one block size among the caches that keep all, not {sorted(sizes)}"
        )
    if len(classes(caches, is_replicated)) > 1:
        raise IncompatiblePages("one group is needed, and only some caches are replicated")
    block = sizes.pop()
    group: list[Cache] = []
    for cache in caches:
        if isinstance(cache, StateCache) or cache.keep == "ring":
            raise IncompatiblePages(f"one group is needed, and {cache.name!r} cannot keep all")
        if block < cache.tokens_per_row:
            raise IncompatiblePages(f"a block of {block} tokens holds no row of {cache.name!r}")
        new = replace(cache, keep="all", span=None, block_tokens=block)
        was_padded = page_bytes(cache) > content_bytes(cache)
        if cache.page_bytes or (was_padded and page_bytes(new) == content_bytes(new)):
            new = replace(new, page_bytes=max(page_bytes(cache), content_bytes(new)))
        group.append(new)
    return [group]


def promoted_apart(caches: Sequence[Cache]) -> list[Cache]:
    """The caches in their order, with the replicated ones as one bucket and the rest as another."""
    by_name = {}
    for side in classes(caches, is_replicated):
        for cache in side if len(buckets(side)) == 1 else promoted(side)[0]:
            by_name[cache.name] = cache
    return [by_name[cache.name] for cache in caches]


def packed(caches: Sequence[Cache]) -> Groups:
    """Pages of any size side by side, each bucket cut into parts of about one width."""
    groups = []
    for bucket, parts in zip(buckets(caches), part_counts(caches), strict=True):
        groups += [bucket] if parts == 1 else dealt(bucket, parts)
    return [group for group in groups if group]


def part_counts(caches: Sequence[Cache]) -> list[int]:
    """Even buckets are cut to one depth, and flexible ones to the width of the others."""
    depth = packing_depth(buckets(caches))

    def is_flexible(bucket: list[Cache]) -> bool:
        return keeps(bucket[0], "state", "ring") or (depth is None and keeps(bucket[0], "window"))

    def parts_by_depth(bucket: list[Cache]) -> int:
        length = even_length(bucket)
        return ceil_div(length, depth) if length and depth else 1

    target = 0
    for bucket in buckets(caches):
        parts = len(bucket) if is_flexible(bucket) else parts_by_depth(bucket)
        target = max(target, sum(page_bytes(cache) for cache in dealt(bucket, parts)[0]))

    counts = []
    for bucket in buckets(caches):
        parts = parts_by_depth(bucket)
        if is_flexible(bucket):
            parts = max(parts, ceil_div(len(bucket), max(target // page_bytes(bucket[0]), 1)))
        counts.append(parts)
    return counts


def even_length(bucket: list[Cache]) -> int | None:
    """A bucket has a column for each page size. Their length, if they all have the same."""
    lengths = {len(column) for column in classes(bucket, page_bytes)}
    return lengths.pop() if len(lengths) == 1 else None


def packing_depth(all_buckets: Groups) -> int | None:
    """The column length that pads the even buckets least, and cuts none of several columns."""
    lengths, uncut = [], []
    for bucket in all_buckets:
        if length := even_length(bucket):
            lengths.append(length)
            if length < len(bucket):
                uncut.append(length)
    if not uncut:
        return None
    largest_first = range(max(lengths), max(uncut) - 1, -1)
    return min(largest_first, key=lambda depth: sum(round_up(n, depth) for n in lengths))


def dealt(bucket: list[Cache], parts: int) -> Groups:
    """With the columns side by side, each line is read across and goes to the next part in turn."""
    columns = classes(bucket, page_bytes)
    lines: Groups = [[] for _ in bucket]
    for column in columns:
        for line, cache in zip(lines, column, strict=False):
            line.append(cache)
    return [[cache for line in lines[i::parts] for cache in line] for i in range(parts)]


def uniform(caches: Sequence[Cache]) -> Groups:
    """One page size, and about as many caches in every group."""
    largest = max(page_bytes(cache) for cache in caches)
    resized = []
    for cache in caches:
        if isinstance(cache, LatentCache) and largest % page_bytes(cache):
            kept = {retention(other)[0] for other in caches}
            if "window" in kept and "chunk" not in kept:
                return promoted(caches)
            raise IncompatiblePages(
                f"the page of {cache.name!r} ({page_bytes(cache)} bytes) does not divide the"
                f" largest ({largest}), and a latent cannot be padded"
            )
        resized.append(with_page(cache, largest))

    all_buckets = buckets(resized)
    counted = [b for b in all_buckets if not all(c.draft and keeps(c, "window") for c in b)]
    lengths = [len(bucket) for bucket in counted or all_buckets]
    size = max(lengths) if max(lengths) < 1.5 * min(lengths) else min(lengths)
    groups = []
    for bucket in all_buckets:
        count = ceil_div(len(bucket), size)
        groups += [bucket[i::count] for i in range(count)]
    return groups


def with_page(cache: Cache, page: int) -> Cache:
    """A paged cache whose page divides `page` grows its blocks; anything else is padded."""
    if page_bytes(cache) == page:
        return cache
    if isinstance(cache, StateCache) or page % page_bytes(cache):
        return replace(cache, page_bytes=page)
    grown = replace(cache, block_tokens=cache.block_tokens * (page // page_bytes(cache)))
    if page_bytes(grown) != page:
        raise IncompatiblePages(f"the padded page of {cache.name!r} cannot grow to {page} bytes")
    return grown
