"""vLLM 0.35.0: `get_kv_cache_configs` fails when a pipeline stage has no layer with a cache.

It passes over a worker with no groups, but a stage keeps every group, even an empty one. So it
measures a block of no bytes. Expected: both stages get the 10 blocks that fit on the first.
"""

from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, KVCacheLayout


def config(layout: KVCacheLayout) -> SimpleNamespace:
    """A real VllmConfig needs a model, and only these settings are read."""
    return SimpleNamespace(
        model_config=SimpleNamespace(
            max_model_len=8, original_max_model_len=8, supports_kv_cache_grouping=False
        ),
        cache_config=SimpleNamespace(
            get_resolved_kv_cache_layout=lambda: layout,
            num_gpu_blocks_override=None,
            prefix_cache_retention_interval=None,
            gpu_memory_utilization=0.9,
            kv_cache_memory_bytes=None,
            enable_extensible_kv_cache=False,
        ),
        scheduler_config=SimpleNamespace(disable_hybrid_kv_cache_manager=False),
        parallel_config=SimpleNamespace(tensor_parallel_size=1, decode_context_parallel_size=1),
        attention_config=SimpleNamespace(hisparse_config=None),
        max_in_flight_tokens=8,
        num_reprefillable_tokens=0,
    )


def blocks(layout: KVCacheLayout, workers: list[dict[str, KVCacheLayerConfig]]) -> list[int]:
    builder = planning.DefaultKVCacheConfigBuilder()  # finding the platform's probes for devices
    with patch.object(planning, "get_kv_cache_config_builder", return_value=builder):
        groups = planning.get_global_kv_cache_groups(config(layout), workers)
        configs = planning.get_kv_cache_configs(config(layout), workers, [640, 640], groups)
    return [each.num_blocks for each in configs]


def main() -> int:
    spec = AttentionSpec(block_size=4, num_kv_heads=1, head_size=8, dtype=torch.uint8)
    layer = KVCacheLayerConfig(FullAttentionManager.config(), spec)
    faults = []
    for layout in (KVCacheLayout.BLHNC, KVCacheLayout.LBHNC):
        assert blocks(layout, [{"a": layer}, {"b": layer}]) == [10, 10]
        try:
            if (found := blocks(layout, [{"a": layer}, {}])) != [10, 10]:
                faults.append(f"{found} blocks under {layout.name}")
        except (AssertionError, ValueError) as error:
            faults.append(f"{type(error).__name__} under {layout.name}")
    print(f"FAULT: a stage with no cache gives {' and '.join(faults)}" if faults else "ok")
    return int(bool(faults))


if __name__ == "__main__":
    raise SystemExit(main())
