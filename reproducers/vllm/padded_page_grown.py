"""vLLM 0.35.0: `unify_kv_cache_spec_page_size` fails an assertion on a padded page.

A page of 32 bytes, padded to 40, is to match one of 80. Its block size is doubled but its padding
stays at 40, and an assertion without a message fails.
Expected: equal pages, or a refusal that names the layer.
"""

from functools import partial

import torch
from vllm.v1.core.kv_cache_planning import unify_kv_cache_spec_page_size
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig


def main() -> int:
    spec = partial(AttentionSpec, block_size=4, num_kv_heads=1, dtype=torch.uint8)
    full, window = FullAttentionManager.config(), SlidingWindowManager.config(sliding_window=4)
    layers = {
        "padded": KVCacheLayerConfig(full, spec(head_size=4, page_size_padded=40)),
        "large": KVCacheLayerConfig(window, spec(head_size=10)),
    }
    try:
        unify_kv_cache_spec_page_size(layers)
    except (ValueError, NotImplementedError):
        pass  # a refusal
    except AssertionError as error:
        print(f"FAULT: unifying a page padded to 40 bytes with one of 80 raises {error!r}")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
