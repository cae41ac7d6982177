"""vLLM 0.35.0: with as many drafts as a Mamba block has tokens, two states share one block.

With prefix caching, the model runner keeps a step's first state in column (tokens - 1) //
block_size of the block table, and each draft's in the next. Such a step can skip a column, whose
block `MambaManager.allocate_new_blocks` moves to the table's end. The runner's table only grows,
so it has that block twice. It copies an accepted state that ends a block to the skipped column, and
so overwrites the state of a draft that may be accepted too.
Expected: a refusal at start-up, or a block for each state.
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
        manager = KVCacheManager(
            config, max_model_len=12, scheduler_block_size=2, hash_block_size=2
        )
    except (ValueError, NotImplementedError):
        print("ok")  # a refusal
        return 0
    init_none_hash(sha256)
    hasher = get_request_block_hasher(2, sha256)
    request = Request("r", [1, 2, 3, 4], SamplingParams(), None, block_hasher=hasher)
    table: list[int] = []  # the model runner's
    # The prompt in two chunks, then a token with two drafts.
    for tokens, drafts in [(2, 0), (2, 0), (1, 2)]:
        manager.new_step_starts()
        table += manager.allocate_slots(request, tokens + drafts).get_block_ids()[0]
        used = table[request.num_computed_tokens // spec.block_size :]
        if len(set(used) - {0}) < len(used):
            print(f"FAULT: the columns that a step writes have the blocks {used}")
            return 1
        request.status = RequestStatus.RUNNING
        request.num_computed_tokens += tokens
        if request.num_computed_tokens == request.num_tokens:
            request.append_output_token_ids(7)
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
