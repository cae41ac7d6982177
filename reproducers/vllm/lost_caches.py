"""vLLM 0.35.0: `_get_packed_kv_cache_groups` leaves a layer out of every group.

It splits five sliding windows, three with one page size and two with another, by `zip`, which
stops at the rarer size. Start-up then asserts "KV cache groups miss layers".
Expected: every layer in a group.
"""

from types import SimpleNamespace

import torch
from vllm.v1.core.kv_cache_planning import _get_packed_kv_cache_groups
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, KVCacheLayout, MLAAttentionSpec


def main() -> int:
    window, full = SlidingWindowManager.config(sliding_window=4), FullAttentionManager.config()
    layers = {}
    for name, width in {"a": 8, "b": 16, "c": 8, "d": 16, "e": 8, "f": 8}.items():
        spec = MLAAttentionSpec(block_size=4, num_kv_heads=1, head_size=width, dtype=torch.uint8)
        layers[name] = KVCacheLayerConfig(full if name == "f" else window, spec)
    # A real VllmConfig needs a model, and only the layout is read.
    cache_config = SimpleNamespace(get_resolved_kv_cache_layout=lambda: KVCacheLayout.BLHNC)
    groups = _get_packed_kv_cache_groups(SimpleNamespace(cache_config=cache_config), layers)
    names = [group.layer_names for group in groups]
    if lost := set(layers).difference(*names):
        print(f"FAULT: the groups {names} leave out {sorted(lost)}")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
