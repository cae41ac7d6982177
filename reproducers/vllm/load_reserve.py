"""vLLM 0.35.0: with drafts, a long prompt that is loaded asynchronously is never admitted.

`Scheduler.schedule` admits such a load only if `_spec_decode_step_blocks` more blocks stay free.
It does not cap them at max_model_len, and the start-up check does not count them. In a pool that
`get_kv_cache_configs` just accepts, the request waits for ever beside blocks that are all free.
Expected: a refusal at start-up, or a load that begins.
"""

import logging
import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"  # the CPU platform wants Triton

import torch
from vllm.config import CacheConfig, DeviceConfig, KVTransferConfig, SpeculativeConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCKS = 3  # the null block, and the two of a request of max_model_len


def main() -> int:
    config = VllmConfig(
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=16, enable_prefix_caching=False),
        speculative_config=SpeculativeConfig(method="ngram", num_speculative_tokens=1),
        kv_transfer_config=KVTransferConfig(kv_connector="DecodeBenchConnector", kv_role="kv_both"),
    )
    config.model_config = SimpleNamespace(  # a real one needs a model
        max_model_len=32,
        original_max_model_len=32,
        supports_kv_cache_grouping=False,
        runner_type="generate",
        multimodal_config=None,
        skip_tokenizer_init=True,
        **dict.fromkeys(("uses_mrope", "is_encoder_decoder", "is_diffusion"), False),
        **dict.fromkeys(("supports_multimodal_inputs", "return_sampling_mask"), False),
    )
    config.cache_config.num_gpu_blocks, config.cache_config.kv_cache_layout = BLOCKS, "BLHNC"
    spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=4, dtype=torch.uint8)
    layers = {"a": FullAttentionManager.layer_config(spec)}
    groups = get_global_kv_cache_groups(config, [layers])
    try:
        (caches,) = get_kv_cache_configs(config, [layers], [BLOCKS * spec.page_size_bytes], groups)
    except ValueError:
        print("ok")  # a refusal
        return 0
    scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), block_size=16)
    # As on a decoder, the prompt comes asynchronously and ends inside its last block.
    scheduler.connector.get_num_new_matched_tokens = lambda *_: (17, True)
    scheduler.add_request(Request("r", [1] * 18, SamplingParams(max_tokens=1), None))
    for _ in range(100):
        scheduler.update_from_output(scheduler.schedule(), ModelRunnerOutput([]))
    if scheduler.get_kv_cache_usage() == 0:
        print("FAULT: 18 tokens are not admitted in 100 steps, with 32 slots free")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
