"""vLLM 0.35.0: under the priority policy, a request hits blocks that no step has written.

`allocate_slots` registers a chunk's blocks in the prefix cache when it is scheduled. If a more
urgent request then finds the pool full, `Scheduler.schedule` takes the first one out of the step
again and preempts it. Its blocks stay in the prefix cache, and it later attends to their old bytes.
Expected: a hit no longer than what was computed.
"""

import logging
import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"  # the CPU platform wants Triton

import torch
from vllm.config import CacheConfig, DeviceConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCKS = 10  # the null block, and the nine of a request of max_model_len
ARRIVALS = [("long", range(33), 1, 1), ("urgent", range(100, 104), 2, 0)]  # outputs, priority


def main() -> int:
    config = VllmConfig(device_config=DeviceConfig("cpu"), cache_config=CacheConfig(block_size=4))
    config.model_config = SimpleNamespace(  # a real one needs a model
        max_model_len=36,
        runner_type="generate",
        multimodal_config=None,
        skip_tokenizer_init=True,
        **dict.fromkeys(("uses_mrope", "is_encoder_decoder", "is_diffusion"), False),
        **dict.fromkeys(("supports_multimodal_inputs", "return_sampling_mask"), False),
    )
    config.cache_config.num_gpu_blocks = BLOCKS
    config.scheduler_config.policy = "priority"
    config.scheduler_config.max_num_batched_tokens = 16
    config.scheduler_config.long_prefill_token_threshold = 8
    spec = AttentionSpec(block_size=4, num_kv_heads=1, head_size=4, dtype=torch.uint8)
    group = KVCacheGroup.from_layers({"a": FullAttentionManager.layer_config(spec)})
    caches = KVCacheConfig(BLOCKS, [], [group])
    scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), block_size=4)
    init_none_hash(sha256)
    hasher, computed = get_request_block_hasher(4, sha256), 0
    for number in range(20):
        for name, prompt, outputs, priority in ARRIVALS[number : number + 1]:
            params = SamplingParams(max_tokens=outputs)
            scheduler.add_request(
                Request(name, list(prompt), params, None, priority=priority, block_hasher=hasher)
            )
        step = scheduler.schedule()
        if tokens := step.num_scheduled_tokens.get("long"):
            start = scheduler.requests["long"].num_computed_tokens - tokens
            if start > computed:
                print(f"FAULT: it goes on from token {start}, and only {computed} were computed")
                return 1
            computed = max(computed, start + tokens)
        names = list(step.num_scheduled_tokens)
        sampled = [[] if scheduler.requests[name].is_prefill_chunk else [7] for name in names]
        scheduler.update_from_output(step, ModelRunnerOutput(names, sampled_token_ids=sampled))
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
