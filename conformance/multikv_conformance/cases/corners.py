"""The corners of the `vllm` policy, where vLLM itself stops or gives an accident."""

from multikv_conformance.measures import has_slack
from multikv_contract import Case, LatentCache, StateCache
from multikv_reference.grouping import even_length, part_counts, vllm_rule
from multikv_reference.sizes import buckets, page_bytes


def is_corner(case: Case) -> bool:
    """There our two backends agree with each other, but an engine may give any valid answer.

    A bucket is cut into an empty or a ragged part; a padded page changes its block size; or a
    promoted block holds no row.
    """
    caches, options = case.topology.caches, case.options
    rule = vllm_rule(caches, options) if options.policy == "vllm" else "single"
    if rule == "single":
        return False
    if rule == "packed":
        counts = zip(buckets(caches), part_counts(caches), strict=True)
        return any(parts > (even_length(bucket) or 1) for bucket, parts in counts)
    paged = [cache for cache in caches if not isinstance(cache, StateCache)]
    padded = [cache for cache in paged if has_slack(cache)]
    if rule == "uniform":
        largest = max(page_bytes(cache) for cache in caches)
        if any(page_bytes(c) < largest and largest % page_bytes(c) == 0 for c in padded):
            return True
        if not any(isinstance(c, LatentCache) and largest % page_bytes(c) for c in paged):
            return False
    blocks = {cache.block_tokens for cache in paged if cache.keep == "all"}
    return any(
        cache.span
        and cache.block_tokens != block
        and (cache in padded or block < cache.tokens_per_row)
        for cache in paged
        for block in blocks
    )
