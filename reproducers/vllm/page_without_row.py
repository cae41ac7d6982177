"""vLLM 0.35.0: `_promote_local_kv_cache_specs` makes a page of zero bytes.

With the hybrid cache manager disabled, a sliding window that stores one state for 8 tokens is given
the block size of full attention, 4. Its page then holds no state. Expected: a refusal.
"""

from functools import partial

import torch
from vllm.v1.core.kv_cache_planning import _promote_local_kv_cache_specs
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig


def main() -> int:
    spec = partial(AttentionSpec, num_kv_heads=1, head_size=4, dtype=torch.uint8)
    full, window = FullAttentionManager.config(), SlidingWindowManager.config(sliding_window=4)
    layers = {
        "full": KVCacheLayerConfig(full, spec(block_size=4)),
        "window": KVCacheLayerConfig(window, spec(block_size=8, tokens_per_state=8)),
    }
    try:
        promoted = _promote_local_kv_cache_specs(layers)["window"].spec
    except (ValueError, NotImplementedError):
        print("ok")  # a refusal
        return 0
    if promoted.page_size_bytes == 0:
        print(f"FAULT: the window gets blocks of {promoted.block_size} tokens and pages of 0 bytes")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
