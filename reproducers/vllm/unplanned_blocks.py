"""vLLM 0.35.0: a Mamba model passes the start-up check, and then a long prompt never finishes.

`MambaManager.max_allocated_blocks_per_request` counts two states for each group. With async
scheduling, which is the default, a prefill holds three: the step in flight still reads the oldest.
In a pool that `get_kv_cache_configs` just accepts, a lone request preempts itself at its third
chunk. No state was cached on the way, so it starts again from nothing, for ever. Beside full
attention it is preempted too, but a hit there makes it cache a state, and it finishes.
Expected: a refusal at start-up, or a request that finishes.
"""

import logging
import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"  # the CPU platform wants Triton

import torch
from vllm.config import DeviceConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCKS = 3  # the null block and two states


def main() -> int:
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = SimpleNamespace(  # a real one needs a model
        max_model_len=8192,
        original_max_model_len=8192,
        supports_kv_cache_grouping=False,
        runner_type="generate",
        multimodal_config=None,
        skip_tokenizer_init=True,
        **dict.fromkeys(("uses_mrope", "is_encoder_decoder", "is_diffusion"), False),
        **dict.fromkeys(("supports_multimodal_inputs", "return_sampling_mask"), False),
    )
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = 64, BLOCKS
    config.cache_config.kv_cache_layout = "BLHNC"
    spec = MambaSpec(block_size=64, shapes=((8,),), dtypes=(torch.uint8,))
    layers = {"a": MambaManager.layer_config(spec, enable_prefix_caching=True)}
    groups = get_global_kv_cache_groups(config, [layers])
    try:
        (caches,) = get_kv_cache_configs(config, [layers], [BLOCKS * spec.page_size_bytes], groups)
    except ValueError:
        print("ok")  # a refusal
        return 0
    scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), block_size=64)
    init_none_hash(sha256)
    hasher = get_request_block_hasher(64, sha256)
    request = Request("r", [1] * 8000, SamplingParams(max_tokens=1), None, block_hasher=hasher)
    scheduler.add_request(request)
    in_flight = []
    for _ in range(500):  # the engine core's loop
        step = scheduler.schedule()
        sampled = [[7] if request.num_computed_tokens >= request.num_tokens else []]
        output = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled_token_ids=sampled)
        in_flight.append((step, output))
        if len(in_flight) == config.max_concurrent_batches:
            scheduler.update_from_output(*in_flight.pop(0))
    if not request.is_finished():
        print(f"FAULT: no output in 500 steps, and {request.num_preemptions} preemptions")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
