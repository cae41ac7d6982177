"""vLLM 0.35.0: with a draft model and a budget of one Mamba block, a prefill never starts.

A draft model takes one slot of max_num_batched_tokens, so a chunk is at most a token short of a
block. `Scheduler._mamba_block_aligned_split` overlooks that slot: it finds that a whole block fits
the budget, and rounds the chunk down to nothing. A budget one smaller or one larger works.
Expected: a refusal at start-up, or a chunk that ends inside the block.
"""

import logging
import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"  # the CPU platform wants Triton

import torch
from vllm.config import DeviceConfig, SpeculativeConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCK = 2048  # the default budget


def main() -> int:
    drafts = SpeculativeConfig(method="ngram", num_speculative_tokens=1)
    config = VllmConfig(device_config=DeviceConfig("cpu"), speculative_config=drafts)
    config.model_config = SimpleNamespace(  # a real one needs a model
        max_model_len=4096,
        runner_type="generate",
        multimodal_config=None,
        skip_tokenizer_init=True,
        **dict.fromkeys(("uses_mrope", "is_encoder_decoder", "is_diffusion"), False),
        **dict.fromkeys(("supports_multimodal_inputs", "return_sampling_mask"), False),
    )
    drafts.method = "draft_model"  # set late, so that none is loaded
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = BLOCK, 64
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=4, dtype=torch.uint8)
    state = MambaSpec(block_size=BLOCK, shapes=((8,),), dtypes=(torch.uint8,))
    mamba = MambaManager.layer_config(state, enable_prefix_caching=True, num_speculative_blocks=1)
    layers = {"a": FullAttentionManager.layer_config(spec), "b": mamba}
    groups = [KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]
    caches = KVCacheConfig(64, [], groups)
    scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), block_size=BLOCK)
    init_none_hash(sha256)
    hasher = get_request_block_hasher(BLOCK, sha256)
    scheduler.add_request(Request("r", [1] * BLOCK, SamplingParams(), None, block_hasher=hasher))
    if not any(scheduler.schedule().total_num_scheduled_tokens for _ in range(100)):
        print("FAULT: 100 steps schedule no token of the only request")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
