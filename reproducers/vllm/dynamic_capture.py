"""vLLM 0.35.0: a Mamba2 model cannot start with a number of drafts that depends on the batch.

`get_decode_cudagraph_query_lens` asks for a full graph for each number of drafts in
`num_speculative_tokens_per_batch_size`. `build_for_cudagraph_capture` of the Mamba builders
asserts that a captured batch has the largest.
Expected: a graph for each, or piecewise graphs for the smaller ones.
"""

import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadataBuilder

DRAFTS = 2


def main() -> int:
    config = SimpleNamespace(  # a real one needs a model
        scheduler_config=SimpleNamespace(max_num_seqs=4),
        num_speculative_tokens=DRAFTS,
        speculative_config=SimpleNamespace(
            uses_dynamic_speculative_decoding=lambda: True,
            num_speculative_tokens_per_batch_size=[(1, 2, DRAFTS), (3, 4, 1)],
        ),
    )
    builder = SimpleNamespace(
        num_spec_tokens=DRAFTS, decode_cudagraph_max_bs=4, build=lambda *_, **__: None
    )
    for length in VllmConfig.get_decode_cudagraph_query_lens(config, 1 + DRAFTS):
        starts = torch.tensor([0, length])
        batch = SimpleNamespace(max_query_len=length, num_reqs=1, query_start_loc=starts)
        try:
            Mamba2AttentionMetadataBuilder.build_for_cudagraph_capture(builder, batch)
        except AssertionError:
            print(f"FAULT: the capture of {length} tokens for each request fails an assertion")
            return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
