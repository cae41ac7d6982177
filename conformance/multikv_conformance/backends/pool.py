"""The bytes that a store is given."""

import mmap
import tempfile
from collections.abc import Iterable

import torch
from torch import Tensor


def new_pool(size: int, byte: int, device: str) -> Tensor:
    """`size` times `byte`. Zeros on the CPU cost only the pages that are touched."""
    if byte or device != "cpu":
        return torch.full((size,), byte, dtype=torch.uint8, device=device)
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)


def fill(pool: Tensor, spans: Iterable[tuple[int, int]], byte: int) -> None:
    """Overwrites each (offset, bytes)."""
    for offset, size in spans:
        pool[offset : offset + size] = byte
