"""vLLM 0.35.0: with multi-module MTP and no full attention, the search for a hit raises.

A block's hash covers the drafter's lookahead, so it exists only once those tokens do. With a
lookahead of two or more, `get_computed_blocks` can ask for a longer hit than there are hashes.
`find_longest_cache_hit` of sliding windows, of chunks and of Mamba then indexes past the last one.
That of full attention does not, and it goes first and limits the others.
Expected: a hit of no tokens.
"""

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.request import Request

LOOKAHEAD = 2


def main() -> int:
    spec = AttentionSpec(block_size=4, num_kv_heads=1, head_size=4, dtype=torch.uint8)
    layer = SlidingWindowManager.layer_config(spec, sliding_window=4)
    manager = KVCacheManager(
        KVCacheConfig(8, [], [KVCacheGroup.from_layers({"a": layer})]),
        max_model_len=8,
        scheduler_block_size=4,
        hash_block_size=4,
        num_hash_lookahead_tokens=LOOKAHEAD,
    )
    init_none_hash(sha256)
    hasher = get_request_block_hasher(4, sha256, LOOKAHEAD)
    request = Request("r", [1, 2, 3, 4, 5], SamplingParams(), None, block_hasher=hasher)
    try:
        manager.get_computed_blocks(request)
    except IndexError as error:
        print(f"FAULT: a prompt of 5 tokens, with no hash yet, raises IndexError: {error}")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
