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
WARPS = 132 * 8
"""What fills an H100, given the registers that attention takes."""
_LEAST_ROWS = 256
_ROWS_OVER_EXTRA = 11
"""A split of attention reads at least this many bytes of rows for each other byte that it moves."""
SEGMENTS_FROM = 32
"""The length of a step's longest chunk from which the delta rule is chunked."""
SEGMENT = 16
DELTA_SOLVE = {"TOKENS": SEGMENT, "KEYS": 16}


def _side(number: int) -> int:
    """A side of a matrix product, which is at least 16."""
    return max(power_of_two(number), 16)


def _clamp(number: int, least: int, most: int) -> int:
    return max(least, min(number, most))


def flat(width: int) -> tuple[int, int]:
    """The rows and columns of a tile over rows of this width."""
    columns = min(power_of_two(width), NUMBERS)
    return NUMBERS // columns, columns


def convolution(channels: int) -> tuple[int, int]:
    """The tokens and channels of a tile. Its tokens share their weights, and most of their taps."""
    columns = min(power_of_two(channels), 256)
    return NUMBERS // 2 // columns, columns


def pooling(members: int, channels: int) -> dict[str, int]:
    together = min(power_of_two(members), 16)
    columns = min(power_of_two(channels), NUMBERS // together, 512)
    runs = NUMBERS // (together * columns)
    return {"RUNS": runs, "MEMBERS": together, "COLUMNS": columns, "num_warps": 8}


def _dot_dtype(pages: torch.dtype, queries: torch.dtype) -> Any:
    """The narrowest dtype that holds the pages' numbers, and suits the queries."""
    if queries == torch.float16 and (pages == torch.float16 or pages.itemsize == 1):
        return tl.float16
    return tl.bfloat16 if pages == torch.bfloat16 or pages.itemsize == 1 else tl.float32


def _stages(dot: Any, lookups: int) -> int:
    """Triton shares its stages among loads that depend on each other: these keep two in flight."""
    return 1 + (lookups + 1) * (1 if dot == tl.float32 else 2)


def attention(
    cache: Rows, queries: torch.dtype, group: int, value_dim: int, one_token: bool, selects: bool
) -> dict[str, Any]:
    dot = _dot_dtype(cache.dtype, queries)
    native = (dot, queries) in ((tl.bfloat16, torch.bfloat16), (tl.float16, torch.float16))
    values = _side(value_dim)
    front = max(_side(cache.key_dim + 1) // 2, 16 if cache.value_dim else values)
    if cache.value_dim is None:
        values = front
    widest = max(front, values)
    back = _side(cache.key_dim - front) if cache.key_dim > front else 0
    if dot == tl.float32 and cache.key_dim > 128:
        front, back = 64, 0  # without tensor cores, each thread holds a whole side of a product
    most = _clamp((32768 if native else 2048) // widest, 16, 64)
    group_tile = min(power_of_two(group), most)
    count = max(group_tile, 16) if one_token else most
    rows = _clamp(2048 // widest, 16, 64) if dot == tl.float32 else _clamp(8192 // widest, 32, 64)
    if cache.dtype.itemsize == 1 and count == 64:
        rows = 32  # bytes are widened in registers, beside the sums
    return {
        "DOT": dot,
        "QUERY_TERMS": 1 if native else 3,
        "WEIGHT_TERMS": 2 if native else 3,
        "QUERIES": count,
        "GROUP_TILE": group_tile,
        "ROWS": rows,
        "FRONT": front,
        "BACK": back,
        "VALUES": values,
        "num_warps": 4 if native and count * widest <= 4096 else 8,
        "num_stages": _stages(dot, 1 + selects),
    }


def least_rows(cache: Rows, queries: int, query_itemsize: int, value_dim: int) -> int:
    """The rows that pay for a split: it reads the queries, and its part is written and read."""
    extra = queries * (cache.key_dim * query_itemsize + 2 * 4 * (value_dim + 2))
    return max(_LEAST_ROWS, _ROWS_OVER_EXTRA * extra // (cache.head_width * cache.dtype.itemsize))


def splits(warps: int, rows: int, least: int = _LEAST_ROWS) -> int:
    """Enough to fill a GPU, as long as each has the least rows."""
    return _clamp(rows // least, 1, max(WARPS // warps, 1))


def scoring(cache: Rows, heads: int, dim: int, one_token: bool) -> dict[str, Any]:
    head_tile, columns = power_of_two(heads), _side(dim)
    dot = _dot_dtype(cache.dtype, torch.float32)
    queries = _clamp((2048 if dot == tl.float32 else 8192) // columns, 16, 128)
    return {
        "DOT": dot,
        "TOKENS": max((16 if one_token else queries) // head_tile, 1),
        "HEAD_TILE": head_tile,
        "ROWS": 32 if dot == tl.float32 else 64,
        "COLUMNS": columns,
        "num_warps": 8,
        "num_stages": _stages(dot, 1),
    }


def ranking(room: int) -> dict[str, int]:
    rows = 32 if room <= 128 else 512
    return {"TOKENS": 512 // rows, "ROWS": rows, "num_warps": 16}


def delta_steps(heads: int, key_dim: int, value_dim: int) -> dict[str, int]:
    keys = power_of_two(key_dim)
    values = _clamp(4096 // keys, 1, power_of_two(value_dim))
    head_tile = _clamp(4096 // (keys * values), 1, power_of_two(heads))
    return {"HEAD_TILE": head_tile, "KEYS": keys, "VALUES": values}


def delta_segments(key_dim: int, value_dim: int) -> dict[str, int]:
    keys, values = _side(key_dim), min(_side(value_dim), 64)
    warps = 8 if keys * values > 1024 else 4
    return {"TOKENS": SEGMENT, "KEYS": keys, "VALUES": values, "num_warps": warps, "num_stages": 1}
