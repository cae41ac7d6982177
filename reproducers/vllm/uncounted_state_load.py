"""vLLM 0.35.0: a synchronous load of a Mamba state crashes the scheduler in a nearly full pool.

With prefix caching the request takes two blocks: one for the loaded state, and one for the state
after its step. `MambaManager.get_num_blocks_to_allocate` caps its count at one. With one block
free the request is admitted, and `allocate_new_blocks` raises.
Expected: the request waits for a second block.
"""

import logging
import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"  # the CPU platform wants Triton

import torch
from vllm.config import DeviceConfig, KVTransferConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCKS = 3


def main() -> int:
    config = VllmConfig(
        device_config=DeviceConfig("cpu"),
        # It loads all of a prompt but the last token, within the step.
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
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = 4, BLOCKS
    spec = MambaSpec(block_size=4, shapes=((8,),), dtypes=(torch.uint8,))
    layer = MambaManager.layer_config(spec, enable_prefix_caching=True)
    caches = KVCacheConfig(BLOCKS, [], [KVCacheGroup.from_layers({"a": layer})])
    scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), block_size=4)
    init_none_hash(sha256)
    hasher = get_request_block_hasher(4, sha256)
    for name, prompt in {"other": [1], "r": [2, 3, 4, 5, 6]}.items():
        scheduler.add_request(Request(name, prompt, SamplingParams(), None, block_hasher=hasher))
    try:
        scheduler.schedule()
    except ValueError as error:
        print(f"FAULT: schedule raises ValueError: {error}")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
