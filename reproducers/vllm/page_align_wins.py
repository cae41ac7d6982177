"""vLLM 0.35.0: `MLAAttentionSpec` overwrites `page_size_padded` when `alignment` pads the content.

The content has 32 bytes, and the given page of 96 is a multiple of the alignment, 24. Yet
`__post_init__` replaces it with 48. Expected: the given page.
"""

import torch
from vllm.v1.kv_cache_interface import MLAAttentionSpec


def main() -> int:
    spec = MLAAttentionSpec(
        block_size=4,
        num_kv_heads=1,
        head_size=8,
        dtype=torch.uint8,
        alignment=24,
        page_size_padded=96,
    )
    if spec.page_size_bytes != 96:
        print(f"FAULT: page_size_padded=96 gives a page of {spec.page_size_bytes} bytes")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
