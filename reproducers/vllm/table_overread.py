"""vLLM 0.35.0: unified attention reads past the end of a block table.

It loads the block ids of a whole tile of 32 tokens with no mask. A request of 16 tokens, in a table
of one column, makes it read a second column. The id is not used, so no result is wrong.
Expected: no load outside the table. This runs in Triton's interpreter.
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
    cache, query = torch.randn(2, 16, 1, 32), torch.randn(1, 1, 32)
    out, memory = torch.empty_like(query), torch.tensor([[1, 0]], dtype=torch.int32)
    table, beyond = memory[:, :1], memory[:, 1:].data_ptr()
    load, strays = builder.create_masked_load, []

    def watched(pointers: Any, mask: Any, *others: Any) -> Any:
        strays.append((pointers.data[mask.data] == beyond).any())
        return load(pointers, mask, *others)

    with mock.patch.object(builder, "create_masked_load", watched):
        unified_attention(
            q=query,
            k=cache,
            v=cache,
            out=out,
            cu_seqlens_q=torch.tensor([0, len(query)], dtype=torch.int32),
            max_seqlen_q=len(query),
            seqused_k=torch.tensor([16], dtype=torch.int32),
            max_seqlen_k=16,
            softmax_scale=1.0,
            causal=True,
            window_size=(-1, -1),
            block_table=table,
            softcap=0,
            q_descale=None,
            k_descale=None,
            v_descale=None,
        )
    print("FAULT: column 1 of a table with one column was read" if any(strays) else "ok")
    return int(any(strays))


if __name__ == "__main__":
    raise SystemExit(main())
