"""vLLM 0.35.0: with a scale for each token and head, a window returns NaN from a block behind it.

Token 20 sees a window of 4 tokens, whose tile begins in the block before. The kernel zeroes the
values outside the window, but multiplies their weights of 0 by their scales, whatever those are.
Expected: a result that does not depend on that block. This runs in Triton's interpreter.
"""

import os

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")  # the latter keeps Triton on
os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode


def main() -> int:
    cache, query = torch.ones(2, 16, 1, 32, dtype=torch.int8), torch.randn(1, 1, 32)
    scales = torch.ones(2, 16, 1)
    scales[0] = torch.nan  # the null block, which stands for every freed one
    out, table = torch.empty_like(query), torch.tensor([[0, 1]], dtype=torch.int32)
    unified_attention(
        q=query,
        k=cache,
        v=cache,
        out=out,
        cu_seqlens_q=torch.tensor([0, len(query)], dtype=torch.int32),
        max_seqlen_q=len(query),
        seqused_k=torch.tensor([21], dtype=torch.int32),
        max_seqlen_k=21,
        softmax_scale=1.0,
        causal=True,
        window_size=(3, 0),
        block_table=table,
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        kv_quant_mode=KVQuantMode.INT8_PER_TOKEN_HEAD,
        k_scale_cache=scales,
        v_scale_cache=scales,
    )
    is_wrong = bool(out.isnan().any())
    print("FAULT: the result is NaN" if is_wrong else "ok")
    return int(is_wrong)


if __name__ == "__main__":
    raise SystemExit(main())
