"""vLLM 0.35.0: when attention has a larger block than Mamba, a repeated prompt can get no hit.

The planner doubles the block of a layer with half the page, such as a drafter's, so hits land on
multiples of 8. `Scheduler._mamba_block_aligned_split` still ends the chunk at a multiple of
cache_config.block_size, the smallest block. A prompt of 13 tokens saves its state after 12, where
no hit can land, and none after 8. No output is wrong.
Expected: a hit of 8 tokens, as a prompt of 9 gets.
"""

import logging
import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"  # the CPU platform wants Triton

import torch
from vllm.config import DeviceConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.core.kv_cache_utils import (
    get_request_block_hasher,
    init_none_hash,
    resolve_kv_cache_block_sizes,
)
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

PROMPT = 13


def main() -> int:
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = SimpleNamespace(  # a real one needs a model
        max_model_len=16,
        supports_kv_cache_grouping=False,
        runner_type="generate",
        multimodal_config=None,
        skip_tokenizer_init=True,
        **dict.fromkeys(("uses_mrope", "is_encoder_decoder", "is_diffusion"), False),
        **dict.fromkeys(("supports_multimodal_inputs", "return_sampling_mask"), False),
    )
    config.scheduler_config.disable_hybrid_kv_cache_manager = False  # as on a GPU
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = 4, 64
    config.cache_config.kv_cache_layout = "LBHNC"
    state = MambaSpec(block_size=4, shapes=((64,),), dtypes=(torch.uint8,))
    layers = {"mamba": MambaManager.layer_config(state, enable_prefix_caching=True)}
    for name, heads in {"target": 2, "drafter": 1}.items():
        spec = AttentionSpec(block_size=4, num_kv_heads=heads, head_size=4, dtype=torch.uint8)
        layers[name] = FullAttentionManager.layer_config(spec)
    caches = KVCacheConfig(64, [], get_global_kv_cache_groups(config, [layers]))
    common, unit = resolve_kv_cache_block_sizes(caches, config)
    scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), common, unit)
    init_none_hash(sha256)
    hasher = get_request_block_hasher(unit, sha256)
    first, second = (
        Request(name, [1] * PROMPT, SamplingParams(max_tokens=1), None, block_hasher=hasher)
        for name in "rs"
    )
    scheduler.add_request(first)
    while not first.is_finished():
        step = scheduler.schedule()
        sampled = [[] if first.is_prefill_chunk else [7]]
        scheduler.update_from_output(step, ModelRunnerOutput(["r"], sampled_token_ids=sampled))
    if scheduler.kv_cache_manager.get_num_cached_tokens(second) == 0:
        sizes = [group.block_size for group in caches.kv_cache_groups]
        print(f"FAULT: with blocks of {sizes}, the same {PROMPT} tokens again get no hit")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
