"""The shapes of the kernels' tiles.

They depend on a cache's geometry and on whether a step is a decode, never on the device: what the
interpreter runs and the compiler checks is what a GPU launches.
"""

from typing import Any

import torch
import triton.language as tl

from multikv_optimized.kernels.batch import power_of_two
from multikv_optimized.kernels.geometry import Rows

NUMBERS = 2048
"""What one program of a kernel that only moves numbers takes."""
PROGRAMS = 264
"""Enough programs to fill a large GPU twice."""
SEGMENTS_FROM = 32
"""The length of a step's longest chunk from which the delta rule is chunked."""


def ceil_div(number: int, unit: int) -> int:
    return -(-number // unit)


def _side(number: int) -> int:
    """A side of a matrix product, which is at least 16."""
    return max(power_of_two(number), 16)


def _clamp(number: int, least: int, most: int) -> int:
    return max(least, min(number, most))


def flat(width: int) -> tuple[int, int]:
    """The rows and columns of a tile over rows of this width."""
    columns = min(power_of_two(width), NUMBERS)
    return NUMBERS // columns, columns


def pooling(members: int, channels: int) -> dict[str, int]:
    together = min(power_of_two(members), 16)
    columns = min(power_of_two(channels), NUMBERS // together, 512)
    return {"RUNS": NUMBERS // (together * columns), "MEMBERS": together, "COLUMNS": columns}


def _dot_dtype(pages: torch.dtype, queries: torch.dtype) -> Any:
    """The narrowest dtype that holds the pages' numbers, and suits the queries."""
    if queries == torch.float16 and (pages == torch.float16 or pages.itemsize == 1):
        return tl.float16
    return tl.bfloat16 if pages == torch.bfloat16 or pages.itemsize == 1 else tl.float32


def attention(
    cache: Rows, queries: torch.dtype, group: int, value_dim: int, one_token: bool
) -> dict[str, Any]:
    dot = _dot_dtype(cache.dtype, queries)
    native = (dot, queries) in ((tl.bfloat16, torch.bfloat16), (tl.float16, torch.float16))
    values = _side(value_dim)
    front = max(_side(cache.key_dim + 1) // 2, 16 if cache.value_dim else values)
    back = _side(cache.key_dim - front) if cache.key_dim > front else 0
    if cache.value_dim is None:
        values = front
    widest = max(front, values)
    most = _clamp((32768 if native else 4096) // widest, 16, 64)
    group_tile = min(power_of_two(group), most)
    count = max(group_tile, 16) if one_token else most
    return {
        "DOT": dot,
        "QUERY_TERMS": 1 if native else 3,
        "WEIGHT_TERMS": 2 if native else 3,
        "QUERIES": count,
        "GROUP_TILE": group_tile,
        "ROWS": _clamp((8192 if dot != tl.float32 else 2048) // widest, 16, 64),
        "FRONT": front,
        "BACK": back,
        "VALUES": values,
        "num_warps": 8 if count * widest >= 8192 else 4,
        "num_stages": 3 if dot != tl.float32 else 2,
    }


def splits(cache: Rows, programs: int, rows: int, part_bytes: int) -> int:
    """Enough to fill a GPU, as long as a split's result is small beside the rows that it reads."""
    least_rows = max(256, 8 * part_bytes // (cache.head_width * cache.dtype.itemsize))
    return _clamp(rows // least_rows, 1, max(PROGRAMS // programs, 1))


def scoring(cache: Rows, heads: int, dim: int, one_token: bool) -> dict[str, Any]:
    head_tile, columns = power_of_two(heads), _side(dim)
    queries = 16 if one_token else _clamp(8192 // columns, 16, 256)
    return {
        "DOT": _dot_dtype(cache.dtype, torch.float32),
        "TOKENS": max(queries // head_tile, 1),
        "HEAD_TILE": head_tile,
        "ROWS": 32,
        "COLUMNS": columns,
        "num_warps": 8,
        "num_stages": 2,
    }


def ranking(room: int) -> dict[str, int]:
    rows = 32 if room <= 128 else 512
    return {"TOKENS": 512 // rows, "ROWS": rows, "num_warps": 8}


def delta_steps(heads: int, key_dim: int, value_dim: int) -> dict[str, int]:
    keys = power_of_two(key_dim)
    values = _clamp(4096 // keys, 1, power_of_two(value_dim))
    head_tile = _clamp(4096 // (keys * values), 1, power_of_two(heads))
    return {"HEAD_TILE": head_tile, "KEYS": keys, "VALUES": values}


def delta_segments(key_dim: int, value_dim: int) -> dict[str, int]:
    keys = _side(key_dim)
    tokens = 32 if keys <= 32 else 16
    return {"TOKENS": tokens, "KEYS": keys, "VALUES": min(_side(value_dim), 32), "num_warps": 8}
