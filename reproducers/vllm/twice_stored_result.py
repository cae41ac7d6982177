"""vLLM 0.35.0: with 7 query heads to a group, two programs of unified attention store one result.

A program has 16 rows and advances by 16 // 7 = 2 tokens. Its last two rows are heads of the next
program's first token, and no mask drops them. Both compute the same sum, so no result is wrong.
Expected: one program for each result. This runs in Triton's interpreter.
"""

import os
from typing import Any
from unittest import mock

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")  # the latter keeps Triton on
os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
from triton.runtime.interpreter import interpreter_builder as builder
from vllm.v1.attention.ops.triton_unified_attention import unified_attention


def main() -> int:
    cache, query = torch.randn(2, 32, 1, 32), torch.randn(4, 7, 32)
    out, table = torch.empty_like(query), torch.tensor([[1]], dtype=torch.int32)
    store, programs = builder.create_masked_store, []

    def watched(pointers: Any, values: Any, mask: Any, *others: Any) -> Any:
        if (pointers.data[mask.data] == out[2, 0].data_ptr()).any():
            programs.append(builder.grid_idx)
        return store(pointers, values, mask, *others)

    with mock.patch.object(builder, "create_masked_store", watched):
        unified_attention(
            q=query,
            k=cache,
            v=cache,
            out=out,
            cu_seqlens_q=torch.tensor([0, len(query)], dtype=torch.int32),
            max_seqlen_q=len(query),
            seqused_k=torch.tensor([4], dtype=torch.int32),
            max_seqlen_k=4,
            softmax_scale=1.0,
            causal=True,
            window_size=(-1, -1),
            block_table=table,
            softcap=0,
            q_descale=None,
            k_descale=None,
            v_descale=None,
        )
    print(f"FAULT: programs {programs} store token 2, head 0" if len(programs) > 1 else "ok")
    return int(len(programs) > 1)


if __name__ == "__main__":
    raise SystemExit(main())
