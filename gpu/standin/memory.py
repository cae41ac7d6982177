"""Where a tensor is said to be. Its bytes are always the CPU's, and its storage bears a mark."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


class Memory:
    """Counts the bytes of the storages that are marked as a device's."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.held, self.peak = capacity, 0, 0

    @property
    def free(self) -> int:
        return self.capacity - self.held

    def place(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Marks a new storage. A view is already where its base is."""
        storage: Any = tensor.untyped_storage()
        if not hasattr(storage, "allocation"):
            storage.allocation = _Allocation(self, device, storage.nbytes())
        return tensor


class _Allocation:
    def __init__(self, memory: Memory, device: torch.device, size: int) -> None:
        self.device, self._memory, self._size = device, memory, 0
        if size > memory.free:
            raise torch.OutOfMemoryError(f"CUDA out of memory: {size} bytes, {memory.free} free")
        self._size, memory.held = size, memory.held + size
        memory.peak = max(memory.peak, memory.held)

    def __del__(self) -> None:
        self._memory.held -= self._size


def device_of(tensor: Tensor) -> torch.device | None:
    """None on the host."""
    allocation: _Allocation | None = getattr(tensor.untyped_storage(), "allocation", None)
    return allocation.device if allocation else None


def pin(tensor: Tensor) -> Tensor:
    storage: Any = tensor.untyped_storage()
    storage.pinned = True
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "pinned")


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and not isinstance(value[-1], float):
            yield from tensors_in(value)
