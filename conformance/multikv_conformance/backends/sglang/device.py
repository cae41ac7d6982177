"""What stands for a GPU while SGLang's loop turns.

Its Triton kernels would take most of the time in the interpreter, so they run only when asked for.
"""

from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.managers import overlap_utils
from sglang.srt.mem_cache import allocation


def patches(*, triton: bool) -> list[Any]:
    pinning = patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor)
    if triton:
        return [pinning]
    return [
        pinning,
        patch.object(allocation, "assign_req_to_token_pool_func", _assign),
        patch.object(overlap_utils, "gather_spec_extras", _gather),
    ]


def _assign(rows: Any, table: Any, starts: Any, ends: Any, slots: Any, _: int) -> None:
    parts = slots.split((ends - starts).tolist())
    for row, start, part in zip(rows.tolist(), starts.tolist(), parts, strict=True):
        table[row, start : start + len(part)] = part


def _gather(rows: Any, *buffers: Any) -> list[Any]:
    return [None if buffer is None else buffer[rows] for buffer in buffers]
