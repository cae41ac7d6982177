"""vLLM 0.35.0: a streaming session's next turn starts from a Mamba state that has run ahead.

With async scheduling, which is the default, the step after a stop token is already in flight, and
it updates the state in place. `Scheduler._handle_stopped_request` takes back that step's token but
keeps the block, so the next turn goes on from a state that has also seen the stop token. The model
runner does not undo it: `MambaHybridModelState.add_request` takes the block as it is.
Expected: a refusal, or a turn that starts from the state of exactly its computed tokens.
"""

import logging
import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"  # the CPU platform wants Triton

import torch
from vllm.config import DeviceConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

STOP = 9


def main() -> int:
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = SimpleNamespace(  # a real one needs a model
        max_model_len=64,
        runner_type="generate",
        multimodal_config=None,
        skip_tokenizer_init=True,
        **dict.fromkeys(("uses_mrope", "is_encoder_decoder", "is_diffusion"), False),
        **dict.fromkeys(("supports_multimodal_inputs", "return_sampling_mask"), False),
    )
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = 16, 8
    spec = MambaSpec(block_size=16, shapes=((8,),), dtypes=(torch.uint8,))
    layer = MambaManager.layer_config(spec, enable_prefix_caching=True)
    caches = KVCacheConfig(8, [], [KVCacheGroup.from_layers({"a": layer})])
    scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), block_size=16)
    init_none_hash(sha256)
    hasher = get_request_block_hasher(16, sha256)
    params = SamplingParams(max_tokens=8, stop_token_ids=[STOP])
    scheduler.add_request(Request("r", [1, 2], params, None, block_hasher=hasher, resumable=True))
    # The engine core starts the second step before it has the first one's token.
    steps = [scheduler.schedule() for _ in range(config.max_concurrent_batches)]
    seen = sum(step.total_num_scheduled_tokens for step in steps)
    for step in steps:
        names = list(step.num_scheduled_tokens)
        scheduler.update_from_output(step, ModelRunnerOutput(names, sampled_token_ids=[[STOP]]))
    scheduler.add_request(Request("r", [3, 4], params, None, block_hasher=hasher, resumable=True))
    (first,), (second,) = steps[0].scheduled_new_reqs, scheduler.schedule().scheduled_new_reqs
    start = second.num_computed_tokens
    if second.block_ids == first.block_ids and 0 < start < seen:
        print(f"FAULT: the next turn goes on after {start} tokens, from the state after {seen}")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
