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
MOST_KEPT = 4096
"""The largest k of a selection for which a program's registers hold twice as many ranks."""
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


def _is_native(dot: Any, queries: torch.dtype) -> bool:
    """Whether the tensor cores take the queries as they are."""
    return (dot, queries) in ((tl.bfloat16, torch.bfloat16), (tl.float16, torch.float16))


def _stages(dot: Any, lookups: int) -> int:
    """Triton shares its stages among loads that depend on each other: these keep two in flight."""
    return 1 + (lookups + 1) * (1 if dot == tl.float32 else 2)


def attention(
    cache: Rows,
    queries: torch.dtype,
    results: torch.dtype,
    group: int,
    value_dim: int,
    one_token: bool,
    selects: bool,
) -> dict[str, Any]:
    dot = _dot_dtype(cache.dtype, queries)
    native = _is_native(dot, queries)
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
        "WEIGHT_TERMS": results.itemsize // 2 if native else 3,
        "QUERIES": count,
        "GROUP_TILE": group_tile,
        "ROWS": rows,
        "FRONT": front,
        "BACK": back,
        "VALUES": values,
        "num_warps": 4 if native and count * widest <= 4096 else 8,
        "num_stages": _stages(dot, 1 + selects),
    }


def merging(parts: int, value_dim: int) -> dict[str, int]:
    """`parts` is a token's, on average. The more there are, the more programs share a result."""
    together = 4 if parts <= 8 else 32
    values = min(power_of_two(value_dim), 128)
    queries = 2 * NUMBERS // (together * values)
    return {"QUERIES": queries, "PARTS": together, "VALUES": values, "num_warps": 8}


def scoring(
    cache: Rows, queries: torch.dtype, heads: int, dim: int, one_token: bool
) -> dict[str, Any]:
    head_tile, columns = power_of_two(heads), _side(dim)
    dot = _dot_dtype(cache.dtype, queries)
    count = _clamp((2048 if dot == tl.float32 else 8192) // columns, 16, 128)
    return {
        "DOT": dot,
        "QUERY_TERMS": 1 if _is_native(dot, queries) else 3,
        "TOKENS": max((16 if one_token else count) // head_tile, 1),
        "HEAD_TILE": head_tile,
        "ROWS": 32 if dot == tl.float32 else 64,
        "COLUMNS": columns,
        "num_warps": 8,
        "num_stages": _stages(dot, 1),
    }


def ranking(k: int) -> dict[str, int]:
    """A round keeps an eighth of its ranks or less, where registers allow."""
    rows = _clamp(8 * power_of_two(k), 128, 2 * MOST_KEPT)
    warps = 8 if rows > MOST_KEPT else 16  # fewer threads have more registers each
    return {"TOKENS": max(2 * NUMBERS // rows, 1), "ROWS": rows, "num_warps": warps}


def delta_steps(heads: int, key_dim: int, value_dim: int) -> dict[str, int]:
    keys = power_of_two(key_dim)
    values = _clamp(4096 // keys, 1, power_of_two(value_dim))
    head_tile = _clamp(4096 // (keys * values), 1, power_of_two(heads))
    return {"HEAD_TILE": head_tile, "KEYS": keys, "VALUES": values}


def delta_segments(key_dim: int, value_dim: int) -> dict[str, int]:
    keys, values = _side(key_dim), min(_side(value_dim), 64)
    warps = 8 if keys * values > 1024 else 4
    return {"TOKENS": SEGMENT, "KEYS": keys, "VALUES": values, "num_warps": warps, "num_stages": 1}
