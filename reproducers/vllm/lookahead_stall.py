"""vLLM 0.35.0: with multi-module MTP and Mamba prefix caching, a prefill stops for good.

Another request leaves this one a budget of one block, and its prompt is one token longer.
`Scheduler._reserve_prefill_lookahead` ends the chunk a token early, inside the block. From then on
`_mamba_block_aligned_split` cuts each chunk at the block's end, which is too near the prompt's end
for `_reserve_prefill_lookahead`. That leaves no token, however large the budget.
Expected: a refusal at start-up, or a prefill that finishes.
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
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

PROMPTS = {"other": 1600, "r": 513}  # the budget is 2048


def main() -> int:
    drafts = SpeculativeConfig(method="ngram", num_speculative_tokens=2)
    config = VllmConfig(device_config=DeviceConfig("cpu"), speculative_config=drafts)
    config.model_config = SimpleNamespace(  # a real one needs a model
        max_model_len=4096,
        runner_type="generate",
        multimodal_config=None,
        skip_tokenizer_init=True,
        **dict.fromkeys(("uses_mrope", "is_encoder_decoder", "is_diffusion"), False),
        **dict.fromkeys(("supports_multimodal_inputs", "return_sampling_mask"), False),
    )
    checkpoint = SimpleNamespace(hf_config=SimpleNamespace(n_predict=2, model_type="mtp"))
    drafts.method, drafts.draft_model_config = "mtp", checkpoint  # set late, so that none is loaded
    config.num_hash_lookahead_tokens = drafts.speculator_config.num_hash_lookahead_tokens
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = 512, 64
    spec = AttentionSpec(block_size=512, num_kv_heads=1, head_size=4, dtype=torch.uint8)
    state = MambaSpec(block_size=512, shapes=((8,),), dtypes=(torch.uint8,))
    mamba = MambaManager.layer_config(state, enable_prefix_caching=True, num_speculative_blocks=2)
    layers = {"a": FullAttentionManager.layer_config(spec), "b": mamba}
    groups = [KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]
    caches = KVCacheConfig(64, [], groups)
    scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), block_size=512)
    init_none_hash(sha256)
    hasher = get_request_block_hasher(512, sha256, config.num_hash_lookahead_tokens)
    params = SamplingParams(max_tokens=1)
    for name, length in PROMPTS.items():
        scheduler.add_request(Request(name, [length] * length, params, None, block_hasher=hasher))
    for _ in range(100):
        step = scheduler.schedule()
        names = list(step.num_scheduled_tokens)
        sampled = [[] if scheduler.requests[name].is_prefill_chunk else [7] for name in names]
        scheduler.update_from_output(step, ModelRunnerOutput(names, sampled_token_ids=sampled))
    if request := scheduler.requests.get("r"):
        done, length = request.num_computed_tokens, request.num_tokens
        print(f"FAULT: after 100 steps the prefill is at {done} of {length} tokens")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
