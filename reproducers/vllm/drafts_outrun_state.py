"""vLLM 0.35.0: after rejected drafts, a Mamba layer's running state falls in the null block.

With prefix caching, the model runner keeps the state in column (tokens - 1) // block_size of the
block table (`preprocess_mamba_align_fused_kernel`). With as many drafts as a block has tokens, a
step can skip a column, which `MambaManager.allocate_new_blocks` fills with the null block. If the
drafts are rejected and the next step has none, that is the state's column.
Expected: a refusal at start-up, or a block of the request's own.
"""

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheLayerConfig, MambaSpec
from vllm.v1.request import Request, RequestStatus


def main() -> int:
    spec = MambaSpec(block_size=2, shapes=((8,),), dtypes=(torch.uint8,))
    try:
        mamba = MambaManager.config(enable_prefix_caching=True, num_speculative_blocks=2)
        group = KVCacheGroup.from_layers({"a": KVCacheLayerConfig(mamba, spec)})
        config = KVCacheConfig(16, [], [group])
        manager = KVCacheManager(config, max_model_len=8, scheduler_block_size=2, hash_block_size=2)
    except (ValueError, NotImplementedError):
        print("ok")  # a refusal
        return 0
    init_none_hash(sha256)
    hasher = get_request_block_hasher(2, sha256)
    request = Request("r", [1, 2], SamplingParams(), None, block_hasher=hasher)
    # The prompt, then a token with two drafts that are both rejected, then a token alone.
    for tokens, drafts in [(2, 0), (1, 2), (1, 0)]:
        manager.new_step_starts()
        assert manager.allocate_slots(request, tokens + drafts) is not None
        request.status = RequestStatus.RUNNING
        request.num_computed_tokens += tokens
        request.append_output_token_ids(7)
    (table,) = manager.get_block_ids("r")
    column = (request.num_computed_tokens - 1) // spec.block_size
    if table[column] == manager.block_pool.null_block.block_id:
        print(f"FAULT: the running state is in column {column} of {table}, which is the null block")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
