"""vLLM 0.35.0: asynchronous loads for a sliding window fill the pool, and none can go on.

A load is admitted only if the earlier ones can still finish. `_request_remaining_blocks` caps a
window's table at the most that it holds, and then subtracts the table's length, null columns
included. So it reserves nothing, and each request later waits for the others' blocks.
Expected: a load waits for room, and every request runs.
"""

import logging
import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"  # the CPU platform wants Triton

import torch
from vllm.config import CacheConfig, DeviceConfig, KVTransferConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCKS = 8  # the null block, and the seven that a window of 8 holds with 16 tokens in flight


def main() -> int:
    config = VllmConfig(
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=4, enable_prefix_caching=False),
        kv_transfer_config=KVTransferConfig(kv_connector="DecodeBenchConnector", kv_role="kv_both"),
    )
    config.model_config = SimpleNamespace(  # a real one needs a model
        max_model_len=48,
        runner_type="generate",
        multimodal_config=None,
        skip_tokenizer_init=True,
        **dict.fromkeys(("uses_mrope", "is_encoder_decoder", "is_diffusion"), False),
        **dict.fromkeys(("supports_multimodal_inputs", "return_sampling_mask"), False),
    )
    config.cache_config.num_gpu_blocks = BLOCKS
    config.scheduler_config.max_num_batched_tokens = 8
    spec = AttentionSpec(block_size=4, num_kv_heads=1, head_size=4, dtype=torch.uint8)
    group = KVCacheGroup.from_layers(
        {"a": SlidingWindowManager.layer_config(spec, sliding_window=8)}
    )
    caches = KVCacheConfig(BLOCKS, [], [group])
    scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), block_size=4)
    loading: set[str] = set()
    scheduler.connector.get_num_new_matched_tokens = lambda *_: (32, True)
    scheduler.connector.update_state_after_alloc = lambda request, _, tokens: loading.update(
        [request.request_id] if tokens else []
    )
    for name in "rst":
        scheduler.add_request(Request(name, [1] * 40, SamplingParams(max_tokens=1), None))
    for _ in range(100):
        step = scheduler.schedule()
        names = list(step.num_scheduled_tokens)
        output = ModelRunnerOutput(names, sampled_token_ids=[[7] for _ in names])
        output.kv_connector_output = KVConnectorOutput(finished_recving=set(loading))
        loading.clear()
        scheduler.update_from_output(step, output)
    if waiting := scheduler.get_num_unfinished_requests():
        print(f"FAULT: every load has ended, and {waiting} requests still wait after 100 steps")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
