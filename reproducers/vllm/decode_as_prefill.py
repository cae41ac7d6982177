"""vLLM 0.35.0: a Mamba2 decode without drafts can run as a prefill, and lose its accepted drafts.

`sort_batch_req_ids` puts a prefill of exactly `decode_query_len` tokens before a decode of one
token. `split_decodes_and_prefills`, as the Mamba builders call it, takes all rows after a prefill
for prefills. Their kernels read the state in the first column, and ignore `num_accepted_tokens`.
Expected: the decode comes first, and is run as one.
"""

import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "empty"

import torch
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids

DRAFTS = 2


def main() -> int:
    tokens = {"decode": 1, "prefill": 1 + DRAFTS}
    order = sort_batch_req_ids(tokens, {}, 1 + DRAFTS)
    batch = SimpleNamespace(
        max_query_len=max(tokens.values()),
        num_reqs=len(order),
        num_actual_tokens=sum(tokens.values()),
        query_start_loc_cpu=torch.tensor([0, *(tokens[name] for name in order)]).cumsum(0),
        is_prefilling=torch.tensor([name == "prefill" for name in order]),
    )
    decodes, *_ = split_decodes_and_prefills(
        batch, 1 + DRAFTS, treat_short_extends_as_decodes=False
    )
    if not decodes:
        print(f"FAULT: the batch {order} is run as two prefills")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
