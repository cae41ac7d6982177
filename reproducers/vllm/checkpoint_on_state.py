"""vLLM 0.35.0: with drafts, a prefill checkpoint in mid-prompt lands on the running Mamba state.

Under the default retention, `MambaManager` gives a checkpoint a block only in a prompt's last
chunk, but the metadata builders ask for one in every chunk. In the model runner's table, which only
grows, that column can still have a draft's block, which the manager has moved to the column of the
running state. The layer writes the checkpoint's convolution window after the chunk's own, so the
next chunk starts from the wrong one.
Expected: no checkpoint, or one in a block of its own.
"""

import torch
from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.request import Request, RequestStatus

BLOCK = 1024
CHUNK = 2 * BLOCK


def main() -> int:
    layer = MambaManager.layer_config(
        MambaSpec(block_size=BLOCK, shapes=((8,),), dtypes=(torch.uint8,)),
        enable_prefix_caching=True,
        num_speculative_blocks=1,
        num_prefill_checkpoint_blocks=1,
        prefill_checkpoint_alignment=64,
    )
    groups = [KVCacheGroup.from_layers({"a": layer})]
    config = KVCacheConfig(16, [], groups, prefix_cache_retention_interval=0)
    manager = KVCacheManager(
        config, max_model_len=4 * CHUNK, scheduler_block_size=BLOCK, hash_block_size=BLOCK
    )
    init_none_hash(sha256)
    hasher = get_request_block_hasher(BLOCK, sha256)
    request = Request("r", [1] * 3 * CHUNK, SamplingParams(), None, block_hasher=hasher)
    table: list[int] = []  # the model runner's
    for end in (CHUNK, 2 * CHUNK):
        manager.new_step_starts()
        table += manager.allocate_slots(request, CHUNK).get_block_ids()[0]
        request.status, request.num_computed_tokens = RequestStatus.RUNNING, end
        [offset], [column] = compute_mamba_prefill_checkpoints(
            [end], [CHUNK], BLOCK, BLOCK, 64, BLOCK, 0
        )
        if offset and table[column] == table[end // BLOCK - 1]:
            print(f"FAULT: the checkpoint in column {column} of {table} is on the running state")
            return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
