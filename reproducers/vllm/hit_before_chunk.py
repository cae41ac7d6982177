"""vLLM 0.35.0: local attention in chunks of 5 tokens, with blocks of 4, starts and then crashes.

With nothing cached, a prompt of 6 tokens gets a hit of 4 in the null block, although the next token
attends to those 4. No output is corrupted: in the first step, before attention runs,
`make_local_attention_virtual_batches` asserts that the block size divides the chunk size.
Expected: a refusal at start-up, or a hit with every block that its next token sees.
"""

import os
from types import SimpleNamespace

os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.utils import make_local_attention_virtual_batches
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import ChunkedLocalAttentionManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheLayerConfig,
)
from vllm.v1.request import Request


def main() -> int:
    spec = AttentionSpec(block_size=4, num_kv_heads=1, head_size=4, dtype=torch.uint8)
    chunked = ChunkedLocalAttentionManager.config(attention_chunk_size=5)
    try:
        layer = KVCacheLayerConfig(chunked, spec)
        config = KVCacheConfig(8, [], [KVCacheGroup.from_layers({"a": layer})])
        manager = KVCacheManager(config, max_model_len=8, scheduler_block_size=4, hash_block_size=4)
    except (ValueError, NotImplementedError):
        print("ok")  # a refusal
        return 0
    init_none_hash(sha256)
    hasher = get_request_block_hasher(4, sha256)
    request = Request("r", [1, 2, 3, 4, 5, 6], SamplingParams(), None, block_hasher=hasher)
    blocks, hit, _ = manager.get_computed_blocks(request)
    if hit == 0:  # token 4 sees tokens 0 to 3, and they are not cached
        print("ok")
        return 0
    (ids,) = blocks.get_block_ids()
    print(f"FAULT: an empty cache gives a hit of {hit} tokens, in blocks {ids} (0 is null)")
    manager.allocate_slots(request, 6 - hit, hit, blocks)
    batch = SimpleNamespace(  # stands in for CommonAttentionMetadata
        query_start_loc=torch.tensor([0, 6 - hit]),
        query_start_loc_cpu=torch.tensor([0, 6 - hit]),
        seq_lens=torch.tensor([6]),
        block_table_tensor=torch.tensor(manager.get_block_ids("r")),
    )
    try:
        make_local_attention_virtual_batches(5, batch, block_size=4)
    except AssertionError as error:
        print(f"The first step then asserts: {error}")
    return 1


if __name__ == "__main__":
    raise SystemExit(main())
