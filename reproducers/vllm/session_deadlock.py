"""vLLM 0.35.0: two streaming sessions fill the pool, and neither ever runs again.

A session keeps its blocks between turns, and its next turn goes through the waiting queue.
`Scheduler.schedule` preempts only running requests, and only for a running request. So when each
session needs one more block, nothing is scheduled, although either would fit alone.
Expected: one session is preempted, and the other goes on.
"""

import logging
import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"  # the CPU platform wants Triton

import torch
from vllm.config import CacheConfig, DeviceConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCKS = 3  # the null block, and the two of a request of max_model_len


def main() -> int:
    config = VllmConfig(
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=4, enable_prefix_caching=False),
    )
    config.model_config = SimpleNamespace(  # a real one needs a model
        max_model_len=8,
        runner_type="generate",
        multimodal_config=None,
        skip_tokenizer_init=True,
        **dict.fromkeys(("uses_mrope", "is_encoder_decoder", "is_diffusion"), False),
        **dict.fromkeys(("supports_multimodal_inputs", "return_sampling_mask"), False),
    )
    config.cache_config.num_gpu_blocks = BLOCKS
    spec = AttentionSpec(block_size=4, num_kv_heads=1, head_size=4, dtype=torch.uint8)
    group = KVCacheGroup.from_layers({"a": FullAttentionManager.layer_config(spec)})
    caches = KVCacheConfig(BLOCKS, [], [group])
    scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), block_size=4)
    params = SamplingParams(max_tokens=1)
    for prompt in ([1, 2, 3, 4], [5]):  # each session's two turns
        for name in "rs":
            scheduler.add_request(Request(name, list(prompt), params, None, resumable=True))
        tokens = 0
        for _ in range(100):
            step = scheduler.schedule()
            names = list(step.num_scheduled_tokens)
            output = ModelRunnerOutput(names, sampled_token_ids=[[7] for _ in names])
            scheduler.update_from_output(step, output)
            tokens += step.total_num_scheduled_tokens
    if tokens == 0:
        print("FAULT: both sessions have a second turn, and 100 steps schedule no token")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
