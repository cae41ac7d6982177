"""The bytes that a store is given."""

import mmap
import os
import tempfile
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

MOST_FILLED = 2**28


def new_pool(size: int, byte: int, device: str) -> Tensor:
    """`size` times `byte`; or a huge pool of zeros, of which only the touched pages cost memory."""
    if size <= MOST_FILLED or device != "cpu":
        return torch.full((size,), byte, dtype=torch.uint8, device=device)
    with _nameless_file() as file:
        file.truncate(size)
        return _mapped(file)


def share_pool(pool: Tensor, path: Path) -> None:
    """Moves a new pool into a file, so that it sees what another process writes there."""
    path.unlink(missing_ok=True)  # the last pool may still be mapped
    with path.open("w+b") as file:
        file.truncate(len(pool))
        if len(pool) <= MOST_FILLED and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, len(pool))  # a full disk raises, and does not kill
        shared = _mapped(file)
    if len(pool) <= MOST_FILLED:
        shared.copy_(pool)
    pool.set_(shared.untyped_storage())


def shared_pool(path: Path) -> Tensor:
    with path.open("r+b") as file:
        return _mapped(file)


def _nameless_file() -> IO[bytes]:
    """In memory where that can be, so that no disk can be too full for it."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("pool"), "r+b")
    return tempfile.TemporaryFile()


def _mapped(file: IO[bytes]) -> Tensor:
    return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
