"""Where a block holds several caches' pages side by side, kernels constrain its stride."""

from dataclasses import replace
from math import gcd

from multikv_contract import Cache
from multikv_models.families.declared import Declared
from multikv_reference.sizes import page_bytes


def align_strides(declared: Declared, role: str, kernel_tokens: int, *, split: bool = True) -> None:
    """A kernel that reads pages of `kernel_tokens` needs blocks a whole number of them apart.

    If it is given the blocks `split` into such pages, a block of only one needs nothing.
    """
    serving = declared.serving
    has_rule = serving.release.has("blocks a whole number of kernel pages apart")
    if serving.engine != "vllm" or not has_rule:
        return

    def aligned(cache: Cache) -> Cache:
        tokens = gcd(kernel_tokens, cache.block_tokens)
        if not cache.name.endswith(f".{role}") or (split and tokens == cache.block_tokens):
            return cache
        return replace(cache, stride_align=page_bytes(replace(cache, block_tokens=tokens)))

    declared.caches = [aligned(cache) for cache in declared.caches]
