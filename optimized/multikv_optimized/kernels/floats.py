"""The bit layouts of the narrow floating dtypes, which both paths convert as integers."""

from typing import NamedTuple

import torch


class Layout(NamedTuple):
    """A sign, an exponent with this bias, and a mantissa of this many bits.

    overflow: the magnitude that a number too large becomes.
    special: the lowest magnitude that is infinite or not a number.
    """

    mantissa: int
    bias: int
    overflow: int
    special: int


def _overflow(dtype: torch.dtype) -> int:
    # float8_e4m3fn has no infinity. Some releases of torch saturate, and others give NaN.
    return int(torch.tensor(1e9, device="cpu").to(dtype).view(torch.uint8))


LAYOUTS = {
    torch.bfloat16: Layout(7, 127, 0x7F80, 0x7F80),
    torch.float16: Layout(10, 15, 0x7C00, 0x7C00),
    torch.float8_e5m2: Layout(2, 15, _overflow(torch.float8_e5m2), 0x7C),
    torch.float8_e4m3fn: Layout(3, 7, _overflow(torch.float8_e4m3fn), 0x7F),
}
