"""A head's row as bytes: its parts, and their scales. `multikv_contract.store` has the rules."""

import torch
from torch import Tensor

from multikv_contract import PagedCache, RowPart
from multikv_reference.sizes import DTYPE_BYTES, head_width

LEAST_SCALED = 1e-4


def parts_of(cache: PagedCache) -> tuple[RowPart, ...]:
    """A plain row is one part."""
    return cache.parts or (RowPart(dim=head_width(cache), dtype=cache.dtype),)


def number_bytes(cache: PagedCache) -> int:
    return sum(part.dim * DTYPE_BYTES[part.dtype] for part in parts_of(cache))


def scale_bytes(part: RowPart) -> int:
    groups = part.dim // part.scale_group if part.scale_group else 0
    return groups if part.scale == "exponent" else 4 * groups


def as_bytes(numbers: Tensor) -> Tensor:
    """Each vector along the last axis."""
    data = numbers.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return data.view(*numbers.shape[:-1], numbers.shape[-1] * numbers.itemsize)


def encode(cache: PagedCache, rows: Tensor) -> Tensor:
    """[..., head width] numbers become [..., bytes]: each part, and its scales.

    >>> from multikv_contract import LatentCache
    >>> part = RowPart(dim=2, dtype="float8_e4m3fn", scale_group=2, scale="exponent")
    >>> fields = {"name": "c", "layer": 0, "block_tokens": 4, "dtype": "float32"}
    >>> cache = LatentCache(dim=2, parts=(part,), row_bytes=3, **fields)
    >>> data = encode(cache, torch.tensor([1700.0, 1.0]))  # 1700 / 448 is nearly 2 ** 2
    >>> int(data[2]) - 127, decode(cache, data)
    (2, tensor([1.6640e+03, 1.0000e+00]))
    """
    pieces: list[Tensor] = []
    last: list[Tensor] = []
    for part in parts_of(cache):
        numbers, rows = rows[..., : part.dim], rows[..., part.dim :]
        dtype = getattr(torch, part.dtype)
        if part.scale_group is None:
            pieces.append(as_bytes(numbers.to(dtype)))
            continue
        groups = torch.unflatten(numbers.float(), -1, (-1, part.scale_group))
        scales = groups.abs().amax(-1).clamp(min=LEAST_SCALED) / torch.finfo(dtype).max
        exponents = scales.double().log2().ceil()
        if part.scale != "float32":
            scales = (2**exponents).float()
        pieces.append(as_bytes((groups / scales[..., None]).to(dtype).flatten(-2)))
        kept = (exponents + 127).to(torch.uint8) if part.scale == "exponent" else scales
        (last if cache.scales_last else pieces).append(as_bytes(kept))
    return torch.cat([*pieces, *last], dim=-1)


def decode(cache: PagedCache, data: Tensor) -> Tensor:
    """[..., bytes] become [..., head width] in float32. Padding after them is ignored."""
    pieces, last = [], data[..., number_bytes(cache) :]
    for part in parts_of(cache):
        size = part.dim * DTYPE_BYTES[part.dtype]
        numbers, data = _numbers(data[..., :size], getattr(torch, part.dtype)), data[..., size:]
        if cache.scales_last:
            kept, last = last[..., : scale_bytes(part)], last[..., scale_bytes(part) :]
        else:
            kept, data = data[..., : scale_bytes(part)], data[..., scale_bytes(part) :]
        if part.scale_group is not None:
            is_exponent = part.scale == "exponent"
            scales = 2 ** (kept.float() - 127) if is_exponent else _numbers(kept, torch.float32)
            numbers = numbers * scales.repeat_interleave(part.scale_group, dim=-1)
        pieces.append(numbers)
    return torch.cat(pieces, dim=-1)


def _numbers(data: Tensor, dtype: torch.dtype) -> Tensor:
    numbers = data.flatten().clone(memory_format=torch.contiguous_format).view(dtype)
    return numbers.float().view(*data.shape[:-1], data.shape[-1] // dtype.itemsize)
