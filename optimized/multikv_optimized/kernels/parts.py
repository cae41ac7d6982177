"""Rows of parts: a head's numbers as bytes, and back.

The bytes are one *section*, or two where the scales stand apart from the numbers.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from multikv_contract import RowPart

_LEAST_PEAK = 1e-4
_MANTISSA_BITS = 23


def number_bytes(part: RowPart) -> int:
    return part.dim * _dtype(part).itemsize


def scale_bytes(part: RowPart) -> int:
    groups = part.dim // part.scale_group if part.scale_group else 0
    return groups if part.scale == "exponent" else 4 * groups


def pack(parts: Sequence[RowPart], heads: Tensor, sections: int) -> list[Tensor]:
    """float32 [heads, numbers] as sections of uint8 [heads, bytes].

    >>> part = RowPart(dim=2, dtype="float8_e5m2", scale_group=2, scale="exponent")
    >>> pack([part], torch.tensor([[3.0, -1.0]]), 2)
    [tensor([[122, 244]], dtype=torch.uint8), tensor([[113]], dtype=torch.uint8)]
    """
    pieces: list[list[Tensor]] = [[] for _ in range(sections)]
    for part, numbers in zip(
        parts, torch.split(heads, [part.dim for part in parts], 1), strict=True
    ):
        if not part.scale_group:
            pieces[0].append(_viewed(numbers.to(_dtype(part)), torch.uint8))
            continue
        groups = torch.unflatten(numbers, 1, (-1, part.scale_group))
        scales = _scales(part, groups)
        quantized = (groups / scales[:, :, None]).to(_dtype(part)).flatten(1)
        if part.scale == "exponent":
            scales = (scales.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8)
        pieces[0].append(_viewed(quantized, torch.uint8))
        pieces[-1].append(_viewed(scales, torch.uint8))
    return [torch.cat(section, 1) for section in pieces]


def unpack(parts: Sequence[RowPart], sections: Sequence[Tensor]) -> Tensor:
    """The inverse of `pack`."""
    left = list(sections)

    def take(section: int, size: int) -> Tensor:
        taken, left[section] = left[section][:, :size], left[section][:, size:]
        return taken

    dims = [part.dim for part in parts]
    heads = left[0].new_empty((len(left[0]), sum(dims)), dtype=torch.float32)
    for part, numbers in zip(parts, torch.split(heads, dims, 1), strict=True):
        numbers.copy_(_viewed(take(0, number_bytes(part)), _dtype(part)))
        if part.scale_group:
            scales = take(-1, scale_bytes(part))
            if part.scale == "exponent":
                scales = scales.int() << _MANTISSA_BITS
            groups = torch.unflatten(numbers, 1, (-1, part.scale_group))
            groups *= _viewed(scales, torch.float32)[:, :, None]
    return heads


def rounded(parts: Sequence[RowPart], heads: Tensor) -> Tensor:
    """What a cache would give back."""
    return unpack(parts, pack(parts, heads, 1))


def _dtype(part: RowPart) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, part.dtype)
    return dtype


def _scales(part: RowPart, groups: Tensor) -> Tensor:
    peaks = groups.abs().amax(2).clamp_(min=_LEAST_PEAK)
    # On a GPU, torch would multiply by the reciprocal of a plain number.
    scales = peaks / torch.full_like(peaks, torch.finfo(_dtype(part)).max)
    if part.scale == "float32":
        return scales
    mantissa = (1 << _MANTISSA_BITS) - 1
    bits = scales.nan_to_num(torch.inf, torch.inf).view(torch.int32)
    return ((bits + mantissa) & ~mantissa).view(torch.float32)


def _viewed(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another dtype. A part may start at any byte, which a view cannot."""
    if rows.itemsize == dtype.itemsize:
        return rows.view(dtype)
    flat = rows.clone(memory_format=torch.contiguous_format).view(-1).view(dtype)
    return flat.view(len(rows), rows.shape[1] * rows.itemsize // dtype.itemsize)
