"""vLLM 0.35.0: a slot past 2**31 wraps in the V2 model runner.

`_compute_slot_mappings_kernel` multiplies a block id by the block size, and both are int32. The
slot mapping is int64, but by then the product is negative, so the token is taken for padding and
never written; past 2**32 it lands in another block.
Expected: block id * block size + offset.
"""

import os

os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_TARGET_DEVICE": "empty"}

import torch
from vllm.v1.worker.gpu.block_table import _compute_slot_mappings_kernel

BLOCK_SIZE, BLOCK = 256, 2**23


def main() -> int:
    table, slots = torch.tensor([[BLOCK]], dtype=torch.int32), torch.zeros(1, 1, dtype=torch.int64)
    _compute_slot_mappings_kernel[(1, 2)](
        max_num_tokens=1,
        idx_mapping=torch.tensor([0]),
        query_start_loc=torch.tensor([0, 1], dtype=torch.int32),
        pos=torch.tensor([0]),
        block_table_ptrs=torch.tensor([table.data_ptr()], dtype=torch.uint64),
        block_table_strides=torch.tensor([1]),
        block_sizes=torch.tensor([BLOCK_SIZE], dtype=torch.int32),
        slot_mapping_enabled=torch.tensor([True]),
        dcp_sharded=torch.tensor([True]),
        slot_mappings_ptr=slots,
        slot_mappings_stride=1,
        cp_rank=0,
        CP_SIZE=1,
        CP_INTERLEAVE=1,
        PAD_ID=-1,
        TRITON_BLOCK_SIZE=16,
    )
    if int(slots) != BLOCK * BLOCK_SIZE:
        print(f"FAULT: the first token of block {BLOCK} gets the slot {int(slots)}")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
