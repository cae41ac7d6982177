"""vLLM 0.35.0: `_get_packed_kv_cache_groups` raises StopIteration on an empty group.

Two ring buffers with unequal pages are one repeat of a pattern, but are split into two groups.
Whole repeats are dealt out, so the second group gets no layer. Expected: no empty group.
"""

from types import SimpleNamespace

import torch
from vllm.v1.core.kv_cache_planning import _get_packed_kv_cache_groups
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager, FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, KVCacheLayout, MLAAttentionSpec


def main() -> int:
    ring, full = CircularBufferManager.config(), FullAttentionManager.config()
    layers = {}
    for name, manager, width in [("a", ring, 24), ("b", ring, 8), ("c", full, 8)]:
        spec = MLAAttentionSpec(block_size=4, num_kv_heads=1, head_size=width, dtype=torch.uint8)
        layers[name] = KVCacheLayerConfig(manager, spec)
    # A real VllmConfig needs a model, and only the layout is read.
    cache_config = SimpleNamespace(get_resolved_kv_cache_layout=lambda: KVCacheLayout.BLHNC)
    try:
        _get_packed_kv_cache_groups(SimpleNamespace(cache_config=cache_config), layers)
    except StopIteration:
        print("FAULT: grouping three layers raises StopIteration, on a group with no layer")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
