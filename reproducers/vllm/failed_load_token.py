"""vLLM 0.35.0: a request whose synchronous load failed runs a token that it never had.

Under the policy `recompute`, `update_from_output` drops the token that the failed step sampled, and
`AsyncScheduler` keeps its placeholder. So the prompt is computed again with one token more. For a
placeholder the model runner takes its last sample, which came from the failed load.
Expected: only the prompt runs again.
"""

import logging
import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"  # the CPU platform wants Triton

import torch
from vllm.config import CacheConfig, DeviceConfig, KVTransferConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCKS = 8  # far more than it needs


def main() -> int:
    config = VllmConfig(
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=4, enable_prefix_caching=False),
        kv_transfer_config=KVTransferConfig(kv_connector="DecodeBenchConnector", kv_role="kv_both"),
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
    config.kv_transfer_config.kv_load_failure_policy = "recompute"
    spec = AttentionSpec(block_size=4, num_kv_heads=1, head_size=4, dtype=torch.uint8)
    group = KVCacheGroup.from_layers({"a": FullAttentionManager.layer_config(spec)})
    caches = KVCacheConfig(BLOCKS, [], [group])
    scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), block_size=4)
    # The connector loads all of a prompt but the last token, within the step.
    scheduler.add_request(Request("r", [1, 2, 3, 4, 5], SamplingParams(max_tokens=1), None))
    step = scheduler.schedule()
    output = ModelRunnerOutput(["r"], sampled_token_ids=[[7]])
    first = step.scheduled_new_reqs[0].block_ids[0][0]
    output.kv_connector_output = KVConnectorOutput(invalid_block_ids={first})
    scheduler.update_from_output(step, output)
    tokens = scheduler.schedule().num_scheduled_tokens["r"]
    known = scheduler.requests["r"].num_tokens
    if tokens > known:
        print(f"FAULT: {tokens} tokens are scheduled for a request of {known}, with none in flight")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
