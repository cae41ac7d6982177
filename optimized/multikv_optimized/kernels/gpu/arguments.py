"""The arguments that describe a cache to a kernel. Their strides count numbers, not bytes."""

from typing import Any

import torch
from torch import Tensor

from multikv_contract import Unsupported
from multikv_optimized.kernels.floats import LAYOUTS
from multikv_optimized.kernels.geometry import Rows, States

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def raw(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype in _FP8 else tensor


def pages(cache: Rows | States) -> dict[str, Any]:
    """The arguments with which every kernel reads a cache."""
    size, data = cache.dtype.itemsize, cache.data
    strides = (cache.row_stride, cache.head_stride) if isinstance(cache, Rows) else ()
    if any(bytes_ % size for bytes_ in (data.storage_offset(), cache.block_stride, *strides)):
        raise Unsupported(f"{cache.name}: its pages or rows do not start at multiples of {size}")
    return {
        "data": raw(data[: len(data) // size * size].view(cache.dtype)),
        "block_stride": cache.block_stride // size,
        "FP8": LAYOUTS[cache.dtype].mantissa if cache.dtype in _FP8 else 0,
    }


def writing(cache: Rows | States) -> dict[str, int]:
    """The further arguments of a kernel that writes a cache."""
    where = cache.paged_by if isinstance(cache, Rows) else cache.addressing
    overflow = LAYOUTS[cache.dtype].overflow if cache.dtype in _FP8 else 0
    return {"num_blocks": where.num_blocks, "OVERFLOW": overflow}


def page_heads(cache: Rows) -> dict[str, int]:
    size = cache.dtype.itemsize
    return {
        "HEADS": cache.heads,
        "ROW_STRIDE": cache.row_stride // size,
        "HEAD_STRIDE": cache.head_stride // size,
    }
