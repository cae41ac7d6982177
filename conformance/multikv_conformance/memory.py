"""The bytes that a store is given."""

import mmap
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from multikv_contract import Unsupported

MOST_FILLED = 2**28


def new_pool(size: int, byte: int, device: str) -> Tensor:
    """`size` times `byte`; or a huge pool of zeros, of which only the touched pages cost memory."""
    if device != "cpu":
        return _on_device(size, byte, device)
    if size <= MOST_FILLED:
        return torch.full((size,), byte, dtype=torch.uint8, device=device)
    with _nameless_file() as file:
        file.truncate(size)
        return _mapped(file)


def _on_device(size: int, byte: int, device: str) -> Tensor:
    if size > MOST_FILLED and (free := free_bytes(device)) is not None and size > free:
        raise Unsupported(f"the pool takes {size / 2**30:.1f} GiB, and {device} has less free")
    try:
        return torch.full((size,), byte, dtype=torch.uint8, device=device)
    except (AssertionError, RuntimeError):
        if device.startswith("cuda") and not torch.cuda.device_count():
            raise Unsupported(f"the store is on {device}, and there is no GPU") from None
        raise


def free_bytes(device: str) -> int | None:
    """Of a GPU; None for any other device, and for one that is not there."""
    if device.startswith("cuda"):
        with suppress(AssertionError, RuntimeError):
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(device)[0]
    return None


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
