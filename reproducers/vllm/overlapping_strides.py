"""vLLM 0.35.0: under the layout LBHNC, different blocks of two groups get the same bytes.

`validate_kv_cache_layout` accepts equal pages without comparing their block strides, which
`block_stride_alignment` makes unequal here. Expected: a refusal, as for unequal pages.
"""

from functools import partial
from itertools import permutations
from types import SimpleNamespace

import torch
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheGroup,
    KVCacheLayerConfig,
    KVCacheLayout,
)


def main() -> int:
    spec = partial(AttentionSpec, block_size=4, num_kv_heads=1, head_size=4, dtype=torch.uint8)
    full, window = FullAttentionManager.config(), SlidingWindowManager.config(sliding_window=4)
    a_layer = KVCacheLayerConfig(full, spec())
    b_layer = KVCacheLayerConfig(window, spec(block_stride_alignment=64))
    groups = [KVCacheGroup.from_layers({"a": a_layer}), KVCacheGroup.from_layers({"b": b_layer})]
    config = SimpleNamespace(  # a real VllmConfig needs a model
        attention_config=SimpleNamespace(hisparse_config=None),
        cache_config=SimpleNamespace(
            get_resolved_kv_cache_layout=lambda: KVCacheLayout.LBHNC,
            prefix_cache_retention_interval=None,
        ),
    )
    try:
        a, b = get_kv_cache_config_from_groups(config, groups, num_blocks=4).kv_cache_tensors
    except ValueError:
        print("ok")  # a refusal
        return 0
    for i, j in permutations(range(1, 4), 2):  # block 0 is the null block
        if (start := a.offset + i * a.block_stride) == b.offset + j * b.block_stride:
            print(f"FAULT: block {i} of layer a and block {j} of layer b share byte {start}")
            return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
